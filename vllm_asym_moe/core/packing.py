"""Repack checkpoint weights into the kernels' layout, a bounded piece at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce

import torch
import torch.nn.functional as F

from vllm_asym_moe.core.arguments import check_type
from vllm_asym_moe.core.bitpack import pack_codes
from vllm_asym_moe.core.codes import finer_groups
from vllm_asym_moe.core.element import Element, holds_nan
from vllm_asym_moe.core.layout import (
    PANEL_ROWS,
    MatrixLayout,
    PackedExperts,
    PackedMatrix,
    plan_experts,
    plan_matrix,
)
from vllm_asym_moe.core.panels import NEGLIGIBLE_SCALE, Rows, scale_span, to_panels
from vllm_asym_moe.core.weight import QuantizedWeight

# A weight that has to be unpacked takes up to about ten bytes meanwhile.
WEIGHTS_AT_ONCE = 2**24

# One projection: a single stack of experts, or several in a row where their groupings differ.
Weights = QuantizedWeight | Sequence[QuantizedWeight]
_Stacks = list[QuantizedWeight]


def pack_experts(
    *,
    gate: Weights | None = None,
    up: Weights,
    down: Weights,
    out: PackedExperts | None = None,
) -> PackedExperts:
    """Convert a layer's experts for `fused_moe`, changing no value. `gate=None`: ungated experts.

    Each expert is read whole before it is written, so its place in `out` may be the memory that it
    came from.
    """
    check_type("out", out, PackedExperts, optional=True)
    given = ({} if gate is None else {"gate": gate}) | {"up": up, "down": down}
    stacks = {name: _as_stacks(name, value) for name, value in given.items()}
    first = stacks["down"][0]
    hidden, intermediate = first.rows, stacks["up"][0].rows
    experts, device = sum(stack.num_experts for stack in stacks["up"]), first.packed.device
    for name in stacks:
        shape = (hidden, intermediate) if name == "down" else (intermediate, hidden)
        start = first.first_column if name == "down" else 0
        stacks[name] = _checked(name, stacks[name], (experts, *shape), start, device)

    *gate_ups, downs = stacks.values()
    layout = plan_experts(
        hidden,
        intermediate,
        gate is not None,
        (stack.grouping for projection in gate_ups for stack in projection),
        (stack.grouping for stack in downs),
        first.first_column,
    )

    for name in stacks:
        matrix = layout.down if name == "down" else layout.gate_up
        _check_scales(name, stacks[name], matrix.element)

    def allocate(count: int, where: torch.device | str) -> PackedExperts:
        gate_up = _allocate(layout.gate_up, gate_ups, count, where)
        return PackedExperts(layout, gate_up, _allocate(layout.down, [downs], count, where))

    if out is None:
        out = allocate(experts, device)
    elif _shapes(out) != _shapes(allocate(experts, "meta")):
        raise ValueError(f"out must hold {experts} experts and their biases, laid out as {layout}")

    at_once = max(1, WEIGHTS_AT_ONCE // (layout.gate_up.rows * hidden))
    for start in range(0, experts, at_once):
        batch = slice(start, min(start + at_once, experts))
        piece = allocate(batch.stop - start, device)
        _fill(piece.gate_up, [list(_select(each, batch)) for each in gate_ups], layout.lead)
        _fill(piece.down, [list(_select(downs, batch))], 0)
        for source, target in ((piece.gate_up, out.gate_up), (piece.down, out.down)):
            for name, tensor in source.tensors():
                getattr(target, name)[batch] = tensor
    return out


def pack_linear(weight: QuantizedWeight, layout: MatrixLayout | None = None) -> PackedMatrix:
    """Convert a dense layer's weight, given as a stack of one expert, for `linear`.

    A share that starts or ends inside a group needs the `layout` of its window.
    """
    check_type("weight", weight, QuantizedWeight)
    shape, device = (1, weight.rows, weight.columns), weight.packed.device
    stacks = [_checked("weight", [weight], shape, weight.first_column if layout else 0, device)]
    layout = layout or plan_matrix(weight.rows, weight.columns, [weight.grouping])
    _check_scales("weight", stacks[0], layout.element)
    matrix = _allocate(layout, stacks, 1, device)
    _fill(matrix, stacks, 0)
    return matrix


def fill_panels(matrix: PackedMatrix, rows_of: Callable[[range], Rows], weights: int) -> None:
    """Write `matrix`, asking for whole panels' rows, and for about so many `weights` at a time."""
    layout = matrix.layout
    for _, tensor in matrix.tensors():
        tensor.zero_()  # so that equal weights give equal tensors, gaps included
    at_once = max(1, weights // (matrix.num_experts * PANEL_ROWS * layout.padded_columns))
    for start in range(0, layout.panels, at_once):
        stop = min(start + at_once, layout.panels)
        rows = rows_of(range(start * PANEL_ROWS, stop * PANEL_ROWS))
        for name, tensor in to_panels(rows, layout).items():
            matrix.panels(name)[:, start:stop] = tensor


def _as_stacks(name: str, projection: Weights) -> _Stacks:
    stacks = list(projection) if isinstance(projection, Sequence) else [projection]
    if not stacks or not all(isinstance(stack, QuantizedWeight) for stack in stacks):
        raise TypeError(f"{name} must be a QuantizedWeight or a list of them")
    return stacks


def _checked(
    name: str, stacks: _Stacks, shape: tuple[int, ...], first_column: int, device: torch.device
) -> _Stacks:
    """`stacks` with `in_features` filled in, once they are known to make up `shape`."""
    experts, rows, columns = shape
    if (count := sum(stack.num_experts for stack in stacks)) != experts:
        raise ValueError(f"{name} has {count} experts, expected {experts}")
    for stack in stacks:
        if stack.rows != rows or stack.in_features not in (None, columns):
            found = [stack.rows, stack.in_features or columns]
            raise ValueError(f"{name} must be [{rows}, {columns}] for each expert, got {found}")
        if stack.first_column != first_column:
            raise ValueError(f"{name} has first_column {stack.first_column}, not {first_column}")
        if stack.packed.device != device:
            raise ValueError(f"{name} is on {stack.packed.device}, down on {device}")
    try:
        return [replace(stack, in_features=columns) for stack in stacks]
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _check_scales(name: str, stacks: _Stacks, element: Element) -> None:
    """Refuse a row whose smaller scales the grouped kernel would round away.

    And a byte that stands for NaN, which the kernels would read as a number.
    """
    span, first = 2.0 ** scale_span(element), 0
    for stack in stacks:
        scales = stack.held_scale
        if element.code == "e4m3" and not scales.is_meta and holds_nan(stack.packed):
            raise ValueError(f"{name} has a weight that is not a number")
        # As a rule no scale is so large that any other could be too small beside it.
        if scales.numel() and not scales.is_meta and not _are_ordinary(scales, element, span):
            for expert, scale in enumerate(scales, first):
                size = element.scales(scale).float().abs()
                largest = size.amax(-1)
                if element.byte_scale and largest.isnan().any():
                    raise ValueError(f"{name}: expert {expert} has a scale that is not a number")
                smallest = size.masked_fill_(size < NEGLIGIBLE_SCALE, torch.inf).amin(-1)
                for (row,) in (largest > smallest * span).nonzero()[:1].tolist():
                    raise ValueError(
                        f"{name}: in expert {expert}, row {row} has scales from "
                        f"{smallest[row]:.3g} to {largest[row]:.3g}, and the kernels hold a ratio "
                        f"of at most 2**{scale_span(element)} within a row"
                    )
        first += stack.num_experts


def _are_ordinary(scales: torch.Tensor, element: Element, span: float) -> bool:
    if element.scale == "e4m3":  # whose whole range is less
        return bool(element.largest_scale(scales).isfinite())
    return bool(element.largest_scale(scales) <= NEGLIGIBLE_SCALE * span)


def _shapes(experts: PackedExperts) -> list[object]:
    tensors = [*experts.gate_up.tensors(), *experts.down.tensors()]
    return [experts.layout, *((name, tensor.shape) for name, tensor in tensors)]


def _allocate(
    layout: MatrixLayout, projections: list[_Stacks], experts: int, device: torch.device | str
) -> PackedMatrix:
    stacks = [stack for projection in projections for stack in projection]
    scale_dtype = reduce(torch.promote_types, (stack.held_scale.dtype for stack in stacks))
    has_bias = any(stack.bias is not None for stack in stacks)
    return PackedMatrix.empty(layout, experts, scale_dtype, device, has_bias)


def _select(stacks: _Stacks, experts: slice) -> Iterator[QuantizedWeight]:
    start, stop = experts.start, experts.stop
    for stack in stacks:
        if start < stack.num_experts and stop > 0:
            yield stack.select(slice(max(start, 0), stop))
        start, stop = start - stack.num_experts, stop - stack.num_experts


def _fill(matrix: PackedMatrix, projections: list[_Stacks], lead: int) -> None:
    """Write the projections into `matrix`, their rows interleaved, after `lead` rows of zeros."""

    def interleaved(held: range) -> Rows:
        rows = range(held.start // len(projections) - lead, held.stop // len(projections) - lead)
        parts = [
            _join([_normalise(stack, rows, matrix.layout) for stack in each])
            for each in projections
        ]
        return Rows(*(torch.stack(each, 2).flatten(1, 2) for each in zip(*parts, strict=True)))

    fill_panels(matrix, interleaved, WEIGHTS_AT_ONCE)
    for name in ("row_scale", "bias"):
        if (vector := getattr(matrix, name)) is None:
            continue
        targets = vector.unflatten(1, (-1, len(projections))).unbind(2)
        for target, stacks in zip(targets, projections, strict=True):
            pieces = target.split([stack.num_experts for stack in stacks])
            for piece, stack in zip(pieces, stacks, strict=True):
                if (values := getattr(stack, name)) is not None:
                    piece[:, lead : lead + stack.rows] = values


def _join(stacks: list[Rows]) -> Rows:
    return stacks[0] if len(stacks) == 1 else Rows(*map(torch.cat, zip(*stacks, strict=True)))


def _normalise(weight: QuantizedWeight, rows: range, layout: MatrixLayout) -> Rows:
    """`rows` of `weight` in the layout's groups and width. Rows that it lacks are zero."""
    held = slice(max(rows.start, 0), max(rows.stop, 0))
    # One scale serves any column, so such a shard can start wherever the layout wants it.
    first_column = weight.first_column if weight.group_size else layout.columns - weight.columns
    if (weight.element, weight.columns) == (layout.element, layout.padded_columns):
        words, scale, zero = (
            weight.words(held),
            weight.held_scale[:, held],
            weight.unpack_zero(held),
        )
        if weight.group_size != layout.group_size:
            source = finer_groups(
                weight.columns, weight.group_size, first_column, layout.group_size, words.device
            )
            scale, zero = scale[..., source], zero[..., source]
    else:
        codes = replace(weight.unpack(held), first_column=first_column)
        codes = codes.split_groups(layout.group_size).pad_columns(layout.padded_columns)
        words, scale, zero = pack_codes(codes.codes, layout.element.bits), codes.scale, codes.zero

    if missing := len(rows) - words.shape[1]:
        before = min(max(-rows.start, 0), len(rows))
        return Rows(*(F.pad(t, (0, 0, before, missing - before)) for t in (words, scale, zero)))
    return Rows(words, scale, zero)
