"""Reading the packed layout. A thread works on a quad of rows: one 128-bit load of codes."""

import triton
import triton.language as tl

from vllm_asym_moe.core import layout

PANEL_ROWS = tl.constexpr(layout.PANEL_ROWS)
QUADS = tl.constexpr(layout.PANEL_QUADS)
_CACHED = tl.constexpr("")


@triton.jit
def panel_start(expert: tl.tensor, panel: tl.tensor, STRIDES: tl.constexpr) -> tl.tensor:
    """In quads. In int64, because a layer can hold more than 2**31 words."""
    return tl.cast(expert, tl.int64) * STRIDES[0] + tl.cast(panel, tl.int64) * STRIDES[1]


@triton.jit
def load4(pointer: tl.tensor, index: tl.tensor, CACHE: tl.constexpr = _CACHED) -> tl.tensor:
    """[T] -> [T, 4]: the index-th run of four elements."""
    pointer = pointer + (index * 4)[:, None] + tl.arange(0, 4)[None, :]
    if CACHE == "evict_first":
        return tl.load(pointer, eviction_policy=CACHE)
    else:
        return tl.load(pointer, cache_modifier=CACHE)


@triton.jit
def zero_points(word: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """[T] -> int32 [T, 4]. The low bits of a word hold the zero points of a quad."""
    word = word.to(tl.int32)
    rows = tl.join(tl.join(word, word >> (2 * BITS)), tl.join(word >> BITS, word >> (3 * BITS)))
    return tl.reshape(rows, [word.shape[0], 4]) & (2**BITS - 1)


@triton.jit
def difference(code: tl.tensor, zero: tl.tensor, VARIANT: tl.constexpr) -> tl.tensor:
    """code - zero in float32. In the mantissa of 2**23, an integer is a float unconverted."""
    zero = (zero | 0x4B000000).to(tl.float32, bitcast=True)
    if VARIANT == "amd":  # converts any byte of a word at full rate, which NVIDIA does not
        return code.to(tl.float32) - (zero - 8388608.0)
    else:
        return (code | 0x4B000000).to(tl.float32, bitcast=True) - zero


@triton.jit
def low_half(word: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return word.to(tl.int16).to(dtype, bitcast=True)


@triton.jit
def high_half(word: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return (word >> 16).to(tl.int16).to(dtype, bitcast=True)


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent.to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True)
