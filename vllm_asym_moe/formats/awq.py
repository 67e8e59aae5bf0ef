"""AWQ's GEMM format: codes packed along the rows, with the even ones of each eight first."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from vllm_asym_moe.core.bitpack import (
    ceil_div,
    pack_codes,
    swap_bits,
    transpose_squares,
    unpack_codes,
)
from vllm_asym_moe.core.codes import Codes
from vllm_asym_moe.formats.base import Shape, WeightScheme, WeightSpec, not_decoded
from vllm_asym_moe.formats.config import SECTION, QuantConfig
from vllm_asym_moe.formats.fields import field, strings
from vllm_asym_moe.formats.transposed import (
    Transposed,
    check_settings,
    flat_config,
    group_size,
)

METHOD = "AWQ"
ROWS_PER_WORD = 8
# For `swap_bits`: the middle bytes change places, and then each half's middle nibbles.
INTO_ORDER = [(8, 0x0000FF00), (4, 0x00F000F0)]


class AwqGemm(Transposed):
    def codes_shape(self, spec: WeightSpec) -> Shape:
        return spec.columns, ceil_div(spec.rows * spec.scheme.bits, 32)

    def size(self, codes_shape: Shape, bits: int) -> tuple[int, int]:
        return codes_shape[1] * 32 // bits, codes_shape[0]

    def pack_quantized(self, suffix: str, tensor: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
        if suffix in (self.codes, self.zero) and (bits := spec.scheme.bits) != 4:  # AutoRound's
            codes = (
                unpack_codes(tensor, bits, spec.rows, False).unflatten(1, (-1, 2, 4)).mT.flatten(1)
            )
            return pack_codes(codes.T, bits) if suffix == self.codes else pack_codes(codes, bits).T
        if suffix == self.codes:
            return _along_columns(tensor)
        if suffix == self.zero:
            return swap_bits(tensor.clone(), INTO_ORDER).T
        return tensor.T if suffix == self.scale else tensor

    def encode(self, weight: Codes, bits: int = 4) -> dict[str, torch.Tensor]:
        return {
            self.codes: _pack(weight.codes[0], bits),
            self.scale: weight.scale[0].half().T.contiguous(),
            self.zero: _pack(weight.zero[0], bits),
        }


def parse(section: Mapping[str, Any]) -> QuantConfig:
    version = field(section, "version checkpoint_format format", str, SECTION, "gemm").lower()
    if version != "gemm":
        raise not_decoded(METHOD, f"is packed for {version.upper()}, not GEMM")
    if "llm" in str(section.get("backend")).lower():
        raise not_decoded(METHOD, "is packed for LLM-AWQ, not GEMM")
    skipped = strings(section.get("modules_to_not_convert") or [], "modules_to_not_convert")
    ignore = [f"re:.*{re.escape(part)}" for part in skipped]
    if (bits := field(section, "bits w_bit", int, SECTION)) != 4:
        raise not_decoded(METHOD, f"has {bits}-bit weights")
    check_settings(section, METHOD, SECTION)
    # Whatever `zero_point` says, they are stored, and every reader applies them.
    scheme = WeightScheme(AwqGemm(), bits, group_size(section, METHOD, SECTION), symmetric=False)
    return flat_config(METHOD, section, scheme, {}, ignore)


def _along_columns(words: torch.Tensor) -> torch.Tensor:
    """int32 [K, N / 8] -> [N, K / 8], by transposing each square of 8 x 8 nibbles."""
    columns, width = words.shape
    squares = F.pad(words, (0, 0, 0, -columns % 8)).view(-1, 8, width)
    # [K / 8, nibble, N / 8]. torch transposes a plain matrix fastest, so the rows move afterwards.
    by_nibble = transpose_squares(squares, 4).flatten(1).T.contiguous()
    return by_nibble.view(2, 4, width, -1).permute(2, 1, 0, 3).flatten(0, 2)


def _pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """uint8 [N, M] -> int32 [M, words]"""
    evens_first = codes.unflatten(0, (-1, 4, 2)).transpose(1, 2).flatten(0, 2)
    return pack_codes(evens_first.T, bits).contiguous()
