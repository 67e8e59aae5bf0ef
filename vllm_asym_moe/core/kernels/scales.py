"""The decoders of scales: a float as it is, and a byte of e4m3 or e8m0 by its bits."""

import triton
import triton.language as tl

from vllm_asym_moe.core.kernels.states import into_fp16
from vllm_asym_moe.core.kernels.unpack import halves, low_half, split4

E4M3_UNIT = tl.constexpr(2.0**-8)  # what a scale of 1 decodes to
E4M3_PRODUCT_UNIT = tl.constexpr(2.0**-7)  # and its product with an e2m1 of 1, in 16 bits


@triton.jit
def _e4m3_in_fp16(held: tl.tensor) -> tl.tensor:
    """[T, 4], times E4M3_UNIT. With its exponent at the end of fp16's, subnormals are right too."""
    row0, row1, row2, row3 = split4(held.to(tl.int32))
    word = row0 | row1 << 8 | row2 << 16 | row3 << 24  # as it was loaded
    even, odd = _high_bytes_in_fp16(word << 8), _high_bytes_in_fp16(word)
    return tl.reshape(tl.join(halves(even, tl.float16), halves(odd, tl.float16)), held.shape)


@triton.jit
def _high_bytes_in_fp16(word: tl.tensor) -> tl.tensor:
    return word >> 1 & 0x3F803F80 | word & (0x80008000 - 2**32)


@triton.jit
def in_float32(held: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """e4m3 times E4M3_UNIT, which a sum makes up for only once."""
    if ELEMENT.scale == "e4m3":
        return _e4m3_in_fp16(held).to(tl.float32)
    elif ELEMENT.scale == "e8m0":  # whose least is subnormal in float32
        return tl.maximum(held.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        return held.to(tl.float32)


@triton.jit
def exactly(held: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    scale = in_float32(held, ELEMENT)
    return scale * (1 / E4M3_UNIT) if ELEMENT.scale == "e4m3" else scale


@triton.jit
def in_16_bits(
    held: tl.tensor,
    exponent: tl.tensor,  # the row's, by which it is divided; or None
    dtype: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> tl.tensor:
    """For the grouped kernel. A byte goes to the top of the dtype, as e2m1 lies at its bottom."""
    BIAS: tl.constexpr = dtype.exponent_bias
    if ELEMENT.scale == "e4m3":
        if dtype == tl.float16:
            return _e4m3_in_fp16(held) * 2.0**BIAS
        else:
            return (in_float32(held, ELEMENT) * 2.0**BIAS).to(dtype)
    elif ELEMENT.scale == "e8m0":  # times 2**(BIAS - 1 - exponent)
        biased = held.to(tl.int32) - (exponent.to(tl.int32) + (128 - 2 * BIAS))
        return low_half(tl.maximum(biased, 0) << dtype.fp_mantissa_width, dtype)
    else:
        return held.to(dtype) if exponent is None else into_fp16(held, exponent)
