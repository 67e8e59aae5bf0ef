"""A dense weight's tensors as its layer takes them: in one form for every format, or unpacked."""

from collections.abc import Mapping, Sequence

import torch

from vllm_asym_moe.core.bitpack import has_padded_words
from vllm_asym_moe.core.codes import Codes
from vllm_asym_moe.core.packing import WEIGHTS_AT_ONCE
from vllm_asym_moe.core.reordering import column_order
from vllm_asym_moe.formats.base import WeightSpec, weight_in_words
from vllm_asym_moe.formats.compressed_tensors.tensors import (
    GLOBAL_SCALE,
    GROUP_INDEX,
    PACK_QUANTIZED,
    PACKED,
    SCALE,
    SHAPE,
    ZERO_POINT,
    plain_zero_points,
)

GROUPS = "weight_groups"  # each column's group. vLLM's loaders drop a tensor that is named g_idx

Tensors = dict[str, torch.Tensor]


def unpacked(
    stored: Mapping[str, torch.Tensor], spec: WeightSpec, dtype: torch.dtype
) -> torch.Tensor:
    tensors = _pack_quantized(stored, spec)
    stacks = {suffix: tensor[None] for suffix, tensor in tensors.items()}
    whole = weight_in_words(
        spec.scheme.element,
        stacks[PACKED],
        stacks[SCALE],
        spec.columns,
        zero_point=stacks.get(ZERO_POINT),
        factors=stacks.get(GLOBAL_SCALE),
        group_size=spec.scheme.group_size,
    )
    weight = tensors[PACKED].new_empty(spec.rows, spec.columns, dtype=dtype)
    step = max(1, WEIGHTS_AT_ONCE // spec.columns)
    for start in range(0, spec.rows, step):
        part = whole.unpack(rows := slice(start, start + step))
        if (groups := tensors.get(GROUPS)) is not None:
            part = Codes(part.codes, part.scale[..., groups], part.zero[..., groups], group_size=1)
        weight[rows] = part.dequantize()[0]
    return weight


def converted(
    stored: Mapping[str, torch.Tensor], specs: Sequence[WeightSpec], rows_stay: bool
) -> Tensors:
    """`pack-quantized`, with unpacked zero points, which a model's loader can cut at any row.

    `specs` are those that the tensors fit. With `rows_stay`, whole words of them stay packed.
    """
    spec = specs[0]
    tensors, bits = _pack_quantized(stored, spec), spec.scheme.bits
    zero, stays = tensors.get(ZERO_POINT), rows_stay and not (32 % bits or spec.rows * bits % 32)
    if zero is not None and zero.dtype == torch.int32 and not stays:
        padded = spec.format == PACK_QUANTIZED and has_padded_words(len(zero), bits, spec.rows)
        if padded is None:  # one release wrote both tensors, so the codes may tell
            told = {has_padded_words(tensors[PACKED].shape[1], bits, s.columns) for s in specs}
            padded = told.pop() if len(told) == 1 else None
        tensors[ZERO_POINT] = plain_zero_points(zero, bits, spec.rows, padded)
    # A layerwise reload repacks once it has counted enough elements, so the largest goes last.
    shape = torch.tensor([spec.rows, spec.columns], device=tensors[PACKED].device)
    return {SHAPE: shape} | dict(sorted(tensors.items(), key=lambda item: item[0] == PACKED))


def _pack_quantized(stored: Mapping[str, torch.Tensor], spec: WeightSpec) -> Tensors:
    format = spec.format
    tensors = {
        format.renamed(suffix, PACK_QUANTIZED): format.pack_quantized(suffix, stored[suffix], spec)
        for suffix in spec.required
    }
    if GROUP_INDEX in tensors:  # which, if it was never set, is all -1 and means no reordering
        positions = column_order(tensors.pop(GROUP_INDEX)).argsort()
        tensors[GROUPS] = (positions // (spec.scheme.group_size or spec.columns)).int()
    return tensors
