"""The kernels with LoRA's terms, against merged weights."""

from dataclasses import replace

import pytest

from tests.kernels.cards import at_release, each_kernel, on_cards, problem_of
from tests.kernels.layer import RAGGED, make_hard
from tests.kernels.lora import LoraLayer
from tests.kernels.qwen3 import QWEN3

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def hard_inputs(layer, tokens):
    # The outliers' weights are zero only without an adapter, and fp16 would overflow.
    return make_hard(*layer.inputs(tokens), outliers=False)


@on_cards()
@each_kernel
@pytest.mark.parametrize(
    ("name", "orders"), [("int4-g128-bf16", 0), ("int4-g128-bf16", 2), ("int8-channel-fp16", 0)]
)
def test_ragged_layers_with_a_bias_and_an_expert_map(card, kernel, name, orders):
    layer = LoraLayer(RAGGED[name], card.device, bias=True, orders=orders)
    card.check(layer, kernel, *hard_inputs(layer, 6), with_map=True)


@on_cards()
@each_kernel
def test_a_shard_that_starts_inside_a_group(card, kernel):
    layer = LoraLayer(replace(RAGGED["int8-g64-bf16"], bits=4, activation="silu"), card.device)
    inputs, total = hard_inputs(layer, 6), 0
    for channels in (slice(0, 40), slice(40, 88)):
        experts, adapter = layer.shard(channels), layer.adapter(*inputs, channels)
        total += card.moe(kernel, experts, *inputs, adapter=adapter).float()
    assert experts.layout.lead
    layer.assert_right(total.bfloat16(), *inputs)


@on_cards(at_release)
def test_each_step_at_a_real_size(card):
    layer = LoraLayer(replace(QWEN3, experts=2, top_k=2), card.device)
    for plan in card.steps(problem_of(layer)):
        step = plan.steps[0]
        card.check(layer, plan, *hard_inputs(layer, 4 + step.tiles[0].tail if step.block else 4))
