"""The grouped kernel's loop over K: load a step, dequantize it in registers, multiply."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from vllm_asym_moe.core.kernels import amd, decoder, integers, operand, scales
from vllm_asym_moe.core.kernels.states import into_fp16
from vllm_asym_moe.core.kernels.unpack import PANEL_ROWS, QUADS, group_of, load4


class Stripe(NamedTuple):
    """One program's share of an expert's matrix: BLOCK_N rows, and one split of K."""

    first_row: Any
    codes: Any  # at the stripe's first panel, as are the next two
    scale: Any
    zero: Any  # or None
    expert_start: Any  # in what has a value for each row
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
def _for_each_word(values: tl.tensor, WORDS: tl.constexpr, THREADS: tl.constexpr) -> tl.tensor:
    """[(group, thread), 4] -> [(word, thread), 4]"""
    GROUPS: tl.constexpr = values.shape[0] // THREADS
    if GROUPS == 1:
        values = tl.broadcast_to(values[None], [WORDS, THREADS, 4])
    else:
        values = tl.reshape(values, [GROUPS, 1, THREADS, 4])
        values = tl.broadcast_to(values, [GROUPS, WORDS // GROUPS, THREADS, 4])
    return tl.reshape(values, [WORDS * THREADS, 4])


@triton.jit
def multiply(
    x_ptr: tl.tensor,
    x_start: tl.tensor,  # [M]: where each row starts, or negative where the block has no slot
    x_exponent: tl.tensor,  # [M] where x has yet to be scaled into fp16, else None
    exponent_ptr: tl.tensor,  # Weights'
    stripe: Stripe,
    MATRIX: tl.constexpr,
    ELEMENT: tl.constexpr,
    TILE: tl.constexpr,
    OPERAND: tl.constexpr,
    TARGET: tl.constexpr,
) -> tl.tensor:
    """-> float32 [M, BLOCK_N]"""
    K_PER_THREAD: tl.constexpr = TILE.K_PER_THREAD
    RUNS: tl.constexpr = MATRIX.K // K_PER_THREAD
    WORDS: tl.constexpr = K_PER_THREAD * ELEMENT.bits // 32  # in a run
    GROUPS: tl.constexpr = max(1, K_PER_THREAD // MATRIX.group_size)  # that it touches
    THREADS: tl.constexpr = TILE.BLOCK_N // 4 * TILE.k_lanes
    CACHE: tl.constexpr = TILE.cache

    first_panel = stripe.first_row // PANEL_ROWS
    if exponent_ptr is not None:
        exponent_ptr = exponent_ptr + stripe.expert_start + first_panel * PANEL_ROWS
    first_quad = stripe.first_row % PANEL_ROWS // 4 if TILE.BLOCK_N < PANEL_ROWS else 0
    last_panel = MATRIX.panels - 1 - first_panel if MATRIX.N % TILE.BLOCK_N else None

    # For each row of its quad, a thread loads GROUPS scales and zero points, and WORDS words.
    load = tl.arange(0, GROUPS * THREADS)  # (group, thread)
    thread = load % THREADS if GROUPS > 1 else load
    panel, quad, lane = _locate(thread, first_quad, last_panel, TILE, OPERAND)
    first_group = panel * MATRIX.group_panel_stride + quad
    if GROUPS > 1:
        first_group += load // THREADS * QUADS
    row_exponent = None if exponent_ptr is None else load4(exponent_ptr, panel * QUADS + quad)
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
        group = first_group + group_of(run, K_PER_THREAD, MATRIX) * QUADS
        scale = load4(stripe.scale, group, CACHE if TARGET.streams_scales else "")
        zero = None
        if ELEMENT.has_zero:
            zero = integers.load_zero_points(stripe.zero, group, ELEMENT.bits, OPERAND)
        if TILE.fence:
            amd.fence()

        if x_exponent is not None:
            x = into_fp16(x, x_exponent[None, :])
        # Else Triton moves x into shared memory first: before the fence, or before it is converted,
        # which every warp then does to all of it.
        if TILE.fence or (TARGET.schedules and x_exponent is not None):
            x = amd.pin(x)
        scale = scales.in_16_bits(scale, row_exponent, x.dtype, ELEMENT)
        zeros = _for_each_word(zero, WORDS, THREADS) if ELEMENT.has_zero else None
        scale = _for_each_word(scale, WORDS, THREADS)
        weights = decoder.operand(word, zeros, scale, TILE.flushes, ELEMENT, TARGET)
        # Else RDNA3 exchanges the words before the fence, and decodes each twice.
        if TILE.pin_weights:
            weights = amd.pin(weights)
        total = operand.dot(weights, x, total, TILE, OPERAND)
    return operand.in_row_order(total, TILE, OPERAND)
