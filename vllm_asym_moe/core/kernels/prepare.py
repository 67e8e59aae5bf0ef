"""The one launch before a grouped GEMM: some programs sort slots, the others copy inputs."""

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.kernels import launch
from vllm_asym_moe.core.kernels.inputs import Inputs, copy_rows
from vllm_asym_moe.core.kernels.routing import Routing, local_expert
from vllm_asym_moe.core.kernels.sort import Blocks, sort_slots, sort_width


@triton.jit
def _sources(
    columns_ptr: tl.tensor,
    slot: tl.tensor,  # [some slots]
    expert: tl.tensor,  # of each
    GATHER: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """[slots, columns]: where x holds what each column of the slot's expert multiplies, or -1."""
    ORDERS: tl.constexpr = GATHER[0]  # a slot takes the next of its expert's orders
    COLUMNS: tl.constexpr = GATHER[1]
    EXPERT_STRIDE: tl.constexpr = GATHER[2]
    SLOTS_PER_INPUT: tl.constexpr = GATHER[3]
    column = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    first = expert * EXPERT_STRIDE + slot % ORDERS * COLUMNS
    wanted = (expert >= 0)[:, None] & (column < COLUMNS)
    source = tl.load(columns_ptr + first[:, None] + column, wanted, -1)
    known = (source >= 0) & (source < COLUMNS)
    return tl.where(known, (slot // SLOTS_PER_INPUT * WIDTH)[:, None] + source, -1)


@triton.jit(
    do_not_specialize=["slots", "rows"], do_not_specialize_on_alignment=["ids_ptr", "map_ptr"]
)
def prepare_kernel(
    ids_ptr: tl.tensor,  # [slots], or None for a dense layer
    map_ptr: tl.tensor,  # [GLOBAL_EXPERTS], or None
    order_ptr: tl.tensor,  # see sort_slots; None where nothing is sorted
    blocks_ptr: tl.tensor,
    x_ptr: tl.tensor,  # see copy_rows
    copy_ptr: tl.tensor,  # None where x serves as it is
    peaks_ptr: tl.tensor,
    columns_ptr: tl.tensor,  # [EXPERTS, orders, columns] where each slot gets a row, else None
    slots: tl.int32,
    rows: tl.int32,
    EXPERTS: tl.constexpr,
    GLOBAL_EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
    SORT_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    COPY_STRIDE: tl.constexpr,
    COPY_ROWS: tl.constexpr,
    DEALT: tl.constexpr,
    GATHER: tl.constexpr,  # see _sources
) -> None:
    """A program for each expert, then one for each COPY_ROWS rows."""
    program = tl.program_id(0)
    if order_ptr is not None:
        if program < EXPERTS:
            pointers = (ids_ptr, map_ptr, order_ptr, blocks_ptr)
            sort_slots(*pointers, program, slots, TOKENS, EXPERTS, GLOBAL_EXPERTS, SORT_WIDTH)
            return
        program -= EXPERTS
    if copy_ptr is not None:
        row = program * COPY_ROWS + tl.arange(0, COPY_ROWS)
        sources = None
        if columns_ptr is not None:
            expert = local_expert(
                ids_ptr, map_ptr, tl.minimum(row, rows - 1), EXPERTS, GLOBAL_EXPERTS
            )
            sources = _sources(columns_ptr, row, tl.where(row < rows, expert, -1), GATHER, WIDTH)
        copy_rows(x_ptr, copy_ptr, peaks_ptr, row, rows, sources, WIDTH, COPY_STRIDE, DEALT)


def prepare(
    x: torch.Tensor,
    routing: Routing,
    block: int,
    rescale: bool = False,
    dealt: int = 0,
    order: torch.Tensor | None = None,
) -> tuple[Inputs, Blocks]:
    """Blocks of `block` slots, unless that is 0, and `x`: scaled into fp16 or dealt, if asked.

    With `order`, the result has a row for each slot, whose columns are in its expert's order.
    """
    (rows, width), ids = x.shape, routing.ids if block else None
    blocks = Blocks.empty(routing, rows, block) if block else Blocks(0, 0)
    copy = peaks = gather = None
    if order is not None:
        assert routing.ids is not None
        rows = routing.ids.numel()
        gather = (*order.shape[1:], order.stride(0), rows // len(x))
    if rescale or dealt or gather:
        copy = launch.scratch(x, rows, width, torch.float16 if rescale else x.dtype)
        peaks = x.new_empty(rows, 1, dtype=torch.bfloat16) if rescale else None
    if ids is None and copy is None:
        return Inputs(x), blocks

    row_width = triton.next_power_of_2(width)
    ids_at_once = 0 if ids is None else sort_width(block)
    warps = min(16, max(4, ids_at_once // 512, row_width // 2048))
    copy_rows = max(1, 1024 * warps // row_width)
    sorters = 0 if ids is None else routing.experts
    copiers = 0 if copy is None else ceil_div(rows, copy_rows)
    prepare_kernel[(sorters + copiers,)](
        **routing.arguments,
        order_ptr=blocks.order,
        blocks_ptr=blocks.table,
        x_ptr=None if copy is None else x,
        copy_ptr=copy,
        peaks_ptr=peaks,
        columns_ptr=order,
        slots=0 if ids is None else ids.numel(),
        rows=rows,
        TOKENS=0 if ids is None else block,
        SORT_WIDTH=ids_at_once,
        WIDTH=width,
        COPY_STRIDE=0 if copy is None else copy.stride(0),
        COPY_ROWS=copy_rows,
        DEALT=dealt,
        GATHER=gather,
        num_warps=warps,
        **launch.FUSED,
    )
    return Inputs(x if copy is None else copy, peaks, dealt, rescale), blocks
