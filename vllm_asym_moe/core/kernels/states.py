"""The hidden states that go into a GEMM and come out of it: a row for each token or slot.

AMD's cards have packed arithmetic for fp16 alone, so the grouped kernel scales each row of bf16
into fp16 by a power of two. Its largest value, the amax, lands in [2**14, 2**15), and values down
to 2**-31 of that stay exact. Rows of fp16 are scaled likewise where the matrix instruction would
read their subnormals as zero.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core.element import MXFP4, Element
from vllm_asym_moe.core.kernels.unpack import power_of_two
from vllm_asym_moe.core.tiling.gpu import Gpu


def stays_in_bf16(dtype: torch.dtype, element: Element, gpu: Gpu) -> bool:
    """MXFP4's scales have more range than fp16, and as powers of two they need no product."""
    can = gpu.variant == "hopper" or (gpu.variant == "amd" and element == MXFP4)
    return can and dtype == torch.bfloat16


def needs_rescaling(dtype: torch.dtype, element: Element, gpu: Gpu) -> bool:
    if dtype == torch.bfloat16:
        return not stays_in_bf16(dtype, element, gpu)
    return gpu.traits.flushes_fp16


class StateConstants(NamedTuple):
    width: int
    stride: int
    slots_per_row: int  # top_k where a row is a token's, else 1
    amax_width: int
    swizzle: int


class States(NamedTuple):
    values: torch.Tensor  # [rows, width]
    amax: torch.Tensor | None = None  # bf16 [rows, any]: of each row, stripe by stripe
    swizzle: int = 0  # see `operand.swizzled`
    rescaled: bool = False  # `values` are in fp16 already

    def constants(self, slots_per_row: int = 1) -> StateConstants:
        width, stride = self.values.shape[1], self.values.stride(0)
        amax_width = 0 if self.amax is None else self.amax.shape[1]
        return StateConstants(width, stride, slots_per_row, amax_width, self.swizzle)

    def unswizzled(self) -> torch.Tensor:
        if not self.swizzle:
            return self.values
        return self.values.unflatten(1, (-1, self.swizzle // 2, 4, 2)).transpose(2, 3).flatten(1)


@triton.jit
def amax_of(x: tl.tensor) -> tl.tensor:
    """[M, K] -> bf16 [M], rounded down to a power of two. NaN counts as infinity."""
    if x.dtype == tl.float16:
        bits = x.to(tl.float32).to(tl.int32, bitcast=True) >> 16
    else:
        bits = x.to(tl.int16, bitcast=True).to(tl.int32)
    return tl.max(bits & 0x7F80, 1).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def exponent_of(amax: tl.tensor) -> tl.tensor:
    """The row is fp16 numbers times 2 to this power."""
    return tl.maximum((amax.to(tl.int16, bitcast=True).to(tl.int32) >> 7) - 127 - 14, -126)


@triton.jit
def row_exponents(
    pointer: tl.tensor,  # rows, or their amax
    row_start: tl.tensor,  # [M]
    first: tl.tensor,
    last: tl.tensor,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """[M]: `exponent_of` columns `first` to `last` of each row."""
    exponent = tl.full(row_start.shape, -126, tl.int32)
    for start in tl.range(first, last, BLOCK_K, num_stages=1):
        column = (start + tl.arange(0, BLOCK_K))[None, :]
        values = tl.load(pointer + row_start[:, None] + column, column < last, 0.0)
        exponent = tl.maximum(exponent, exponent_of(amax_of(values)))
    return exponent


@triton.jit
def into_fp16(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return (x.to(tl.float32) * power_of_two(-exponent)).to(tl.float16)
