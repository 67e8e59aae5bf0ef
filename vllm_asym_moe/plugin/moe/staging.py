"""One rank's share of a layer's experts, from the checkpoint's tensors to the kernels' layout.

The parameters have the kernels' shapes from the start. Each expert's tensors wait in checkpoint
order inside that expert's own slice of them, which is never too small, and are repacked where they
lie. So loading needs no second copy of a layer, and a reload changes no address.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import torch

from vllm_asym_moe.checkpoint.config import WeightFormat
from vllm_asym_moe.checkpoint.tensor_rules import BIAS, PACKED, SCALE, ZERO_POINT, WeightRules
from vllm_asym_moe.core.bitpack import as_unsigned, ceil_div, pack_codes, unpack_codes
from vllm_asym_moe.core.layout import MatrixLayout, PackedMatrix
from vllm_asym_moe.core.weight import QuantizedWeight

EXPONENT = "weight_exponent"
PLACEHOLDER_WIDTH = 1  # elements for each expert, in a parameter that holds nothing
# The parameter that holds each tensor of a PackedMatrix.
SUFFIXES = {"codes": PACKED, "scale": SCALE, "zero": ZERO_POINT, "exponent": EXPONENT, "bias": BIAS}


@dataclass(frozen=True)
class Projection:
    """Gate, up or down, and the part of it that this rank holds."""

    name: str  # in the checkpoint
    formats: tuple[WeightFormat, ...]  # by logical expert
    shape: tuple[int, int]  # of the whole weight
    rows: range
    columns: range
    matrix: str  # "w13" or "w2", as the parameters' names start
    layout: MatrixLayout
    place: int = 0  # among the `places` projections that share the matrix
    places: int = 1

    def rules(self, expert: int) -> WeightRules:
        return self._rules[self.formats[expert]]

    @cached_property
    def _rules(self) -> dict[WeightFormat, WeightRules]:
        return {each: WeightRules(each, *self.shape) for each in set(self.formats)}

    def region(self, parameter: torch.Tensor) -> torch.Tensor:
        """[local experts, elements]: the part of `parameter` that this projection may use."""
        return parameter.data.flatten(1).chunk(self.places, 1)[self.place]

    def staged(self, parameter: torch.Tensor, suffix: str, format: WeightFormat) -> torch.Tensor:
        """`parameter`, seen as the stacked checkpoint tensors of this shard, at 4 or 8 bits."""
        region, bits = self.region(parameter), self.layout.bits
        rows, groups = len(self.rows), len(self._groups(format))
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
        self, tensor: torch.Tensor, suffix: str, format: WeightFormat, device: torch.device
    ) -> torch.Tensor:
        """This rank's part of a whole checkpoint tensor, in the form that `staged` has."""
        rows, groups = _slice(self.rows), _slice(self._groups(format))
        if suffix == PACKED:
            return self._codes(tensor[rows], format.bits, self.shape[1], self.columns, device)
        if suffix == SCALE:
            return tensor[rows, groups]
        if suffix == BIAS:
            # The ranks' outputs are summed, so only the first adds a bias that all of them share.
            return tensor[rows] if self.columns.start == 0 else torch.zeros_like(tensor[rows])
        if tensor.dtype == torch.int8:
            unsigned = as_unsigned(tensor[rows, groups], format.bits)
            return pack_codes(unsigned.mT, self.layout.bits).mT
        return self._codes(tensor[:, groups].mT, format.bits, self.shape[0], self.rows, device).mT

    def stacks(self, matrix: PackedMatrix, experts: list[int]) -> list[QuantizedWeight]:
        """What waits in `matrix` for the logical `experts`, one stack for each run of a format."""
        runs = [(f, len(list(run))) for f, run in groupby(self.formats[each] for each in experts)]
        # The layout also provides for other ranks' formats, which empty stacks stand for.
        runs += [(format, 0) for format in self._rules]
        stacks, start = [], 0
        for format, count in runs:
            local = slice(start, start := start + count)
            staged = {
                SUFFIXES[field]: self.staged(tensor, SUFFIXES[field], format)[local]
                for field, tensor in matrix.tensors()
                if field != "exponent"
            }
            if format.symmetric:
                middle = torch.full((8,), 2 ** (format.bits - 1), dtype=torch.uint8, device="cpu")
                staged[ZERO_POINT].fill_(int(pack_codes(middle, self.layout.bits)[0]))
            stacks.append(
                QuantizedWeight(
                    packed=staged[PACKED],
                    scale=staged[SCALE],
                    zero_point=staged[ZERO_POINT],
                    bits=self.layout.bits,
                    group_size=format.group_size,
                    in_features=len(self.columns),
                    bias=staged.get(BIAS),
                    first_column=self.columns.start,
                )
            )
        return stacks

    def _groups(self, format: WeightFormat) -> range:
        size = format.group_size or self.shape[1]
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


def packed_matrix(layer: torch.nn.Module, matrix: str, layout: MatrixLayout) -> PackedMatrix:
    """The layer's parameters, read anew each time: offloading and reloading swap them."""
    tensors = {field: getattr(layer, f"{matrix}_{name}") for field, name in SUFFIXES.items()}
    if tensors["bias"].shape[1] == PLACEHOLDER_WIDTH:  # only there to refuse a bias
        del tensors["bias"]
    return PackedMatrix(layout, **tensors)


def _slice(part: range) -> slice:
    return slice(part.start, part.stop)
