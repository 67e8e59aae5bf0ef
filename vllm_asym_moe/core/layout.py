"""The one packed layout that every kernel reads. docs/architecture.md has a picture."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from vllm_asym_moe.core.bitpack import ceil_div, round_up
from vllm_asym_moe.core.element import Element
from vllm_asym_moe.core.weight import GROUP_MULTIPLE, Grouping

PANEL_ROWS = 64
PANEL_QUADS = PANEL_ROWS // 4  # a quad is four consecutive rows, which one thread loads together
COLUMN_MULTIPLE = 32
# Streams that lie a multiple of this many bytes apart crowd into a few of AMD's memory channels.
ALIASING_BYTES = 2048
_LINE_BYTES = 128

TensorSpec = tuple[tuple[int, ...], torch.dtype]


def unaliased(count: int, itemsize: int) -> int:
    """A stride that holds `count` items: a cache line longer, or one item, where it would alias."""
    return count if count * itemsize % ALIASING_BYTES else count + ceil_div(_LINE_BYTES, itemsize)


class Strides(NamedTuple):
    """The distance between experts and between panels, in quads."""

    expert: int
    panel: int


class Paneled(NamedTuple):
    """A tensor that is [experts, panels, depth, width], with gaps."""

    dtype: torch.dtype
    per_quad: int  # elements
    depth: int
    strides: Strides

    @property
    def width(self) -> int:
        return PANEL_QUADS * self.per_quad


@dataclass(frozen=True)
class MatrixLayout:
    """Sizes of one expert's matrix. `rows` and `columns` are those that hold weights."""

    rows: int
    columns: int
    element: Element  # one of ELEMENTS
    group_size: int

    @property
    def panels(self) -> int:
        return ceil_div(self.rows, PANEL_ROWS)

    @property
    def padded_columns(self) -> int:
        return round_up(self.columns, COLUMN_MULTIPLE)

    @property
    def groups(self) -> int:
        return ceil_div(self.padded_columns, self.group_size)

    @property
    def words(self) -> int:
        """The int32 words of codes in a row."""
        return self.padded_columns * self.element.bits // 32

    def _strides(self, in_panel: int, itemsize: int) -> Strides:
        # Beside a float32 for each of such short rows, gaps would bring the overhead past 3%.
        if self.element.has_row_scale and self.padded_columns < 512:
            return Strides(self.panels * in_panel, in_panel)
        panel = unaliased(in_panel, itemsize)
        return Strides(unaliased(self.panels * panel, itemsize), panel)

    @property
    def code_strides(self) -> Strides:
        return self._strides(self.words * PANEL_QUADS, 16)

    @property
    def group_strides(self) -> Strides:
        """The strides of scales and zero points alike.

        Gaps are whole groups, sized for the widest scales that the element may have.
        """
        group_bytes = self.element.scale_dtype(torch.float32).itemsize * PANEL_ROWS
        expert, panel = self._strides(self.groups, group_bytes)
        return Strides(expert * PANEL_QUADS, panel * PANEL_QUADS)

    @property
    def used_bytes(self) -> int:
        """The bytes of one expert with 16-bit float scales, without the gaps."""
        tensors = self.tensors(torch.float16).values()
        return self.panels * sum(each.depth * each.width * each.dtype.itemsize for each in tensors)

    def tensors(self, scale_dtype: torch.dtype) -> dict[str, Paneled]:
        """Those of a PackedMatrix, but for the bias. `scale_dtype` counts only for float scales."""
        element, groups = self.element, (self.groups, self.group_strides)
        rows = 1, Strides(self.panels * PANEL_QUADS, PANEL_QUADS)
        tensors = {
            "codes": Paneled(torch.int32, 4, self.words, self.code_strides),
            "scale": Paneled(element.scale_dtype(scale_dtype), 4, *groups),
        }
        if element.has_zero:
            tensors["zero"] = Paneled(torch.uint8, element.bits // 2, *groups)
        if element.has_row_scale:  # its weights lie in fp16's range as they are
            return tensors | {"row_scale": Paneled(torch.float32, 4, *rows)}
        return tensors | {"exponent": Paneled(torch.int8, 4, *rows)}

    def tensor_specs(self, scale_dtype: torch.dtype) -> dict[str, TensorSpec]:
        """Shape and dtype of each of `tensors`, less the experts' axis."""
        tensors = self.tensors(scale_dtype).items()
        return {name: ((t.per_quad * t.strides.expert,), t.dtype) for name, t in tensors}

    def nbytes(self, scale_dtype: torch.dtype = torch.float16) -> int:
        """Bytes of one expert."""
        specs = self.tensor_specs(scale_dtype).values()
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in specs)


@dataclass(frozen=True)
class ExpertsLayout:
    """Gate and up share one matrix, interleaved row by row: gate 0, up 0, gate 1, up 1, ..."""

    gate_up: MatrixLayout
    down: MatrixLayout
    gated: bool
    # Zero channels in front of the intermediate ones, where a shard starts inside a group.
    lead: int = 0

    @property
    def hidden_size(self) -> int:
        return self.down.rows

    @property
    def channels(self) -> int:
        """The intermediate ones, without padding."""
        return self.down.columns - self.lead

    def nbytes(self, scale_dtype: torch.dtype = torch.float16) -> int:
        """Bytes of one expert."""
        return self.gate_up.nbytes(scale_dtype) + self.down.nbytes(scale_dtype)


