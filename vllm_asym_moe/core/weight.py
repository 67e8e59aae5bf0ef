"""One projection of every expert, as a compressed-tensors checkpoint stores it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from vllm_asym_moe.core.arguments import as_integer, check_type
from vllm_asym_moe.core.bitpack import (
    as_unsigned,
    as_words,
    ceil_div,
    has_padded_words,
    packed_widths,
    unpack_codes,
)
from vllm_asym_moe.core.codes import Codes, group_count
from vllm_asym_moe.core.element import FP8, MXFP4, NVFP4, Element, integer

GROUP_MULTIPLE = 16
MAX_GROUP_SIZE = 2**16
GROUP_SIZES = f"a multiple of {GROUP_MULTIPLE} up to {MAX_GROUP_SIZE:,}"
_BY_SCALE = {NVFP4.byte_scale: NVFP4, MXFP4.byte_scale: MXFP4, torch.uint8: MXFP4}


def is_group_size(size: int) -> bool:
    return 0 < size <= MAX_GROUP_SIZE and size % GROUP_MULTIPLE == 0


class Grouping(NamedTuple):
    element: Element
    group_size: int | None


@dataclass(frozen=True)
class QuantizedWeight:
    """The checkpoint's own tensors for an [N, K] weight, stacked on a new first axis of E experts.

    Attributes:
        packed: `weight_packed`, int32 [E, N, words]; for FP4, uint8 [E, N, K / 2]; for FP8,
            float8_e4m3fn [E, N, K].
        scale: `weight_scale`, [E, N, groups]: float; for NVFP4 float8_e4m3fn, for MXFP4 uint8.
        zero_point: `weight_zero_point`: int32 [E, words, groups], packed along N, or signed int8
            [E, N, groups]. None means symmetric, as floats are.
        bits: 2 to 8.
        group_size: a multiple of 16, or None for one scale a row.
        in_features: K. `pack_experts` takes it from the other projection when it is None.
        bias: float [E, N].
        first_column: for a tensor-parallel shard, where its column 0 lies in the whole weight.
            `scale` and `zero_point` then start at the group that holds that column.
        tensor_scale: NVFP4's, which multiplies each weight: float [E], or [E, N] for each row.
    """

    packed: torch.Tensor
    scale: torch.Tensor
    zero_point: torch.Tensor | None
    bits: int
    group_size: int | None
    in_features: int | None = None
    bias: torch.Tensor | None = None
    first_column: int = 0
    tensor_scale: torch.Tensor | None = None

    def __post_init__(self) -> None:
        self._check_types()
        if self.first_column < 0:
            raise ValueError(f"first_column must not be negative, got {self.first_column}")
        if self.bits not in range(2, 9):
            raise ValueError(f"bits must be 2 to 8, got {self.bits}")
        size = self.group_size
        if size is not None and not is_group_size(size):
            raise ValueError(
                f"group_size must be {GROUP_SIZES}, or None for one scale a row; got {size}"
            )
        packed = self.packed
        if (
            packed.dtype not in (torch.int32, torch.uint8, torch.float8_e4m3fn)
            or packed.ndim != 3
            or 0 in packed.shape[1:]
        ):
            raise ValueError(
                "packed must be int32 [experts, N, words], for FP4 uint8 [experts, N, K / 2], or "
                f"for FP8 float8_e4m3fn [experts, N, K]; got {_show(packed)}"
            )
        experts, rows, _ = self.packed.shape
        scale = self.scale
        kind, fits = "float", scale.is_floating_point()
        if packed.dtype == torch.uint8:
            kind, fits = "float8_e4m3fn (NVFP4) or uint8 (MXFP4)", scale.dtype in _BY_SCALE
        if not fits or scale.ndim != 3 or scale.shape[:2] != (experts, rows):
            raise ValueError(
                f"scale must be {kind} [{experts}, {rows}, groups] where packed is "
                f"{_show(packed)}, got {_show(scale)}"
            )
        if self.bias is not None and self.bias.shape != (experts, rows):
            raise ValueError(f"bias must be [{experts}, {rows}], got {_show(self.bias)}")
        for name in ("scale", "zero_point", "bias", "tensor_scale"):
            tensor = getattr(self, name)
            if tensor is not None and tensor.device != self.packed.device:
                raise ValueError(f"{name} is on {tensor.device}, packed on {self.packed.device}")
        self._check_element()
        self._check_zero_point()
        if self.in_features is not None:
            self._check_columns(self.in_features)

    @property
    def num_experts(self) -> int:
        return self.packed.shape[0]

    @property
    def rows(self) -> int:
        return self.packed.shape[1]

    @property
    def columns(self) -> int:
        if self.in_features is not None:
            return self.in_features
        if 32 % self.bits == 0:
            return self.packed.shape[2] * 8 * self.packed.itemsize // self.bits
        raise ValueError(f"in_features must be given for {self.bits}-bit weights")

    @property
    def element(self) -> Element:
        if self.packed.dtype == torch.int32:
            return integer(self.bits)
        return _BY_SCALE[self.scale.dtype] if self.packed.dtype == torch.uint8 else FP8

    @property
    def grouping(self) -> Grouping:
        return Grouping(self.element, self.group_size)

    @property
    def held_scale(self) -> torch.Tensor:
        return self.scale.view(self.element.scale_dtype(self.scale.dtype))

    @property
    def row_scale(self) -> torch.Tensor | None:
        """float32 [E, N]"""
        if (scale := self.tensor_scale) is None:
            return None
        return (scale if scale.ndim == 2 else scale[:, None]).float().expand(-1, self.rows)

    def words(self, rows: slice = slice(None)) -> torch.Tensor:
        """int32 [E, rows, words]"""
        packed = self.packed[:, rows]
        return packed if packed.dtype == torch.int32 else as_words(packed.view(torch.uint8))

    def select(self, experts: slice) -> "QuantizedWeight":
        """Some of the experts, without a copy."""
        return replace(
            self,
            packed=self.packed[experts],
            scale=self.scale[experts],
            zero_point=None if self.zero_point is None else self.zero_point[experts],
            bias=None if self.bias is None else self.bias[experts],
            tensor_scale=None if self.tensor_scale is None else self.tensor_scale[experts],
        )

    def unpack(self, rows: slice = slice(None)) -> Codes:
        """Codes and zero points carry the same offset, so they are valid at any wider width."""
        self._check_columns(self.columns)
        codes = unpack_codes(self.words(rows), self.bits, self.columns, self._padded_words())
        groups = self.held_scale[:, rows], self.unpack_zero(rows), self.group_size
        row_scale = None if (whole := self.row_scale) is None else whole[:, rows]
        return Codes(codes, *groups, self.first_column, self.element, row_scale)

    def unpack_zero(self, rows: slice = slice(None)) -> torch.Tensor:
        """uint8 [E, rows, groups]"""
        if (stored := self.zero_point) is None:
            middle = 2 ** (self.bits - 1) if self.element.has_zero else 0
            return torch.full_like(self.scale[:, rows], middle, dtype=torch.uint8)
        if stored.dtype == torch.int8:
            return as_unsigned(stored[:, rows], self.bits)
        return unpack_codes(stored.mT, self.bits, self.rows, self._padded_words()).mT[:, rows]

    def _padded_words(self) -> bool | None:
        if 32 % self.bits == 0:
            return False
        zero = self.zero_point
        padded = has_padded_words(self.packed.shape[2], self.bits, self.columns)
        if padded is None and zero is not None and zero.dtype == torch.int32:
            # One release wrote both tensors, so either may tell the packing.
            return has_padded_words(zero.shape[1], self.bits, self.rows)
        return padded

    def _check_types(self) -> None:
        for name in ("packed", "scale", "zero_point", "bias", "tensor_scale"):
            optional = name not in ("packed", "scale")
            check_type(name, getattr(self, name), torch.Tensor, optional)
        for name in ("bits", "group_size", "in_features", "first_column"):
            if (value := getattr(self, name)) is not None or name in ("bits", "first_column"):
                object.__setattr__(self, name, as_integer(name, value))
        if self.in_features is not None and self.in_features < 1:
            raise ValueError(f"in_features must be positive, got {self.in_features}")

    def _check_element(self) -> None:
        element, scale, shapes = self.element, self.tensor_scale, self.packed.shape
        if self.bits != element.bits:
            raise ValueError(f"bits must be {element.bits} for {element.name}, got {self.bits}")
        if self.zero_point is not None and not element.has_zero:
            raise ValueError(f"zero_point must be None for {element.name}")
        if not element.has_row_scale:
            if scale is not None:
                raise ValueError(f"tensor_scale must be None for {element.name}")
        elif (
            scale is None
            or not scale.is_floating_point()
            or scale.shape not in (shapes[:1], shapes[:2])
        ):
            raise ValueError(
                f"tensor_scale must be float {list(shapes[:1])} or {list(shapes[:2])} for "
                f"{element.name}, got {scale if scale is None else _show(scale)}"
            )

    def _check_zero_point(self) -> None:
        if (zero := self.zero_point) is None:
            return
        experts, rows, groups = self.scale.shape
        heights = packed_widths(rows, self.bits)
        legal = [(torch.int8, rows), *((torch.int32, height) for height in heights)]
        if not any(
            zero.dtype == dtype and zero.shape == (experts, n, groups) for dtype, n in legal
        ):
            raise ValueError(
                f"zero_point must be int32 [{experts}, {heights[0]}, {groups}] (packed along N) or "
                f"int8 [{experts}, {rows}, {groups}], got {_show(zero)}"
            )
        if zero.dtype == torch.int8 and zero.numel() and not zero.is_meta:
            low, high, limit = int(zero.min()), int(zero.max()), 2 ** (self.bits - 1)
            if low < -limit or high >= limit:
                raise ValueError(
                    f"zero_point must lie in [{-limit}, {limit - 1}] for {self.bits} bits, "
                    f"got [{low}, {high}]"
                )

    def _check_columns(self, columns: int) -> None:
        widths, unit = packed_widths(columns, self.bits), "words"
        if self.packed.dtype != torch.int32:
            widths, unit = 2 * (ceil_div(columns * self.bits, 8),), "bytes"
        if self.packed.shape[2] not in widths:
            raise ValueError(
                f"packed must have {widths[0]} {unit} a row for {columns} inputs of {self.bits} "
                f"bits, got {_show(self.packed)}"
            )
        groups = group_count(columns, self.group_size, self.first_column)
        if self.scale.shape[2] != groups:
            raise ValueError(
                f"scale must have {groups} groups a row for {columns} inputs and "
                f"group_size={self.group_size}, got {_show(self.scale)}"
            )


def _show(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
