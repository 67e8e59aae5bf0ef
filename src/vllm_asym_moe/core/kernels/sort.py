"""Sort slots by expert and cut them into blocks, in one launch and without atomics."""

import triton
import triton.language as tl

from vllm_asym_moe.core.kernels.routing import local_expert


@triton.jit
def _owners(
    ids_ptr: tl.tensor,
    map_ptr: tl.tensor,
    slot: tl.tensor,
    slots: tl.tensor,
    EXPERTS: tl.constexpr,
    GLOBAL_EXPERTS: tl.constexpr,
) -> tl.tensor:
    owner = local_expert(ids_ptr, map_ptr, tl.minimum(slot, slots - 1), EXPERTS, GLOBAL_EXPERTS)
    return tl.where(slot < slots, owner, -1)


@triton.jit(do_not_specialize=["ids_ptr", "map_ptr", "slots"])
def sort_kernel(
    ids_ptr: tl.tensor,  # [slots]
    map_ptr: tl.tensor,  # [GLOBAL_EXPERTS], or None
    order_ptr: tl.tensor,  # [slots]: expert 0's slots, then expert 1's, ...
    blocks_ptr: tl.tensor,  # [slots // TOKENS + EXPERTS, 3]: expert, start in order, slots left
    slots: tl.int32,
    TOKENS: tl.constexpr,  # in a block
    EXPERTS: tl.constexpr,
    GLOBAL_EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Grid (EXPERTS,): each program reads all ids and places its own expert's."""
    expert = tl.program_id(0)
    index = tl.arange(0, WIDTH)

    earlier = tl.zeros([WIDTH], tl.int32)
    for first in range(0, slots, WIDTH):
        owner = _owners(ids_ptr, map_ptr, first + index, slots, EXPERTS, GLOBAL_EXPERTS)
        earlier += ((owner >= 0) & (owner < expert)).to(tl.int32)
    start = tl.sum(earlier)

    end = start
    for first in range(0, slots, WIDTH):
        owner = _owners(ids_ptr, map_ptr, first + index, slots, EXPERTS, GLOBAL_EXPERTS)
        mine = (owner == expert).to(tl.int32)
        tl.store(order_ptr + end + tl.cumsum(mine) - 1, first + index, mine != 0)
        end += tl.sum(mine)

    # Each earlier expert wastes less than one block, so this start needs no other program's count.
    # Blocks up to the next expert's first are marked empty by having no slots left.
    first_block = start // TOKENS + expert
    end_block = tl.where(expert == EXPERTS - 1, slots, end) // TOKENS + expert + 1
    for first in range(first_block, end_block, WIDTH):
        block = first + index
        block_start = start + (block - first_block) * TOKENS
        tl.store(blocks_ptr + block * 3, expert, block < end_block)
        tl.store(blocks_ptr + block * 3 + 1, block_start, block < end_block)
        tl.store(blocks_ptr + block * 3 + 2, end - block_start, block < end_block)
