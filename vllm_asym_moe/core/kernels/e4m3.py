"""The decoder of FP8's codes: a sign, four bits of exponent and three of mantissa.

Under an fp16's sign and the last four bits of its exponent, a code is that number times 2**-8,
subnormals included. So a half word holds one code there, and another in the bits that are left:

    bit     15  14  13 ... 7  6 ... 0
    pair 1   s      eeeemmm
    pair 0       s            eeeemmm
"""

import triton
import triton.language as tl

from vllm_asym_moe.core.kernels import amd, hopper
from vllm_asym_moe.core.kernels.unpack import half_of, halves, high_half, low_half

UNIT = tl.constexpr(2.0**-8)  # what the value 1 decodes to


@triton.jit
def _fp16_pair(word: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    """Columns 2 * PAIR and 2 * PAIR + 1, times UNIT."""
    if PAIR:
        return word & (0xBF80BF80 - 2**32)
    else:
        return word << 1 & (0x80008000 - 2**32) | word << 7 & 0x3F803F80


@triton.jit
def value(word: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    code = half_of(_fp16_pair(word, COLUMN // 2), COLUMN % 2, tl.float16)
    return code.to(tl.float32) * (1 / UNIT)


@triton.jit
def run(words: tl.tuple, x: tl.tuple, dtype: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """sum(code * x) * UNIT"""
    # Converting the codes to bf16 pays only where four tokens share them.
    DOT2: tl.constexpr = TILE.dot2 and (dtype == tl.float16 or TILE.BLOCK_M > 2)
    dot = tl.zeros(words[0].shape, tl.float32)
    for i in tl.static_range(len(x)):
        pair = _fp16_pair(words[i // 2], i % 2)
        low = low_half(pair, tl.float16).to(tl.float32)
        high = high_half(pair, tl.float16).to(tl.float32)
        if DOT2:  # bf16 holds a code exactly
            pair = amd.truncate2(low, high) if dtype == tl.bfloat16 else pair
            dot = amd.dot2(pair, x[i][:, None], dot, dtype)
        else:
            dot = tl.fma(low, low_half(x[i], dtype).to(tl.float32)[:, None], dot)
            dot = tl.fma(high, high_half(x[i], dtype).to(tl.float32)[:, None], dot)
    return dot


@triton.jit
def scaled_pair(
    word: tl.tensor, scale: tl.tensor, PAIR: tl.constexpr, TARGET: tl.constexpr
) -> tl.tensor:
    """code * scale * UNIT"""
    pair = _fp16_pair(word, PAIR)
    if scale.dtype == tl.bfloat16:
        codes = halves(pair, tl.float16).to(tl.float32)
        return (codes * tl.join(scale, scale).to(tl.float32)).to(tl.bfloat16)
    elif TARGET.variant == "amd":
        return halves(amd.multiply2(pair, scale), tl.float16)
    elif TARGET.variant == "hopper":
        return halves(hopper.multiply2(pair, scale), tl.float16)
    else:
        return halves(pair, tl.float16) * tl.join(scale, scale)
