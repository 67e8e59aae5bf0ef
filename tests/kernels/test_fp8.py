"""FP8 in each kernel."""

import logging

import pytest
import torch

from testing.oracle import assert_right
from tests.kernels.cards import at_release, on_cards
from tests.kernels.layer import BF16, FP8_FORMS, FP16, Layer, make_hard, values
from tests.kernels.lora import LoraLayer
from vllm_asym_moe import QuantizedWeight
from vllm_asym_moe.core.packing import pack_linear
from vllm_asym_moe.core.selfcheck import check_experts, check_linear
from vllm_asym_moe.core.tiling.plan import (
    DecodeTiles,
    DequantizeTiles,
    GroupedTiles,
    Plan,
    Problem,
    Step,
)
from vllm_asym_moe.tools.layer_shape import LayerShape

pytestmark = pytest.mark.usefixtures("poisoned_memory")

TILES = {"decode": DecodeTiles(64, 1), "grouped": GroupedTiles(16, 1, 32)}
ALL_TILES = TILES | {"dequantize": DequantizeTiles()}


def every_code(device):
    """In each of a word's four places, under scales that both dtypes hold."""
    octets = torch.arange(256, device=device).to(torch.uint8)
    octets = octets[octets & 0x7F != 0x7F]
    index = torch.arange(64, device=device)
    codes = octets[(4 * index[:, None] + index // 4) % 254].view(torch.float8_e4m3fn)
    assert len(codes[:, ::4].view(torch.uint8).unique()) == 254
    scale = 2.0 ** (index % 12 - 5)
    return QuantizedWeight(codes[None], scale[None, :, None], None, 8, None)


@on_cards(
    lambda *case: case in [("gfx1201", BF16, "decode", False), ("gfx1100", FP16, "grouped", False)],
    dtype=[FP16, BF16],
    kernel=ALL_TILES,
    portable=[False, True],
)
def test_every_code_is_exact(card, dtype, kernel, portable):
    plan = Plan("portable" if portable else card.gpu.variant, (Step(1, (ALL_TILES[kernel],)),))
    weight, x = every_code(card.device), torch.eye(64, dtype=dtype, device=card.device)
    assert card.linear(plan, pack_linear(weight), x).double().equal(values(weight, 0).T)


@on_cards(at_release, form=FP8_FORMS, kernel=TILES)
def test_ragged_experts_with_bias_adapters_and_an_expert_map(card, form, kernel):
    layer = LoraLayer(LayerShape(3, 3, 200, 88, **FP8_FORMS[form]), card.device, bias=True)
    card.check(layer, kernel, *make_hard(*layer.inputs(19), outliers=False), with_map=True)


@on_cards(at_release, form=FP8_FORMS, scale=[1.0, 2.0**-7])
def test_every_step_of_a_dense_layer(card, form, scale):
    """The smaller scales, which are as usual for FP8, are subnormal in fp16."""
    layer = Layer(LayerShape(1, 1, 1024, 520, **FP8_FORMS[form]), card.device)
    layer.weights["up"].scale.mul_(scale)
    matrix, x = pack_linear(layer.weights["up"]), make_hard(*layer.inputs(19))[0]
    for plan in card.steps(Problem.of_linear(matrix, x.dtype)):
        assert_right(card.linear(plan, matrix, x)[1:], layer.project("up", 0, x[1:]), plan)


@on_cards(at_release, form=["fp8-fp16", "fp8-g32-bf16"])
def test_the_check_at_load_keeps_the_cards_own_variant(card, form, caplog):
    layer = Layer(shape := LayerShape(2, 2, 256, 128, **FP8_FORMS[form]), card.device)
    options = {"dtype": shape.dtype, "backend": "triton"}
    with card.running(), caplog.at_level(logging.WARNING, "vllm.asym_moe"):
        plans = (
            check_experts(layer.experts, top_k=2, **options),
            check_linear(pack_linear(layer.weights["up"].select(slice(1))), **options),
        )
    assert ({plan.variant for plan in plans}, caplog.messages) == ({card.gpu.variant}, [])


@pytest.mark.parametrize("octet", [0x7F, 0xFF])
def test_a_weight_that_is_not_a_number_is_refused(octet):
    (weight := every_code("cpu")).packed.view(torch.uint8)[0, 3, 5] = octet
    with pytest.raises(ValueError, match="has a weight that is not a number"):
        pack_linear(weight)
