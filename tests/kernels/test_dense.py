from dataclasses import replace
from unittest import mock

import pytest
import torch

from testing.oracle import assert_right
from tests.kernels.cards import GPU, on_cards
from tests.kernels.layer import FORMS, RAGGED, Layer, make_hard
from tests.kernels.test_experts import CROSSED
from vllm_asym_moe.core.packing import pack_linear
from vllm_asym_moe.core.tiling.heuristic import heuristic_plan
from vllm_asym_moe.core.tiling.plan import DequantizeTiles, GroupedTiles, Plan, Problem, Step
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


@on_cards(lambda *case: case == CROSSED[0], name=RAGGED)
def test_warps_that_split_k(card, name):
    if card.gpu.variant != "amd":
        pytest.skip("only the amd variant has them")
    shape = replace(RAGGED[name], experts=1, top_k=1, hidden=RAGGED[name].hidden + 512)
    layer = Layer(shape, card.device, bias=True)
    matrix, x = pack_linear(layer.weights["up"]), make_hard(*layer.inputs(19))[0]
    for fill in (0, 1):
        plan = Plan("amd", (Step(1, (GroupedTiles(16, 4, 32, fill=fill, warps_split_k=True),)),))
        assert_right(card.linear(plan, matrix, x)[1:], layer.project("up", 0, x[1:]), plan)


@on_cards(lambda arch, form: (arch, form) == ("gfx1201", "int8-bf16"), form=FORMS)
def test_torchs_gemm_takes_the_rows_in_pieces(card, form, monkeypatch):
    """Five panels, of which two fit the scratch memory. The last is not whole."""
    monkeypatch.setattr("vllm_asym_moe.core.tiling.plan.MEBIBYTES", (1,))
    layer = Layer(LayerShape(1, 1, 3000, 300, False, **FORMS[form]), card.device)
    matrix, x = pack_linear(layer.weights["up"]), layer.inputs(5)[0]
    plan = Plan(card.gpu.variant, (Step(1, (DequantizeTiles(1),)),))
    with mock.patch.object(torch, "mm", wraps=torch.mm) as mm:
        y = card.linear(plan, matrix, x.mT.contiguous().mT.requires_grad_())
    assert_right(y, layer.project("up", 0, x))
    pieces = [call.args[1] for call in mm.call_args_list]
    assert [piece.shape[1] for piece in pieces] == [128, 128, 44]
    assert all(piece.untyped_storage().nbytes() <= 2**20 for piece in pieces)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_every_step_that_serves_qwen3_30bs_attention(form):
    layer = Layer(LayerShape(1, 1, 4096, 2048, False, **FORMS[form]), GPU.device, bias=True)
    matrix = pack_linear(layer.weights["up"])
    for step in heuristic_plan(GPU.gpu, Problem.of_linear(matrix, layer.shape.dtype)).steps:
        x = layer.inputs(step.min_tokens)[0]
        assert_right(GPU.linear(None, matrix, x), layer.project("up", 0, x), step)
