"""The grouped kernel's arithmetic: words of codes to 16-bit weights, two at a time."""

import triton
import triton.language as tl

from vllm_asym_moe.core.kernels import amd, hopper
from vllm_asym_moe.core.kernels.unpack import difference, high_half, low_half


@triton.jit
def _dequantize_pair(
    word: tl.tensor,
    zero: tl.tensor,
    scale: tl.tensor,
    PAIR: tl.constexpr,
    BITS: tl.constexpr,
    TARGET: tl.constexpr,
) -> tl.tensor:
    """[...] -> [..., 2] in the scale's dtype: columns 2 * PAIR and 2 * PAIR + 1 of each word.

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
        steps = difference(tl.join(word, word >> 16) & 0xFF, tl.join(zero, zero), TARGET)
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
        pair = tl.join(low_half(pair, dtype), high_half(pair, dtype))
        if TARGET.variant == "portable":
            pair = (pair - tl.join(zero, zero)) * tl.join(scale, scale)
        return pair


@triton.jit
def dequantize(
    word: tl.tensor,  # int32 [WORDS * T, 4]
    zero: tl.tensor,  # int32 [T, 4]
    scale: tl.tensor,  # fp16 or bf16 [T, 4]
    BITS: tl.constexpr,
    TARGET: tl.constexpr,
) -> tl.tensor:
    """-> [WORDS * T, 4, 32 / BITS], in the scale's dtype"""
    WORDS: tl.constexpr = word.shape[0] // zero.shape[0]
    zero = tl.reshape(tl.broadcast_to(zero[None], [WORDS, zero.shape[0], 4]), word.shape)
    scale = tl.reshape(tl.broadcast_to(scale[None], [WORDS, scale.shape[0], 4]), word.shape)
    weights = tl.join(
        _dequantize_pair(word, zero, scale, 0, BITS, TARGET),
        _dequantize_pair(word, zero, scale, 1, BITS, TARGET),
    )
    if BITS == 4:
        rest = tl.join(
            _dequantize_pair(word, zero, scale, 2, BITS, TARGET),
            _dequantize_pair(word, zero, scale, 3, BITS, TARGET),
        )
        weights = tl.permute(tl.join(weights, rest), [0, 1, 4, 3, 2])
    else:
        weights = tl.permute(weights, [0, 1, 3, 2])
    return tl.reshape(weights, [word.shape[0], 4, 32 // BITS])
