"""One rank's share of a layer's experts, from the checkpoint's tensors to the kernels' layout.

The parameters have the kernels' shapes from the start. Each expert's tensors wait in checkpoint
order inside that expert's own slice of them, which is never too small, and are repacked where they
lie. So loading needs no second copy of a layer, and a reload changes no address.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from vllm_asym_moe.core.bitpack import as_unsigned, ceil_div, pack_codes
from vllm_asym_moe.core.layout import ExpertsLayout, PackedMatrix
from vllm_asym_moe.core.share import Share, rank_range
from vllm_asym_moe.core.weight import QuantizedWeight
from vllm_asym_moe.formats.base import BIAS, WeightScheme, WeightSpec, weight_in_words
from vllm_asym_moe.formats.compressed_tensors.tensors import (
    GLOBAL_SCALE,
    GROUP_INDEX,
    PACK_QUANTIZED,
    PACKED,
    SCALE,
    ZERO_POINT,
    plain_zero_points,
)
from vllm_asym_moe.formats.experts import ExpertSchemes
from vllm_asym_moe.plugin.parts import SUFFIXES


@dataclass(frozen=True)
class Projection:
    """Gate, up or down, and the share of it that this rank holds."""

    name: str  # in the checkpoint
    schemes: tuple[WeightScheme, ...]  # by logical expert
    share: Share
    matrix: str  # "w13" or "w2", as the parameters' names start
    index: int = 0  # among the `count` projections that share the matrix
    count: int = 1

    @property
    def reordered(self) -> bool:
        return any(scheme.reordered for scheme in self.schemes)

    @property
    def widening_bytes(self) -> float:
        """What holding the codes at 4 or 8 bits adds to an average expert."""
        added = self.share.bits - sum(scheme.bits for scheme in self.schemes) / len(self.schemes)
        return added * len(self.share.rows) * len(self.share.columns) / 8

    def spec(self, expert: int) -> WeightSpec:
        return WeightSpec(self.schemes[expert], *self.share.shape)

    def region(self, parameter: torch.Tensor) -> torch.Tensor:
        """[local experts, elements]: the part of `parameter` that this projection may use."""
        return parameter.data.flatten(1).chunk(self.count, 1)[self.index]

    def staged(self, parameter: torch.Tensor, suffix: str, scheme: WeightScheme) -> torch.Tensor:
        """`parameter`, seen as the stacked checkpoint tensors of this share, at 4 or 8 bits."""
        region, share = self.region(parameter), self.share
        if suffix == GROUP_INDEX:
            return region
        rows, groups = len(share.rows), len(share.groups(scheme.group_size))
        shape = {
            PACKED: (rows, share.words),
            SCALE: (rows, groups),
            ZERO_POINT: (ceil_div(rows * share.bits, 32), groups),
            GLOBAL_SCALE: (rows, 1),
            BIAS: (rows,),
        }[suffix]
        if suffix == ZERO_POINT:
            region = region.view(torch.int32)
        return region[:, : math.prod(shape)].unflatten(1, shape)

    def cut(
        self,
        tensor: torch.Tensor,
        suffix: str,
        scheme: WeightScheme,
        device: torch.device,
        row_order: torch.Tensor | None = None,
        column_order: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """This rank's share of a whole `pack-quantized` tensor, in the form that `staged` has."""
        share, bits, size = self.share, scheme.bits, scheme.group_size
        if suffix == PACKED:
            padded = None if scheme.format == PACK_QUANTIZED else False
            return share.codes(tensor, bits, device, padded, row_order, column_order)
        if suffix == SCALE:
            return share.per_group(tensor, size, row_order)
        if suffix == GLOBAL_SCALE:
            return share.take_rows(tensor, row_order)
        if suffix == BIAS:
            # The ranks' outputs are summed, so only the first adds a bias that all of them share.
            return share.take_rows(tensor, row_order) * (share.columns.start == 0)
        if tensor.dtype == torch.int32 and row_order is None:
            return share.packed_zeros(tensor, bits, size, device)
        zeros = share.per_group(plain_zero_points(tensor, bits, share.shape[0]), size, row_order)
        return pack_codes(as_unsigned(zeros, bits).mT, share.bits).mT

    def stacks(self, matrix: PackedMatrix, experts: list[int]) -> list[QuantizedWeight]:
        """What waits in `matrix` for the logical `experts`, one stack for each run of a scheme."""
        runs = [(f, len(list(run))) for f, run in groupby(self.schemes[each] for each in experts)]
        # The layout also provides for other ranks' schemes, which empty stacks stand for.
        runs += [(scheme, 0) for scheme in dict.fromkeys(self.schemes)]
        stacks, start, share = [], 0, self.share
        for scheme, count in runs:
            local = slice(start, start := start + count)
            staged = {
                SUFFIXES[field]: self.staged(tensor, SUFFIXES[field], scheme)[local]
                for field, tensor in matrix.tensors()
                if field != "exponent"
            }
            if scheme.symmetric and ZERO_POINT in staged:
                middle = torch.full((8,), 2 ** (scheme.bits - 1), dtype=torch.uint8, device="cpu")
                staged[ZERO_POINT].fill_(int(pack_codes(middle, share.bits)[0]))
            stacks.append(
                weight_in_words(
                    matrix.layout.element,
                    staged[PACKED],
                    staged[SCALE],
                    len(share.columns),
                    zero_point=staged.get(ZERO_POINT),
                    factors=staged.get(GLOBAL_SCALE),
                    group_size=scheme.group_size,
                    bias=staged.get(BIAS),
                    first_column=share.columns.start,
                )
            )
        return stacks


def plan_share(
    moe: Any, schemes: ExpertSchemes, names: Sequence[str]
) -> tuple[ExpertsLayout, dict[str, Projection]]:
    """This rank's layout, and its projections by vLLM's shard id, in the order gate, up, down.

    The layout is chosen for all experts and not only the local ones, so that load balancing can
    move any of them here.
    """
    hidden = moe.hidden_dim_unpadded
    intermediate = moe.intermediate_size_per_partition_unpadded * moe.tp_size
    layout = schemes.shape(hidden, intermediate).layout(moe.tp_rank, moe.tp_size)
    channels = rank_range(intermediate, moe.tp_rank, moe.tp_size)
    *inputs, down = schemes.by_role.values()
    share = Share((intermediate, hidden), channels, range(hidden), layout.gate_up.element.bits)
    projections = {
        ("w1", "w3")[index]: Projection(names[index], row, share, "w13", index, len(inputs))
        for index, row in enumerate(inputs)
    }
    share = Share((hidden, intermediate), range(hidden), channels, layout.down.element.bits)
    return layout, projections | {"w2": Projection(names[-1], down, share, "w2")}
