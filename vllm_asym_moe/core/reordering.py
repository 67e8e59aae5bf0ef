"""Activation reordering: a weight whose groups are scattered over its columns, as `g_idx` says.

Sorted by group, its columns are those of an ordinary weight, whose inputs then take the same order.
"""

from typing import NamedTuple

import torch

from vllm_asym_moe.core.bitpack import pack_codes, round_up, transpose_squares, unpack_codes
from vllm_asym_moe.core.codes import group_count
from vllm_asym_moe.core.layout import COLUMN_MULTIPLE
from vllm_asym_moe.core.weight import GROUP_MULTIPLE


def column_order(group_index: torch.Tensor) -> torch.Tensor:
    """[K] -> the columns, group by group."""
    return group_index.argsort(stable=True)


def take_codes(words: torch.Tensor, bits: int, count: int, index: torch.Tensor) -> torch.Tensor:
    """int32 [rows, words] of `count` codes -> those at `index`."""
    per_word = 32 // bits
    if bits not in (4, 8) or len(index) % per_word or len(words) % per_word:
        return pack_codes(unpack_codes(words, bits, count)[:, index], bits)
    # Packed along the rows instead, a column is a run of memory.
    width = len(words) // per_word
    squares = words.T.clone(memory_format=torch.contiguous_format).view(-1, per_word, width)
    taken = transpose_squares(squares, bits).view(-1, width).index_select(0, index)
    return transpose_squares(taken.view(-1, per_word, width), bits).view(-1, len(words)).T


class Spread(NamedTuple):
    """A dense weight's columns, sorted within the share of one tensor-parallel rank.

    A rank has only its own inputs, and so any number of each group's columns. Each such run is
    padded to whole groups of the smallest size.
    """

    columns: torch.Tensor  # [width]: of the share, or -1 for a zero
    groups: torch.Tensor  # [width / 16]: the stored group that each new one lies in


def spread_width(columns: int, group_size: int, ranks: int) -> int:
    """The most columns that a rank can need, so that no size depends on the values of `g_idx`."""
    share = columns // ranks
    runs = min(share, group_count(columns, group_size))
    return round_up(share + runs * (GROUP_MULTIPLE - 1), COLUMN_MULTIPLE)


def spread(group_index: torch.Tensor, width: int) -> Spread:
    """`group_index` is that of the share."""
    order, counts, device = column_order(group_index), group_index.bincount(), group_index.device
    in_order, padding = group_index[order].long(), -counts % GROUP_MULTIPLE
    places = torch.arange(len(order), device=device) + (padding.cumsum(0) - padding)[in_order]
    columns, groups = order.new_full((width,), -1), order.new_zeros(width // GROUP_MULTIPLE)
    columns[places], groups[places // GROUP_MULTIPLE] = order, in_order
    return Spread(columns, groups)
