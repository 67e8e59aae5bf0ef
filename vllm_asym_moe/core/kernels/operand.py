"""How a matrix instruction spreads operand A over threads, on AMD and on Hopper.

LANES threads share a quad of rows, and at each step each takes a run of DEPTH columns. The
instruction wants other rows and columns in that thread's registers. But a GEMM does not care in
which order it sums columns or produces rows, so the registers are only relabelled: the inputs are
read in the matching order, and the result is relabelled back. A wrong guess here costs only time.
"""

import triton
import triton.language as tl

from vllm_asym_moe.core.kernels.unpack import QUADS


@triton.jit
def quad_and_lane(
    thread: tl.tensor, LANES: tl.constexpr, ADJACENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """As threads load them: ADJACENT threads in a row take quads that are adjacent in memory."""
    quad = thread // (LANES * ADJACENT) * ADJACENT + thread % ADJACENT
    return quad, thread // ADJACENT % LANES


@triton.jit
def as_operand(
    weights: tl.tensor,  # [(word, thread), row of quad, column of word]
    WARPS: tl.constexpr,
    LANES: tl.constexpr,
    ADJACENT: tl.constexpr,
    HAND: tl.constexpr,  # consecutive columns that the instruction deals to a lane
    VARIANT: tl.constexpr,
) -> tl.tensor:
    """-> [rows, (hand, lane, column of hand)]"""
    WORD: tl.constexpr = weights.shape[2]
    THREADS: tl.constexpr = WARPS * LANES * (8 if VARIANT == "hopper" else QUADS)
    WORDS: tl.constexpr = weights.shape[0] // THREADS
    if VARIANT == "hopper":  # rows: (pair of quad, warp, row of pair, quad)
        weights = tl.reshape(weights, [WORDS, WARPS, 8 // ADJACENT, LANES, ADJACENT, 2, 2, WORD])
        weights = tl.permute(weights, [5, 1, 6, 2, 4, 3, 0, 7])
    else:  # rows: (row of quad, warp, quad)
        weights = tl.reshape(weights, [WORDS, WARPS, LANES, QUADS, 4, WORD])
        weights = tl.permute(weights, [4, 1, 3, 2, 0, 5])
    weights = tl.reshape(weights, [THREADS // LANES * 4, LANES, WORDS * WORD // HAND, HAND])
    weights = tl.permute(weights, [0, 2, 1, 3])
    return tl.reshape(weights, [THREADS // LANES * 4, LANES * WORDS * WORD])


@triton.jit
def dot_by_warp(weights: tl.tensor, x: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`tl.dot` as a batch with each warp's rows, for which no release of Triton takes wgmma."""
    WARPS: tl.constexpr = total.shape[0]
    weights = tl.permute(tl.reshape(weights, [2, WARPS, 16, x.shape[0]]), [1, 0, 2, 3])
    x = tl.broadcast_to(x[None], [WARPS, x.shape[0], x.shape[1]])
    return tl.dot(tl.reshape(weights, [WARPS, 32, x.shape[1]]), x, total)


@triton.jit
def in_row_order(total: tl.tensor, VARIANT: tl.constexpr) -> tl.tensor:
    """[the operand's rows, tokens] -> [tokens, rows]"""
    TOKENS: tl.constexpr = total.shape[len(total.shape) - 1]
    ROWS: tl.constexpr = total.numel // TOKENS
    if len(total.shape) == 3:  # from dot_by_warp
        total = tl.permute(tl.reshape(total, [ROWS // 32, 4, 8, TOKENS]), [3, 0, 2, 1])
    elif VARIANT == "hopper":
        total = tl.permute(tl.reshape(total, [2, ROWS // 32, 2, 8, TOKENS]), [4, 1, 3, 0, 2])
    else:
        total = tl.permute(tl.reshape(total, [4, ROWS // 4, TOKENS]), [2, 1, 0])
    return tl.reshape(total, [TOKENS, ROWS])


@triton.jit
def dealt_columns(LANES: tl.constexpr, DEPTH: tl.constexpr, HAND: tl.constexpr) -> tl.tensor:
    """[LANES * DEPTH]: the input's column for each of the operand's, in one step."""
    k = tl.arange(0, LANES * DEPTH)
    return k // HAND % LANES * DEPTH + k // (HAND * LANES) * HAND + k % HAND


@triton.jit
def dealt_place(column: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """Where a row that is stored in the operand's order holds `column`. DEPTH 0: in its place.

    wgmma deals two columns at a time, and gathering pairs inside the GEMM would be slow.
    """
    if DEPTH:
        step = column // (4 * DEPTH) * (4 * DEPTH)
        column = step + column % DEPTH // 2 * 8 + column // DEPTH % 4 * 2 + column % 2
        column = tl.max_contiguous(tl.multiple_of(column, 2), 2)
    return column