@dataclass(frozen=True)
class PackedMatrix:
    """E matrices, cut into panels of 64 rows.

    Each tensor is [E, elements], gaps included. The shapes below are those that `panels` gives.
    """

    layout: MatrixLayout
    # A word holds consecutive columns of one row: the even ones in its low half and the odd ones
    # in its high half, so that one mask yields a pair of 16-bit floats. A float's bits then move.
    codes: torch.Tensor  # int32 [E, panels, words, 64]
    scale: torch.Tensor  # [E, panels, groups, 64]
    zero: torch.Tensor | None = None  # uint8 [E, panels, groups, 64 * bits / 8]
    # Times 2**-exponent, a row's weights lie in fp16's range. See `panels.scale_span`.
    exponent: torch.Tensor | None = None  # int8 [E, panels, 1, 64]
    row_scale: torch.Tensor | None = None  # float32 [E, panels, 1, 64]
    bias: torch.Tensor | None = None  # float32 [E, panels * 64]

    @property
    def num_experts(self) -> int:
        return self.codes.shape[0]

    def panels(self, name: str) -> torch.Tensor:
        """A view of one tensor, without its gaps."""
        tensor, form = getattr(self, name), self.layout.tensors(self.scale.dtype)[name]
        shape = (len(tensor), self.layout.panels, form.depth, form.width)
        strides = (tensor.stride(0), form.strides.panel * form.per_quad, form.width, 1)
        return tensor.as_strided(shape, strides)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name in ("codes", "scale", "zero", "exponent", "row_scale", "bias"):
            if (tensor := getattr(self, name)) is not None:
                yield name, tensor

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for _, tensor in self.tensors())

    @classmethod
    def empty(
        cls,
        layout: MatrixLayout,
        num_experts: int,
        scale_dtype: torch.dtype,
        device: torch.device | str,
        has_bias: bool = False,
    ) -> "PackedMatrix":
        specs = layout.tensor_specs(scale_dtype)
        if has_bias:
            specs["bias"] = ((layout.panels * PANEL_ROWS,), torch.float32)
        tensors = {
            name: torch.empty(num_experts, *shape, dtype=dtype, device=device)
            for name, (shape, dtype) in specs.items()
        }
        return cls(layout, **tensors)


@dataclass(frozen=True)
class PackedExperts:
    """A layer's experts, ready for `fused_moe`."""

    layout: ExpertsLayout
    gate_up: PackedMatrix
    down: PackedMatrix
    # For activation reordering, the input that each column of gate and up multiplies:
    # int32 [E, 1, hidden], or [E, 2, hidden] where gate and up each have their own.
    order: torch.Tensor | None = None
    # Where the matrices are a cache's pool, each expert's place in them: int32 [E].
    frames: torch.Tensor | None = None

    @property
    def num_experts(self) -> int:
        return self.down.num_experts if self.frames is None else len(self.frames)

    @property
    def device(self) -> torch.device:
        return self.down.codes.device

    @property
    def nbytes(self) -> int:
        order_bytes = 0 if self.order is None else self.order.nbytes
        return self.gate_up.nbytes + self.down.nbytes + order_bytes


def common_element(groupings: Iterable[Grouping]) -> Element:
    """The one that holds them all without loss. Raises ValueError if there is none."""
    elements = {grouping.element.held for grouping in groupings}
    if len({(each.code, each.scale) for each in elements}) > 1:
        names = " and ".join(sorted(each.name for each in elements))
        raise ValueError(f"weights in {names} cannot share a matrix")
    return max(elements, key=lambda each: each.bits)


def plan_matrix(rows: int, columns: int, groupings: Iterable[Grouping]) -> MatrixLayout:
    """The layout that holds all of `groupings` without loss: the widest width, the finest group."""
    groupings = list(groupings)
    group_size = _common_group(groupings) or round_up(columns, COLUMN_MULTIPLE)
    return MatrixLayout(rows, columns, common_element(groupings), group_size)


def plan_experts(
    hidden_size: int,
    intermediate_size: int,
    gated: bool,
    gate_up_groupings: Iterable[Grouping],
    down_groupings: Iterable[Grouping],
    first_column: int = 0,
) -> ExpertsLayout:
    """The smallest layout for a layer, or for its shard that starts at channel `first_column`.

    A shard that starts inside a group is padded back to the group's edge. Smaller groups need less
    padding and more scales, so each size that divides the checkpoint's is weighed.
    """
    gate_up_groupings, down_groupings = list(gate_up_groupings), list(down_groupings)
    element, common = common_element(down_groupings), _common_group(down_groupings)

    def with_group(size: int | None) -> ExpertsLayout:
        lead = first_column % size if size else 0
        down = plan_matrix(hidden_size, lead + intermediate_size, [Grouping(element, size)])
        rows = down.padded_columns * (2 if gated else 1)
        return ExpertsLayout(plan_matrix(rows, hidden_size, gate_up_groupings), down, gated, lead)

    def used_bytes(layout: ExpertsLayout) -> int:
        """Without gaps, so that a change of strides renames no tuning file."""
        return layout.gate_up.used_bytes + layout.down.used_bytes

    return min(map(with_group, finer_sizes(common)), key=used_bytes) if common else with_group(None)


def finer_sizes(group_size: int) -> list[int]:
    """The group sizes that can hold a weight of this one, the largest first."""
    return [size for size in range(group_size, 0, -GROUP_MULTIPLE) if group_size % size == 0]


def _common_group(groupings: list[Grouping]) -> int:
    """0 when all are channel-wise."""
    return math.gcd(*(grouping.group_size or 0 for grouping in groupings))
