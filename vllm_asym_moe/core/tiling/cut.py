"""How grouped tiles cut one matrix into programs and steps."""

import math
from dataclasses import dataclass
from functools import cache

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.layout import PANEL_ROWS, MatrixLayout
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import GroupedTiles, Variant


def run_depth(layout: MatrixLayout, most: int) -> int:
    """Consecutive columns that a thread takes at each step. They must share a group."""
    return math.gcd(most, layout.group_size, layout.padded_columns)


def takes_wgmma(tiles: GroupedTiles, gpu: Gpu) -> bool:
    """Whether Triton multiplies with Hopper's instruction for four warps together."""
    return gpu.arch == "sm_90" and tiles.warps >= 4 and tiles.tokens >= 16


@dataclass(frozen=True)
class Cut:
    tiles: GroupedTiles
    rows: int  # in a stripe, which is a program's
    stripes: int
    lanes: int  # threads that share a quad of rows
    depth: int
    steps: int  # of `lanes * depth` columns
    dealt: int  # `depth` if the inputs must be stored in the operand's order, else 0
    wanted: int  # programs that splitting K should reach

    def parts(self, blocks: int, most: int) -> int:
        """Into how many parts K is split: none of them empty, and at least one."""
        needed = max(1, ceil_div(self.wanted, blocks * self.stripes))
        steps_each = max(1, self.steps // needed, ceil_div(self.steps, max(1, most)))
        return ceil_div(self.steps, steps_each)


@cache
def cut(layout: MatrixLayout, tiles: GroupedTiles, gpu: Gpu, variant: Variant) -> Cut:
    depth, columns = run_depth(layout, tiles.depth), layout.padded_columns
    rows, lanes, dealt = tiles.warps * PANEL_ROWS, gpu.warp_size // 16, 0
    if variant == "hopper":
        rows, lanes = tiles.warps * 32, 4
        if takes_wgmma(tiles, gpu):  # rows are dealt in whole steps
            depth = dealt = math.gcd(depth, columns // lanes)
    stripes, steps = ceil_div(layout.panels * PANEL_ROWS, rows), ceil_div(columns, lanes * depth)
    return Cut(tiles, rows, stripes, lanes, depth, steps, dealt, tiles.fill * gpu.compute_units)
