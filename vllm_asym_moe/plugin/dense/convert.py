"""A dense weight's tensors as its layer takes them: `pack-quantized`, or unpacked."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from vllm_asym_moe.core.bitpack import has_padded_words
from vllm_asym_moe.core.codes import Codes
from vllm_asym_moe.core.packing import WEIGHTS_AT_ONCE
from vllm_asym_moe.core.reordering import column_order
from vllm_asym_moe.formats.base import WeightScheme, WeightSpec
from vllm_asym_moe.formats.compressed_tensors.tensors import (
    GROUP_INDEX,
    PACK_QUANTIZED,
    PACKED,
    SCALE,
    SHAPE,
    ZERO_POINT,
    plain_zero_points,
)

# Loaded as each column's group. The layer turns that into the input that each column multiplies.
ORDER = "weight_order"

Tensors = dict[str, torch.Tensor]


def unpacked(
    stored: Mapping[str, torch.Tensor], spec: WeightSpec, dtype: torch.dtype
) -> torch.Tensor:
    tensors = _pack_quantized(stored, spec)
    spec = replace(spec, scheme=replace(spec.scheme, format=PACK_QUANTIZED, reordered=False))
    weight = tensors[PACKED].new_empty(spec.rows, spec.columns, dtype=dtype)
    step = max(1, WEIGHTS_AT_ONCE // spec.columns)
    for start in range(0, spec.rows, step):
        rows = slice(start, start + step)
        part = PACK_QUANTIZED.decode(tensors, spec, rows)
        if (groups := tensors.get(ORDER)) is not None:
            part = Codes(part.codes, part.scale[..., groups], part.zero[..., groups], group_size=1)
        weight[rows] = part.dequantize()[0]
    return weight


def needs_converting(scheme: WeightScheme) -> bool:
    return scheme.format != PACK_QUANTIZED or scheme.reordered or _has_odd_zero_points(scheme)


def converted(
    stored: Mapping[str, torch.Tensor], specs: Sequence[WeightSpec], built: WeightScheme
) -> Tensors:
    """For a layer that is built in the scheme `built`. `specs` are those that the tensors fit."""
    spec = specs[0]
    tensors, bits = _pack_quantized(stored, spec), spec.scheme.bits
    if _has_odd_zero_points(spec.scheme) and (zero := tensors[ZERO_POINT]).dtype == torch.int32:
        # Their packing shows only beside the weight's rows, which a fused layer's loader lacks.
        padded = spec.format == PACK_QUANTIZED and has_padded_words(len(zero), bits, spec.rows)
        if padded is None:  # one release wrote both tensors, so the codes may tell
            told = {has_padded_words(tensors[PACKED].shape[1], bits, s.columns) for s in specs}
            padded = told.pop() if len(told) == 1 else None
        tensors[ZERO_POINT] = plain_zero_points(zero, bits, spec.rows, padded)
    if spec.scheme.symmetric and not built.symmetric:
        tensors[ZERO_POINT] = torch.zeros_like(tensors[SCALE], dtype=torch.int8)
    # A reload waits for the shape.
    return tensors | {SHAPE: torch.tensor([spec.rows, spec.columns], device=tensors[PACKED].device)}


def _has_odd_zero_points(scheme: WeightScheme) -> bool:
    return not scheme.symmetric and 32 % scheme.bits > 0


def _pack_quantized(stored: Mapping[str, torch.Tensor], spec: WeightSpec) -> Tensors:
    format = spec.format
    tensors = {
        format.renamed(suffix, PACK_QUANTIZED): format.pack_quantized(suffix, stored[suffix], spec)
        for suffix in spec.required
    }
    if GROUP_INDEX in tensors:  # which, if it was never set, is all -1 and means no reordering
        places = column_order(tensors.pop(GROUP_INDEX)).argsort()
        tensors[ORDER] = (places // (spec.scheme.group_size or spec.columns)).int()
    return tensors
