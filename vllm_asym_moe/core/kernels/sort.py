"""Sort slots by expert and cut them into blocks, without atomics."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.kernels.routing import Routing, experts_of, frame_of


@triton.jit
def sort_slots(
    ids_ptr: tl.tensor,  # [slots]
    map_ptr: tl.tensor,  # [EXPERTS.total], or None
    frames_ptr: tl.tensor,  # [EXPERTS.local], or None
    sorted_ids_ptr: tl.tensor,  # [blocks, BLOCK_M]: each block's slots, then -1
    block_experts_ptr: tl.tensor,  # [blocks]: each block's expert, as `frame_of` gives it, or -1
    expert: tl.tensor,
    slots: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program reads all ids twice, WIDTH at a time, and lists those of its own expert."""
    index = tl.arange(0, WIDTH)

    earlier = tl.zeros([WIDTH], tl.int32)
    for first in range(0, slots, WIDTH):
        owner = experts_of(ids_ptr, map_ptr, first + index, slots, EXPERTS)
        earlier += ((owner >= 0) & (owner < expert)).to(tl.int32)
    start = tl.sum(earlier)
    # Each earlier expert wastes less than one block, so this needs no other program's count.
    first_block = start // BLOCK_M + expert
    sorted_ids_ptr += first_block * BLOCK_M

    count = 0
    for first in range(0, slots, WIDTH):
        owner = experts_of(ids_ptr, map_ptr, first + index, slots, EXPERTS)
        mine = (owner == expert).to(tl.int32)
        tl.store(sorted_ids_ptr + count + tl.cumsum(mine) - 1, first + index, mine != 0)
        count += tl.sum(mine)
    spare = count + tl.arange(0, BLOCK_M)
    tl.store(sorted_ids_ptr + spare, -1, spare < tl.cdiv(count, BLOCK_M) * BLOCK_M)

    # Blocks up to the next expert's first, or up to the very last, are this program's to mark.
    end = tl.where(expert == EXPERTS.local - 1, slots, start + count)
    blocks = end // BLOCK_M + expert + 1 - first_block
    for first in range(0, blocks, WIDTH):
        block = first + index
        owner = tl.where(block * BLOCK_M < count, frame_of(expert, frames_ptr), -1)
        tl.store(block_experts_ptr + first_block + block, owner, block < blocks)


@dataclass(frozen=True)
class Blocks:
    """Slots, in blocks that share an expert. See sort_slots for the two tensors."""

    count: int
    live: int  # about how many are not empty
    sorted_ids: torch.Tensor | None = None
    experts: torch.Tensor | None = None

    @classmethod
    def empty(cls, routing: Routing, tokens: int, size: int) -> "Blocks":
        if (ids := routing.ids) is None:
            return cls(count := ceil_div(tokens, size), count)
        count = ids.numel() // size + routing.experts
        sorted_ids = ids.new_empty(count, size, dtype=torch.int32)
        slots = ceil_div(ids.numel() * routing.experts, routing.global_experts)
        live = max(min(slots, routing.experts), ceil_div(slots, size))
        return cls(count, live, sorted_ids, sorted_ids.new_empty(count))


def sort_width(block: int) -> int:
    """Ids that a program reads at once. The size of a block stands in for that of the batch."""
    return min(max(512, 2 * block**2), 8192)
