"""The expert cache under graphs, on memory that a real driver has pinned."""

from functools import partial

import pytest
import torch

from tests.gpu.test_repeating import capture
from tests.kernels.cached import Model, assert_same_bits, poison
from tests.kernels.cards import GPU
from tests.kernels.qwen3 import QWEN3
from vllm_asym_moe.core.pinned import pinned_empty

pytestmark = pytest.mark.gpu


def test_graphs_follow_the_routing_and_outlive_a_clear():
    model = Model(QWEN3, [QWEN3.experts] * 3, QWEN3.experts + 20, "cuda")
    first = model.layers[0]
    for plan, tokens in GPU.steps_with_tokens(first):
        inputs = first.inputs(tokens)
        replays = [capture(partial(GPU.moe, plan, each, *inputs)) for each in model.cache]
        model.cache.clear()
        poison(model.cache)
        for _ in range(30):
            for layer, replay in zip(model.layers, replays, strict=True):
                for old, new in zip(inputs, layer.inputs(tokens), strict=True):
                    old.copy_(new)
                assert_same_bits(replay(), GPU.run(layer, plan, *inputs))
        assert model.cache.misses > model.cache.capacity
        assert 0 < model.cache.recent_counts[1] <= model.cache.misses


def test_a_size_that_is_no_power_of_two_is_pinned():
    torch.cuda.init()
    tensor = pinned_empty((3 * 2**20 + 1,), torch.int32).fill_(7)
    assert tensor.is_pinned()
    assert tensor.cuda().eq(7).all()
