"""Reading the packed layout. A thread works on four consecutive rows: one 128-bit load of codes."""

import triton
import triton.language as tl

from vllm_asym_moe.core import layout

PANEL_ROWS = tl.constexpr(layout.PANEL_ROWS)
QUADS = tl.constexpr(layout.PANEL_ROWS // 4)  # sets of four rows in a panel


@triton.jit
def load4(pointer: tl.tensor, index: tl.tensor) -> tl.tensor:
    """[T] -> [T, 4]: the index-th run of four elements."""
    return tl.load(pointer + (index * 4)[:, None] + tl.arange(0, 4)[None, :])


@triton.jit
def load_zero_points(pointer: tl.tensor, index: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """[T] -> int32 [T, 4]. One element holds the zero points of four rows."""
    word = tl.load(pointer + index).to(tl.int32)
    rows = tl.join(tl.join(word, word >> (2 * BITS)), tl.join(word >> BITS, word >> (3 * BITS)))
    return tl.reshape(rows, [index.shape[0], 4]) & (2**BITS - 1)


@triton.jit
def low_half(word: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return word.to(tl.int16).to(dtype, bitcast=True)


@triton.jit
def high_half(word: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return (word >> 16).to(tl.int16).to(dtype, bitcast=True)


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent.to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True)
