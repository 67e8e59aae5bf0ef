"""NVFP4 and MXFP4 in each kernel."""

import logging
from dataclasses import replace

import pytest
import torch

from testing.oracle import assert_right
from tests.kernels.cards import at_release, on_cards
from tests.kernels.every_code import SIZE, assert_exact, every_code
from tests.kernels.layer import FP4_FORMS, RAGGED_FP4, Layer, make_hard, values
from tests.kernels.lora import LoraLayer
from vllm_asym_moe.core.kernels.dequantize import dequantize
from vllm_asym_moe.core.packing import pack_experts, pack_linear
from vllm_asym_moe.core.selfcheck import check_experts, check_linear
from vllm_asym_moe.core.tiling.plan import DecodeTiles, GroupedTiles, Plan, Problem, Step
from vllm_asym_moe.tools.bench.cases import PRESETS

pytestmark = pytest.mark.usefixtures("poisoned_memory")

GRANITE = PRESETS["granite-3.1-1b-a400m"]
TILES = {"decode": DecodeTiles(64, 1), "grouped": GroupedTiles(16, 1, 32)}
CROSSED = [("gfx1201", "nvfp4-bf16"), ("gfx1100", "mxfp4-fp16")]


def run_on(card, kernel, portable=False):
    plan = Plan("portable" if portable else card.gpu.variant, (Step(1, (TILES[kernel],) * 2),))
    return lambda x, experts, *routing, **options: card.moe(plan, experts, x, *routing, **options)


@on_cards(
    lambda arch, form, kernel, portable: (arch, form) in CROSSED and not portable,
    form=FP4_FORMS,
    kernel=TILES,
    portable=[False, True],
)
def test_every_code_and_scale_is_exact(card, form, kernel, portable):
    assert_exact(form, run_on(card, kernel, portable), card.device)


@on_cards(lambda *case: case == ("gfx1201", "grouped"), kernel=TILES)
def test_dead_groups_beside_ordinary_ones_are_exact_in_bf16(card, kernel):
    if card.gpu.variant == "portable" and kernel == "grouped":
        pytest.skip("this variant multiplies in fp16")
    assert_exact("mxfp4-bf16", run_on(card, kernel), card.device, dead=True)


@on_cards(at_release, gate_up=["mxfp4-bf16", "nvfp4-bf16"])
def test_a_matrix_that_stays_in_bf16_beside_one_that_does_not(card, gate_up):
    down = "nvfp4-bf16" if gate_up == "mxfp4-bf16" else "mxfp4-bf16"
    layer = Layer(RAGGED_FP4[gate_up], card.device)
    other = replace(RAGGED_FP4[gate_up], **FP4_FORMS[down])
    layer.weights["down"] = Layer(other, card.device).weights["down"]
    layer.experts = pack_experts(**layer.weights)
    card.check(layer, "grouped", *make_hard(*layer.inputs(19)))


@on_cards(
    lambda *case: case in [("gfx1201", "nvfp4-fp16"), ("gfx1100", "mxfp4-bf16")],
    form=["nvfp4-fp16", "nvfp4-bf16", "mxfp4-bf16"],
)
def test_every_code_and_scale_is_written_out_exactly(card, form):
    """But for weights that are not finite in float32 either."""
    weight, _ = every_code(form, card.device)
    if weight.tensor_scale is not None:  # past both ends of what fp16 could take of it
        powers = torch.linspace(-30, 12, SIZE, device=card.device).exp2()
        weight = replace(weight, tensor_scale=weight.tensor_scale * powers)
    out = torch.empty(SIZE, SIZE, dtype=FP4_FORMS[form]["dtype"], device=card.device)
    rest = torch.ones(SIZE, device=card.device)
    for expert in range(weight.num_experts):
        matrix, expected = (
            pack_linear(weight.select(slice(expert, expert + 1))),
            values(weight, expert),
        )
        with card.running():
            dequantize(matrix, 0, out, None if matrix.row_scale is None else rest, card.gpu)
        expected = expected.where(expected.abs() < 2.0**128, expected * torch.inf)
        assert torch.equal(out.double() * rest[:, None], expected)


@on_cards(
    lambda *case: case in [("gfx1201", "mxfp4-bf16", "decode"), (*CROSSED[0], "grouped")],
    form=RAGGED_FP4,
    kernel=TILES,
)
def test_ragged_sizes_with_bias_adapters_and_an_expert_map(card, form, kernel):
    layer = LoraLayer(RAGGED_FP4[form], card.device, bias=True)
    card.check(layer, kernel, *make_hard(*layer.inputs(19), outliers=False), with_map=True)


@on_cards(at_release, form=FP4_FORMS)
def test_every_step_that_serves_granite(card, form):
    """With NaN in skipped slots, outliers, and more tokens on one expert than a block holds."""
    layer = Layer(replace(GRANITE, **FP4_FORMS[form]), card.device)
    for plan, tokens in card.steps_with_tokens(layer):
        card.check(layer, plan, *make_hard(*layer.inputs(tokens)))


@on_cards(at_release, form=RAGGED_FP4, size=["ragged", "granite"])
def test_every_step_of_a_dense_layer(card, form, size):
    shape = replace(RAGGED_FP4[form], experts=1, top_k=1)
    if size == "granite":  # its queries, keys and values
        shape = replace(shape, hidden=GRANITE.hidden, intermediate=2048)
    layer = Layer(shape, card.device, bias=size == "ragged")
    matrix, x = pack_linear(layer.weights["up"]), make_hard(*layer.inputs(19))[0]
    for plan in card.steps(Problem.of_linear(matrix, x.dtype)):
        assert_right(card.linear(plan, matrix, x)[1:], layer.project("up", 0, x[1:]), plan)


@on_cards(at_release, form=["nvfp4-fp16", "mxfp4-bf16"], depth=[16, 32, 64])
def test_runs_of_one_group_or_several_with_tiles_that_only_tuning_takes(card, form, depth):
    layer = Layer(
        replace(RAGGED_FP4[form], hidden=320, intermediate=192, group_size=16), card.device
    )
    splits = card.gpu.variant == "amd"
    tiles = GroupedTiles(16, 2, depth, warps_split_k=splits), GroupedTiles(16, 2, depth, 2, fill=1)
    card.check(layer, Plan(card.gpu.variant, (Step(1, tiles),)), *make_hard(*layer.inputs(19)))


@on_cards(at_release, form=FP4_FORMS)
def test_the_check_at_load_keeps_the_cards_own_variant(card, form, caplog):
    shape = replace(GRANITE, experts=2, top_k=2, **FP4_FORMS[form])
    layer, options = Layer(shape, card.device), {"dtype": shape.dtype, "backend": "triton"}
    with card.running(), caplog.at_level(logging.WARNING, "vllm.asym_moe"):
        plans = (
            check_experts(layer.experts, top_k=2, **options),
            check_linear(pack_linear(layer.weights["up"].select(slice(1))), **options),
        )
    assert ({plan.variant for plan in plans}, caplog.messages) == ({card.gpu.variant}, [])
