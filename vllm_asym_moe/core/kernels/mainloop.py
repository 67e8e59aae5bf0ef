"""The grouped kernel's loop over K: load a step, dequantize it in registers, multiply."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from vllm_asym_moe.core.kernels import amd, operand
from vllm_asym_moe.core.kernels.pairs import dequantize
from vllm_asym_moe.core.kernels.states import into_fp16
from vllm_asym_moe.core.kernels.unpack import PANEL_ROWS, QUADS, load4


class Stripe(NamedTuple):
    """One program's share of an expert's matrix: BLOCK_N rows, and one split of K."""

    first_row: Any
    codes: Any  # at the stripe's first panel, as are the next two
    scale: Any
    zero: Any
    expert_start: Any  # in the biases and exponents
    first_run: Any
    last_run: Any


@triton.jit
def _locate(
    thread: tl.tensor,
    first_quad: tl.tensor,
    last_panel: tl.tensor,  # None if no stripe reaches past it
    TILE: tl.constexpr,
    OPERAND: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each thread's panel, counted from the stripe's first, its quad in that, and its lane."""
    quad, lane = operand.quad_and_lane(thread, TILE, OPERAND)
    panel = (first_quad + quad) // QUADS
    if last_panel is not None:  # spare threads read that one, so no load of weights needs a mask
        panel = tl.minimum(panel, last_panel)
    return panel, (first_quad + quad) % QUADS, lane


@triton.jit
def multiply(
    x_ptr: tl.tensor,
    x_start: tl.tensor,  # [M]: where each row starts, or negative where the block has no slot
    x_exponent: tl.tensor,  # [M] where x has yet to be scaled into fp16, else None
    exponent_ptr: tl.tensor,  # Weights'
    stripe: Stripe,
    MATRIX: tl.constexpr,
    TILE: tl.constexpr,
    OPERAND: tl.constexpr,
    TARGET: tl.constexpr,
) -> tl.tensor:
    """-> float32 [M, BLOCK_N]"""
    K_PER_THREAD: tl.constexpr = TILE.K_PER_THREAD
    RUNS: tl.constexpr = MATRIX.K // K_PER_THREAD
    WORDS: tl.constexpr = K_PER_THREAD * MATRIX.bits // 32  # in a run
    THREADS: tl.constexpr = TILE.BLOCK_N // 4 * TILE.k_lanes
    CACHE: tl.constexpr = TILE.cache

    first_panel = stripe.first_row // PANEL_ROWS
    if exponent_ptr is not None:
        exponent_ptr = exponent_ptr + stripe.expert_start + first_panel * PANEL_ROWS
    first_quad = stripe.first_row % PANEL_ROWS // 4 if TILE.BLOCK_N < PANEL_ROWS else 0
    last_panel = MATRIX.panels - 1 - first_panel if MATRIX.N % TILE.BLOCK_N else None

    # A thread loads one scale and zero point for each row of its quad, and WORDS words of codes.
    panel, quad, lane = _locate(tl.arange(0, THREADS), first_quad, last_panel, TILE, OPERAND)
    first_group = panel * MATRIX.group_panel_stride + quad
    if exponent_ptr is not None:
        row_exponent = load4(exponent_ptr, panel * QUADS + quad)
    load = tl.arange(0, WORDS * THREADS)  # (word, thread)
    panel, quad, word_lane = _locate(load % THREADS, first_quad, last_panel, TILE, OPERAND)
    first_word = panel * MATRIX.code_panel_stride + load // THREADS * QUADS + quad

    x_column = operand.input_columns(TILE, OPERAND)
    x_offset = tl.maximum(x_start, 0)[None, :] + x_column[:, None]

    total = operand.accumulator(x_start.shape[0], TILE, OPERAND)
    for step in range(stripe.first_run, stripe.last_run, TILE.k_lanes):
        run, word_run = step + lane, word_lane
        # Where a mask costs instructions, the block's spare rows read row 0 instead.
        wanted = (x_start >= 0)[None, :] if TARGET.free_masks else True
        if RUNS % TILE.k_lanes:  # lanes past the end read the last run again, against zeros
            run, word_run = tl.minimum(run, RUNS - 1), tl.minimum(word_lane, RUNS - 1 - step)
            wanted &= (step * K_PER_THREAD + x_column < MATRIX.K)[:, None]
        x = tl.load(x_ptr + step * K_PER_THREAD + x_offset, wanted, 0.0)
        step_ptr = stripe.codes + step * (WORDS * QUADS * 4)
        word = load4(step_ptr, first_word + word_run * (WORDS * QUADS), CACHE)
        group = first_group + run // (MATRIX.group_size // K_PER_THREAD) * QUADS
        scale = load4(stripe.scale, group, CACHE if TARGET.streams_scales else "")
        zero = operand.load_zero_points(stripe.zero, group, MATRIX.bits, OPERAND)
        if TILE.fence:
            amd.fence()

        if x_exponent is not None:
            x = into_fp16(x, x_exponent[None, :])
        # Else Triton moves x into shared memory first: before the fence, or before it is converted,
        # which every warp then does to all of it.
        if TILE.fence or (TARGET.schedules and x_exponent is not None):
            x = amd.pin(x)
        scale = scale.to(x.dtype) if exponent_ptr is None else into_fp16(scale, row_exponent)
        weights = dequantize(word, zero, scale, MATRIX.bits, TARGET)
        total = operand.dot(weights, x, total, TILE, OPERAND)
    return operand.in_row_order(total, TILE, OPERAND)
