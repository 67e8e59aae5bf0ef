"""Weights whose codes are floats. Libraries differ only in the tensors' names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch

from vllm_asym_moe.core.bitpack import as_words, ceil_div
from vllm_asym_moe.core.element import FP8, MXFP4, NVFP4, Element, holds_nan
from vllm_asym_moe.formats.base import (
    FLOATS,
    WEIGHT,
    CheckpointError,
    Form,
    Format,
    Shape,
    WeightScheme,
    WeightSpec,
)

_GROUP_SIZES = {NVFP4: 16, MXFP4: 32}
# The scales of activations, which say nothing of the weights.
OF_ACTIVATIONS = ("input_scale", "input_global_scale", "input_zero_point", "output_scale")
_SCALE_DTYPES = {NVFP4: ("float8_e4m3fn",), MXFP4: ("uint8", "float8_e8m0fnu")}


@dataclass(frozen=True)
class Floats(Format):
    """Under ModelOpt's and Quark's names."""

    kind: Element

    codes, scale, tensor_scale = WEIGHT, "weight_scale", "weight_scale_2"
    zero, group_index, leftovers = "weight_zero_point", "weight_g_idx", OF_ACTIVATIONS
    rows_axis = 0

    @property
    def group_size(self) -> int | None:
        return _GROUP_SIZES.get(self.kind)

    @property
    def scheme(self) -> WeightScheme:
        return WeightScheme(self, self.kind.bits, self.group_size, True, is_float=True)

    def element(self, bits: int) -> Element:
        return self.kind

    def sizes(self, scheme: WeightScheme, shapes: Mapping[str, Shape]) -> list[tuple[int, int]]:
        widths = {self.codes: 8 // scheme.bits, self.scale: scheme.group_size}
        matrices = ((shapes.get(suffix, ()), width) for suffix, width in widths.items())
        return [(n[0], n[1] * width) for n, width in matrices if width and len(n) == 2 and all(n)]

    def split_rows(
        self, suffix: str, tensor: torch.Tensor, half: WeightSpec, interleaved: bool
    ) -> tuple[torch.Tensor, ...]:
        if tensor.numel() == 1:
            return tensor, tensor
        return (tensor[0::2], tensor[1::2]) if interleaved else tensor.chunk(2)

    def value_problem(self, suffix: str, tensor: torch.Tensor, spec: WeightSpec) -> str | None:
        if suffix == self.zero and tensor.float().any():
            return f"is not zero, but {self.kind.name} has no zero points"
        return super().value_problem(suffix, tensor, spec)


class Float4(Floats):
    """NVFP4 and MXFP4: e2m1 codes, two to a byte, and a byte of scale for each group."""

    codes_dtype = "uint8"
    divides: ClassVar[bool] = False  # by the tensor's scale, where others multiply

    def forms(self, suffix: str, spec: WeightSpec) -> list[Form]:
        if suffix == self.codes:
            return [(self.codes_dtype, (spec.rows, ceil_div(spec.columns, 2)))]
        if suffix == self.scale:
            return [(dtype, (spec.rows, spec.groups)) for dtype in _SCALE_DTYPES[self.kind]]
        return _scalar_forms(spec) if suffix == self.tensor_scale else []

    def pack_quantized(self, suffix: str, tensor: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
        if suffix == self.codes:
            return as_words(tensor)
        if suffix == self.tensor_scale:
            return _for_each_row(self._factors(tensor), spec)
        return tensor.view(torch.uint8) if suffix == self.scale else tensor

    def largest_scale(self, scales: torch.Tensor) -> float:
        return self.kind.largest_scale(scales.view(torch.uint8)).item()

    def value_problem(self, suffix: str, tensor: torch.Tensor, spec: WeightSpec) -> str | None:
        if suffix != self.tensor_scale:
            return super().value_problem(suffix, tensor, spec)
        is_sound = (tensor * self._factors(tensor)).isfinite().all()  # also of 1 / 0 and 1 / inf
        return None if is_sound else f"holds {tensor.tolist()}, which scales no weight finitely"

    def _factors(self, tensor_scale: torch.Tensor) -> torch.Tensor:
        return tensor_scale.float().reciprocal() if self.divides else tensor_scale.float()


@dataclass(frozen=True)
class Float8(Floats):
    """e4m3 codes, with a scale for the tensor or for each row."""

    kind: Element = FP8

    codes_dtype = "float8_e4m3fn"

    def forms(self, suffix: str, spec: WeightSpec) -> list[Form]:
        if suffix == self.codes:
            return [(self.codes_dtype, (spec.rows, spec.columns))]
        by_row = [(dtype, shape) for shape in ((spec.rows,), (spec.rows, 1)) for dtype in FLOATS]
        return _scalar_forms(spec) + by_row if suffix == self.scale else []

    def pack_quantized(self, suffix: str, tensor: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
        if suffix == self.codes:
            return as_words(tensor.view(torch.uint8))
        return _for_each_row(tensor, spec) if suffix == self.scale else tensor

    def value_problem(self, suffix: str, tensor: torch.Tensor, spec: WeightSpec) -> str | None:
        if suffix == self.codes and holds_nan(tensor):
            return "holds nan, not finite numbers"
        return super().value_problem(suffix, tensor, spec)


class Float8Blocks(Float8):
    """With a scale for each square of 128, which becomes that of a group in each of its rows."""

    group_size = 128

    def forms(self, suffix: str, spec: WeightSpec) -> list[Form]:
        if suffix != self.scale:
            return super().forms(suffix, spec)
        rows, columns = blocks = ceil_div(spec.rows, self.group_size), spec.groups
        squeezed = tuple(count for count in blocks if count > 1)
        shapes = dict.fromkeys([blocks, (rows, 1, columns, 1), squeezed])
        return [(dtype, shape) for shape in shapes for dtype in FLOATS]

    def rows(self, suffix: str, shape: Shape) -> int | None:
        return shape[0] if suffix == self.codes else None

    def pack_quantized(self, suffix: str, tensor: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
        if suffix != self.scale:
            return super().pack_quantized(suffix, tensor, spec)
        return tensor.reshape(-1, spec.groups).repeat_interleave(self.group_size, 0)[: spec.rows]

    def split_rows(
        self, suffix: str, tensor: torch.Tensor, half: WeightSpec, interleaved: bool
    ) -> tuple[torch.Tensor, ...]:
        if interleaved or half.rows % self.group_size:
            raise CheckpointError("gate and up share blocks of scales. Save them as two weights")
        return tensor.chunk(2)


class DeepSeekBlocks(Float8Blocks):
    scale = "weight_scale_inv"  # which multiplies all the same


class MxFloat8(Float8):
    """With a power of two for each group of 32. bfloat16 holds every one."""

    group_size = 32

    def forms(self, suffix: str, spec: WeightSpec) -> list[Form]:
        if suffix != self.scale:
            return super().forms(suffix, spec)
        return [(dtype, (spec.rows, spec.groups)) for dtype in _SCALE_DTYPES[MXFP4]]

    def held_scale(self, stored: str) -> str:
        return "bfloat16"

    def pack_quantized(self, suffix: str, tensor: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
        if suffix != self.scale:
            return super().pack_quantized(suffix, tensor, spec)
        return MXFP4.scales(tensor).bfloat16()

    def largest_scale(self, scales: torch.Tensor) -> float:
        return MXFP4.largest_scale(scales.view(torch.uint8)).item()


class MiniMaxFloat8(MxFloat8):
    scale = "weight_scale_inv"


def _scalar_forms(spec: WeightSpec) -> list[Form]:
    return [(dtype, shape) for shape in [(), (1,), *[(2,)] * spec.fused] for dtype in FLOATS]


def _for_each_row(scales: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
    """[rows, 1]"""
    return scales.reshape(-1, 1).expand(-1, spec.rows // scales.numel()).reshape(-1, 1)
