"""One rank's share of a layer's experts, from the checkpoint's tensors to the kernels' layout.

The parameters have the kernels' shapes from the start. Each expert's tensors wait in checkpoint
order inside that expert's own slice of them, which is never too small, and are repacked where they
lie. So loading needs no second copy of a layer, and a reload changes no address.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from vllm_asym_moe.core.bitpack import as_unsigned, ceil_div, pack_codes, unpack_codes
from vllm_asym_moe.core.layout import ExpertsLayout, MatrixLayout, PackedMatrix
from vllm_asym_moe.core.reordering import take_codes
from vllm_asym_moe.core.weight import QuantizedWeight
from vllm_asym_moe.formats.base import BIAS, WeightScheme, WeightSpec
from vllm_asym_moe.formats.compressed_tensors.tensors import (
    GROUP_INDEX,
    PACKED,
    SCALE,
    ZERO_POINT,
    plain_zero_points,
)
from vllm_asym_moe.formats.experts import ExpertSchemes

EXPONENT = "weight_exponent"
# The parameter that holds each tensor of a PackedMatrix.
SUFFIXES = {"codes": PACKED, "scale": SCALE, "zero": ZERO_POINT, "exponent": EXPONENT, "bias": BIAS}


@dataclass(frozen=True)
class Projection:
    """Gate, up or down, and the part of it that this rank holds."""

    name: str  # in the checkpoint
    schemes: tuple[WeightScheme, ...]  # by logical expert
    shape: tuple[int, int]  # of the whole weight
    rows: range
    columns: range
    matrix: str  # "w13" or "w2", as the parameters' names start
    layout: MatrixLayout
    place: int = 0  # among the `places` projections that share the matrix
    places: int = 1

    @property
    def reordered(self) -> bool:
        return any(scheme.reordered for scheme in self.schemes)

    def spec(self, expert: int) -> WeightSpec:
        return WeightSpec(self.schemes[expert], *self.shape)

    def region(self, parameter: torch.Tensor) -> torch.Tensor:
        """[local experts, elements]: the part of `parameter` that this projection may use."""
        return parameter.data.flatten(1).chunk(self.places, 1)[self.place]

    def staged(self, parameter: torch.Tensor, suffix: str, scheme: WeightScheme) -> torch.Tensor:
        """`parameter`, seen as the stacked checkpoint tensors of this shard, at 4 or 8 bits."""
        region, bits = self.region(parameter), self.layout.bits
        if suffix == GROUP_INDEX:
            return region
        rows, groups = len(self.rows), len(self._groups(scheme))
        shape = {
            PACKED: (rows, ceil_div(len(self.columns) * bits, 32)),
            SCALE: (rows, groups),
            ZERO_POINT: (ceil_div(rows * bits, 32), groups),
            BIAS: (rows,),
        }[suffix]
        if suffix == ZERO_POINT:
            region = region.view(torch.int32)
        return region[:, : math.prod(shape)].unflatten(1, shape)

    def shard(
        self,
        tensor: torch.Tensor,
        suffix: str,
        scheme: WeightScheme,
        device: torch.device,
        row_order: torch.Tensor | None = None,
        column_order: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """This rank's part of a whole `pack-quantized` tensor, in the form that `staged` has.

        With an order, the part is cut from the weight whose rows or columns were put in it.
        """
        groups, width = _slice(self._groups(scheme)), self.shape[1]
        rows = _slice(self.rows) if row_order is None else row_order[_slice(self.rows)]
        if suffix == PACKED and column_order is not None:
            columns = column_order[_slice(self.columns)]
            words = take_codes(tensor, scheme.bits, width, columns, self.layout.bits)
            return (
                words[rows] if isinstance(rows, slice) else words.contiguous().index_select(0, rows)
            )
        if suffix == PACKED:
            return self._codes(tensor[rows], scheme.bits, width, self.columns, device)
        if suffix == ZERO_POINT and row_order is not None:
            tensor = plain_zero_points(tensor, scheme.bits, self.shape[0])
        if suffix == SCALE:
            return tensor[rows, groups]
        if suffix == BIAS:
            # The ranks' outputs are summed, so only the first adds a bias that all of them share.
            return tensor[rows] if self.columns.start == 0 else torch.zeros_like(tensor[rows])
        if tensor.dtype == torch.int8:
            unsigned = as_unsigned(tensor[rows, groups], scheme.bits)
            return pack_codes(unsigned.mT, self.layout.bits).mT
        return self._codes(tensor[:, groups].mT, scheme.bits, self.shape[0], self.rows, device).mT

    def stacks(self, matrix: PackedMatrix, experts: list[int]) -> list[QuantizedWeight]:
        """What waits in `matrix` for the logical `experts`, one stack for each run of a scheme."""
        runs = [(f, len(list(run))) for f, run in groupby(self.schemes[each] for each in experts)]
        # The layout also provides for other ranks' schemes, which empty stacks stand for.
        runs += [(scheme, 0) for scheme in dict.fromkeys(self.schemes)]
        stacks, start = [], 0
        for scheme, count in runs:
            local = slice(start, start := start + count)
            staged = {
                SUFFIXES[field]: self.staged(tensor, SUFFIXES[field], scheme)[local]
                for field, tensor in matrix.tensors()
                if field != "exponent"
            }
            if scheme.symmetric:
                middle = torch.full((8,), 2 ** (scheme.bits - 1), dtype=torch.uint8, device="cpu")
                staged[ZERO_POINT].fill_(int(pack_codes(middle, self.layout.bits)[0]))
            stacks.append(
                QuantizedWeight(
                    packed=staged[PACKED],
                    scale=staged[SCALE],
                    zero_point=staged[ZERO_POINT],
                    bits=self.layout.bits,
                    group_size=scheme.group_size,
                    in_features=len(self.columns),
                    bias=staged.get(BIAS),
                    first_column=self.columns.start,
                )
            )
        return stacks

    def _groups(self, scheme: WeightScheme) -> range:
        size = scheme.group_size or self.shape[1]
        return range(self.columns.start // size, ceil_div(self.columns.stop, size))

    def _codes(
        self, words: torch.Tensor, bits: int, count: int, part: range, device: torch.device
    ) -> torch.Tensor:
        """`part` of the `count` codes along the last axis, packed at the layout's width."""
        if 32 % bits == 0:  # cut whole words first, so that a rank reads only its share
            first, skipped = divmod(part.start, 32 // bits)
            words = words[..., first : ceil_div(part.stop * bits, 32)]
            if bits == self.layout.bits and not skipped:
                return words
            count, part = skipped + len(part), range(skipped, skipped + len(part))
        codes = unpack_codes(words.to(device), bits, count)
        return pack_codes(codes[..., _slice(part)], self.layout.bits)


def plan_shard(
    moe: Any, schemes: ExpertSchemes, names: Sequence[str]
) -> tuple[ExpertsLayout, dict[str, Projection]]:
    """This rank's layout, and its projections by vLLM's shard id, in the order gate, up, down.

    The layout is chosen for all experts and not only the local ones, so that load balancing can
    move any of them here.
    """
    hidden = moe.hidden_dim_unpadded
    intermediate = moe.intermediate_size_per_partition_unpadded * moe.tp_size
    shape, rank = schemes.shape(hidden, intermediate), (moe.tp_rank, moe.tp_size)
    layout, channels = shape.layout(*rank), shape.channels(*rank)
    *inputs, down = schemes.by_role.values()
    projections = {
        ("w1", "w3")[place]: Projection(
            name=names[place],
            schemes=row,
            shape=(intermediate, hidden),
            rows=channels,
            columns=range(hidden),
            matrix="w13",
            layout=layout.gate_up,
            place=place,
            places=len(inputs),
        )
        for place, row in enumerate(inputs)
    }
    projections["w2"] = Projection(
        name=names[-1],
        schemes=down,
        shape=(hidden, intermediate),
        rows=range(hidden),
        columns=channels,
        matrix="w2",
        layout=layout.down,
    )
    return layout, projections


def widening_bytes(projections: Iterable[Projection]) -> int:
    """What holding the codes at 4 or 8 bits adds to an average expert."""
    total = 0.0
    for each in projections:
        stored_bits = sum(scheme.bits for scheme in each.schemes) / len(each.schemes)
        total += (each.layout.bits - stored_bits) * len(each.rows) * len(each.columns) / 8
    return round(total)


def packed_matrix(layer: torch.nn.Module, matrix: str, layout: MatrixLayout) -> PackedMatrix:
    """The layer's parameters, read anew each time: offloading and reloading swap them."""
    names = {field: f"{matrix}_{suffix}" for field, suffix in SUFFIXES.items()}
    return PackedMatrix(
        layout, **{f: getattr(layer, n) for f, n in names.items() if hasattr(layer, n)}
    )


def _slice(part: range) -> slice:
    return slice(part.start, part.stop)
