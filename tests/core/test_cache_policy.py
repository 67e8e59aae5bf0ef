"""What the cache keeps: on granite's recorded routing, under long prompts, and in large batches."""

from itertools import islice

import pytest
import torch

from benchmarks.expert_cache import GRANITE, lru, read_steps, replay, vllms_offload
from vllm_asym_moe.core.directory import Directory, weight_of
from vllm_asym_moe.core.kernels.admit import admit
from vllm_asym_moe.core.kernels.routing import Routing

LAYERS, EXPERTS, TOP_K, HALF = 24, 32, 8, 384  # granite's


def empty_directory(capacity=HALF):
    directory = Directory.empty(LAYERS, EXPERTS, capacity, torch.device("cpu"))
    directory.clear()
    return directory


def misses_of(directory):
    def call(layer, ids):
        return len(directory.admit(layer, ids.flatten(), weight_of(ids.numel(), EXPERTS)))

    return call


def uniform(tokens, seed):
    noise = torch.rand(tokens, LAYERS, EXPERTS, generator=torch.Generator().manual_seed(seed))
    return noise.topk(TOP_K).indices


def test_half_of_granite_misses_less_than_lru_and_under_half_of_vllms_offload():
    steps = list(read_steps(GRANITE))
    misses = replay(steps, misses_of(empty_directory())).sum()
    assert misses <= 0.95 * min(replay(steps, lru(HALF, pools)).sum() for pools in (1, LAYERS))
    assert misses < 0.5 * replay(steps, vllms_offload(EXPERTS, LAYERS, HALF)).sum()


@pytest.mark.parametrize(("chunks", "tokens"), [(1, 200), (1, 2048), (32, 2048)])
def test_a_long_prompt_does_not_flush_what_decode_was_using(chunks, tokens):
    steps = list(islice(read_steps(GRANITE), 130))
    disturbed, quiet = (misses_of(directory := empty_directory()), misses_of(empty_directory()))
    for call in (disturbed, quiet):
        replay(steps[:100], call)
    held = set(directory.owners.tolist())

    copies = replay([uniform(tokens, 0)] * chunks, disturbed)
    # It borrows about one layer's frames, and so copies the absent half and little more.
    assert len(held - set(directory.owners.tolist())) <= 1.5 * EXPERTS
    assert copies.max() <= HALF + 1.5 * EXPERTS
    assert replay(steps[100:], disturbed).sum() <= replay(steps[100:], quiet).sum() + EXPERTS


def test_batches_that_use_nearly_every_expert_still_hit_as_often_as_is_held():
    """Each expert is needed again just after LRU has dropped it."""
    steps = [uniform(16, seed) for seed in range(24)]
    assert replay(steps, lru(HALF, 1))[4:].min() > 0.95 * 2 * HALF
    assert replay(steps, misses_of(empty_directory()))[4:].mean() < HALF + 1.5 * EXPERTS


@pytest.mark.interpreter
def test_the_kernel_chooses_the_same_frames():
    by_torch, by_kernel, mirror = empty_directory(100), empty_directory(100), torch.zeros(2).long()
    for ids in [*islice(read_steps(GRANITE), 6), uniform(100, 0)]:
        for layer in range(0, LAYERS, 3):
            routing = Routing(ids[:, layer].contiguous(), None, EXPERTS)
            weight = weight_of(routing.slots, EXPERTS)
            absent = by_torch.admit(layer, routing.ids.flatten(), weight)
            admit(by_kernel, mirror, layer, routing, weight)
            assert by_kernel.missed[: len(absent) + 1].tolist() == [*absent, -1]
            assert by_kernel.owners.equal(by_torch.owners)
    assert by_torch.counts[1] > 300
    torch.testing.assert_close(by_kernel.usage, by_torch.usage)
