"""Reading the packed layout. A thread works on a quad of rows: one 128-bit load of codes."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core import layout

PANEL_ROWS = tl.constexpr(layout.PANEL_ROWS)
QUADS = tl.constexpr(layout.PANEL_QUADS)
_CACHED = tl.constexpr("")


class Weights(NamedTuple):
    """A PackedMatrix's tensors: pointers, inside a kernel."""

    codes: Any  # int32 [experts, panels, K * bits / 32, 64]
    scale: Any  # [experts, panels, groups, 64]
    zero: Any  # [experts, panels, groups, 16], with a quad's zero points in each element
    bias: Any  # float32 [experts, N], or None
    exponent: Any  # int8 [experts, N], or None where the kernel does not multiply in fp16


class MatrixConstants(NamedTuple):
    """A MatrixLayout, padding included. Strides are in quads."""

    N: int
    K: int
    panels: int
    bits: int
    group_size: int
    code_expert_stride: int
    code_panel_stride: int
    group_expert_stride: int  # of scales and zero points
    group_panel_stride: int


def weights_of(matrix: layout.PackedMatrix, with_exponent: bool = False) -> Weights:
    assert matrix.zero is not None
    zero = matrix.zero.view(torch.int16 if matrix.layout.element.bits == 4 else torch.int32)
    exponent = matrix.exponent if with_exponent else None
    return Weights(matrix.codes, matrix.scale, zero, matrix.bias, exponent)


@cache
def constants_of(matrix: layout.MatrixLayout) -> MatrixConstants:
    sizes = matrix.panels * layout.PANEL_ROWS, matrix.padded_columns, matrix.panels
    strides = *matrix.code_strides, *matrix.group_strides
    return MatrixConstants(*sizes, matrix.element.bits, matrix.group_size, *strides)


@triton.jit
def code_offset(expert: tl.tensor, panel: tl.tensor, MATRIX: tl.constexpr) -> tl.tensor:
    """Where a panel's codes start, in quads. In int64: a layer can hold over 2**31 words."""
    first = tl.cast(expert, tl.int64) * MATRIX.code_expert_stride
    return first + tl.cast(panel, tl.int64) * MATRIX.code_panel_stride


@triton.jit
def group_offset(expert: tl.tensor, panel: tl.tensor, MATRIX: tl.constexpr) -> tl.tensor:
    """Likewise for its scales and zero points."""
    first = tl.cast(expert, tl.int64) * MATRIX.group_expert_stride
    return first + tl.cast(panel, tl.int64) * MATRIX.group_panel_stride


@triton.jit
def load4(pointer: tl.tensor, index: tl.tensor, CACHE: tl.constexpr = _CACHED) -> tl.tensor:
    """[T] -> [T, 4]: elements 4 * index to 4 * index + 3."""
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
def difference(code: tl.tensor, zero: tl.tensor, TARGET: tl.constexpr) -> tl.tensor:
    """code - zero in float32. OR-ed into the mantissa of 2**23, an integer needs no conversion."""
    zero = (zero | 0x4B000000).to(tl.float32, bitcast=True)
    if TARGET.converts_bytes:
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
