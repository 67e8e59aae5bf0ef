"""A dense weight's tensors as its layer takes them: `pack-quantized` and in order, or unpacked."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from vllm_asym_moe.core.bitpack import pack_codes
from vllm_asym_moe.core.reordering import column_order, spread, take_codes
from vllm_asym_moe.formats.base import WeightScheme, WeightSpec
from vllm_asym_moe.formats.compressed_tensors.tensors import (
    GROUP_INDEX,
    PACK_QUANTIZED,
    PACKED,
    SCALE,
    SHAPE,
    ZERO_POINT,
)

ORDER = "weight_order"  # int32 [ranks * columns]: which of its rank's inputs each column multiplies
_WEIGHTS_AT_ONCE = 2**24

Tensors = dict[str, torch.Tensor]


def unpacked(
    stored: Mapping[str, torch.Tensor], spec: WeightSpec, dtype: torch.dtype
) -> torch.Tensor:
    tensors, spec, order = _sorted(stored, spec)
    weight = tensors[PACKED].new_empty(spec.rows, spec.columns, dtype=dtype)
    step = max(1, _WEIGHTS_AT_ONCE // spec.columns)
    for start in range(0, spec.rows, step):
        rows = slice(start, start + step)
        values = PACK_QUANTIZED.decode(tensors, spec, rows).dequantize()[0]
        weight[rows] = values if order is None else values[:, order.argsort()]
    return weight


def converted(
    stored: Mapping[str, torch.Tensor], spec: WeightSpec, built: WeightScheme, ranks: int
) -> Tensors:
    """In the scheme `built`, which `support.dense_scheme` gave for as many `ranks`."""
    group_size = spec.scheme.group_size
    tensors, spec, order = _sorted(stored, spec)
    if spec.scheme.bits != built.bits:
        tensors, spec = _widened(tensors, spec)
    columns = spec.columns
    if order is not None and ranks > 1:
        assert group_size is not None
        sources, groups = spread(order, group_size, ranks)
        weight = PACK_QUANTIZED.decode(tensors, spec, slice(None))
        zero = weight.zero[0][:, groups]
        padding = zero.repeat_interleave(len(sources) // len(groups), 1)
        codes = weight.codes[0][:, order.argsort()[sources]].where(sources >= 0, padding)
        tensors = _packed(codes, weight.scale[0][:, groups], zero, built)
        order, columns = sources.clamp(min=0) % (spec.columns // ranks), len(sources)
    # A reload waits for the shape.
    tensors[SHAPE] = torch.tensor([spec.rows, columns], device=tensors[PACKED].device)
    return tensors if order is None else tensors | {ORDER: order.int()}


def _sorted(
    stored: Mapping[str, torch.Tensor], spec: WeightSpec
) -> tuple[Tensors, WeightSpec, torch.Tensor | None]:
    """As `pack-quantized` tensors with their groups in order, and the order that made them so."""
    format = spec.format
    tensors = {
        format.renamed(suffix, PACK_QUANTIZED): format.pack_quantized(suffix, stored[suffix], spec)
        for suffix in spec.required
    }
    spec = replace(spec, scheme=replace(spec.scheme, format=PACK_QUANTIZED, reordered=False))
    if GROUP_INDEX not in tensors:
        return tensors, spec, None
    order = column_order(tensors.pop(GROUP_INDEX))
    if spec.scheme.bits not in (4, 8):
        tensors, spec = _widened(tensors, spec)
    bits = spec.scheme.bits
    tensors[PACKED] = take_codes(tensors[PACKED], bits, spec.columns, order, bits)
    return tensors, spec, order


def _widened(tensors: Tensors, spec: WeightSpec) -> tuple[Tensors, WeightSpec]:
    weight = PACK_QUANTIZED.decode(tensors, spec, slice(None))
    scheme = spec.scheme.widened
    widened = _packed(weight.codes[0], weight.scale[0], weight.zero[0], scheme)
    return widened, replace(spec, scheme=scheme)


def _packed(
    codes: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor, scheme: WeightScheme
) -> Tensors:
    tensors = {PACKED: pack_codes(codes, scheme.bits), SCALE: scale}
    if not scheme.symmetric:
        tensors[ZERO_POINT] = pack_codes(zero.T, scheme.bits).T
    return tensors
