"""The tensors of a packed weight, in every form that a release has written."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from vllm_asym_moe.core.bitpack import (
    as_unsigned,
    has_padded_words,
    pack_codes,
    packed_widths,
    unpack_codes,
)
from vllm_asym_moe.core.element import MXFP4, NVFP4
from vllm_asym_moe.formats.base import FLOATS, Form, Format, Shape, WeightScheme, WeightSpec
from vllm_asym_moe.formats.floats import Float4

METHOD = "compressed-tensors"
PACKED, SCALE, ZERO_POINT = "weight_packed", "weight_scale", "weight_zero_point"
SHAPE, GROUP_INDEX = "weight_shape", "weight_g_idx"
GLOBAL_SCALE = Format.tensor_scale


class PackQuantized(Format):
    codes, scale, zero, shape = PACKED, SCALE, ZERO_POINT, SHAPE
    group_index, leftovers = GROUP_INDEX, ("input_scale", "input_zero_point")
    rows_axis = 0

    def forms(self, suffix: str, spec: WeightSpec) -> list[Form]:
        rows, groups, bits = spec.rows, spec.groups, spec.scheme.bits
        if suffix == PACKED:
            return [("int32", (rows, words)) for words in _word_counts(spec.columns, bits)]
        if suffix == SCALE:
            return [(dtype, (rows, groups)) for dtype in FLOATS]
        if suffix == ZERO_POINT:
            packed = [("int32", (words, groups)) for words in _word_counts(rows, bits)]
            return [*packed, ("int8", (rows, groups))]
        return []

    def sizes(self, scheme: WeightScheme, shapes: Mapping[str, Shape]) -> list[tuple[int, int]]:
        matrices = {suffix: shape for suffix, shape in shapes.items() if len(shape) == 2}
        rows = [matrices[suffix][0] for suffix in (PACKED, SCALE) if suffix in matrices]
        columns = list(shapes.get(GROUP_INDEX, ()))[:1]
        if scheme.group_size and SCALE in matrices:
            columns.append(matrices[SCALE][1] * scheme.group_size)
        if PACKED in matrices:  # the two packings of an odd width hold different counts
            words = matrices[PACKED][1]
            columns += [words * 32 // scheme.bits, words * (32 // scheme.bits)]
        # Where a damaged tensor leaves two heights, that of whole words is the likelier.
        return [(n, k) for n in sorted(rows, key=lambda n: n % 8 > 0) for k in columns if n and k]

    def pack_quantized(self, suffix: str, tensor: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
        return tensor

    def split_rows(
        self, suffix: str, tensor: torch.Tensor, half: WeightSpec, interleaved: bool
    ) -> tuple[torch.Tensor, ...]:
        whole, bits = replace(half, rows=2 * half.rows), half.scheme.bits
        if suffix == GROUP_INDEX:
            return tensor, tensor
        if suffix == ZERO_POINT and tensor.dtype == torch.int32:
            cut_in_word = len(tensor) * 32 != whole.rows * bits or len(tensor) % 2
            if interleaved or cut_in_word:
                tensor = plain_zero_points(tensor, bits, whole.rows)
        return (tensor[0::2], tensor[1::2]) if interleaved else tensor.chunk(2)

    def value_problem(self, suffix: str, tensor: torch.Tensor, spec: WeightSpec) -> str | None:
        if suffix == PACKED:
            return _padding_problem(tensor, spec.scheme.bits, spec.columns)
        if suffix == ZERO_POINT:
            return _zero_point_problem(tensor, spec)
        # That of stacked experts starts with their number.
        if suffix == SHAPE and (said := tensor.flatten().tolist()[-2:]) != [
            spec.rows,
            spec.columns,
        ]:
            return f"says {said}, but the weight is [{spec.rows}, {spec.columns}]"
        return super().value_problem(suffix, tensor, spec)


class PackedFloat4(Float4):
    codes, tensor_scale, shape, divides = PACKED, GLOBAL_SCALE, SHAPE, True


PACK_QUANTIZED = PackQuantized()
NVFP4_PACKED, MXFP4_PACKED = PackedFloat4(NVFP4), PackedFloat4(MXFP4)


def plain_zero_points(
    zero: torch.Tensor, bits: int, rows: int, padded_words: bool | None = None
) -> torch.Tensor:
    """In the older form: signed int8 [rows, groups]."""
    if zero.dtype == torch.int8:
        return zero
    unsigned = unpack_codes(zero.mT, bits, rows, padded_words).mT
    return (unsigned.short() - 2 ** (bits - 1)).to(torch.int8)


def packed_zero_points(zero: torch.Tensor, bits: int) -> torch.Tensor:
    """In the only form that vLLM's own loaders know."""
    return pack_codes(as_unsigned(zero, bits).mT, bits).mT if zero.dtype == torch.int8 else zero


def _word_counts(count: int, bits: int) -> list[int]:
    return sorted(set(packed_widths(count, bits)))


def _padding_problem(words: torch.Tensor, bits: int, count: int) -> str | None:
    """Padded words of one width can have the shape of full words of another."""
    if has_padded_words(words.shape[-1], bits, count) and (words >> 32 // bits * bits).any():
        return f"uses bits that words of {bits}-bit codes leave empty, so it has another width"
    return None


def _zero_point_problem(zero: torch.Tensor, spec: WeightSpec) -> str | None:
    bits, packed = spec.scheme.bits, zero.dtype == torch.int32
    middle = 2 ** (bits - 1)
    if spec.scheme.symmetric:
        padded = packed and bool(has_padded_words(len(zero), bits, spec.rows))
        offsets = unpack_codes(zero.mT, bits, spec.rows, padded) != middle if packed else zero
        return "is not zero, but the config says symmetric" if offsets.any() else None
    if packed:
        return _padding_problem(zero.mT, bits, spec.rows)
    low, high = int(zero.min()), int(zero.max())
    if low < -middle or high >= middle:
        return f"runs from {low} to {high}, but zero points lie between {-middle} and {middle - 1}"
    return None
