"""An unpacked weight, and the steps that reshape it without changing a value."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.element import INT8, Element


def group_count(columns: int, group_size: int | None, first_column: int = 0) -> int:
    """Groups that `columns` columns touch when they start at `first_column` of the whole weight."""
    return ceil_div(first_column % group_size + columns, group_size) if group_size else 1


def finer_groups(
    columns: int, group_size: int | None, first_column: int, finer: int, device: torch.device
) -> torch.Tensor:
    """For each group of `finer` columns, the index of the group of `group_size` that holds it."""
    index = torch.arange(group_count(columns, finer, first_column), device=device)
    return (index * finer + first_column % group_size) // group_size if group_size else index * 0


@dataclass(frozen=True)
class Codes:
    """Weights `value * scale * row_scale`, with one code to a byte."""

    codes: torch.Tensor  # uint8 [E, N, K]
    scale: torch.Tensor  # [E, N, groups], as `element` holds them
    zero: torch.Tensor  # uint8 [E, N, groups]: the code whose value is 0
    group_size: int | None
    first_column: int = 0
    element: Element = INT8  # which reads integers of any width
    row_scale: torch.Tensor | None = None  # float32 [E, N]

    def steps(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The weight of a value of 1 in each group, [E, N, groups]."""
        scale = self.element.scales(self.scale).to(dtype)
        return scale if self.row_scale is None else scale * self.row_scale[..., None].to(dtype)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The weights, [E, N, K]."""
        columns = self.codes.shape[-1]
        lead = self._lead
        size = min(self.group_size or columns, lead + columns)  # a group may be wider than the row
        grouped = F.pad(self.codes, (lead, -(lead + columns) % size)).unflatten(-1, (-1, size))
        weights = self.element.values(grouped, self.zero[..., None], dtype)
        return weights.mul_(self.steps(dtype)[..., None]).flatten(-2)[..., lead : lead + columns]

    def split_groups(self, group_size: int) -> "Codes":
        """The same weights in smaller groups. `group_size` must divide the present one."""
        if group_size == self.group_size:
            return self
        columns, device = self.codes.shape[-1], self.codes.device
        source = finer_groups(columns, self.group_size, self.first_column, group_size, device)
        return replace(
            self, scale=self.scale[..., source], zero=self.zero[..., source], group_size=group_size
        )

    def pad_columns(self, width: int) -> "Codes":
        """Add zero weights: in front back to the edge of the first group, behind up to `width`."""
        lead, tail = self._lead, width - self._lead - self.codes.shape[-1]
        if not lead and not tail:
            return self
        rows = self.codes.shape[:-1]
        front, back = (
            self.zero[..., :1].expand(*rows, lead),
            self.zero[..., -1:].expand(*rows, tail),
        )
        source = torch.arange(group_count(width, self.group_size), device=self.codes.device)
        source = source.clamp(max=self.scale.shape[-1] - 1)
        codes = torch.cat([front, self.codes, back], -1)
        scale, zero = self.scale[..., source], self.zero[..., source]
        return replace(self, codes=codes, scale=scale, zero=zero, first_column=0)

    @property
    def _lead(self) -> int:
        return self.first_column % self.group_size if self.group_size else 0
