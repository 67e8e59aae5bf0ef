"""Each tensor of a dense layer is checked and fitted to its parameter, and then vLLM loads it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import torch

from vllm_asym_moe.core.bitpack import (
    as_unsigned,
    ceil_div,
    has_padded_words,
    pack_codes,
    unpack_codes,
)
from vllm_asym_moe.core.packing import WEIGHTS_AT_ONCE
from vllm_asym_moe.core.window import Window
from vllm_asym_moe.formats.base import WeightSpec
from vllm_asym_moe.formats.compressed_tensors.tensors import PACKED, ZERO_POINT
from vllm_asym_moe.plugin.errors import reported
from vllm_asym_moe.plugin.validation import check_loaded


@dataclass(frozen=True)
class DenseLoader:
    name: str  # the layer's
    spec: WeightSpec  # of the whole weight, as the stream hands it on
    may_be_padded: bool  # its words of codes, as only compressed-tensors has written them
    bits: int  # of the parameters
    dtype: torch.dtype
    window: Window | None  # None: vLLM cuts the columns, as it always does the rows
    rank: int

    def wrap(self, loader: Callable[..., Any], suffix: str) -> Callable[..., Any]:
        """vLLM's casts any dtype, and takes the first rows and columns of too large a tensor."""
        name = f"{self.name}.{suffix}"

        @wraps(loader)
        def load(param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            rows = self._rows(suffix, loaded_weight)
            check_loaded(name, suffix, loaded_weight, replace(self.spec, rows=rows), self.dtype)
            if loaded_weight.is_meta:  # or vLLM's plan of a reload would copy it without us
                loaded_weight = loaded_weight.new_empty(loaded_weight.shape)
            about = f"{name}, of shape {list(loaded_weight.shape)}, does not fit its layer"
            with reported(AssertionError, RuntimeError, ValueError, about=about):
                if suffix == PACKED:
                    fitted = self._codes(loaded_weight, param.device)
                elif suffix == ZERO_POINT:
                    fitted = self._zero_points(loaded_weight, rows)
                else:
                    fitted = self._groups(loaded_weight)
                return loader(param, fitted, *args, **kwargs)

        return load

    def _rows(self, suffix: str, tensor: torch.Tensor) -> int:
        """A fused layer arrives in parts, so vLLM is left to notice too few rows."""
        height, bits = len(tensor) if tensor.ndim else 0, self.spec.scheme.bits
        if suffix != ZERO_POINT or tensor.dtype == torch.int8:
            return min(height, self.spec.rows)
        is_whole = height == ceil_div(self.spec.rows * bits, 32)
        return self.spec.rows if is_whole else height * 32 // bits

    def _codes(self, words: torch.Tensor, device: torch.device) -> torch.Tensor:
        bits, columns = self.spec.scheme.bits, self.spec.columns
        padded = self.may_be_padded and has_padded_words(words.shape[1], bits, columns)
        if padded is not False or bits != self.bits:
            pieces = words.to(device).split(max(1, WEIGHTS_AT_ONCE // columns))
            words = torch.cat(
                [pack_codes(unpack_codes(p, bits, columns, padded), self.bits) for p in pieces]
            )
        return self.window.codes(words, self.rank) if self.window else words

    def _zero_points(self, zero: torch.Tensor, rows: int) -> torch.Tensor:
        """Packed, as vLLM's kernels take them. A window has a byte for each, to cut at any row."""
        bits = self.spec.scheme.bits
        if zero.dtype == torch.int8:
            zero = as_unsigned(self._groups(zero), bits)
        elif self.window or bits != self.bits:
            zero = unpack_codes(self._groups(zero).mT, bits, rows, padded_words=False).mT
        else:
            return zero
        return zero if self.window else pack_codes(zero.mT, self.bits).mT

    def _groups(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.window is None or self.window.scattered:
            return tensor
        return tensor[:, self.window.groups(self.rank, tensor.device)]
