from dataclasses import replace

import pytest

from testing.oracle import assert_right
from tests.kernels.cards import GPU, on_cards
from tests.kernels.layer import FORMS, RAGGED, Layer, make_hard
from tests.kernels.test_experts import CROSSED
from vllm_asym_moe.core.packing import pack_linear
from vllm_asym_moe.core.tiling.heuristic import heuristic_plan
from vllm_asym_moe.core.tiling.plan import GroupedTiles, Plan, Problem, Step
from vllm_asym_moe.tools.layer_shape import LayerShape

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@on_cards(lambda *case: case in CROSSED, name=RAGGED)
def test_every_step_of_a_ragged_layer(card, name):
    """With outliers, and a token of NaN that must spoil no other."""
    layer = Layer(replace(RAGGED[name], experts=1, top_k=1), card.device, bias=True)
    matrix, x = pack_linear(layer.weights["up"]), make_hard(*layer.inputs(19))[0]
    of_larger_layers = Plan(card.gpu.variant, (Step(1, (GroupedTiles(64, 4, 16, fill=1),)),))
    for plan in [*card.steps(Problem.of_linear(matrix, x.dtype)), of_larger_layers]:
        assert_right(card.linear(plan, matrix, x)[1:], layer.project("up", 0, x[1:]), plan)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_every_step_that_serves_qwen3_30bs_attention(form):
    layer = Layer(LayerShape(1, 1, 4096, 2048, False, **FORMS[form]), GPU.device, bias=True)
    matrix = pack_linear(layer.weights["up"])
    for step in heuristic_plan(GPU.gpu, Problem.of_linear(matrix, layer.shape.dtype)).steps:
        x = layer.inputs(step.min_tokens)[0]
        assert_right(GPU.linear(None, matrix, x), layer.project("up", 0, x), step)
