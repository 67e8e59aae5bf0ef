"""Add up each token's slots, in a fixed order."""

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.kernels import hopper, launch
from vllm_asym_moe.core.kernels.routing import Routing, local_expert
from vllm_asym_moe.core.tiling.plan import Variant


@triton.jit(do_not_specialize_on_alignment=["ids_ptr", "map_ptr"])
def topk_sum_kernel(
    parts_ptr: tl.tensor,  # [tokens * TOP_K, WIDTH], STRIDE apart; skipped slots hold anything
    out_ptr: tl.tensor,  # [tokens, WIDTH]
    ids_ptr: tl.tensor,  # [tokens * TOP_K]
    map_ptr: tl.tensor,  # [GLOBAL_EXPERTS], or None
    EXPERTS: tl.constexpr,
    GLOBAL_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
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
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        live = local_expert(ids_ptr, map_ptr, slot, EXPERTS, GLOBAL_EXPERTS) >= 0
        # Without a map nearly all slots are live, so the load need not wait for the id.
        wanted = (column < WIDTH) & (True if map_ptr is None else live)
        part = tl.load(parts_ptr + slot * STRIDE + column, wanted)
        total += tl.where(live, part.to(tl.float32), 0.0)
    tl.store(out_ptr + token * WIDTH + column, total.to(out_ptr.dtype.element_ty), column < WIDTH)


def topk_sum(parts: torch.Tensor, out: torch.Tensor, routing: Routing, variant: Variant) -> None:
    (tokens, width), block_width = out.shape, 1024
    topk_sum_kernel[(ceil_div(width, block_width), tokens)](
        parts,
        out,
        **routing.arguments,
        TOP_K=len(parts) // tokens,
        WIDTH=width,
        STRIDE=parts.stride(0),
        BLOCK_WIDTH=block_width,
        **launch.options(variant),
    )
