"""The grouped kernel's inputs, in the form in which it multiplies them.

AMD's cards have packed arithmetic for fp16 alone, so each row of bf16 is scaled into fp16 by a
power of two. Its largest value lands in [2**14, 2**15), and those down to 2**-31 of it stay exact.

Rows of fp16 are scaled likewise where the matrix instruction would read their subnormals as zero.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core.kernels.operand import dealt_place
from vllm_asym_moe.core.kernels.unpack import power_of_two
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import Variant


def needs_rescaling(dtype: torch.dtype, gpu: Gpu, variant: Variant) -> bool:
    return variant != "hopper" if dtype == torch.bfloat16 else gpu.flushes_fp16


class Inputs(NamedTuple):
    x: torch.Tensor  # [rows, columns]
    # Where x is rescaled: bf16 [rows, any], as large as the row's values, stripe by stripe.
    peaks: torch.Tensor | None = None
    dealt: int = 0  # the DEPTH of `dealt_place`
    rescaled: bool = False

    def undealt(self) -> torch.Tensor:
        if not self.dealt:
            return self.x
        return self.x.unflatten(1, (-1, self.dealt // 2, 4, 2)).transpose(2, 3).flatten(1)


@triton.jit
def peak(x: tl.tensor) -> tl.tensor:
    """[rows, columns] -> bf16 [rows]: the largest power of two in each row. NaN counts as inf."""
    if x.dtype == tl.float16:
        bits = x.to(tl.float32).to(tl.int32, bitcast=True) >> 16
    else:
        bits = x.to(tl.int16, bitcast=True).to(tl.int32)
    return tl.max(bits & 0x7F80, 1).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _exponent(peak: tl.tensor) -> tl.tensor:
    return tl.maximum((peak.to(tl.int16, bitcast=True).to(tl.int32) >> 7) - 127 - 14, -126)


@triton.jit
def row_exponents(
    pointer: tl.tensor,  # rows, or their peaks
    row_start: tl.tensor,  # [rows]
    first: tl.tensor,
    last: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """[rows]: columns `first` to `last` of a row are fp16 numbers times 2 to this power."""
    exponent = tl.full(row_start.shape, -126, tl.int32)
    for start in tl.range(first, last, WIDTH, num_stages=1):
        column = (start + tl.arange(0, WIDTH))[None, :]
        values = tl.load(pointer + row_start[:, None] + column, column < last, 0.0)
        exponent = tl.maximum(exponent, _exponent(peak(values)))
    return exponent


@triton.jit
def into_fp16(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return (x.to(tl.float32) * power_of_two(-exponent)).to(tl.float16)


@triton.jit
def copy_rows(
    x_ptr: tl.tensor,  # [rows, WIDTH]
    out_ptr: tl.tensor,  # [rows, WIDTH], OUT_STRIDE apart
    peaks_ptr: tl.tensor,  # bf16 [rows] where the copy is scaled into fp16, else None
    row: tl.tensor,  # [some rows]
    rows: tl.tensor,
    sources: tl.tensor,  # [some rows, columns] offsets into x, or -1 for a zero; else None
    WIDTH: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    DEALT: tl.constexpr,
) -> None:
    column = tl.arange(0, triton.next_power_of_2(WIDTH))
    inside = (row < rows)[:, None] & (column < WIDTH)[None, :]
    if sources is None:
        x = tl.load(x_ptr + (row * WIDTH)[:, None] + column[None, :], inside, 0.0)
    else:
        x = tl.load(x_ptr + sources, sources >= 0, 0.0)
    if peaks_ptr is not None:
        largest = peak(x)
        tl.store(peaks_ptr + row, largest, row < rows)
        x = into_fp16(x, _exponent(largest)[:, None])
    tl.store(out_ptr + (row * OUT_STRIDE)[:, None] + dealt_place(column, DEALT)[None, :], x, inside)
