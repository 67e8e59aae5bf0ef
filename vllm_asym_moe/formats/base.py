"""The interface of a file format, and the terms that all formats share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.codes import Codes, group_count
from vllm_asym_moe.core.element import Element, integer
from vllm_asym_moe.core.text import PrintableError
from vllm_asym_moe.core.weight import Grouping, QuantizedWeight

WEIGHT, BIAS = "weight", "bias"  # the suffixes of an unquantized module's tensors
FLOATS = ("float16", "bfloat16", "float32")
_CODES = ("int32", "uint8", "float8_e4m3fn")
REDOWNLOAD = "Download or quantize the checkpoint again, with its own config.json"

Shape = tuple[int, ...]
Form = tuple[str, Shape]  # torch's name of a dtype, and a shape


class CheckpointError(PrintableError, ValueError):
    """The checkpoint is damaged, contradicts itself, or holds a form that we do not serve."""


def not_decoded(method: str, variant: str) -> CheckpointError:
    return CheckpointError(
        f"This {method} checkpoint {variant}, which the plugin does not decode. "
        "Serve it without this plugin, or use another export of the model."
    )


def is_plain(suffix: str, dtype: object) -> bool:
    """Whether it is an unquantized weight. ModelOpt and Quark call their codes `weight` too."""
    return suffix == WEIGHT and str(dtype).removeprefix("torch.") not in _CODES


def weight_in_words(
    element: Element,
    words: torch.Tensor,
    scale: torch.Tensor,
    columns: int,
    *,
    zero_point: torch.Tensor | None = None,
    factors: torch.Tensor | None = None,
    **fields: Any,
) -> QuantizedWeight:
    """Of stacks of the tensors that `Format.pack_quantized` gives. It copies none."""
    if element.code != "int":
        words = words.view(torch.uint8)[..., : ceil_div(columns * element.bits, 8)]
        words = words.view(torch.float8_e4m3fn) if element.code == "e4m3" else words
        scale = scale.view(element.byte_scale or scale.dtype)
    fields |= {"in_features": columns, "tensor_scale": None if factors is None else factors[..., 0]}
    return QuantizedWeight(words, scale, zero_point, element.bits, **fields)


@dataclass(frozen=True)
class Format(ABC):
    """How a weight's codes, scales and zero points lie in tensors, named by their suffixes."""

    codes: ClassVar[str]
    scale: ClassVar[str]
    zero: ClassVar[str]
    group_index: ClassVar[str]  # each column's group
    tensor_scale: ClassVar[str] = "weight_global_scale"  # for the elements that have one
    shape: ClassVar[str | None] = None  # a tensor that holds the weight's rows and columns
    leftovers: ClassVar[Collection[str]] = ()  # may be stored, and play no part
    codes_dtype: ClassVar[str] = "int32"
    rows_axis: ClassVar[int]  # of the scales
    always_stores_zero: ClassVar[bool] = False  # even for symmetric weights

    @abstractmethod
    def forms(self, suffix: str, spec: "WeightSpec") -> list[Form]:
        """Every form that a writer has given this tensor; none if any will do."""

    @abstractmethod
    def sizes(self, scheme: "WeightScheme", shapes: Mapping[str, Shape]) -> list[tuple[int, int]]:
        """The rows and columns that tensors of these shapes may hold, the likeliest first."""

    @abstractmethod
    def pack_quantized(self, suffix: str, tensor: torch.Tensor, spec: "WeightSpec") -> torch.Tensor:
        """The same values as compressed-tensors stores integers, which is how all else reads them.

        Codes are in words, and scales of one byte in uint8. A tensor's scale becomes a factor for
        each row, float32 [rows, 1].
        """

    @abstractmethod
    def split_rows(
        self, suffix: str, tensor: torch.Tensor, half: "WeightSpec", interleaved: bool
    ) -> tuple[torch.Tensor, ...]:
        """Gate's and up's tensors, from that of a weight that holds both."""

    def element(self, bits: int) -> Element:
        return integer(bits)

    def held_scale(self, stored: str) -> str:
        """The dtype of a float scale, after `pack_quantized`."""
        return stored

    def rows(self, suffix: str, shape: Shape) -> int | None:
        """Of the weight whose codes or scales have this shape, if it shows without the width."""
        return shape[0]

    @property
    def may_be_ambiguous(self) -> bool:
        """Whether some stored zero points have no one meaning."""
        return False

    def renamed(self, suffix: str, other: "Format") -> str:
        """What `other` calls this tensor."""
        names = [(f.codes, f.scale, f.zero, f.group_index, f.tensor_scale) for f in (self, other)]
        return dict(zip(*names, strict=True)).get(suffix, suffix)

    def decode(self, tensors: Mapping[str, torch.Tensor], spec: "WeightSpec", rows: slice) -> Codes:
        """Some rows of one weight whose groups are in order, from its required tensors."""
        held = {s: self.pack_quantized(s, tensors[s], spec)[None] for s in spec.required}
        return weight_in_words(
            spec.scheme.element,
            held[self.codes],
            held[self.scale],
            spec.columns,
            zero_point=held.get(self.zero),
            factors=held.get(self.tensor_scale),
            group_size=spec.scheme.group_size,
        ).unpack(rows)

    def largest_scale(self, scales: torch.Tensor) -> float:
        """In magnitude, or NaN if there is one."""
        return scales.abs().max().item()

    def largest(self, suffix: str, tensor: torch.Tensor) -> float:
        """Of scales or a bias."""
        return self.largest_scale(tensor) if suffix == self.scale else tensor.abs().max().item()

    def value_problem(self, suffix: str, tensor: torch.Tensor, spec: "WeightSpec") -> str | None:
        """What only the values of a well-formed tensor can show."""
        if suffix in (self.scale, BIAS) and not math.isfinite(
            largest := self.largest(suffix, tensor)
        ):
            return f"holds {largest}, not finite numbers"
        if suffix == self.group_index and (tensor != -1).any():  # -1: it was never set
            size = spec.scheme.group_size or spec.columns
            in_order = torch.arange(spec.columns, device=tensor.device) // size
            if spec.scheme.reordered and not _same_counts(tensor, in_order):
                return f"does not put {size} columns in each group"
            if not spec.scheme.reordered and (tensor != in_order).any():
                return "reorders the columns into other groups than the config's"
        return None


