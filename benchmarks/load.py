"""Time and memory to load one MoE layer through vLLM, by its number of experts and its format.

    python -m benchmarks.load

The layer has Qwen3-30B-A3B's expert shape, int4 g32, on the CPU. Its tensors come from memory, so
no disk is timed. Fails unless time grows linearly, temporary memory stays flat, and each format
takes at most 1.5 times compressed-tensors' time and peak memory.
"""

import multiprocessing
import resource
import sys
import time
from typing import NamedTuple

import psutil
import torch
import vllm

from benchmarks.allocator import return_freed_memory
from tests.plugin.checkpoints import Experts
from tests.plugin.platforms import pretend
from tests.plugin.ranks import Rank
from tests.plugin.writers import WRITERS, fit

COUNTS = (32, 64, 128, 320)
HIDDEN, INTERMEDIATE = 2048, 768
MIB = 2**20
MOST_TEMPORARY_MIB = 512
MOST_RATIO = 1.5
PLAIN, RUNS = "compressed-tensors", 3
# The writer, its scheme, and whether the columns are reordered.
FORMATS = [
    *((name, {}, False) for name in ("AWQ", "GPTQModel", "AutoGPTQ", "AutoRound")),
    ("AutoRound as GPTQ", {"symmetric": True}, False),
    ("AutoRound as AWQ", {}, False),
    *(("GPTQModel", {"bits": bits}, False) for bits in (2, 3, 8)),
    *((name, {}, True) for name in (PLAIN, "GPTQModel")),
]


class Figures(NamedTuple):
    seconds: float  # of CPU time
    held: float  # MiB that the layer holds
    peak: float  # MiB by which the process's peak rose


def one_expert(name, scheme, reordered):
    experts = Experts(1, HIDDEN, INTERMEDIATE, **scheme, order=1 if reordered else None)
    fit(WRITERS[name], *experts.weights.values())
    tensors = experts.tensors(writer=WRITERS[name])
    return WRITERS[name].section(**scheme, reordered=reordered), sorted(tensors.items())


def load(count, section, one):
    tensors = {f"{e}{name.removeprefix('0')}": each for e in range(count) for name, each in one}
    experts = Experts(0, HIDDEN, INTERMEDIATE)
    experts.count = count
    with pretend("rocm"):
        small = Experts()
        Rank(small).load(small.tensors())  # imports what loading needs
        before, start = psutil.Process().memory_info().rss, time.process_time()
        rank = Rank(experts, section, params_dtype=torch.float16).load(tensors)
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    return Figures(seconds, sum(each.nbytes for each in rank.layer.parameters()) / MIB, peak / MIB)


def measured(count, stored):
    with multiprocessing.get_context("fork").Pool(1) as pool:  # a peak of its own for each
        return pool.apply(load, [count, *stored])


def by_count():
    print("| Experts | CPU s | ms an expert | Held MiB | Peak MiB | Temporary MiB |")
    print("|---|---|---|---|---|---|")
    each_ms, temporary, stored = [], [], one_expert(PLAIN, {}, False)
    for count in COUNTS:
        seconds, held, peak = measured(count, stored)
        each_ms.append(1000 * seconds / count)
        temporary.append(peak - held)
        figures = f"{seconds:.1f} | {each_ms[-1]:.0f} | {held:.0f} | {peak:.0f} | {peak - held:.0f}"
        print(f"| {count} | {figures} |", flush=True)
    if each_ms[-1] > 1.5 * each_ms[0]:
        yield "Load time grows faster than the number of experts."
    if max(temporary) > min(MOST_TEMPORARY_MIB, 1.5 * temporary[0]):
        yield "Temporary memory is not flat."


def by_format(count=128):
    """Each beside compressed-tensors in the same scheme and in order: the best of RUNS, in turns."""
    print(f"\n| {count} experts | CPU s | Peak MiB | Time, against {PLAIN} | Memory |")
    print("|---|---|---|---|---|")
    for name, scheme, reordered in FORMATS:
        pair = one_expert(name, scheme, reordered), one_expert(PLAIN, scheme, False)
        runs = [[measured(count, stored) for stored in pair] for _ in range(RUNS)]
        own, plain = map(min, zip(*runs, strict=True))
        ratios = own.seconds / plain.seconds, own.peak / plain.peak
        label = f"{name}, int{scheme.get('bits', 4)}{', reordered' * reordered}"
        figures = f"{own.seconds:.2f} | {own.peak:.0f} | {ratios[0]:.2f} | {ratios[1]:.2f}"
        print(f"| {label} | {figures} |", flush=True)
        if max(ratios) > MOST_RATIO:
            yield f"{label} takes over {MOST_RATIO} times as much as {PLAIN}."


def main():
    torch.set_num_threads(1)
    return_freed_memory()
    print(f"vLLM {vllm.__version__}, torch {torch.__version__}, one thread\n")
    if failures := [*by_count(), *by_format()]:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
