"""Give each expert of a call a frame of the cache's pool. `core/directory.py` has the policy."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core import directory as policy
from vllm_asym_moe.core.directory import Directory
from vllm_asym_moe.core.kernels.routing import Routing, experts_of
from vllm_asym_moe.core.kernels.target import FUSED

MAX_CAPACITY = tl.constexpr(policy.MAX_CAPACITY)
KEPT = tl.constexpr(policy.KEPT)


class DirectoryConstants(NamedTuple):
    layers: int
    width: int
    capacity: int


@triton.jit
def _as_tensor(VALUES: tl.constexpr) -> tl.tensor:
    index, values = tl.arange(0, len(VALUES)), tl.zeros([len(VALUES)], tl.float32)
    for i in tl.static_range(len(VALUES)):
        values = tl.where(index == i, VALUES[i], values)
    return values


@triton.jit
def _keys(directory: Directory, layer: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """For each frame, its worth and then its number. The least is taken first."""
    frame = tl.arange(0, triton.next_power_of_2(SIZES.capacity))
    # Past the end, a frame seems to be this layer's. Those are kept, in use or not.
    owner = tl.load(directory.owners + frame, frame < SIZES.capacity, layer * SIZES.width)
    usage = tl.load(directory.usage + tl.maximum(owner, 0))
    since = layer - owner // SIZES.width
    since = tl.where(since < 0, since + SIZES.layers, since)
    worth = tl.where(owner < 0, -1.0, usage + usage * usage * (since * (1 / SIZES.layers)))
    keys = worth.to(tl.int32, bitcast=True) & -MAX_CAPACITY | frame
    return tl.where((owner < 0) | (since > 0), keys, KEPT)


@triton.jit(
    do_not_specialize=["layer", "slots"], do_not_specialize_on_alignment=["ids_ptr", "map_ptr"]
)
def admit_kernel(
    ids_ptr: tl.tensor,  # [slots]
    map_ptr: tl.tensor,  # [EXPERTS.total], or None
    directory: Directory,
    mirror_ptr: tl.tensor,  # int64 [2] in host memory, which gets the counts
    layer: tl.int32,
    slots: tl.int32,
    weight: tl.float32,
    EXPERTS: tl.constexpr,
    SIZES: tl.constexpr,  # DirectoryConstants
    SPANS: tl.constexpr,
    SHARES: tl.constexpr,
    IDS_AT_ONCE: tl.constexpr,
) -> None:
    """One program. Warps may load the same entry, so a barrier parts its loads from its store."""
    WIDTH: tl.constexpr = SIZES.width
    expert, which = tl.arange(0, WIDTH), tl.arange(0, 2)
    entry = layer * WIDTH + expert
    span = layer * len(SPANS) + tl.arange(0, len(SPANS))
    averages_ptr = directory.averages + span[:, None] * WIDTH + expert[None, :]
    frame, counts = tl.load(directory.frames + entry), tl.load(directory.counts + which)
    averages, seen = tl.load(averages_ptr), tl.load(directory.seen + span)

    # Find the experts that the call uses, and those of them that are absent.
    choices = tl.zeros([WIDTH], tl.int32)
    for first in range(0, slots, IDS_AT_ONCE):
        chosen = experts_of(ids_ptr, map_ptr, first + tl.arange(0, IDS_AT_ONCE), slots, EXPERTS)
        choices += tl.histogram(chosen, WIDTH, chosen >= 0)
    used = (choices > 0).to(tl.int32)
    absent = tl.where(frame < 0, used, 0)
    uses, misses = tl.sum(used), tl.sum(absent)
    tl.debug_barrier()

    # Count the call.
    seen += weight * (1 - seen / _as_tensor(SPANS))
    averages += (used[None, :] - averages) * (weight / seen)[:, None]
    tl.store(directory.seen + span, seen)
    tl.store(averages_ptr, averages)
    tl.store(directory.usage + entry, tl.sum(averages * _as_tensor(SHARES)[:, None], 0))
    counts += tl.where(which == 0, uses - misses, misses)
    tl.store(directory.counts + which, counts)
    if layer == 0:  # a store to the host is slow to finish
        tl.store(mirror_ptr + which, counts)
    tl.store(directory.missed + expert, -1, expert >= misses)

    # Take a frame for each absent expert. A turn costs far less than the copy that follows it.
    if misses > 0:
        keys, turn = _keys(directory, layer, SIZES), tl.cumsum(absent) * absent - 1
        victim = tl.zeros([WIDTH], tl.int32)
        for i in range(misses):
            least = tl.min(keys)
            keys = tl.where(keys == least, KEPT, keys)
            victim = tl.where(turn == i, least & (MAX_CAPACITY - 1), victim)
        evicted = tl.load(directory.owners + victim, turn >= 0, -1)
        tl.debug_barrier()
        tl.store(directory.frames + evicted, -1, evicted >= 0)
        tl.store(directory.owners + victim, entry, turn >= 0)
        tl.store(directory.frames + entry, victim, turn >= 0)
        tl.store(directory.missed + turn, expert, turn >= 0)


def admit(
    directory: Directory, mirror: torch.Tensor, layer: int, routing: Routing, weight: float
) -> None:
    layers, width = directory.frames.shape
    sizes = DirectoryConstants(layers, width, len(directory.owners))
    # The keys stay in registers.
    warps = min(16, max(4, triton.next_power_of_2(sizes.capacity) // 1024))
    admit_kernel[(1,)](
        **routing.arguments,
        directory=directory,
        mirror_ptr=mirror,
        layer=layer,
        slots=routing.slots,
        weight=weight,
        SIZES=sizes,
        SPANS=policy.SPANS,
        SHARES=policy.SHARES,
        IDS_AT_ONCE=64 * warps,
        num_warps=warps,
        **FUSED,
    )
