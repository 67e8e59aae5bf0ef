"""Times on the GPU. In Triton's interpreter the same calls run, and their times mean nothing."""

import time
from collections.abc import Callable, Sequence

import torch
import triton.testing

from vllm_asym_moe.core.arguments import interpreting

# Four times the largest cache on any card, the 256 MiB of an Instinct.
UNCACHED_BYTES = 2**30


def seconds_per_call(calls: Sequence[Callable[[], object]]) -> float:
    """The median over replays of a graph that makes all of `calls`, divided by their number."""

    def call_all() -> None:
        for call in calls:
            call()

    if interpreting():
        start = time.perf_counter()
        call_all()
        return (time.perf_counter() - start) / len(calls)
    torch.cuda.synchronize()  # Triton times on a stream of its own, which waits for no other
    milliseconds = triton.testing.do_bench_cudagraph(call_all, rep=10, return_mode="median")
    return milliseconds / 1e3 / len(calls)


def copy_bandwidth(device: torch.device) -> float:
    """Bytes a second that a large copy reads and writes, by the faster of two ways to copy."""
    source = torch.ones(2**10 if interpreting() else UNCACHED_BYTES // 4, device=device)
    target = torch.empty_like(source)
    # The driver's own copy may use a copy engine, which is slower than a kernel.
    ways = (lambda: target.copy_(source), lambda: torch.neg(source, out=target))
    return 2 * source.nbytes / min(seconds_per_call([way]) for way in ways)
