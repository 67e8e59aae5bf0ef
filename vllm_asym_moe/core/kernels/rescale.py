"""Carry rows of bf16 into fp16, each scaled by a power of two.

A row's largest value lands in [2**14, 2**15). Values down to 2**-31 of it keep all their bits.
"""

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.kernels.unpack import power_of_two


@triton.jit(do_not_specialize=["rows"])
def rescale_kernel(
    x_ptr: tl.tensor,  # bf16 [rows, WIDTH]
    out_ptr: tl.tensor,  # fp16 [rows, WIDTH]; may be the memory of x
    factor_ptr: tl.tensor,  # float32 [rows]: x = out * factor
    rows: tl.int32,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,  # at least WIDTH
) -> None:
    """Grid (ceil(rows / BLOCK_ROWS),)."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.arange(0, BLOCK_WIDTH)
    offset = (row * WIDTH)[:, None] + column[None, :]
    inside = (row < rows)[:, None] & (column < WIDTH)[None, :]

    x = tl.load(x_ptr + offset, inside, 0.0).to(tl.float32)
    largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7F800000, 1) >> 23  # biased exponent
    exponent = tl.maximum(largest - 127 - 14, -126)
    tl.store(out_ptr + offset, (x * power_of_two(-exponent)[:, None]).to(tl.float16), inside)
    tl.store(factor_ptr + row, power_of_two(exponent), row < rows)


def as_fp16(x: torch.Tensor, in_place: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`x` in fp16, and for bf16 the factor that each row must be multiplied by."""
    if x.dtype == torch.float16:
        return x, None
    rows, width = x.shape
    out = x.view(torch.float16) if in_place else torch.empty_like(x, dtype=torch.float16)
    factor = torch.empty(rows, dtype=torch.float32, device=x.device)
    block_width = triton.next_power_of_2(width)
    block_rows = max(1, 4096 // block_width)
    warps = 4 if block_width <= 8192 else 16
    grid = (ceil_div(rows, block_rows),)
    rescale_kernel[grid](x, out, factor, rows, width, block_rows, block_width, num_warps=warps)
    return out, factor
