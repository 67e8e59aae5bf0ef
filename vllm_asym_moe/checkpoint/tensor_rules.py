"""The shape and dtype that each tensor of a pack-quantized weight must have."""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm_asym_moe.checkpoint.config import WeightFormat
from vllm_asym_moe.core.bitpack import packed_widths
from vllm_asym_moe.core.codes import group_count

PACKED, SCALE, ZERO_POINT = "weight_packed", "weight_scale", "weight_zero_point"
SHAPE, GROUP_INDEX, BIAS = "weight_shape", "weight_g_idx", "bias"
_FLOATS = ("float16", "bfloat16", "float32")

Form = tuple[str, tuple[int, ...]]  # torch's name of a dtype, and a shape


@dataclass(frozen=True)
class WeightRules:
    """What a checkpoint must hold for one whole [out_features, in_features] weight."""

    format: WeightFormat
    out_features: int
    in_features: int

    @property
    def groups(self) -> int:
        return group_count(self.in_features, self.format.group_size)

    @property
    def required(self) -> tuple[str, ...]:
        return (PACKED, SCALE) if self.format.symmetric else (PACKED, SCALE, ZERO_POINT)

    def forms(self, suffix: str) -> list[Form]:
        """Every form that a release of compressed-tensors has written for this tensor."""
        rows, bits = self.out_features, self.format.bits
        if suffix == PACKED:
            return [("int32", (rows, words)) for words in _word_counts(self.in_features, bits)]
        if suffix == SCALE:
            return [(dtype, (rows, self.groups)) for dtype in _FLOATS]
        if suffix == ZERO_POINT:
            packed = [("int32", (words, self.groups)) for words in _word_counts(rows, bits)]
            return [*packed, ("int8", (rows, self.groups))]
        if suffix == BIAS:
            return [(dtype, (rows,)) for dtype in _FLOATS]
        length = {SHAPE: 2, GROUP_INDEX: self.in_features}[suffix]
        return [(dtype, (length,)) for dtype in ("int64", "int32")]

    def problem(self, suffix: str, dtype: object, shape: Sequence[int]) -> str | None:
        """None for a legal tensor, else the rest of a sentence that starts with its name."""
        found = (str(dtype).removeprefix("torch."), tuple(shape))
        forms = self.forms(suffix)
        if found in forms:
            return None
        message = (
            f"is {_describe([found])}, but an {self.format} weight of shape "
            f"[{self.out_features}, {self.in_features}] needs {_describe(forms)}"
        )
        same_rows = suffix == SCALE and len(shape) == 2 and shape[0] == self.out_features
        if same_rows and shape[1] != self.groups:
            message += f": the config's group size disagrees with its {shape[1]} groups a row"
        return message

    def symmetry_problem(self, packed_zero_points: bool) -> str | None:
        """Old releases saved plain zeros beside symmetric weights, but never packed them."""
        if self.format.symmetric and packed_zero_points:
            return 'holds zero points, but the config says symmetric. Set "symmetric": false'
        return None


def _word_counts(count: int, bits: int) -> list[int]:
    return sorted(set(packed_widths(count, bits)))


def _describe(forms: list[Form]) -> str:
    dtypes_by_shape: dict[tuple[int, ...], list[str]] = {}
    for dtype, shape in forms:
        dtypes_by_shape.setdefault(shape, []).append(dtype)
    return " or ".join(f"{'/'.join(d)} {list(shape)}" for shape, d in dtypes_by_shape.items())
