"""The grouped kernel's loop over K: load a step, dequantize it in registers, multiply."""

import triton
import triton.language as tl

from vllm_asym_moe.core.kernels import amd, hopper, operand
from vllm_asym_moe.core.kernels.dequantize import dequantize
from vllm_asym_moe.core.kernels.inputs import into_fp16
from vllm_asym_moe.core.kernels.unpack import QUADS, load4, zero_points


@triton.jit
def _load_zero_points(
    pointer: tl.tensor, group: tl.tensor, BITS: tl.constexpr, VARIANT: tl.constexpr
) -> tl.tensor:
    """[T] -> int32 [T, 4]"""
    if VARIANT == "hopper":
        # Four at a time, or they are not loaded ahead; as bytes, so that a hand is eight columns.
        if BITS == 4:
            group = tl.split(tl.reshape(group, [group.shape[0] // 2, 2]))[0] >> 1
        zero = load4(pointer.to(tl.pointer_type(tl.uint8)), group).to(tl.int32)
        if BITS == 4:
            zero = tl.reshape(tl.join(zero & 15, zero >> 4), [group.shape[0] * 2, 4])
        return zero
    else:
        return zero_points(tl.load(pointer + group), BITS)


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
    last_panel: tl.tensor,  # of the matrix, counted likewise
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
    DEALT: tl.constexpr,
    ADJACENT: tl.constexpr,
    WGMMA: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tl.tensor:
    """-> float32 [TOKENS, ROWS]"""
    RUNS: tl.constexpr = COLUMNS // DEPTH
    WORDS: tl.constexpr = DEPTH * BITS // 32  # in a run
    THREADS: tl.constexpr = ROWS // 4 * LANES
    HAND: tl.constexpr = 2 if DEALT else 8

    # Spare threads read the last panel, so no load of weights needs a mask.
    quad, lane = operand.quad_and_lane(tl.arange(0, THREADS), LANES, ADJACENT)
    quad += first_quad
    panel = tl.minimum(quad // QUADS, last_panel)
    first_group = panel * GROUP_STRIDE + quad % QUADS
    if exponent_ptr is not None:
        row_exponent = load4(exponent_ptr, panel * QUADS + quad % QUADS)

    load = tl.arange(0, WORDS * THREADS)  # (word, thread)
    load_quad, load_lane = operand.quad_and_lane(load % THREADS, LANES, ADJACENT)
    load_quad += first_quad
    load_panel = tl.minimum(load_quad // QUADS, last_panel)
    first_word = load_panel * CODE_STRIDE + load // THREADS * QUADS + load_quad % QUADS

    x_column = tl.arange(0, LANES * DEPTH) if DEALT else operand.dealt_columns(LANES, DEPTH, HAND)
    x_offset = tl.maximum(x_start, 0)[None, :] + x_column[:, None]

    total = tl.zeros([ROWS, x_start.shape[0]], tl.float32)
    for step in range(first_run, last_run, LANES):
        run, load_run = step + lane, step + load_lane
        # Spare places read the first row, except where a mask costs no instruction.
        wanted = (x_start >= 0)[None, :] if VARIANT == "hopper" else True
        if RUNS % LANES:  # lanes past the end read the last run again, against inputs of zero
            run, load_run = tl.minimum(run, RUNS - 1), tl.minimum(load_run, RUNS - 1)
            wanted &= (step * DEPTH + x_column < COLUMNS)[:, None]
        x = tl.load(x_ptr + step * DEPTH + x_offset, wanted, 0.0)
        word = load4(codes_ptr, first_word + load_run * (WORDS * QUADS))
        group = first_group + run // (GROUP_SIZE // DEPTH) * QUADS
        scale = load4(scale_ptr, group)
        zero = _load_zero_points(zero_ptr, group, BITS, VARIANT)

        if x_exponent is not None:
            x = into_fp16(x, x_exponent[None, :])
            if VARIANT == "amd":  # else every warp converts all of x for itself
                x = amd.pin(x)
        scale = scale.to(x.dtype) if exponent_ptr is None else into_fp16(scale, row_exponent)
        weights = dequantize(word, zero, scale, BITS, VARIANT)
        total = tl.dot(operand.as_operand(weights, WARPS, LANES, ADJACENT, HAND, VARIANT), x, total)
        if WGMMA:
            total = hopper.finished(total)
    return operand.in_row_order(total, VARIANT)
