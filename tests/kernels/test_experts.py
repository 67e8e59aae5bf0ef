import logging
from dataclasses import replace

import pytest
import torch

from testing.oracle import assert_right
from tests.kernels.cards import GPU, at_release, each_kernel, on_cards, problem_of
from tests.kernels.layer import FORMS, RAGGED, Layer, make_hard
from tests.kernels.qwen3 import QWEN3, qwen3
from vllm_asym_moe import pack_experts
from vllm_asym_moe.core.accuracy import TOLERANCE, relative_error
from vllm_asym_moe.core.selfcheck import check_experts
from vllm_asym_moe.core.tiling.plan import GroupedTiles, Plan, Step
from vllm_asym_moe.tools.layer_shape import LayerShape

pytestmark = pytest.mark.usefixtures("poisoned_memory")

# Both architectures, and both dtypes of the dot product. The ragged shapes have int8.
ON_EACH_COMMIT = [("gfx1201", "int4-bf16"), ("gfx1100", "int4-fp16")]
# A form for each architecture covers both widths and both dtypes with half the compiling.
CROSSED = [("gfx1201", "int4-g128-bf16"), ("gfx1100", "int8-channel-fp16")]


@on_cards(lambda *case: case in ON_EACH_COMMIT, form=FORMS)
def test_every_step_that_serves_qwen3_30b(card, form):
    """With NaN in skipped slots, outliers, and more tokens on one expert than a block holds."""
    layer = qwen3(card, form)
    for portable in [False] if card.arch else [False, True]:
        for plan, tokens in card.steps_with_tokens(layer, portable):
            card.check(layer, plan, *make_hard(*layer.inputs(tokens)))


@each_kernel
@pytest.mark.parametrize("skipped", [False, True], ids=["one-expert", "all-skipped"])
@on_cards()
def test_every_slot_has_the_same_id(card, kernel, skipped):
    layer = qwen3(card, "int4-bf16")
    x, weights, ids = layer.inputs({"decode": 1, "grouped": 3}[kernel] if card.arch else 300)
    card.check(layer, kernel, x, weights, ids.fill_(-1 if skipped else QWEN3.experts - 1))


@each_kernel
@on_cards(lambda arch, name: arch == "gfx1201" or "g64" in name, name=RAGGED)
def test_ragged_sizes_with_bias_and_an_expert_map(card, kernel, name):
    layer = Layer(RAGGED[name], card.device, bias=True)
    card.check(layer, kernel, *make_hard(*layer.inputs(37)), with_map=True)


@on_cards(lambda *case: case == CROSSED[1], name=RAGGED)
def test_warps_that_split_k(card, name):
    """Unlike programs, they can also do so before the activation."""
    if card.gpu.variant != "amd":
        pytest.skip("only the amd variant has them")
    layer, tiles = Layer(RAGGED[name], card.device, bias=True), GroupedTiles(16, 2, 32)
    tiles = replace(tiles, warps_split_k=True)
    plan = Plan("amd", (Step(1, (tiles, replace(tiles, warps=4, fill=1))),))
    card.check(layer, plan, *make_hard(*layer.inputs(37)), with_map=True)


@each_kernel
@pytest.mark.parametrize("orders", [1, 2])
@on_cards(lambda *case: case == CROSSED[0], name=RAGGED)
def test_ragged_reordered_inputs(card, kernel, name, orders):
    layer = Layer(RAGGED[name], card.device, bias=True, orders=min(orders, 1 + RAGGED[name].gated))
    card.check(layer, kernel, *make_hard(*layer.inputs(19), outliers=False), with_map=True)


@pytest.mark.gpu
@pytest.mark.parametrize("orders", [1, 2])
@pytest.mark.parametrize("form", ["int4-fp16", "int4-bf16"])
def test_every_step_with_reordered_inputs(form, orders):
    layer = Layer(replace(QWEN3, **FORMS[form]), GPU.device, orders=orders)
    for plan, tokens in GPU.steps_with_tokens(layer):
        GPU.check(layer, plan, *make_hard(*layer.inputs(tokens), outliers=False))


@each_kernel
@on_cards(lambda *case: case in CROSSED, name=[name for _, name in CROSSED])
def test_the_portable_variant(card, kernel, name):
    layer = Layer(RAGGED[name], card.device)
    plan = card.first_step(problem_of(layer), kernel, portable=True)
    card.check(layer, plan, *make_hard(*layer.inputs(9)), with_map=True)


@each_kernel
@on_cards(lambda *case: case == ON_EACH_COMMIT[0], form=["int4-bf16", "int4-fp16"])
def test_one_wrong_zero_point_fails_these_tests(card, kernel, form):
    """At a real size it is within the tolerance on a whole token, and not on its element."""
    layer = qwen3(card, form)
    layer.random.manual_seed(0)  # other tests share the layer
    x, weights, ids = layer.inputs(8)
    ids.fill_(-1)[:, 0] = QWEN3.experts - 1
    y = card.run(layer, kernel, x, weights, ids)
    zero_point = layer.weights["down"].zero_point
    before = zero_point[-1, 0, 0].clone()
    zero_point[-1, 0, 0] ^= 4 if y.dtype == torch.bfloat16 else 1
    wrong = layer.exact(x, weights, ids)
    zero_point[-1, 0, 0] = before

    layer.assert_right(y, x, weights, ids)
    assert relative_error(y, wrong) < TOLERANCE[y.dtype]
    with pytest.raises(AssertionError, match=r"tokens and columns: \[\[\d, 0\]"):
        assert_right(y, wrong)


@on_cards()
def test_bf16_rows_far_outside_fp16s_range(card):
    """Tokens differ by 2**80, and the stripes of one token's intermediate by 2**40."""
    layer = Layer(LayerShape(2, 2, 256, 160, gated=False, activation="relu2"), card.device)
    layer.weights["up"].scale[:, 64:128] *= 2.0**-20
    layer.experts = pack_experts(**layer.weights)
    x, weights, ids = layer.inputs(3)
    x *= x.new_tensor([[2.0**-40], [1], [2.0**40]])
    tiles = (GroupedTiles(16, 1, 32), GroupedTiles(16, 2, 32, fill=1))
    card.check(layer, Plan(card.gpu.variant, (Step(1, tiles),)), x, weights, ids)


@pytest.mark.parametrize("form", ["int4-bf16", "int4-fp16"])
@on_cards(at_release)
def test_the_check_at_load_keeps_the_cards_own_variant(card, form, caplog):
    shape = replace(QWEN3, **FORMS[form], **{"experts": 2, "top_k": 2} if card.arch else {})
    experts = Layer(shape, card.device).experts
    with card.running(), caplog.at_level(logging.WARNING, "vllm.asym_moe"):
        plan = check_experts(experts, dtype=shape.dtype, top_k=shape.top_k, backend="triton")
    assert (plan.variant, caplog.messages) == (card.gpu.variant, [])
