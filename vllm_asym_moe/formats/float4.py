"""NVFP4 and MXFP4: e2m1 codes, two to a byte. Libraries differ only in the tensors' names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch

from vllm_asym_moe.core.bitpack import as_words, ceil_div
from vllm_asym_moe.core.codes import Codes
from vllm_asym_moe.core.element import MXFP4, NVFP4, Element
from vllm_asym_moe.core.weight import QuantizedWeight
from vllm_asym_moe.formats.base import FLOATS, Form, Format, Shape, WeightScheme, WeightSpec

GROUP_SIZES = {NVFP4: 16, MXFP4: 32}
_SCALE_DTYPES = {NVFP4: ("float8_e4m3fn",), MXFP4: ("uint8", "float8_e8m0fnu")}


@dataclass(frozen=True)
class Float4(Format):
    kind: Element

    scale, zero, group_index = "weight_scale", "weight_zero_point", "weight_g_idx"
    # The scales of 4-bit activations, which say nothing of the weights.
    leftovers = ("input_scale", "input_global_scale", "input_zero_point")
    codes_dtype, rows_axis = "uint8", 0
    divides: ClassVar[bool] = False  # by the tensor's scale, where others multiply

    def scheme(self, narrow_inputs: bool = False) -> WeightScheme:
        form = self.kind.bits, GROUP_SIZES[self.kind], True
        return WeightScheme(self, *form, is_float=True, narrow_inputs=narrow_inputs)

    def element(self, bits: int) -> Element:
        return self.kind

    def forms(self, suffix: str, spec: WeightSpec) -> list[Form]:
        if suffix == self.codes:
            return [("uint8", (spec.rows, ceil_div(spec.columns, 2)))]
        if suffix == self.scale:
            return [(dtype, (spec.rows, spec.groups)) for dtype in _SCALE_DTYPES[self.kind]]
        if suffix == self.tensor_scale:
            shapes = [(), (1,), *[(2,)] * spec.fused]
            return [(dtype, shape) for shape in shapes for dtype in FLOATS]
        return []

    def sizes(self, scheme: WeightScheme, shapes: Mapping[str, Shape]) -> list[tuple[int, int]]:
        widths = {self.codes: 2, self.scale: GROUP_SIZES[self.kind]}
        matrices = ((shapes.get(suffix, ()), width) for suffix, width in widths.items())
        return [(n[0], n[1] * width) for n, width in matrices if len(n) == 2 and all(n)]

    def pack_quantized(self, suffix: str, tensor: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
        if suffix == self.codes:
            return as_words(tensor)
        if suffix == self.scale:
            return tensor.view(torch.uint8)
        if suffix == self.tensor_scale:
            return self._factors(tensor).repeat_interleave(spec.rows // tensor.numel())[:, None]
        return tensor

    def split_rows(
        self, suffix: str, tensor: torch.Tensor, half: WeightSpec, interleaved: bool
    ) -> tuple[torch.Tensor, ...]:
        if suffix == self.tensor_scale:
            return tensor.flatten().expand(2).chunk(2)
        return (tensor[0::2], tensor[1::2]) if interleaved else tensor.chunk(2)

    def decode(self, tensors: Mapping[str, torch.Tensor], spec: WeightSpec, rows: slice) -> Codes:
        factors = None
        if self.kind.has_row_scale:
            factors = self.pack_quantized(self.tensor_scale, tensors[self.tensor_scale], spec).T
        stored = tensors[self.codes][None], tensors[self.scale][None], None
        form = self.kind.bits, spec.scheme.group_size, spec.columns
        return QuantizedWeight(*stored, *form, tensor_scale=factors).unpack(rows)

    def largest_scale(self, scales: torch.Tensor) -> float:
        return self.kind.largest_scale(scales.view(torch.uint8)).item()

    def value_problem(self, suffix: str, tensor: torch.Tensor, spec: WeightSpec) -> str | None:
        if suffix == self.tensor_scale:
            is_sound = (tensor.isfinite() & self._factors(tensor).isfinite()).all()
            return None if is_sound else f"holds {tensor.tolist()}, which scales no weight finitely"
        if suffix == self.zero and tensor.float().any():
            return f"is not zero, but {self.kind.name} has no zero points"
        return super().value_problem(suffix, tensor, spec)

    def _factors(self, tensor_scale: torch.Tensor) -> torch.Tensor:
        factors = tensor_scale.flatten().float()
        return factors.reciprocal() if self.divides else factors
