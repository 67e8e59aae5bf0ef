"""The grouped kernel's loop over K: load a step, dequantize it in registers, multiply."""

import triton
import triton.language as tl

from vllm_asym_moe.core.kernels import amd, hopper, operand
from vllm_asym_moe.core.kernels.dequantize import dequantize
from vllm_asym_moe.core.kernels.inputs import into_fp16
from vllm_asym_moe.core.kernels.unpack import QUADS, load4, zero_points


@triton.jit
def _load_zero_points(
    pointer: tl.tensor,
    group: tl.tensor,
    BITS: tl.constexpr,
    WGMMA: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tl.tensor:
    """[T] -> int32 [T, 4]"""
    if VARIANT == "hopper":
        # As bytes: without wgmma, Triton sizes a hand by the narrowest load, and these give eight.
        pointer = pointer.to(tl.pointer_type(tl.uint8))
        if WGMMA and BITS == 4:  # it loads nothing under four bytes ahead, so take two quads' twice
            twice = tl.reshape(load4(pointer, group >> 1), [group.shape[0] // 2, 2, 4])
            zero, _ = tl.split(tl.permute(twice.to(tl.int32), [0, 2, 1]))
        else:
            octet = (group * (BITS // 2))[:, None] + tl.arange(0, BITS // 2)[None, :]
            zero = tl.load(pointer + octet).to(tl.int32)
        return tl.reshape(tl.join(zero & 15, zero >> 4) if BITS == 4 else zero, [group.shape[0], 4])
    else:
        return zero_points(tl.load(pointer + group), BITS)


@triton.jit
def _locate(
    thread: tl.tensor,
    first_quad: tl.tensor,
    last_panel: tl.tensor,
    LANES: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each thread's panel, quad in it, and lane."""
    quad, lane = operand.quad_and_lane(thread, LANES, ADJACENT)
    panel = (first_quad + quad) // QUADS
    if last_panel is not None:  # spare threads read that one, so no load of weights needs a mask
        panel = tl.minimum(panel, last_panel)
    return panel, (first_quad + quad) % QUADS, lane


@triton.jit
def multiply(
    x_ptr: tl.tensor,
    x_start: tl.tensor,  # [TOKENS]: where each token's row starts, or negative in a spare place
    x_exponent: tl.tensor,  # [TOKENS] where x has yet to be scaled into fp16, else None
    codes_ptr: tl.tensor,  # at the program's first panel, as are the next three
    scale_ptr: tl.tensor,
    zero_ptr: tl.tensor,
    exponent_ptr: tl.tensor,  # None where the GEMM is in bf16
    first_quad: tl.tensor,  # of the program, counted from that panel
    last_panel: tl.tensor,  # of the matrix, counted likewise; None if no program reaches past it
    first_run: tl.tensor,
    last_run: tl.tensor,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    CODE_STRIDE: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    WARPS: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
    WGMMA: tl.constexpr,
    CACHE: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tl.tensor:
    """-> float32 [TOKENS, ROWS]"""
    RUNS: tl.constexpr = COLUMNS // DEPTH
    WORDS: tl.constexpr = DEPTH * BITS // 32  # in a run
    THREADS: tl.constexpr = ROWS // 4 * LANES
    DEALT: tl.constexpr = VARIANT == "hopper" and WGMMA  # x is stored in the operand's order
    BY_WARP: tl.constexpr = VARIANT == "hopper" and not WGMMA
    HAND: tl.constexpr = 2 if DEALT else 8
    # Packed weights reach wgmma through shared memory, whose banks eight in a row would crowd.
    ADJACENT: tl.constexpr = 4 if DEALT else 8 if BY_WARP else QUADS

    panel, quad, lane = _locate(tl.arange(0, THREADS), first_quad, last_panel, LANES, ADJACENT)
    first_group = panel * GROUP_STRIDE + quad
    if exponent_ptr is not None:
        row_exponent = load4(exponent_ptr, panel * QUADS + quad)

    load = tl.arange(0, WORDS * THREADS)  # (word, thread)
    panel, quad, load_lane = _locate(load % THREADS, first_quad, last_panel, LANES, ADJACENT)
    first_word = panel * CODE_STRIDE + load // THREADS * QUADS + quad

    x_column = tl.arange(0, LANES * DEPTH) if DEALT else operand.dealt_columns(LANES, DEPTH, HAND)
    x_offset = tl.maximum(x_start, 0)[None, :] + x_column[:, None]

    TOKENS: tl.constexpr = x_start.shape[0]
    total = tl.zeros([WARPS, 32, TOKENS] if BY_WARP else [ROWS, TOKENS], tl.float32)
    for step in range(first_run, last_run, LANES):
        run, load_run = step + lane, load_lane
        # Spare places read the first row, except where a mask costs no instruction.
        wanted = (x_start >= 0)[None, :] if VARIANT == "hopper" else True
        if RUNS % LANES:  # lanes past the end read the last run again, against inputs of zero
            run, load_run = tl.minimum(run, RUNS - 1), tl.minimum(load_lane, RUNS - 1 - step)
            wanted &= (step * DEPTH + x_column < COLUMNS)[:, None]
        x = tl.load(x_ptr + step * DEPTH + x_offset, wanted, 0.0)
        step_ptr = codes_ptr + step * (WORDS * QUADS * 4)
        word = load4(step_ptr, first_word + load_run * (WORDS * QUADS), CACHE)
        group = first_group + run // (GROUP_SIZE // DEPTH) * QUADS
        scale = load4(scale_ptr, group, CACHE if VARIANT == "hopper" else "")
        zero = _load_zero_points(zero_ptr, group, BITS, WGMMA, VARIANT)

        if x_exponent is not None:
            x = into_fp16(x, x_exponent[None, :])
            if VARIANT == "amd":  # else every warp converts all of x for itself
                x = amd.pin(x)
        scale = scale.to(x.dtype) if exponent_ptr is None else into_fp16(scale, row_exponent)
        weights = dequantize(word, zero, scale, BITS, VARIANT)
        weights = operand.as_operand(weights, WARPS, LANES, ADJACENT, HAND, VARIANT)
        total = operand.dot_by_warp(weights, x, total) if BY_WARP else tl.dot(weights, x, total)
        if WGMMA:
            total = hopper.finished(total)
    return operand.in_row_order(total, VARIANT)
