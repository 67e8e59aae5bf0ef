"""Replay recorded routing through the expert cache, and count the bytes that cross the link.

    python -m benchmarks.expert_cache [TRACE] [--preset NAME] [--held 0.25 0.5 0.75] [--time]

The default trace is the demo's granite, from `record_routing`. A .npy file holds one answer's
decode steps, [tokens, layers, top_k]. The cache starts empty, and prompts pass through it too.
"""

import argparse
from collections import OrderedDict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from vllm_asym_moe import ExpertCache, fused_moe, pack_experts
from vllm_asym_moe.core.layout import plan_experts
from vllm_asym_moe.core.weight import Grouping
from vllm_asym_moe.tools.bench.cases import PRESETS, random_inputs, random_projections

GRANITE = Path(__file__).with_name("granite_routing.npz")


def read_steps(file):
    """The ids of each forward pass, [tokens, layers, top_k]: a whole prompt's, or one token's."""
    arrays = np.load(file)
    for name, ids in [("answer", arrays)] if file.suffix == ".npy" else arrays.items():
        yield from torch.from_numpy(ids).int().split(len(ids) if "prompt" in name else 1)


def our_cache(shape, layers, capacity):
    """This and the next two give a function from a layer and its ids to the experts copied."""
    tiny = replace(shape, hidden=32, intermediate=32)  # their size changes no count
    experts = pack_experts(**random_projections(tiny, torch.Generator()))
    cache = ExpertCache([experts] * layers, capacity, "cpu")

    def call(layer, ids):
        before = cache.misses
        cache.fetch(layer, ids, None, on_triton=False)
        return cache.misses - before

    return call


def lru(capacity, pools):
    """One pool for all layers, or one for each."""
    held = [OrderedDict() for _ in range(pools)]

    def call(layer, ids):
        pool, used = held[layer % pools], [(layer, each) for each in ids.unique().tolist()]
        misses = sum(each not in pool for each in used)
        for each in used:
            pool[each] = pool.pop(each, None)
        while len(pool) > capacity // pools:
            pool.popitem(last=False)
        return misses

    return call


def vllms_offload(experts, layers, capacity):
    """At its best: only the first layers' experts are on the host, and a call reads each once."""
    on_host = layers - capacity / experts
    return lambda layer, ids: len(ids.unique()) * min(1, max(0, on_host - layer))


def replay(steps, call):
    """The experts copied in each step."""
    return np.array([sum(map(call, range(ids.shape[1]), ids.unbind(1))) for ids in steps])


def count(steps, shape, shares):
    layers, grouping = steps[0].shape[1], [Grouping(shape.element, shape.group_size)]
    sizes = shape.hidden, shape.intermediate, shape.gated
    megabytes = plan_experts(*sizes, grouping, grouping).nbytes() / 1e6
    reads = replay(steps, lambda _, ids: len(ids.unique())).sum()
    tokens = sum(len(ids) == 1 for ids in steps)
    print(f"{tokens:,} tokens, and {len(steps) - tokens} prompts whose copies count too\n")
    print("| Held | Misses | LRU | LRU for each layer | MB a token | vLLM's offload | Ratio |")
    print("|---" * 7 + "|")
    for share in shares:
        capacity = round(share * layers * shape.experts)
        calls = our_cache(shape, layers, capacity), lru(capacity, 1), lru(capacity, layers)
        ours, *lrus = (replay(steps, call).sum() for call in calls)
        theirs = replay(steps, vllms_offload(shape.experts, layers, capacity)).sum()
        cells = [f"{100 * share:g}%", *(f"{misses / reads:.1%}" for misses in (ours, *lrus))]
        cells += (f"{copies * megabytes / tokens:.1f}" for copies in (ours, theirs))
        print("|", " | ".join(cells), f"| {ours / theirs:.2f} |")


def time_one_layer(shape):
    """What a call pays when it misses nothing, and how fast it copies when it misses all."""
    from vllm_asym_moe.tools.bench.timing import seconds_per_call  # imports Triton

    random = torch.Generator("cuda" if torch.cuda.is_available() else "cpu")
    whole = pack_experts(**random_projections(shape, torch.Generator()))
    cache = ExpertCache([whole] * 2, shape.experts, random.device)
    x, *routing = random_inputs(shape, 1, random)
    resident, cached = (
        seconds_per_call([partial(fused_moe, x, each, *routing, activation=shape.activation)] * 8)
        for each in (cache[0].resident(), cache[0])
    )
    print(f"\nOne token, no miss: {1e6 * cached:.1f} µs a layer; resident {1e6 * resident:.1f}")

    every = torch.arange(shape.experts, device=random.device)[None]  # so each evicts the other
    seconds = seconds_per_call([partial(cache.fetch, layer, every, None, True) for layer in (0, 1)])
    source, target = cache.layers[0].gate_up.codes, cache.pool.gate_up.codes
    by_dma = source.nbytes / seconds_per_call([partial(target.copy_, source, non_blocking=True)])
    print(f"Copy: {whole.nbytes / seconds / 1e9:.1f} GB/s; by DMA {by_dma / 1e9:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path, nargs="?", default=GRANITE)
    parser.add_argument("--preset", choices=PRESETS, default="granite-3.1-1b-a400m")
    parser.add_argument("--held", type=float, nargs="+", default=[0.5], metavar="SHARE")
    parser.add_argument("--time", action="store_true", help="also time the kernels, on a GPU")
    options = parser.parse_args()
    steps, shape = list(read_steps(options.trace)), PRESETS[options.preset]
    if (most := max(int(ids.max()) for ids in steps)) >= shape.experts:
        parser.error(f"the trace names expert {most}, and --preset has {shape.experts} experts")
    if not all(1 / steps[0].shape[1] <= share < 1 for share in options.held):
        parser.error("--held takes shares from one layer's up to under 1")
    count(steps, shape, options.held)
    if options.time:
        time_one_layer(shape)


if __name__ == "__main__":
    main()
