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
_QUAD_OF_ZEROS = {4: torch.int16, 8: torch.int32}


class Weights(NamedTuple):
    """A PackedMatrix's tensors: pointers, inside a kernel."""

    codes: Any  # int32 [experts, panels, K * bits / 32, 64]
    scale: Any  # [experts, panels, groups, 64]
    zero: Any  # [experts, panels, groups, 16], with a quad's zero points in each element; or None
    bias: Any  # float32 [experts, N], or None
    exponent: Any  # int8 [experts, N], or None where the kernel does not scale rows by it
    row_scale: Any  # float32 [experts, N], or None


class MatrixConstants(NamedTuple):
    """A MatrixLayout, padding included. Strides are in quads."""

    N: int
    K: int
    panels: int
    group_size: int
    code_expert_stride: int
    code_panel_stride: int
    group_expert_stride: int  # of scales and zero points
    group_panel_stride: int


def weights_of(matrix: layout.PackedMatrix, with_exponent: bool = False) -> Weights:
    zero, exponent = matrix.zero, matrix.exponent if with_exponent else None
    if zero is not None:
        zero = zero.view(_QUAD_OF_ZEROS[matrix.layout.element.bits])
    return Weights(matrix.codes, matrix.scale, zero, matrix.bias, exponent, matrix.row_scale)


@cache
def constants_of(matrix: layout.MatrixLayout) -> MatrixConstants:
    sizes = matrix.panels * layout.PANEL_ROWS, matrix.padded_columns, matrix.panels
    strides = *matrix.code_strides, *matrix.group_strides
    return MatrixConstants(*sizes, matrix.group_size, *strides)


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
def group_of(run: tl.tensor, K_PER_THREAD: tl.constexpr, MATRIX: tl.constexpr) -> tl.tensor:
    """A run's first group."""
    if MATRIX.group_size < K_PER_THREAD:
        return run * (K_PER_THREAD // MATRIX.group_size)
    else:
        return run // (MATRIX.group_size // K_PER_THREAD)


@triton.jit
def load4(pointer: tl.tensor, index: tl.tensor, CACHE: tl.constexpr = _CACHED) -> tl.tensor:
    """[T] -> [T, 4]: elements 4 * index to 4 * index + 3."""
    pointer = pointer + (index * 4)[:, None] + tl.arange(0, 4)[None, :]
    if CACHE == "evict_first":
        return tl.load(pointer, eviction_policy=CACHE)
    else:
        return tl.load(pointer, cache_modifier=CACHE)


@triton.jit
def split4(t: tl.tensor) -> tuple[tl.tensor, ...]:
    """[T, 4] -> four of [T]"""
    even, odd = tl.split(tl.reshape(t, [t.shape[0], 2, 2]))
    t0, t2 = tl.split(even)
    t1, t3 = tl.split(odd)
    return t0, t1, t2, t3


@triton.jit
def low_half(word: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return word.to(tl.int16).to(dtype, bitcast=True)


@triton.jit
def high_half(word: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return (word >> 16).to(tl.int16).to(dtype, bitcast=True)


@triton.jit
def half_of(word: tl.tensor, HIGH: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return high_half(word, dtype) if HIGH else low_half(word, dtype)


@triton.jit
def halves(word: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """[...] -> [..., 2]"""
    return tl.join(low_half(word, dtype), high_half(word, dtype))


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent.to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True)
