"""Copy the experts that a call lacks from host memory into their frames of the cache's pool.

A DMA would need the host to know them first. A kernel's loads fill the link as well, if enough of
them are in flight: so a whole expert is.
"""

from functools import cache
from itertools import accumulate

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.kernels.target import FUSED

_BLOCK = 4096  # words


@triton.jit
def fetch_kernel(
    sources: tl.tuple,  # an expert's tensors, each int32 [experts, WORDS[i]], in host memory
    targets: tl.tuple,  # each int32 [capacity, WORDS[i]]
    missed_ptr: tl.tensor,  # experts, then -1
    frames_ptr: tl.tensor,  # [experts]
    WORDS: tl.constexpr,
    STARTS: tl.constexpr,  # each tensor's first program, and then their count
    BLOCK: tl.constexpr,
) -> None:
    """A program for each BLOCK words of an expert, which it copies for every missed one."""
    program, turn, expert = tl.program_id(0), 0, tl.load(missed_ptr)
    while expert >= 0:
        frame = tl.load(frames_ptr + expert)
        for i in tl.static_range(len(sources)):
            if program >= STARTS[i] and program < STARTS[i + 1]:
                word = (program - STARTS[i]) * BLOCK + tl.arange(0, BLOCK)
                inside = word < WORDS[i]
                words = tl.load(sources[i] + expert.to(tl.int64) * WORDS[i] + word, inside)
                tl.store(targets[i] + frame.to(tl.int64) * WORDS[i] + word, words, inside)
        turn += 1
        expert = tl.load(missed_ptr + turn)


def fetch(
    sources: tuple[torch.Tensor, ...],
    targets: tuple[torch.Tensor, ...],
    missed: torch.Tensor,
    frames: torch.Tensor,
) -> None:
    words = tuple(each.shape[1] for each in targets)
    starts = _starts(words)
    constants = {"WORDS": words, "STARTS": starts, "BLOCK": _BLOCK}
    fetch_kernel[(starts[-1],)](sources, targets, missed, frames, **constants, num_warps=8, **FUSED)


@cache
def _starts(words: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(accumulate((ceil_div(count, _BLOCK) for count in words), initial=0))
