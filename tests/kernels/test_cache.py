"""The expert cache as machine code. tests/core has more draws, in the interpreter."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.kernels.cached import Model, assert_consistent, assert_same_bits
from tests.kernels.cards import at_release, each_kernel, on_cards
from tests.kernels.layer import RAGGED
from tests.kernels.qwen3 import qwen3
from vllm_asym_moe import ExpertCache
from vllm_asym_moe.core.directory import Directory, weight_of
from vllm_asym_moe.core.kernels.admit import admit
from vllm_asym_moe.core.kernels.routing import Routing
from vllm_asym_moe.core.pinned import pinned_empty


@pytest.mark.usefixtures("poisoned_memory")
@each_kernel
@on_cards(lambda *case: case == ("gfx1201", "int4-g128-bf16"), name=RAGGED)
def test_seeded_calls_give_the_bits_of_resident_layers(card, kernel, name):
    draw, shape = random.Random(name), replace(RAGGED[name], top_k=2)
    model = Model(shape, [3, 3, 3], 4, card.device, orders=[0, 1, 0], bias=True)
    for call in range(7 if card.arch else 100):
        tokens = draw.choice([1, 1, 5] if card.arch else [1, 1, 2, 5, 300])
        model.check(partial(card.moe, kernel), call % 3, tokens, with_map=True)
    assert model.cache.hits > 0
    assert model.cache.misses > 9


@on_cards(at_release)
def test_every_step_from_a_pool_of_over_2_gib(card):
    """Triton compiles other loads for it. Frames past that size are taken first."""
    layer = qwen3(card, "int4-bf16")
    cache = ExpertCache([layer.experts] * 12, 1536, card.device)
    assert cache.pool.gate_up.codes.nbytes > 2**31
    cache.directory.owners[:1400] = 0  # as if the first layer held them
    for plan, tokens in card.steps_with_tokens(layer):
        inputs = layer.inputs(tokens)
        y = card.moe(plan, cache[0], *inputs)
        assert_same_bits(y, card.run(layer, plan, *inputs))
    assert cache[0].frames.max() >= 1400


@on_cards(
    lambda *case: case == ("gfx1201", (128, 48, 1536)),
    sizes=[(128, 48, 1536), (160, 3, 161), (896, 92, 65_536)],
)
def test_the_directory_follows_the_torch_path(card, sizes):
    """From a full cache in a random state. Only rounding may part them, between equal frames."""
    (experts, layers, capacity), draw = sizes, torch.Generator().manual_seed(0)
    expected = Directory.empty(layers, experts, capacity, torch.device("cpu"))
    expected.clear()
    held = torch.randperm(layers * experts, generator=draw)[:capacity].int()
    expected.owners[:] = held // experts * expected.frames.shape[1] + held % experts
    expected.frames.view(-1)[expected.owners] = torch.arange(capacity).int()
    expected.usage.copy_(torch.randint(64, expected.usage.shape, generator=draw) / 64)
    actual = Directory(*(each.to(card.device, copy=True) for each in expected))
    mirror = pinned_empty((2,), torch.int64)

    for layer, slots in [(1, 8), (2, 1), (1, 1500), (0, 40)]:
        ids, weight = torch.randint(experts, (slots,), generator=draw), weight_of(slots, experts)
        absent = expected.admit(layer, ids, weight)
        with card.running():
            admit(actual, mirror, layer, Routing(ids.int().to(card.device), None, experts), weight)
        assert actual.missed[: len(absent) + 1].tolist() == [*absent, -1]
    torch.testing.assert_close(actual.usage.cpu(), expected.usage)
    assert (actual.owners.cpu() != expected.owners).sum() <= 4
    assert mirror.tolist() == expected.counts.tolist()
    assert_consistent(actual)
