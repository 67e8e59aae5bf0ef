"""The decode kernel's arithmetic: one run of codes, in a quad of rows, times one token's inputs."""

import triton
import triton.language as tl

from vllm_asym_moe.core.kernels import amd
from vllm_asym_moe.core.kernels.unpack import difference, high_half, load4, low_half


@triton.jit
def _split4(t: tl.tensor) -> tuple[tl.tensor, ...]:
    """[T, 4] -> four of [T]"""
    even, odd = tl.split(tl.reshape(t, [t.shape[0], 2, 2]))
    t0, t2 = tl.split(even)
    t1, t3 = tl.split(odd)
    return t0, t1, t2, t3


@triton.jit
def load_run(x_ptr: tl.tensor, first: tl.tensor, K_PER_THREAD: tl.constexpr) -> tl.tuple:
    """K_PER_THREAD / 2 of int32 [T], with two inputs in each. `first` counts in eights."""
    x = ()
    for i in tl.static_range(K_PER_THREAD // 8):
        x += _split4(load4(x_ptr, first + i))
    return x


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
            value = (high_half(x[i], dtype) if half else low_half(x[i], dtype)).to(tl.float32)
            dot = tl.fma(difference(code, zero, TARGET), value[:, None], dot)
    return dot
