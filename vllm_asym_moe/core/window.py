"""The columns that a tensor-parallel rank holds of a dense weight: its share, and padding.

A window starts at the edge of a group, so it is an ordinary weight. Its padding multiplies zeros.
All ranks' windows have one shape. docs/architecture.md has a picture.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from vllm_asym_moe.core.bitpack import round_up
from vllm_asym_moe.core.layout import (
    COLUMN_MULTIPLE,
    PANEL_ROWS,
    MatrixLayout,
    finer_sizes,
    plan_matrix,
)
from vllm_asym_moe.core.reordering import spread_width
from vllm_asym_moe.core.weight import GROUP_MULTIPLE, Grouping


@dataclass(frozen=True)
class Window:
    stored: Grouping
    share: int  # inputs of each rank
    width: int
    group_size: int | None  # divides the stored one
    # A reordered share has some of every group's columns, which `spread` lays out in the window.
    scattered: bool = False

    def layout(self, rows: int) -> MatrixLayout:
        return plan_matrix(rows, self.width, [Grouping(self.stored.element, self.group_size)])

    @property
    def row_bytes(self) -> float:
        return self.layout(PANEL_ROWS).used_bytes / PANEL_ROWS

    def lead(self, rank: int) -> int:
        """Columns of padding in front of the rank's share."""
        return rank * self.share % self.group_size if self.group_size else 0

    def padded(self, x: torch.Tensor, rank: int) -> torch.Tensor:
        """The rank's inputs, each in its column. Gathered ones already are."""
        missing, lead = self.width - x.shape[-1], self.lead(rank)
        return F.pad(x, (lead, missing - lead)) if missing else x


def plan_window(stored: Grouping, columns: int, ranks: int, reordered: bool = False) -> Window:
    """Groups that divide the share cost only scales, and spare a launch that pads the inputs.

    Where there are none, smaller groups need less padding and more scales, so each is weighed.
    """
    share, whole = columns // ranks, stored.group_size
    if reordered and whole and ranks > 1:
        return Window(stored, share, spread_width(columns, whole, ranks), GROUP_MULTIPLE, True)
    if whole is None or share % whole == 0:
        return Window(stored, share, share, whole)

    def with_group(size: int) -> Window:
        lead = max(map(Window(stored, share, share, size).lead, range(ranks)))
        return Window(stored, share, round_up(lead + share, COLUMN_MULTIPLE), size)

    windows = map(with_group, finer_sizes(whole))
    return min(windows, key=lambda each: (each.width > share, each.row_bytes))
