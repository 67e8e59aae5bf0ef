"""Loaded weights as a matrix instruction's operand A, without moving them between threads.

`k_lanes` threads share a quad of rows, and at each step each takes a run of K_PER_THREAD columns.
The instruction expects other rows and columns in that thread's registers. But a GEMM does not care
in which order it sums columns or produces rows, so the registers are only relabelled: the inputs
are read in the matching order, and the result is relabelled back. A wrong guess costs only time.

OPERAND is a `tiling.geometry.Operand`, and TILE a `grouped.GroupedConstants`.
"""

import triton
import triton.language as tl

from vllm_asym_moe.core.kernels import hopper


@triton.jit
def quad_and_lane(
    thread: tl.tensor, TILE: tl.constexpr, OPERAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Which of the stripe's quads a thread loads, and which of a step's runs."""
    ADJACENT: tl.constexpr = OPERAND.adjacent
    quad = thread // (TILE.k_lanes * ADJACENT) * ADJACENT + thread % ADJACENT
    return quad, thread // ADJACENT % TILE.k_lanes


@triton.jit
def input_columns(TILE: tl.constexpr, OPERAND: tl.constexpr) -> tl.tensor:
    """[BLOCK_K]: where a row of inputs holds what each column of the operand multiplies."""
    K_WIDTH: tl.constexpr = OPERAND.k_width
    k = tl.arange(0, TILE.BLOCK_K)
    if OPERAND.name == "wgmma":  # the row is `swizzled`
        return k
    else:
        LANES: tl.constexpr = TILE.k_lanes // TILE.k_warps
        run, piece = k // K_WIDTH % LANES, k // (K_WIDTH * LANES)
        if TILE.k_warps > 1:  # each warp has LANES runs of its own
            run += k // (LANES * TILE.K_PER_THREAD) * LANES
            piece %= TILE.K_PER_THREAD // K_WIDTH
        return run * TILE.K_PER_THREAD + piece * K_WIDTH + k % K_WIDTH


@triton.jit
def swizzled(column: tl.tensor, K_PER_THREAD: tl.constexpr) -> tl.tensor:
    """Where a row that is stored in wgmma's order holds `column`. With 0, it is not swizzled.

    wgmma's `k_width` is 2, and gathering pairs inside the GEMM would be slow.
    """
    if K_PER_THREAD:
        step = column // (4 * K_PER_THREAD) * (4 * K_PER_THREAD)
        column = step + column % K_PER_THREAD // 2 * 8 + column // K_PER_THREAD % 4 * 2 + column % 2
        column = tl.max_contiguous(tl.multiple_of(column, 2), 2)
    return column


@triton.jit
def _relabelled(weights: tl.tensor, TILE: tl.constexpr, OPERAND: tl.constexpr) -> tl.tensor:
    """[(word, thread), row of quad, column of word] -> the operand, [BLOCK_N, BLOCK_K].

    Where the warps split K, their operands are stacked: [k_warps * BLOCK_N, BLOCK_K / k_warps].
    """
    WORD: tl.constexpr = weights.shape[2]
    WORDS: tl.constexpr = TILE.K_PER_THREAD // WORD
    LANES: tl.constexpr = TILE.k_lanes // TILE.k_warps
    ADJACENT: tl.constexpr = OPERAND.adjacent
    K_WIDTH: tl.constexpr = OPERAND.k_width
    if TILE.k_warps > 1:  # rows: (warp, row of quad, quad)
        weights = tl.reshape(weights, [WORDS, TILE.k_warps, LANES, ADJACENT, 4, WORD])
        weights = tl.permute(weights, [1, 4, 3, 2, 0, 5])
    elif OPERAND.name == "wmma":  # rows: (row of quad, warp, quad)
        weights = tl.reshape(weights, [WORDS, TILE.n_warps, LANES, ADJACENT, 4, WORD])
        weights = tl.permute(weights, [4, 1, 3, 2, 0, 5])
    else:  # rows: (pair of quad, warp, row of pair, quad)
        weights = tl.reshape(
            weights, [WORDS, TILE.n_warps, 8 // ADJACENT, LANES, ADJACENT, 2, 2, WORD]
        )
        weights = tl.permute(weights, [5, 1, 6, 2, 4, 3, 0, 7])
    # Columns: the lanes take turns, K_WIDTH at a time.
    ROWS: tl.constexpr = TILE.k_warps * TILE.BLOCK_N
    weights = tl.reshape(weights, [ROWS, LANES, TILE.K_PER_THREAD // K_WIDTH, K_WIDTH])
    return tl.reshape(tl.permute(weights, [0, 2, 1, 3]), [ROWS, LANES * TILE.K_PER_THREAD])


@triton.jit
def accumulator(M: tl.constexpr, TILE: tl.constexpr, OPERAND: tl.constexpr) -> tl.tensor:
    if OPERAND.name == "mma":
        return tl.full([TILE.n_warps, 32, M], 0, tl.float32)
    elif TILE.k_warps > 1:
        return tl.full([TILE.k_warps, TILE.BLOCK_N, M], 0, tl.float32)
    else:
        return tl.full([TILE.BLOCK_N, M], 0, tl.float32)


@triton.jit
def dot(
    weights: tl.tensor,  # as loaded: [(word, thread), row of quad, column of word]
    x: tl.tensor,  # [BLOCK_K, M], from `input_columns`
    total: tl.tensor,  # from `accumulator`
    TILE: tl.constexpr,
    OPERAND: tl.constexpr,
) -> tl.tensor:
    weights = _relabelled(weights, TILE, OPERAND)
    if OPERAND.name == "mma":
        # A batch with each warp's rows, for which no release of Triton takes wgmma.
        weights = tl.permute(tl.reshape(weights, [2, TILE.n_warps, 16, TILE.BLOCK_K]), [1, 0, 2, 3])
        x = tl.broadcast_to(x[None], [TILE.n_warps, TILE.BLOCK_K, x.shape[1]])
        weights = tl.reshape(weights, [TILE.n_warps, 32, TILE.BLOCK_K])
    elif TILE.k_warps > 1:  # a batch with each warp's columns
        weights = tl.reshape(weights, [TILE.k_warps, TILE.BLOCK_N, weights.shape[1]])
        x = tl.reshape(x, [TILE.k_warps, weights.shape[2], x.shape[1]])
    total = tl.dot(weights, x, total)
    if TILE.wgmma:
        total = hopper.finished(total)
    return total


@triton.jit
def in_row_order(total: tl.tensor, TILE: tl.constexpr, OPERAND: tl.constexpr) -> tl.tensor:
    """The accumulator -> [M, BLOCK_N]"""
    M: tl.constexpr = total.shape[-1]
    if TILE.k_warps > 1:
        total = tl.sum(total, 0)
    if OPERAND.name == "mma":
        total = tl.permute(tl.reshape(total, [TILE.n_warps, 4, 8, M]), [3, 0, 2, 1])
    elif OPERAND.name == "wgmma":
        total = tl.permute(tl.reshape(total, [2, TILE.n_warps, 2, 8, M]), [4, 1, 3, 0, 2])
    else:
        total = tl.permute(tl.reshape(total, [4, TILE.BLOCK_N // 4, M]), [2, 1, 0])
    return tl.reshape(total, [M, TILE.BLOCK_N])
