"""The columns that a tensor-parallel rank holds of a dense weight, wherever its share may lie.

A window starts at the edge of a group and is as wide as the kernels like, so it is an ordinary
weight. Its columns outside the rank's share multiply zeros. All ranks' windows have one shape.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from vllm_asym_moe.core.bitpack import round_up
from vllm_asym_moe.core.codes import group_count
from vllm_asym_moe.core.layout import COLUMN_MULTIPLE, PANEL_ROWS, MatrixLayout, plan_matrix
from vllm_asym_moe.core.reordering import spread_width
from vllm_asym_moe.core.weight import GROUP_MULTIPLE, Scheme


@dataclass(frozen=True)
class Window:
    stored: Scheme
    share: int  # inputs of each rank
    width: int
    group_size: int | None  # divides the stored one
    # A reordered share has some of every group's columns, which `spread` lays out in the window.
    scattered: bool = False

    def layout(self, rows: int) -> MatrixLayout:
        return plan_matrix(rows, self.width, [Scheme(self.stored.bits, self.group_size)])

    @property
    def row_bytes(self) -> float:
        return self.layout(PANEL_ROWS).used_bytes / PANEL_ROWS

    def lead(self, rank: int) -> int:
        """Columns in front of the rank's share."""
        return rank * self.share % (self.group_size or GROUP_MULTIPLE)

    def padded(self, x: torch.Tensor, rank: int) -> torch.Tensor:
        """The rank's inputs, each in its column. Gathered ones already are."""
        missing, lead = self.width - x.shape[-1], self.lead(rank)
        return F.pad(x, (lead, missing - lead)) if missing else x

    def codes(self, words: torch.Tensor, rank: int) -> torch.Tensor:
        """From int32 [rows, words] of codes that run across words, none of which is unpacked."""
        bits = self.stored.bits
        first, skipped = divmod((rank * self.share - self.lead(rank)) * bits // 8, 4)
        count = self.width * bits // 32 + bool(skipped)
        part = words[:, first : first + count]
        if missing := count - part.shape[1]:
            part = F.pad(part, (0, missing))
        if not skipped:
            return part
        octets = part.reshape(-1).view(torch.uint8).view(len(part), -1)[:, skipped : skipped - 4]
        return octets.flatten().clone().view(torch.int32).view(len(part), -1)

    def groups(self, rank: int, device: torch.device) -> torch.Tensor:
        """The stored group that each of the window's lies in."""
        start = rank * self.share - self.lead(rank)
        index = torch.arange(group_count(self.width, self.group_size), device=device)
        if not (self.group_size and self.stored.group_size):
            return index
        # Another rank's scales could widen the row's range, so the last of its own is repeated.
        columns = (start + index * self.group_size).clamp(max=(rank + 1) * self.share - 1)
        return columns // self.stored.group_size


def plan_window(stored: Scheme, columns: int, ranks: int, reordered: bool = False) -> Window:
    """Groups that divide the share cost only scales, and spare a launch that pads the inputs.

    Where there are none, smaller groups need less padding and more scales, so each is weighed.
    """
    share, whole = columns // ranks, stored.group_size
    if reordered and whole and ranks > 1:
        return Window(stored, share, spread_width(columns, whole, ranks), GROUP_MULTIPLE, True)

    def with_group(size: int | None) -> Window:
        lead = max(map(Window(stored, share, share, size).lead, range(ranks)))
        return Window(stored, share, round_up(lead + share, COLUMN_MULTIPLE), size)

    if whole is None:
        return with_group(None)
    sizes = (size for size in range(whole, 0, -GROUP_MULTIPLE) if whole % size == 0)
    return min(map(with_group, sizes), key=lambda each: (each.width > share, each.row_bytes))
