"""The decoder of integer codes, whose value is `code - zero`.

A word has its even columns in its low half and its odd ones in its high half.
"""

import triton
import triton.language as tl

from vllm_asym_moe.core.kernels import amd, hopper
from vllm_asym_moe.core.kernels.unpack import half_of, halves, load4, low_half


@triton.jit
def zero_points(word: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """[T] -> int32 [T, 4]. The low bits of a word hold the zero points of a quad."""
    word = word.to(tl.int32)
    rows = tl.join(tl.join(word, word >> (2 * BITS)), tl.join(word >> BITS, word >> (3 * BITS)))
    return tl.reshape(rows, [word.shape[0], 4]) & (2**BITS - 1)


@triton.jit
def load_zero_points(
    pointer: tl.tensor, group: tl.tensor, BITS: tl.constexpr, OPERAND: tl.constexpr
) -> tl.tensor:
    """For the grouped kernel: [threads] -> int32 [threads, 4]"""
    if OPERAND.name == "wmma":
        return zero_points(tl.load(pointer + group), BITS)
    else:
        # For mma, Triton derives `kWidth` from the narrowest load; bytes give 8.
        pointer = pointer.to(tl.pointer_type(tl.uint8))
        if OPERAND.name == "wgmma" and BITS == 4:
            # Triton prefetches only loads of 4 bytes or more, so load two quads' and keep one.
            twice = tl.reshape(load4(pointer, group >> 1), [group.shape[0] // 2, 2, 4])
            zero, _ = tl.split(tl.permute(twice.to(tl.int32), [0, 2, 1]))
        else:
            octet = (group * (BITS // 2))[:, None] + tl.arange(0, BITS // 2)[None, :]
            zero = tl.load(pointer + octet).to(tl.int32)
        return tl.reshape(tl.join(zero & 15, zero >> 4) if BITS == 4 else zero, [group.shape[0], 4])


@triton.jit
def _difference(code: tl.tensor, zero: tl.tensor, TARGET: tl.constexpr) -> tl.tensor:
    """code - zero in float32. OR-ed into the mantissa of 2**23, an integer needs no conversion."""
    zero = (zero | 0x4B000000).to(tl.float32, bitcast=True)
    if TARGET.converts_bytes:
        return code.to(tl.float32) - (zero - 8388608.0)
    else:
        return (code | 0x4B000000).to(tl.float32, bitcast=True) - zero


@triton.jit
def value(
    word: tl.tensor, zero: tl.tensor, COLUMN: tl.constexpr, BITS: tl.constexpr, TARGET: tl.constexpr
) -> tl.tensor:
    code = (word >> (COLUMN // 2 * BITS + COLUMN % 2 * 16)) & (2**BITS - 1)
    return _difference(code, zero, TARGET)


@triton.jit
def _float_pair(
    word: tl.tensor, PAIR: tl.constexpr, BITS: tl.constexpr, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Two codes as the 16-bit floats bias + code, and that bias.

    Each code moves to the top of the mantissa of 2**BITS. The usual bias of 1024 saves a shift, but
    cancels badly when a large input meets a weight that equals its zero point.
    """
    MANTISSA: tl.constexpr = 7 if dtype == tl.bfloat16 else 10
    if BITS > MANTISSA:  # no room for a bias, but bf16 holds any byte exactly
        low, high = (word >> (8 * PAIR)) & 0xFF, (word >> (8 * PAIR + 16)) & 0xFF
        return amd.truncate2(low.to(tl.float32), high.to(tl.float32)), 0
    else:
        SHIFT: tl.constexpr = MANTISSA - BITS - BITS * PAIR
        MASK: tl.constexpr = (2**BITS - 1) << (MANTISSA - BITS)
        BIAS: tl.constexpr = ((127 if dtype == tl.bfloat16 else 15) + BITS) << MANTISSA
        moved = word << SHIFT if SHIFT > 0 else word >> -SHIFT
        return moved & (MASK * 0x10001) | (BIAS * 0x10001), 2**BITS


@triton.jit
def run_by_dot2(words: tl.tuple, x: tl.tuple, zero: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """sum((code - zero) * x) as sum((bias + code) * x) - (bias + zero) * sum(x)"""
    PAIRS: tl.constexpr = len(x) // len(words)  # in a word
    ones = tl.full(x[0].shape, 0x3F803F80 if dtype == tl.bfloat16 else 0x3C003C00, tl.int32)
    dot = tl.zeros(zero.shape, tl.float32)
    x_sum = tl.zeros(x[0].shape, tl.float32)
    for i in tl.static_range(len(x)):
        codes, bias = _float_pair(words[i // PAIRS], i % PAIRS, 16 // PAIRS, dtype)
        dot = amd.dot2(codes, x[i][:, None], dot, dtype)
        x_sum = amd.dot2(ones, x[i], x_sum, dtype)
    return dot - (bias + zero).to(tl.float32) * x_sum[:, None]


@triton.jit
def run_in_float32(
    words: tl.tuple,
    x: tl.tuple,
    zero: tl.tensor,
    code_mask: tl.tensor,
    dtype: tl.constexpr,
    TARGET: tl.constexpr,
) -> tl.tensor:
    """sum((code - zero) * x)"""
    PAIRS: tl.constexpr = len(x) // len(words)  # in a word
    dot = tl.zeros(zero.shape, tl.float32)
    for i in tl.static_range(len(x)):
        octets = words[i // PAIRS]
        if PAIRS == 4:  # spread the codes out to a byte each, which one instruction can pick
            octets = (octets >> (i % 2 * 4)) & code_mask
        for half in tl.static_range(2):
            code = (octets >> (i % PAIRS * 2 // PAIRS * 8 + half * 16)) & 0xFF
            factor = half_of(x[i], half, dtype).to(tl.float32)
            dot = tl.fma(_difference(code, zero, TARGET), factor[:, None], dot)
    return dot


@triton.jit
def scaled_pair(
    word: tl.tensor,
    zero: tl.tensor,
    scale: tl.tensor,
    PAIR: tl.constexpr,
    BITS: tl.constexpr,
    TARGET: tl.constexpr,
) -> tl.tensor:
    """(code - zero) * scale

    Masked into the mantissa of 1024, a code becomes 1024 + code; four bits higher in that of 64, it
    becomes 64 + code, which saves a shift. The zero point gets the same bias, which then cancels.
    bf16 has room for 128 + code, and only for four bits.
    """
    dtype: tl.constexpr = scale.dtype
    OFFSET: tl.constexpr = PAIR * BITS % 8 if dtype == tl.float16 else 0
    UNIT: tl.constexpr = 0x6400 if dtype == tl.float16 else 0x4300
    BIAS: tl.constexpr = (0x5400 if OFFSET else UNIT) * 0x10001
    MASK: tl.constexpr = ((2**BITS - 1) << OFFSET) * 0x10001
    word >>= PAIR * BITS - OFFSET
    if dtype == tl.bfloat16 and BITS == 8:
        steps = _difference(tl.join(word, word >> 16) & 0xFF, tl.join(zero, zero), TARGET)
        return (steps * tl.join(scale, scale).to(tl.float32)).to(dtype)
    else:
        zero = low_half(zero | UNIT, dtype)
        if OFFSET:
            zero -= 1024 - 64
        if TARGET.variant == "amd":
            pair = amd.dequantize2(word & MASK | BIAS, zero, scale)
        elif TARGET.variant == "hopper":
            pair = hopper.dequantize2(word, MASK, BIAS, zero, scale)
        else:
            pair = word & MASK | BIAS
        pair = halves(pair, dtype)
        if TARGET.variant == "portable":
            pair = (pair - tl.join(zero, zero)) * tl.join(scale, scale)
        return pair