@dataclass(frozen=True)
class WeightScheme:
    """How a config quantizes some of its weights."""

    format: Format | None  # None: tensors that we leave to vLLM, such as those of W8A8
    bits: int
    group_size: int | None  # None: one scale a row
    symmetric: bool
    unsupported: str | None = None  # why our kernels do not serve it
    is_float: bool = False
    reordered: bool = False  # a group's columns lie anywhere in the row
    is_w8a8: bool = False  # 8-bit weights by channel, and 8-bit inputs by token at run time
    details: str = ""  # whatever else tells two unsupported schemes apart

    @property
    def element(self) -> Element:
        return self.format.element(self.bits) if self.format else integer(self.bits)

    @property
    def grouping(self) -> Grouping:
        return Grouping(self.element, self.group_size)

    @property
    def is_bytes(self) -> bool:
        """Its `weight` is plain FP8 or int8, which `scaled_bytes` can unpack."""
        return self.format is None and self.bits == 8 and self.symmetric

    @property
    def is_ours_alone(self) -> bool:
        """We give floats that we read to no kernel of vLLM's, which may round or emulate them."""
        return self.is_float and self.format is not None and not self.unsupported

    @property
    def can_unpack(self) -> bool:
        return self.is_bytes or not self.unsupported

    @property
    def required(self) -> tuple[str, ...]:
        """The suffixes of the tensors that make up a weight."""
        format = self.format
        assert format is not None
        values = (format.codes, format.scale, format.zero)[: 2 if self.symmetric else 3]
        values += (format.tensor_scale,) * self.element.has_row_scale
        return values + (format.group_index,) * self.reordered

    def holds(self, suffix: str) -> bool:
        """Whether a weight may have such a tensor, be it required or unused."""
        format = self.format
        assert format is not None
        optional = format.zero, format.group_index, format.shape, *format.leftovers
        return suffix in self.required or suffix in optional

    def __str__(self) -> str:
        if self.is_ours_alone:
            return self.element.name + f" g{self.group_size}" * bool(
                self.bits == 8 and self.group_size
            )
        if self.is_float:
            return f"float{self.bits}"
        groups = f"g{self.group_size}" if self.group_size else "channel-wise"
        kind = ("symmetric" if self.symmetric else "asymmetric") + " reordered" * self.reordered
        return f"int{self.bits} {groups} {kind}"


