"""Add up each token's slots, and the parts of K of each, in a fixed order."""

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.kernels import launch
from vllm_asym_moe.core.kernels.routing import Routing, local_expert


@triton.jit(do_not_specialize=["parts"], do_not_specialize_on_alignment=["ids_ptr", "map_ptr"])
def topk_sum_kernel(
    terms_ptr: tl.tensor,  # [tokens * TOP_K * parts, WIDTH], STRIDE apart; skipped slots: anything
    out_ptr: tl.tensor,  # [tokens, WIDTH]
    ids_ptr: tl.tensor,  # [tokens * TOP_K], or None for a dense layer
    map_ptr: tl.tensor,  # [GLOBAL_EXPERTS], or None
    parts: tl.tensor,  # int32, or None where K was not split
    EXPERTS: tl.constexpr,
    GLOBAL_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    AT_ONCE: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Grid (ceil(WIDTH / BLOCK_WIDTH), tokens)."""
    token = tl.program_id(1)
    column = tl.program_id(0) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    each = 1 if parts is None else parts
    count = TOP_K * each
    total = tl.zeros([BLOCK_WIDTH], tl.float32)
    for first in range(0, count, AT_ONCE):
        term = first + tl.arange(0, AT_ONCE)
        row, live = token * count + tl.minimum(term, count - 1), term < count
        if ids_ptr is not None:
            live &= local_expert(ids_ptr, map_ptr, row // each, EXPERTS, GLOBAL_EXPERTS) >= 0
        # Without a map nearly all slots are live, so the load need not wait for the id.
        wanted = (term < count if map_ptr is None else live)[:, None] & (column < WIDTH)[None, :]
        terms = tl.load(terms_ptr + (row * STRIDE)[:, None] + column[None, :], wanted)
        total += tl.sum(tl.where(live[:, None], terms.to(tl.float32), 0.0), 0)
    tl.store(out_ptr + token * WIDTH + column, total.to(out_ptr.dtype.element_ty), column < WIDTH)


def topk_sum(terms: torch.Tensor, out: torch.Tensor, routing: Routing, parts: int | None) -> None:
    tokens, width = out.shape
    top_k = len(terms) // tokens // (parts or 1)
    # One warp, and 16 bytes of a row for each of its threads, so that no sum crosses threads.
    block_width = 64 * 16 // terms.itemsize
    topk_sum_kernel[(ceil_div(width, block_width), tokens)](
        terms,
        out,
        **routing.arguments,
        parts=parts,
        TOP_K=top_k,
        WIDTH=width,
        STRIDE=terms.stride(0),
        AT_ONCE=8 if parts else min(8, triton.next_power_of_2(top_k)),
        BLOCK_WIDTH=block_width,
        num_warps=1,
        **launch.FUSED,
    )
