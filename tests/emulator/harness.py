"""Sends the real launch code through the compiler and the emulator."""

import tempfile

import torch

from tests.emulator import execute
from tests.gpu.layer import first_step
from tests.machine_code.absent_gpu import absent_gpu
from vllm_asym_moe import fused_moe
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import DecodeTiles, GroupedTiles, Plan, Problem, Step


def emulate_moe(arch, plan, experts, x, weights, ids, **options):
    """`plan` may be the name of a kernel, "decode" or "grouped"."""
    if isinstance(plan, str):
        problem = Problem.of_experts(experts, x.dtype, ids.shape[1], options.get("expert_map"))
        plan = first_step(Gpu(arch, 32), problem, plan)
    with absent_gpu(arch, execute) as launches:
        y = fused_moe(x, experts, weights, ids, backend="triton", plan=plan, **options)
    assert sum(launch.name == f"{plan.steps[0].kernel}_kernel" for launch in launches) >= 2
    return y


def small_plan(gpu, problem):
    """One tile for each kernel, which spares the compiler and the emulator."""
    count = len(problem.matrices)
    decode, grouped = (DecodeTiles(64, 1),) * count, (GroupedTiles(16, 1, 32),) * count
    return Plan(gpu.variant, (Step(1, decode), Step(3, grouped)))


def sparse_zeros(like, size):
    """A flat tensor that takes memory only where it is written."""
    with tempfile.NamedTemporaryFile() as file:
        return torch.from_file(file.name, shared=True, size=size, dtype=like.dtype)