@dataclass(frozen=True)
class WeightSpec:
    """What a checkpoint must hold for one whole [rows, columns] weight.

    A problem is the rest of a sentence that starts with the tensor's name.
    """

    scheme: WeightScheme
    rows: int
    columns: int
    fused: bool = False  # it holds gate and up

    @property
    def format(self) -> Format:
        assert self.scheme.format is not None
        return self.scheme.format

    @property
    def groups(self) -> int:
        return group_count(self.columns, self.scheme.group_size)

    @property
    def required(self) -> tuple[str, ...]:
        return self.scheme.required

    def is_unused(self, suffix: str) -> bool:
        """Whether a tensor with this suffix may be stored and plays no part."""
        return self.scheme.holds(suffix) and suffix not in self.required

    def forms(self, suffix: str) -> list[Form]:
        if suffix == BIAS:
            return [(dtype, (self.rows,)) for dtype in FLOATS]
        if suffix == self.format.group_index:
            return [(dtype, (self.columns,)) for dtype in ("int32", "int64")]
        return self.format.forms(suffix, self)

    def form_problem(self, suffix: str, dtype: object, shape: Sequence[int]) -> str | None:
        found = (str(dtype).removeprefix("torch."), tuple(shape))
        forms = self.forms(suffix)
        if not forms or found in forms:
            return None
        message = (
            f"is {_describe([found])}, but an {self.scheme} weight of shape "
            f"[{self.rows}, {self.columns}] needs {_describe(forms)}"
        )
        axis = self.format.rows_axis
        same_rows = suffix == self.format.scale and len(shape) == 2 and shape[axis] == self.rows
        if same_rows and (groups := shape[1 - axis]) != self.groups:
            message += f": the config's group size disagrees with its {groups} groups a row"
        return message

    def check(
        self, name: str, suffix: str, tensor: torch.Tensor, dtype: torch.dtype = torch.float32
    ) -> None:
        """Raises CheckpointError for a tensor of the wrong form or values.

        `dtype` is the one that the model computes in.
        """
        problem = self.form_problem(suffix, tensor.dtype, tensor.shape)
        if not problem:
            problem = self.format.value_problem(suffix, tensor, self)
        if problem:
            raise CheckpointError(f"{name} {problem}. {REDOWNLOAD}.")
        narrowed = (BIAS,) if self.scheme.element.byte_scale else (self.format.scale, BIAS)
        is_narrowed = suffix in narrowed and dtype == torch.float16 != tensor.dtype
        if (
            is_narrowed
            and (largest := self.format.largest(suffix, tensor)) > torch.finfo(dtype).max
        ):
            raise CheckpointError(
                f"{name} holds {largest:g}, and float16 ends at 65504. Serve with --dtype bfloat16."
            )


def _same_counts(groups: torch.Tensor, wanted: torch.Tensor) -> bool:
    in_range = groups.min() >= 0 and groups.max() <= wanted[-1]
    return bool(in_range) and groups.bincount().equal(wanted.bincount())


def _describe(forms: Sequence[Form]) -> str:
    dtypes_by_shape: dict[Shape, list[str]] = {}
    for dtype, shape in forms:
        dtypes_by_shape.setdefault(shape, []).append(dtype)
    return " or ".join(f"{'/'.join(d)} {list(shape)}" for shape, d in dtypes_by_shape.items())
