"""From a slot, which is one token's one choice, to the expert that serves it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


class ExpertCounts(NamedTuple):
    local: int
    total: int  # on all ranks


@triton.jit
def local_id(
    expert: tl.tensor,  # a global id
    map_ptr: tl.tensor,  # [EXPERTS.total] local ids, or None
    EXPERTS: tl.constexpr,
) -> tl.tensor:
    """int32, -1 where the slot is to be skipped."""
    known = (expert >= 0) & (expert < EXPERTS.total)
    if map_ptr is not None:
        expert = tl.load(map_ptr + tl.where(known, expert, 0))
        known &= (expert >= 0) & (expert < EXPERTS.local)
    return tl.where(known, expert.to(tl.int32), -1)


@triton.jit
def experts_of(
    ids_ptr: tl.tensor,
    map_ptr: tl.tensor,
    slot: tl.tensor,
    slots: tl.tensor,
    EXPERTS: tl.constexpr,
) -> tl.tensor:
    """Each slot's `local_id`, and -1 past the last slot."""
    expert = local_id(tl.load(ids_ptr + tl.minimum(slot, slots - 1)), map_ptr, EXPERTS)
    return tl.where(slot < slots, expert, -1)


@triton.jit
def frame_of(
    expert: tl.tensor,  # a local id, or -1
    frames_ptr: tl.tensor,  # [EXPERTS.local], or None without a cache
) -> tl.tensor:
    """Where the expert lies in the matrices."""
    if frames_ptr is not None:
        expert = tl.where(expert < 0, -1, tl.load(frames_ptr + tl.maximum(expert, 0)))
    return expert


@dataclass(frozen=True)
class Routing:
    ids: torch.Tensor | None = None  # [tokens, top_k]; None for a dense layer
    expert_map: torch.Tensor | None = None
    experts: int = 1
    frames: torch.Tensor | None = None  # PackedExperts'

    @property
    def global_experts(self) -> int:
        return self.experts if self.expert_map is None else len(self.expert_map)

    @property
    def slots(self) -> int:
        return 0 if self.ids is None else self.ids.numel()

    def doubled(self) -> "Routing":
        """Two slots in the place of each."""
        assert self.ids is not None
        return replace(self, ids=self.ids.repeat_interleave(2, 1))

    @property
    def arguments(self) -> dict[str, Any]:
        counts = ExpertCounts(self.experts, self.global_experts)
        return {"ids_ptr": self.ids, "map_ptr": self.expert_map, "EXPERTS": counts}
