"""What AWQ, GPTQ and AutoRound share: tensors with the weight's rows last, and a flat config."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

import torch

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.codes import Codes
from vllm_asym_moe.core.weight import GROUP_SIZES, is_group_size
from vllm_asym_moe.formats.base import (
    FLOATS,
    CheckpointError,
    Form,
    Format,
    Shape,
    WeightScheme,
    WeightSpec,
    not_decoded,
)
from vllm_asym_moe.formats.config import HEAD, LINEAR, QuantConfig, ordered_config
from vllm_asym_moe.formats.fields import field

# Settings of GPTQModel and AutoRound under which a layer is more than its weight.
_BEYOND_WEIGHTS = {
    **dict.fromkeys(("rotation", "rotation_config", "spinquant_config"), "rotates its activations"),
    "activation": "quantizes its activations",
    "super_bits": "quantizes its scales",
    **dict.fromkeys(("static_kv_dtype", "static_attention_dtype"), "quantizes its attention"),
}


class Transposed(Format):
    codes, scale, zero, group_index = "qweight", "scales", "qzeros", "g_idx"
    rows_axis, always_stores_zero = 1, True

    @abstractmethod
    def codes_shape(self, spec: WeightSpec) -> Shape: ...

    @abstractmethod
    def size(self, codes_shape: Shape, bits: int) -> tuple[int, int]: ...

    @abstractmethod
    def encode(self, weight: Codes, bits: int) -> dict[str, torch.Tensor]:
        """`weight` holds one matrix of whole groups."""

    def forms(self, suffix: str, spec: WeightSpec) -> list[Form]:
        if suffix == self.codes:
            return [("int32", self.codes_shape(spec))]
        if suffix == self.zero:
            return [("int32", (spec.groups, ceil_div(spec.rows * spec.scheme.bits, 32)))]
        return [(dtype, (spec.groups, spec.rows)) for dtype in FLOATS if suffix == self.scale]

    def rows(self, suffix: str, shape: Shape) -> int | None:
        return shape[1] if suffix == self.scale else None

    def sizes(self, scheme: WeightScheme, shapes: Mapping[str, Shape]) -> list[tuple[int, int]]:
        matrices = {suffix: shape for suffix, shape in shapes.items() if len(shape) == 2}
        rows = list(matrices.get(self.scale, ()))[1:]
        columns = list(shapes.get(self.group_index, ()))[:1]
        if self.codes in matrices:
            n, k = self.size(matrices[self.codes], scheme.bits)
            rows, columns = [*rows, n], [*columns, k]
        if scheme.group_size and self.scale in matrices:  # the last word may be partly empty
            columns.append(matrices[self.scale][0] * scheme.group_size)
        return [(n, k) for n in rows for k in columns if n and k]

    def split_rows(
        self, suffix: str, tensor: torch.Tensor, half: WeightSpec, interleaved: bool
    ) -> tuple[torch.Tensor, ...]:
        if interleaved or half.rows * half.scheme.bits % 32:
            raise CheckpointError(
                f"gate and up share the words of {self.zero}. Save them as two weights"
            )
        return (tensor, tensor) if suffix == self.group_index else tensor.chunk(2, -1)


def check_settings(settings: Mapping[str, Any], method: str, where: str) -> None:
    for key, variant in _BEYOND_WEIGHTS.items():
        if settings.get(key):
            raise not_decoded(method, f"{variant} ({key})")
    if (words := field(settings, "pack_dtype", str, where, "int32")) != "int32":
        raise not_decoded(method, f"is packed in words of {words}")


def group_size(settings: Mapping[str, Any], method: str, where: str) -> int | None:
    """None: one scale a row."""
    size = field(settings, "group_size q_group_size", int, where)
    if size != -1 and not is_group_size(size):
        raise not_decoded(method, f"has groups of {size}, not -1 or {GROUP_SIZES}")
    return None if size == -1 else size


def flat_config(
    method: str,
    section: Mapping[str, Any],
    default: WeightScheme,
    overrides: Mapping[str, WeightScheme],  # by target; the first match counts
    ignore: Collection[str],
) -> QuantConfig:
    targets = [HEAD] * (section.get("lm_head") is True) + [*LINEAR]
    rules = {**overrides, **{each: default for each in targets if each not in overrides}}
    return ordered_config(method, [default], rules, ignore)
