"""Run a `Layer` on this machine's GPU."""

import pytest

from tests.gpu import on_gpu
from tests.gpu.layer import FP16, each_step, first_step
from vllm_asym_moe import fused_moe
from vllm_asym_moe.core.tiling.gpu import current_gpu
from vllm_asym_moe.core.tiling.plan import Problem
from vllm_asym_moe.tools.bench.cases import PRESETS, LayerShape

QWEN3 = on_gpu(PRESETS["qwen3-30b-a3b"], LayerShape(3, 2, 64, 32, dtype=FP16))
each_kernel = pytest.mark.parametrize("kernel", ["decode", "grouped"])


def problem_of(layer, expert_map=None):
    return Problem.of_experts(layer.experts, layer.shape.dtype, layer.shape.top_k, expert_map)


def steps_with_tokens(layer, variant=None):
    """Each step of the heuristic, with so many tokens that some experts overflow a block."""
    plans = each_step(current_gpu(), problem_of(layer), variant)
    for plan in on_gpu(plans, [plans[0], plans[-1]]):
        block = plan.steps[0].block
        yield plan, 3 + on_gpu(block * layer.shape.experts // layer.shape.top_k, 0)


def run(layer, plan, x, weights, ids, expert_map=None, **more):
    """`plan` may be the name of a kernel, or None for the plan that serving takes."""
    if isinstance(plan, str):
        plan = first_step(current_gpu(), problem_of(layer, expert_map), plan)
    options = {"activation": layer.shape.activation, "expert_map": expert_map, "plan": plan}
    return fused_moe(x, layer.experts, weights, ids, backend="triton", **options, **more)
