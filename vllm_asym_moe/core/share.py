"""A tensor-parallel rank's share of a weight, and how it is cut from the whole tensors."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from vllm_asym_moe.core.bitpack import ceil_div, pack_codes, unpack_codes
from vllm_asym_moe.core.layout import ExpertsLayout, plan_experts
from vllm_asym_moe.core.packing import WEIGHTS_AT_ONCE
from vllm_asym_moe.core.reordering import take_codes
from vllm_asym_moe.core.weight import Grouping


def rank_range(count: int, rank: int, ranks: int) -> range:
    return range(rank * (count // ranks), (rank + 1) * (count // ranks))


@dataclass(frozen=True)
class Share:
    """Some rows and columns of an [N, K] weight. They may start inside a group or a word.

    With an order, they are counted in the weight whose rows or columns were put in it.
    """

    shape: tuple[int, int]
    rows: range
    columns: range
    bits: int  # at which its codes are held

    @property
    def words(self) -> int:
        """In a row of its codes."""
        return ceil_div(len(self.columns) * self.bits, 32)

    def groups(self, group_size: int | None) -> range:
        size = group_size or self.shape[1]
        return range(self.columns.start // size, ceil_div(self.columns.stop, size))

    def codes(
        self,
        words: torch.Tensor,  # int32 [N, words]
        bits: int,
        device: torch.device,  # for any unpacking
        padded_words: bool | None = None,
        row_order: torch.Tensor | None = None,
        column_order: torch.Tensor | None = None,
    ) -> torch.Tensor:
        width = self.shape[1]
        if column_order is None:
            words = self.take_rows(words, row_order)
            return self._cut(words, bits, width, self.columns, device, padded_words)
        words = self._cut(words, bits, width, range(width), device, padded_words)
        words = take_codes(words, self.bits, width, column_order[_slice(self.columns)])
        return self.take_rows(words if row_order is None else words.contiguous(), row_order)

    def per_group(
        self, tensor: torch.Tensor, group_size: int | None, row_order: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Of scales or unpacked zero points, [N, groups]."""
        return self.take_rows(tensor[:, _slice(self.groups(group_size))], row_order)

    def packed_zeros(
        self, words: torch.Tensor, bits: int, group_size: int | None, device: torch.device
    ) -> torch.Tensor:
        """Of zero points that are packed along the rows, int32 [words, groups]."""
        own = words[:, _slice(self.groups(group_size))].mT
        return self._cut(own, bits, self.shape[0], self.rows, device, None).mT

    def take_rows(self, tensor: torch.Tensor, order: torch.Tensor | None = None) -> torch.Tensor:
        rows = _slice(self.rows)
        return tensor[rows] if order is None else tensor.index_select(0, order[rows])

    def _cut(
        self,
        words: torch.Tensor,
        bits: int,
        count: int,
        part: range,
        device: torch.device,
        padded_words: bool | None,
    ) -> torch.Tensor:
        """`part` of the `count` codes along the last axis."""
        if 32 % bits == 0:  # cut whole words first, so that a rank reads only its share
            first, skipped = divmod(part.start, 32 // bits)
            words = words[:, first : ceil_div(part.stop * bits, 32)]
            if bits == self.bits and not skipped:
                return words
            count, part = skipped + len(part), range(skipped, skipped + len(part))
        pieces = words.to(device).split(max(1, WEIGHTS_AT_ONCE // count))
        codes = (unpack_codes(piece, bits, count, padded_words) for piece in pieces)
        return torch.cat([pack_codes(each[:, _slice(part)], self.bits) for each in codes])


@dataclass(frozen=True)
class ExpertsShape:
    """All that the layout of a whole layer's experts depends on."""

    hidden: int
    intermediate: int
    gated: bool
    gate_up: Collection[Grouping]
    down: Collection[Grouping]

    def layout(self, rank: int, ranks: int) -> ExpertsLayout:
        own = rank_range(self.intermediate, rank, ranks)
        return plan_experts(self.hidden, len(own), self.gated, self.gate_up, self.down, own.start)


def _slice(part: range) -> slice:
    return slice(part.start, part.stop)
