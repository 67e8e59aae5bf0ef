"""Add up each token's slots, and the splits of K of each, in a fixed order."""

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.kernels import amd
from vllm_asym_moe.core.kernels.routing import Routing, local_id
from vllm_asym_moe.core.kernels.target import launch_options
from vllm_asym_moe.core.tiling.gpu import Gpu


@triton.jit(do_not_specialize=["split_k"], do_not_specialize_on_alignment=["ids_ptr", "map_ptr"])
def topk_sum_kernel(
    terms_ptr: tl.tensor,  # [tokens * TOP_K * split_k, N], STRIDE apart; skipped slots: anything
    out_ptr: tl.tensor,  # [tokens, N]
    ids_ptr: tl.tensor,  # [tokens * TOP_K], or None for a dense layer
    map_ptr: tl.tensor,  # [EXPERTS.total], or None
    split_k: tl.tensor,  # int32, or None where K was not split
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    STRIDE: tl.constexpr,
    AT_ONCE: tl.constexpr,  # terms in a step
    BLOCK_N: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    """Grid (ceil(N / BLOCK_N), tokens)."""
    token = tl.program_id(1)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    per_slot = 1 if split_k is None else split_k
    count = TOP_K * per_slot
    total = tl.zeros([BLOCK_N], tl.float32)
    for first in range(0, count, AT_ONCE):
        term = first + tl.arange(0, AT_ONCE)
        row, live = token * count + tl.minimum(term, count - 1), term < count
        if ids_ptr is not None:
            ids = tl.load(ids_ptr + row // per_slot)
        # Without a map nearly all slots are live, so their terms need not wait for the ids.
        if map_ptr is not None:
            live &= local_id(ids, map_ptr, EXPERTS) >= 0
        wanted = live[:, None] & (n < N)[None, :]
        terms = tl.load(terms_ptr + (row * STRIDE)[:, None] + n[None, :], wanted)
        if TARGET.schedules:
            amd.fence()
        if ids_ptr is not None and map_ptr is None:
            live &= local_id(ids, None, EXPERTS) >= 0
        total += tl.sum(tl.where(live[:, None], terms.to(tl.float32), 0.0), 0)
    tl.store(out_ptr + token * N + n, total.to(out_ptr.dtype.element_ty), n < N)


def topk_sum(
    terms: torch.Tensor, out: torch.Tensor, routing: Routing, split_k: int | None, gpu: Gpu
) -> None:
    tokens, width = out.shape
    top_k = len(terms) // tokens // (split_k or 1)
    # One warp, so that no sum crosses threads. Each takes 16 bytes of a row, or 32 on NVIDIA.
    block_n = (64 if gpu.family == "nvidia" else gpu.warp_size) * 16 // terms.itemsize
    topk_sum_kernel[(ceil_div(width, block_n), tokens)](
        terms,
        out,
        **routing.arguments,
        split_k=split_k,
        TOP_K=top_k,
        N=width,
        STRIDE=terms.stride(0),
        AT_ONCE=8 if split_k else min(16, triton.next_power_of_2(top_k)),
        BLOCK_N=block_n,
        num_warps=1,
        **launch_options(gpu),
    )
