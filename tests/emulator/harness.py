"""Sends the real launch code through the compiler and the emulator."""

from dataclasses import replace

import torch

from tests.emulator import execute
from tests.machine_code.absent_gpu import absent_gpu
from vllm_asym_moe import fused_moe
from vllm_asym_moe.core.gpu import Gpu
from vllm_asym_moe.core.plan import Plan, Problem
from vllm_asym_moe.core.tiles import rule


def plans(arch, problem):
    """Each step that serving would take, as a plan that takes it for any number of tokens."""
    plan = rule(Gpu(arch, 32), problem)
    return [Plan(plan.variant, (replace(step, min_tokens=1),)) for step in plan.steps]


def first_plan(arch, problem, kernel, variant="amd"):
    plan = next(plan for plan in plans(arch, problem) if plan.steps[0].kernel == kernel)
    return replace(plan, variant=variant)


def emulate_moe(arch, plan, x, experts, weights, ids, variant="amd", **options):
    """`plan` may be the name of a kernel, "decode" or "grouped"."""
    if isinstance(plan, str):
        problem = Problem.of_experts(experts, x.dtype, ids.shape[1], options.get("expert_map"))
        plan = first_plan(arch, problem, plan, variant)
    with absent_gpu(arch, execute) as launches:
        y = fused_moe(x, experts, weights, ids, backend="triton", plan=plan, **options)
    assert sum(launch.name == f"{plan.steps[0].kernel}_kernel" for launch in launches) >= 2
    return y


def among_empty_experts(experts, count, folder):
    """A layer of `count` experts that ends with these. The rest are holes in a sparse file."""

    def grow(matrix):
        tensors = {}
        for name, tensor in matrix.tensors():
            path = folder / name
            size = count * tensor[0].numel()
            whole = torch.from_file(str(path), shared=True, size=size, dtype=tensor.dtype)
            path.unlink()
            tensors[name] = whole.view(count, *tensor.shape[1:])
            tensors[name][-len(tensor) :] = tensor
        return replace(matrix, **tensors)

    return replace(experts, gate_up=grow(experts.gate_up), down=grow(experts.down))
