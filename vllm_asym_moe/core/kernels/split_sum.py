"""Add up the parts of a GEMM that was split along K, in a fixed order."""

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.kernels import hopper, launch
from vllm_asym_moe.core.tiling.plan import Variant


@triton.jit(do_not_specialize=["parts"])
def split_sum_kernel(
    parts_ptr: tl.tensor,  # float32 [tokens * parts, WIDTH], STRIDE apart
    out_ptr: tl.tensor,  # [tokens, WIDTH]
    parts: tl.int32,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    VARIANT: tl.constexpr,
) -> None:
    """Grid (ceil(WIDTH / BLOCK_WIDTH), tokens)."""
    if VARIANT == "hopper":
        hopper.follow_previous_kernel()
    token = tl.program_id(1)
    column = tl.program_id(0) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    total = tl.zeros([BLOCK_WIDTH], tl.float32)
    for first in range(0, parts, 16):
        part = (first + tl.arange(0, 16))[:, None]
        inside = (part < parts) & (column < WIDTH)[None, :]
        values = tl.load(parts_ptr + (token * parts + part) * STRIDE + column[None, :], inside, 0.0)
        total += tl.sum(values, 0)
    tl.store(out_ptr + token * WIDTH + column, total.to(out_ptr.dtype.element_ty), column < WIDTH)


def split_sum(parts: torch.Tensor, out: torch.Tensor, variant: Variant) -> None:
    (tokens, width), block_width = out.shape, 256
    split_sum_kernel[(ceil_div(width, block_width), tokens)](
        parts,
        out,
        len(parts) // tokens,
        WIDTH=width,
        STRIDE=parts.stride(0),
        BLOCK_WIDTH=block_width,
        num_warps=1,
        **launch.options(variant),
    )
