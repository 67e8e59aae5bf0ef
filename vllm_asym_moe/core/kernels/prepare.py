"""The one launch before a grouped GEMM: some programs sort slots, the others copy inputs."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.kernels.operand import swizzled
from vllm_asym_moe.core.kernels.routing import Routing, local_id
from vllm_asym_moe.core.kernels.sort import Blocks, sort_slots, sort_width
from vllm_asym_moe.core.kernels.states import States, amax_of, exponent_of, into_fp16
from vllm_asym_moe.core.kernels.target import FUSED
from vllm_asym_moe.core.tiling.gpu import Gpu


class GatherConstants(NamedTuple):
    """The shape of PackedExperts' `order`."""

    orders: int  # of an expert; consecutive slots take them in turn
    columns: int
    expert_stride: int
    slots_per_token: int


@triton.jit
def _sources(
    order_ptr: tl.tensor,  # [experts, orders, columns]
    slot: tl.tensor,  # [M]
    expert: tl.tensor,  # [M], or -1
    GATHER: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """[M, K]: where x holds what each column of the slot's expert multiplies, or -1."""
    column = tl.arange(0, triton.next_power_of_2(K))[None, :]
    first = expert * GATHER.expert_stride + slot % GATHER.orders * GATHER.columns
    wanted = (expert >= 0)[:, None] & (column < GATHER.columns)
    source = tl.load(order_ptr + first[:, None] + column, wanted, -1)
    known = (source >= 0) & (source < GATHER.columns)
    return tl.where(known, (slot // GATHER.slots_per_token * K)[:, None] + source, -1)


@triton.jit
def _copy_rows(
    x_ptr: tl.tensor,
    copy_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    row: tl.tensor,  # [M]
    rows: tl.tensor,
    sources: tl.tensor,  # from `_sources`, or None
    COPY: tl.constexpr,
) -> None:
    column = tl.arange(0, triton.next_power_of_2(COPY.width))
    inside = (row < rows)[:, None] & (column < COPY.width)[None, :]
    if sources is None:
        x = tl.load(x_ptr + (row * COPY.width)[:, None] + column[None, :], inside, 0.0)
    else:
        x = tl.load(x_ptr + sources, sources >= 0, 0.0)
    if amax_ptr is not None:
        amax = amax_of(x)
        tl.store(amax_ptr + row, amax, row < rows)
        x = into_fp16(x, exponent_of(amax)[:, None])
    row_ptr = copy_ptr + (row * COPY.stride)[:, None]
    tl.store(row_ptr + swizzled(column, COPY.swizzle)[None, :], x, inside)


@triton.jit(
    do_not_specialize=["slots", "rows"], do_not_specialize_on_alignment=["ids_ptr", "map_ptr"]
)
def prepare_kernel(
    ids_ptr: tl.tensor,  # [slots], or None for a dense layer
    map_ptr: tl.tensor,  # [EXPERTS.total], or None
    frames_ptr: tl.tensor,  # [EXPERTS.local], or None
    sorted_ids_ptr: tl.tensor,  # see sort_slots; None where nothing is sorted
    block_experts_ptr: tl.tensor,
    x_ptr: tl.tensor,  # [tokens, K]
    copy_ptr: tl.tensor,  # [rows, K], or None where x serves as it is
    amax_ptr: tl.tensor,  # bf16 [rows] where the copy is scaled into fp16, else None
    order_ptr: tl.tensor,  # where the copy has a row for each slot, in its expert's order
    slots: tl.int32,
    rows: tl.int32,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    SORT_WIDTH: tl.constexpr,
    COPY: tl.constexpr,  # StateConstants, or None
    COPY_ROWS: tl.constexpr,
    GATHER: tl.constexpr,  # or None
) -> None:
    """A program for each expert, then one for each COPY_ROWS rows."""
    program = tl.program_id(0)
    if sorted_ids_ptr is not None:
        if program < EXPERTS.local:
            pointers = (ids_ptr, map_ptr, frames_ptr, sorted_ids_ptr, block_experts_ptr)
            sort_slots(*pointers, program, slots, EXPERTS, BLOCK_M, SORT_WIDTH)
            return
        program -= EXPERTS.local
    if copy_ptr is not None:
        row = program * COPY_ROWS + tl.arange(0, COPY_ROWS)
        sources = None
        if order_ptr is not None:
            expert = local_id(tl.load(ids_ptr + tl.minimum(row, rows - 1)), map_ptr, EXPERTS)
            sources = _sources(order_ptr, row, tl.where(row < rows, expert, -1), GATHER, COPY.width)
        _copy_rows(x_ptr, copy_ptr, amax_ptr, row, rows, sources, COPY)


def prepare(
    x: torch.Tensor,
    copy: States | None,
    order: torch.Tensor | None,
    routing: Routing,
    blocks: Blocks | None,
    gpu: Gpu,
) -> None:
    """Sort the slots into `blocks`, and bring `x` into the form that `copy` has.

    With `order`, the copy has a row for each slot, whose columns are in its expert's order.
    """
    sorted_ids = blocks.sorted_ids if blocks else None
    if sorted_ids is None and copy is None:
        return
    block_m = 0 if sorted_ids is None else sorted_ids.shape[1]
    rows, row_width = len(copy.values if copy else x), triton.next_power_of_2(x.shape[1])
    gather = None
    if order is not None:
        gather = GatherConstants(order.shape[1], order.shape[2], order.stride(0), rows // len(x))

    ids_at_once = block_m and sort_width(block_m)
    sorting_warps = ids_at_once // (gpu.traits.ids_per_thread * gpu.warp_size)
    warps = max(4, sorting_warps, min(16, row_width // 2048))
    copy_rows = max(1, 1024 * warps // row_width)
    sorters, copiers = block_m and routing.experts, ceil_div(rows, copy_rows) if copy else 0
    prepare_kernel[(sorters + copiers,)](
        **routing.arguments,
        frames_ptr=routing.frames,
        sorted_ids_ptr=sorted_ids,
        block_experts_ptr=blocks and blocks.experts,
        x_ptr=x if copy else None,
        copy_ptr=copy and copy.values,
        amax_ptr=copy and copy.amax,
        order_ptr=order,
        slots=routing.slots,
        rows=rows,
        BLOCK_M=block_m,
        SORT_WIDTH=ids_at_once,
        COPY=copy and copy.constants(),
        COPY_ROWS=copy_rows,
        GATHER=gather,
        num_warps=warps,
        **FUSED,
    )
