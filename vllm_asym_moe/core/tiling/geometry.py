"""How grouped tiles divide one matrix into programs, and K into steps."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.layout import PANEL_QUADS, PANEL_ROWS, MatrixLayout
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import GroupedTiles


class Operand(NamedTuple):
    """How a matrix instruction spreads operand A, the weights, over the threads of a warp."""

    name: str
    quads: int  # of rows in a warp; its other threads differ in their columns
    k_width: int  # consecutive columns in one thread's registers
    adjacent: int  # threads in a row that load adjacent quads


# AMD's WMMA and MFMA. The portable variant assumes it too.
WMMA = Operand("wmma", PANEL_QUADS, k_width=8, adjacent=PANEL_QUADS)
# NVIDIA's instruction for one warp.
MMA = Operand("mma", 8, k_width=8, adjacent=8)
# Hopper's, for four. Codes reach it through shared memory, where eight adjacent threads would
# cause bank conflicts.
WGMMA = Operand("wgmma", 8, k_width=2, adjacent=4)


def run_length(layout: MatrixLayout, most: int) -> int:
    """The consecutive columns that a thread takes at each step.

    They share a group. Without zero points they may be whole groups instead, since NVFP4's are so
    small that steps of one would double the loop's overhead.
    """
    longest = math.gcd(most, layout.padded_columns)
    whole_groups = not layout.element.has_zero and longest % layout.group_size == 0
    return longest if whole_groups else math.gcd(longest, layout.group_size)


def takes_wgmma(tiles: GroupedTiles, gpu: Gpu) -> bool:
    """Whether Triton multiplies with wgmma, in any variant."""
    return gpu.traits.wgmma and tiles.warps >= 4 and tiles.tokens >= 16


@dataclass(frozen=True)
class TileGeometry:
    tiles: GroupedTiles
    operand: Operand
    block_n: int  # rows of a stripe, which is one program's
    stripes: int
    k_lanes: int  # threads that share a quad of rows
    k_per_thread: int
    k_steps: int  # of `k_lanes * k_per_thread` columns
    wanted: int  # programs that split-K should reach

    @property
    def swizzle(self) -> int:
        """The inputs must be stored in the operand's order for runs of this length, unless 0."""
        return self.k_per_thread if self.operand is WGMMA else 0

    def split_k(self, blocks: int, most: int) -> int:
        """Into how many splits K is cut: at least one, and none of them empty."""
        needed = max(1, ceil_div(self.wanted, blocks * self.stripes))
        steps_each = max(1, self.k_steps // needed, ceil_div(self.k_steps, max(1, most)))
        return ceil_div(self.k_steps, steps_each)


@cache
def geometry_of(layout: MatrixLayout, tiles: GroupedTiles, gpu: Gpu) -> TileGeometry:
    operand = WMMA if gpu.variant != "hopper" else WGMMA if takes_wgmma(tiles, gpu) else MMA
    k_warps, columns = tiles.warps if tiles.warps_split_k else 1, layout.padded_columns
    block_n = tiles.warps // k_warps * operand.quads * 4
    k_lanes = k_warps * gpu.warp_size // operand.quads
    # Without matrix cores a thread reads a whole step of several rows at once, and long ones spill.
    k_per_thread = run_length(layout, tiles.depth if gpu.traits.matrix_cores else 8)
    if operand is WGMMA:  # inputs are swizzled in whole steps
        k_per_thread = math.gcd(k_per_thread, columns // k_lanes)
    stripes = ceil_div(layout.panels * PANEL_ROWS, block_n)
    k_steps, wanted = ceil_div(columns, k_lanes * k_per_thread), tiles.fill * gpu.compute_units
    return TileGeometry(tiles, operand, block_n, stripes, k_lanes, k_per_thread, k_steps, wanted)
