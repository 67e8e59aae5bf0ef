"""The interface of a file format, and the terms that all formats share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from vllm_asym_moe.core.codes import Codes, group_count
from vllm_asym_moe.core.weight import Scheme

WEIGHT, BIAS = "weight", "bias"  # the suffixes of an unquantized module's tensors
FLOATS = ("float16", "bfloat16", "float32")
REDOWNLOAD = "Download or quantize the checkpoint again, with its own config.json"

Shape = tuple[int, ...]
Form = tuple[str, Shape]  # torch's name of a dtype, and a shape


class CheckpointError(ValueError):
    """The checkpoint is damaged, contradicts itself, or holds a form that we do not serve."""


@dataclass(frozen=True)
class Format(ABC):
    """How a weight's codes, scales and zero points lie in tensors, named by their suffixes."""

    codes: ClassVar[str]
    scale: ClassVar[str]
    zero: ClassVar[str]
    shape: ClassVar[str | None] = None  # a tensor that holds the weight's rows and columns
    leftovers: ClassVar[Collection[str]] = ()  # may be stored, and must then say nothing

    @abstractmethod
    def forms(self, suffix: str, spec: "WeightSpec") -> list[Form]:
        """Every form that a writer has given this tensor; none if any will do."""

    @abstractmethod
    def sizes(self, scheme: "WeightScheme", shapes: Mapping[str, Shape]) -> list[tuple[int, int]]:
        """The rows and columns that tensors of these shapes may hold, the likeliest first."""

    @abstractmethod
    def decode(self, tensors: Mapping[str, torch.Tensor], spec: "WeightSpec", rows: slice) -> Codes:
        """Some rows of one weight, from its required tensors."""

    def value_problem(self, suffix: str, tensor: torch.Tensor, spec: "WeightSpec") -> str | None:
        """What only the values of a well-formed tensor can show."""
        if suffix in (self.scale, BIAS) and not math.isfinite(largest := tensor.abs().max().item()):
            return f"holds {largest}, not finite numbers"
        return None


@dataclass(frozen=True)
class WeightScheme:
    """How a config quantizes some of its weights."""

    format: Format | None  # None: tensors that only vLLM can read, such as FP8's
    bits: int
    group_size: int | None  # None: one scale a row
    symmetric: bool
    unsupported: str | None = None  # why our kernels do not serve it
    is_float: bool = False
    reordered: bool = False
    is_w8a8: bool = False  # 8-bit weights by channel, and 8-bit inputs by token at run time
    details: str = ""  # whatever else tells two unsupported schemes apart

    @property
    def grouping(self) -> Scheme:
        return Scheme(self.bits, self.group_size)

    def __str__(self) -> str:
        if self.is_float:
            return f"float{self.bits}"
        groups = f"g{self.group_size}" if self.group_size else "channel-wise"
        return f"int{self.bits} {groups} {'symmetric' if self.symmetric else 'asymmetric'}"


@dataclass(frozen=True)
class WeightSpec:
    """What a checkpoint must hold for one whole [rows, columns] weight.

    A problem is the rest of a sentence that starts with the tensor's name.
    """

    scheme: WeightScheme
    rows: int
    columns: int

    @property
    def format(self) -> Format:
        assert self.scheme.format is not None
        return self.scheme.format

    @property
    def groups(self) -> int:
        return group_count(self.columns, self.scheme.group_size)

    @property
    def required(self) -> tuple[str, ...]:
        format = self.format
        return (format.codes, format.scale, format.zero)[: 2 if self.scheme.symmetric else 3]

    def is_idle(self, suffix: str) -> bool:
        """Whether a tensor with this suffix may be stored and plays no part."""
        known = (self.format.zero, self.format.shape, *self.format.leftovers)
        return suffix in known and suffix not in self.required

    def form_problem(self, suffix: str, dtype: object, shape: Sequence[int]) -> str | None:
        found = (str(dtype).removeprefix("torch."), tuple(shape))
        biases = [(each, (self.rows,)) for each in FLOATS]
        forms: Sequence[Form] = biases if suffix == BIAS else self.format.forms(suffix, self)
        if not forms or found in forms:
            return None
        message = (
            f"is {_describe([found])}, but an {self.scheme} weight of shape "
            f"[{self.rows}, {self.columns}] needs {_describe(forms)}"
        )
        same_rows = suffix == self.format.scale and len(shape) == 2 and shape[0] == self.rows
        if same_rows and shape[1] != self.groups:
            message += f": the config's group size disagrees with its {shape[1]} groups a row"
        return message

    def check(self, name: str, suffix: str, tensor: torch.Tensor) -> None:
        """Raises CheckpointError for a tensor of the wrong form or values."""
        problem = self.form_problem(suffix, tensor.dtype, tensor.shape)
        if not problem and not tensor.is_meta:
            problem = self.format.value_problem(suffix, tensor, self)
        if problem:
            raise CheckpointError(f"{name} {problem}. {REDOWNLOAD}.")


def _describe(forms: Sequence[Form]) -> str:
    dtypes_by_shape: dict[Shape, list[str]] = {}
    for dtype, shape in forms:
        dtypes_by_shape.setdefault(shape, []).append(dtype)
    return " or ".join(f"{'/'.join(d)} {list(shape)}" for shape, d in dtypes_by_shape.items())
