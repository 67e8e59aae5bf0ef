"""One projection of every expert, as a compressed-tensors checkpoint stores it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from vllm_asym_moe.core.arguments import as_integer, check_type
from vllm_asym_moe.core.bitpack import as_unsigned, has_padded_words, packed_widths, unpack_codes
from vllm_asym_moe.core.codes import Codes, group_count

GROUP_MULTIPLE = 16
MAX_GROUP_SIZE = 2**16
GROUP_SIZES = f"a multiple of {GROUP_MULTIPLE} up to {MAX_GROUP_SIZE:,}"


def is_group_size(size: int) -> bool:
    return 0 < size <= MAX_GROUP_SIZE and size % GROUP_MULTIPLE == 0


class Grouping(NamedTuple):
    bits: int
    group_size: int | None


@dataclass(frozen=True)
class QuantizedWeight:
    """The checkpoint's own tensors for an [N, K] weight, stacked on a new first axis of E experts.

    Attributes:
        packed: `weight_packed`, int32 [E, N, words].
        scale: `weight_scale`, float [E, N, groups].
        zero_point: `weight_zero_point`: int32 [E, words, groups], packed along N, or signed int8
            [E, N, groups]. None means symmetric.
        bits: 2 to 8.
        group_size: a multiple of 16, or None for one scale a row.
        in_features: K. `pack_experts` takes it from the other projection when it is None.
        bias: float [E, N].
        first_column: for a tensor-parallel shard, where its column 0 lies in the whole weight.
            `scale` and `zero_point` then start at the group that holds that column.
    """

    packed: torch.Tensor
    scale: torch.Tensor
    zero_point: torch.Tensor | None
    bits: int
    group_size: int | None
    in_features: int | None = None
    bias: torch.Tensor | None = None
    first_column: int = 0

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
        if self.packed.dtype != torch.int32 or self.packed.ndim != 3 or 0 in self.packed.shape[1:]:
            raise ValueError(f"packed must be int32 [experts, N, words], got {_show(self.packed)}")
        experts, rows, _ = self.packed.shape
        scale = self.scale
        if not scale.is_floating_point() or scale.ndim != 3 or scale.shape[:2] != (experts, rows):
            raise ValueError(f"scale must be float [{experts}, {rows}, groups], got {_show(scale)}")
        if self.bias is not None and self.bias.shape != (experts, rows):
            raise ValueError(f"bias must be [{experts}, {rows}], got {_show(self.bias)}")
        for name in ("scale", "zero_point", "bias"):
            tensor = getattr(self, name)
            if tensor is not None and tensor.device != self.packed.device:
                raise ValueError(f"{name} is on {tensor.device}, packed on {self.packed.device}")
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
            return self.packed.shape[2] * 32 // self.bits
        raise ValueError(f"in_features must be given for {self.bits}-bit weights")

    @property
    def grouping(self) -> Grouping:
        return Grouping(self.bits, self.group_size)

    def select(self, experts: slice) -> "QuantizedWeight":
        """Some of the experts, without a copy."""
        return replace(
            self,
            packed=self.packed[experts],
            scale=self.scale[experts],
            zero_point=None if self.zero_point is None else self.zero_point[experts],
            bias=None if self.bias is None else self.bias[experts],
        )

    def unpack(self, rows: slice = slice(None)) -> Codes:
        """Codes and zero points carry the same offset, so they are valid at any wider width."""
        self._check_columns(self.columns)
        codes = unpack_codes(self.packed[:, rows], self.bits, self.columns, self._padded_words())
        scale, zero = self.scale[:, rows], self.unpack_zero(rows)
        return Codes(codes, scale, zero, self.group_size, self.first_column)

    def unpack_zero(self, rows: slice = slice(None)) -> torch.Tensor:
        """uint8 [E, rows, groups]"""
        if (stored := self.zero_point) is None:
            return torch.full_like(self.scale[:, rows], 2 ** (self.bits - 1), dtype=torch.uint8)
        if stored.dtype == torch.int8:
            return as_unsigned(stored[:, rows], self.bits)
        return unpack_codes(stored.mT, self.bits, self.rows, self._padded_words()).mT[:, rows]

    def _padded_words(self) -> bool | None:
        zero = self.zero_point
        padded = has_padded_words(self.packed.shape[2], self.bits, self.columns)
        if padded is None and zero is not None and zero.dtype == torch.int32:
            # One release wrote both tensors, so either may tell the packing.
            return has_padded_words(zero.shape[1], self.bits, self.rows)
        return padded

    def _check_types(self) -> None:
        for name in ("packed", "scale", "zero_point", "bias"):
            optional = name in ("zero_point", "bias")
            check_type(name, getattr(self, name), torch.Tensor, optional)
        for name in ("bits", "group_size", "in_features", "first_column"):
            if (value := getattr(self, name)) is not None or name in ("bits", "first_column"):
                object.__setattr__(self, name, as_integer(name, value))
        if self.in_features is not None and self.in_features < 1:
            raise ValueError(f"in_features must be positive, got {self.in_features}")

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
        widths = packed_widths(columns, self.bits)
        if self.packed.shape[2] not in widths:
            raise ValueError(
                f"packed must have {widths[0]} words a row for {columns} inputs of {self.bits} "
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
