"""Words of codes to fp16 weights, in registers, for the grouped kernel."""

import triton
import triton.language as tl

from vllm_asym_moe.core.kernels import amd
from vllm_asym_moe.core.kernels.unpack import high_half, low_half


@triton.jit
def _dequantize_pair(
    word: tl.tensor,
    zero: tl.tensor,
    scale: tl.tensor,
    PAIR: tl.constexpr,
    BITS: tl.constexpr,
    AMD: tl.constexpr,
) -> tl.tensor:
    """[...] -> fp16 [..., 2]: columns 2 * PAIR and 2 * PAIR + 1 of each word.

    Masked into the mantissa of 1024, a code becomes 1024 + code; four bits higher in that of 64, it
    becomes 64 + code, which saves a shift. The zero point gets the same bias, which then cancels.
    """
    PLACE: tl.constexpr = PAIR * BITS % 8
    BIAS: tl.constexpr = 0x5400 if PLACE else 0x6400
    MASK: tl.constexpr = (2**BITS - 1) << PLACE
    codes = ((word >> (PAIR * BITS - PLACE)) & (MASK * 0x10001)) | (BIAS * 0x10001)
    zero = low_half(zero | 0x6400, tl.float16)
    if PLACE:
        zero -= 1024 - 64
    if AMD:
        weights = amd.dequantize2(codes, zero, scale)
        return tl.join(low_half(weights, tl.float16), high_half(weights, tl.float16))
    else:
        codes = tl.join(low_half(codes, tl.float16), high_half(codes, tl.float16))
        return (codes - tl.join(zero, zero)) * tl.join(scale, scale)


@triton.jit
def dequantize(
    word: tl.tensor,  # int32 [WORDS * T, 4]
    zero: tl.tensor,  # int32 [T, 4]
    scale: tl.tensor,  # fp16 [T, 4]
    BITS: tl.constexpr,
    AMD: tl.constexpr,
) -> tl.tensor:
    """-> fp16 [WORDS * T, 4, 32 / BITS]"""
    WORDS: tl.constexpr = word.shape[0] // zero.shape[0]
    zero = tl.reshape(tl.broadcast_to(zero[None], [WORDS, zero.shape[0], 4]), word.shape)
    scale = tl.reshape(tl.broadcast_to(scale[None], [WORDS, scale.shape[0], 4]), word.shape)
    weights = tl.join(
        _dequantize_pair(word, zero, scale, 0, BITS, AMD),
        _dequantize_pair(word, zero, scale, 1, BITS, AMD),
    )
    if BITS == 4:
        rest = tl.join(
            _dequantize_pair(word, zero, scale, 2, BITS, AMD),
            _dequantize_pair(word, zero, scale, 3, BITS, AMD),
        )
        weights = tl.permute(tl.join(weights, rest), [0, 1, 4, 3, 2])
    else:
        weights = tl.permute(weights, [0, 1, 3, 2])
    return tl.reshape(weights, [word.shape[0], 4, 32 // BITS])
