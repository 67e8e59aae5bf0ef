"""Time and memory to load one MoE layer through vLLM, by its number of experts.

    python -m benchmarks.load

The layer has Qwen3-30B-A3B's expert shape, int4 g32, on the CPU. Its tensors come from memory, so
no disk is timed. Fails unless time grows linearly and temporary memory stays flat.
"""

import multiprocessing
import resource
import sys
import time

import psutil
import torch
import vllm

from benchmarks.allocator import return_freed_memory
from tests.plugin.checkpoints import Experts
from tests.plugin.platforms import pretend
from tests.plugin.ranks import Rank

COUNTS = (32, 64, 128, 320)
HIDDEN, INTERMEDIATE = 2048, 768
MIB = 2**20
MOST_TEMPORARY_MIB = 512


def load(count):
    """CPU seconds, MiB that the layer holds, and MiB by which the process's peak rose."""
    experts = Experts(1, HIDDEN, INTERMEDIATE)
    one = {name.removeprefix("0."): tensor for name, tensor in experts.tensors().items()}
    tensors = {f"{e}.{name}": tensor for e in range(count) for name, tensor in one.items()}
    experts.count = count
    with pretend("rocm"):
        small = Experts()
        Rank(small).load(small.tensors())  # imports what loading needs
        before, start = psutil.Process().memory_info().rss, time.process_time()
        rank = Rank(experts, params_dtype=torch.float16).load(tensors)
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    return seconds, sum(each.nbytes for each in rank.layer.parameters()) / MIB, peak / MIB


def main():
    torch.set_num_threads(1)
    return_freed_memory()
    print(f"vLLM {vllm.__version__}, torch {torch.__version__}, one thread\n")
    print("| Experts | CPU s | ms an expert | Held MiB | Peak MiB | Temporary MiB |")
    print("|---|---|---|---|---|---|")
    each_ms, temporary = [], []
    for count in COUNTS:
        with multiprocessing.get_context("fork").Pool(1) as pool:  # a peak of its own for each
            seconds, held, peak = pool.apply(load, [count])
        each_ms.append(1000 * seconds / count)
        temporary.append(peak - held)
        figures = f"{seconds:.1f} | {each_ms[-1]:.0f} | {held:.0f} | {peak:.0f} | {peak - held:.0f}"
        print(f"| {count} | {figures} |", flush=True)
    if each_ms[-1] > 1.5 * each_ms[0]:
        sys.exit("Load time grows faster than the number of experts.")
    if max(temporary) > min(MOST_TEMPORARY_MIB, 1.5 * temporary[0]):
        sys.exit("Temporary memory is not flat.")


if __name__ == "__main__":
    main()
