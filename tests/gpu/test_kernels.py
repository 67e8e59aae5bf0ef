"""Every kernel against float64, on outputs and scratch memory that start as NaN."""

import logging
from dataclasses import replace

import pytest

from tests.gpu import DEVICE, NEEDS_GPU, on_gpu
from tests.gpu.layer import FORMS, RAGGED, Layer, assert_right, first_step, make_hard, mapped
from tests.gpu.running import QWEN3, each_kernel, problem_of, run, steps_with_tokens
from vllm_asym_moe.core.linear import linear
from vllm_asym_moe.core.packing import pack_linear
from vllm_asym_moe.core.selfcheck import check_experts
from vllm_asym_moe.core.tiling.gpu import current_gpu
from vllm_asym_moe.core.tiling.heuristic import heuristic_plan
from vllm_asym_moe.core.tiling.plan import Problem
from vllm_asym_moe.tools.bench.cases import LayerShape

pytestmark = [*NEEDS_GPU, pytest.mark.usefixtures("poisoned_memory")]
each_ragged_shape = pytest.mark.parametrize("name", list(RAGGED)[: on_gpu(None, 1)])


@pytest.mark.parametrize("variant", ["amd", "hopper", "portable"])
@pytest.mark.parametrize("form", list(FORMS)[: on_gpu(None, 1)])
def test_every_step_that_serves_qwen3_30b(form, variant):
    if variant not in (current_gpu().variant, "portable"):
        pytest.skip("needs another GPU")
    layer = Layer(replace(QWEN3, **FORMS[form]), DEVICE)
    for plan, tokens in steps_with_tokens(layer, variant):
        x, weights, ids = make_hard(*layer.inputs(tokens))
        layer.assert_right(run(layer, plan, x, weights, ids), x, weights, ids, plan)


@each_kernel
@pytest.mark.parametrize("expert", [1, -1], ids=["one-expert", "all-skipped"])
def test_every_slot_has_the_same_id(kernel, expert):
    layer = Layer(QWEN3, DEVICE)
    x, weights, ids = layer.inputs(on_gpu(300, 1))
    ids.fill_(expert)
    layer.assert_right(run(layer, kernel, x, weights, ids), x, weights, ids)


@each_kernel
@each_ragged_shape
def test_ragged_sizes_with_bias_and_an_expert_map(name, kernel):
    layer = Layer(RAGGED[name], DEVICE, bias=True)
    x, weights, ids = make_hard(*layer.inputs(on_gpu(37, 3)))
    global_ids, expert_map, local_ids = mapped(ids)
    y = run(layer, kernel, x, weights, global_ids, expert_map)
    layer.assert_right(y, x, weights, local_ids)


@pytest.mark.parametrize("orders", [1, 2])
@pytest.mark.parametrize("form", list(FORMS)[: on_gpu(2, 1)])
def test_every_step_with_reordered_inputs(form, orders):
    layer = Layer(replace(QWEN3, **FORMS[form]), DEVICE, orders=orders)
    for plan, tokens in steps_with_tokens(layer, current_gpu().variant):
        x, weights, ids = make_hard(*layer.inputs(tokens), outliers=False)
        layer.assert_right(run(layer, plan, x, weights, ids), x, weights, ids, plan)


@each_kernel
@each_ragged_shape
def test_ragged_linear(name, kernel):
    layer = Layer(replace(RAGGED[name], experts=1, top_k=1), DEVICE, bias=True)
    matrix, (x, _, _) = pack_linear(layer.weights["up"]), layer.inputs(on_gpu(37, 2))
    plan = first_step(current_gpu(), Problem.of_linear(matrix, x.dtype), kernel)
    assert_right(linear(x, matrix, plan=plan), layer.project("up", 0, x))


@pytest.mark.parametrize("form", list(FORMS)[: on_gpu(None, 1)])
def test_every_step_that_serves_qwen3_30bs_attention(form):
    layer = Layer(
        LayerShape(1, 1, *on_gpu((4096, 2048), (256, 64)), False, **FORMS[form]), DEVICE, bias=True
    )
    matrix = pack_linear(layer.weights["up"])
    plan = heuristic_plan(current_gpu(), Problem.of_linear(matrix, layer.shape.dtype))
    for step in plan.steps:
        x = layer.inputs(step.min_tokens)[0]
        for pair in zip(linear(x, matrix), layer.project("up", 0, x), strict=True):
            assert_right(*pair, step)


def test_the_check_at_load_keeps_this_gpus_own_variant(caplog):
    layer = Layer(QWEN3, DEVICE)
    problem = problem_of(layer)
    with caplog.at_level(logging.WARNING, "vllm.asym_moe"):
        plan = check_experts(layer.experts, dtype=problem.dtype, top_k=problem.top_k)
    assert (plan.variant, caplog.messages) == (current_gpu().variant, [])
