"""The expert cache on the torch path, and on the kernels in Triton's interpreter."""

import gc
import random
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.core.test_fused_moe import options, paths
from tests.kernels.cached import Model, assert_same_bits, poison
from tests.kernels.layer import RAGGED, Layer
from vllm_asym_moe import ExpertCache, fused_moe
from vllm_asym_moe.core.directory import MAX_CAPACITY
from vllm_asym_moe.core.kernels import fetch
from vllm_asym_moe.core.pipeline import chunks
from vllm_asym_moe.core.selfcheck import KernelCheckError, check_experts
from vllm_asym_moe.tools.layer_shape import LayerShape

pytestmark = [
    pytest.mark.usefixtures("poisoned_memory"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

SMALL = LayerShape(experts=4, top_k=2, hidden=64, intermediate=32, dtype=torch.float16)


def running(path):
    return lambda experts, x, *rest, **more: fused_moe(x, experts, *rest, **options(path), **more)


def draw_model(draw, shapes):
    shape = draw.choice(shapes)
    counts = [draw.randint(shape.top_k, 7) for _ in range(draw.randint(1, 4))]
    orders = [draw.choice([0, 0, 1, 1 + shape.gated]) for _ in counts]
    capacity = draw.choice([max(counts), draw.randint(max(counts), sum(counts) + 1)])
    return Model(shape, counts, capacity, orders=orders, bias=draw.random() < 0.5)


def check_calls(model, draw, run, calls, most_tokens):
    for _ in range(calls):
        index, tokens = draw.randrange(len(model.layers)), draw.choice([1, 1, 2, most_tokens])
        model.check(run, index, tokens, with_map=draw.random() < 0.3, lora=draw.random() < 0.3)
        if draw.random() < 0.1:
            model.cache.clear()
            poison(model.cache)


@pytest.mark.parametrize("seed", range(8))
def test_any_calls_on_the_torch_path(seed):
    draw = random.Random(seed)
    check_calls(draw_model(draw, list(RAGGED.values())), draw, running("torch"), 20, 40)


@pytest.mark.interpreter
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(s, marks=pytest.mark.release) for s in range(2, 12))]
)
def test_any_calls_on_both_kernels_and_the_torch_path(seed):
    draw = random.Random(seed)
    model = draw_model(draw, [SMALL, replace(SMALL, bits=8, gated=False, activation="relu2")])
    for path in 2 * ["decode", "grouped", "torch"]:
        check_calls(model, draw, running(path), 2, 5)


@paths
def test_a_batch_in_chunks_copies_each_expert_once(path, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_CHUNK_TOKENS", 8)
    model = Model(SMALL, [4, 4], 4)
    model.check(running(path), 1, 17)
    assert (model.cache.hits, model.cache.misses) == (0, 4)


@paths
def test_a_call_counts_each_distinct_expert_once(path):
    layer = Layer(SMALL)
    cache, (x, weights, _) = ExpertCache([layer.experts] * 2, 5), layer.inputs(3)
    for index, ids, counts in [
        (0, [[3, 3], [0, 3], [-1, 4]], (0, 2)),
        (1, [[3, 3], [3, 3], [3, 3]], (0, 3)),  # another layer's
        (1, [[-1, 99], [-7, 2**40], [4, 4]], (0, 3)),
        (0, [[0, 1], [1, 0], [3, 1]], (2, 4)),
    ]:
        strided = torch.tensor(ids).T.contiguous().T
        y = running(path)(cache[index], x, weights, strided)
        assert_same_bits(y, running(path)(layer.experts, x, weights, strided))
        assert (cache.hits, cache.misses) == counts
    assert cache.recent_counts == (2, 4)


def test_clear_takes_up_changed_weights_and_mends_lost_state():
    model = Model(SMALL, [4, 4], 8, orders=[1, 0])
    model.check(running("torch"), 0, 20)
    addresses = [each.data_ptr() for each in model.cache.directory]
    model.layers[0].experts.down.scale.mul_(2)  # the cache's host copy too
    for tensor in model.cache.directory:
        tensor.view(torch.uint8).fill_(0x7F)
    model.cache.clear()
    assert model.cache.recent_counts == (0, 0)
    model.check(running("torch"), 0, 20)
    assert [each.data_ptr() for each in model.cache.directory] == addresses


def test_a_call_that_fails_leaves_the_cache_right():
    model = Model(SMALL, [4, 4, 4], 5)
    x, weights, ids = model.layers[1].inputs(9)
    with pytest.raises(ValueError, match="topk_weights"):
        fused_moe(x, model.cache[1], weights[1:], ids)
    with pytest.raises(AttributeError):
        fused_moe(x, model.cache[1], weights, ids, adapter=object())
    interrupted = mock.patch.object(torch.Tensor, "copy_", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        fused_moe(x, model.cache[2], weights, ids)
    for index in (2, 1, 0, 1):
        model.check(running("torch"), index, 9)


def test_a_cache_that_was_made_for_inference_works_outside_it():
    with torch.inference_mode():
        model = Model(SMALL, [4, 4], 4)
    model.cache.clear()
    model.check(running("torch"), 0, 1)


def test_no_cycle_keeps_the_pool():
    gc.disable()
    try:
        layer = ExpertCache([Layer(SMALL).experts], 4)[0]
        pool = weakref.ref(layer.down.codes)
        del layer
        assert pool() is None
    finally:
        gc.enable()


def test_it_is_a_sequence_of_layers_and_no_larger_than_they_are():
    cache = Model(SMALL, [4, 2, 3], 10**9).cache
    assert [each.num_experts for each in cache] == [4, 2, 3]
    assert (cache[-1].index, cache.capacity) == (2, 9)
    assert cache.pool.nbytes == sum(each.nbytes for each in cache.layers)


def test_what_cannot_work_is_refused_at_once():
    four, six = (Layer(replace(SMALL, experts=count)).experts for count in (4, 6))
    wider = replace(four, down=replace(four.down, scale=four.down.scale.float()))
    strided = replace(six, down=replace(six.down, codes=six.down.codes.repeat(2, 1)[::2]))
    for layers, capacity, error, message in [
        ([four, six], 5, ValueError, r"at least 6.*layers\[1\]; got 5"),
        ([four], -1, ValueError, "at least 4"),
        ([four], 4.0, TypeError, "capacity must be an integer"),
        ([], 4, ValueError, "at least one expert"),
        ([six] * 11_000, MAX_CAPACITY + 1, ValueError, "at most 65,536"),
        ([four, None], 4, TypeError, r"layers\[1\] must be a PackedExperts"),
        ([four, wider], 4, ValueError, "a cache of its own"),
        ([four, Layer(SMALL, bias=True).experts], 4, ValueError, "a cache of its own"),
        ([four, Layer(replace(SMALL, bits=8)).experts], 4, ValueError, "a cache of its own"),
        ([strided], 6, ValueError, "contiguous"),
        (ExpertCache([four], 4), 4, TypeError, "in a cache already"),
    ]:
        with pytest.raises(error, match=message):
            ExpertCache(layers, capacity)


@pytest.mark.interpreter
def test_the_check_at_load_finds_a_copy_that_does_not_arrive(monkeypatch):
    cache = Model(SMALL, [4, 4], 4).cache
    arguments = {"dtype": SMALL.dtype, "top_k": 1, "backend": "triton"}
    with monkeypatch.context() as patch:
        patch.setattr(fetch, "fetch", lambda *_: None)
        with pytest.raises(KernelCheckError, match="disagrees"):
            check_experts(cache[1], **arguments)
    cache.clear()
    assert check_experts(cache[1], **arguments)
