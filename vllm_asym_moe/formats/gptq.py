"""GPTQ: codes packed along the columns, and zero points that version 1 stores less one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from vllm_asym_moe.core.bitpack import ceil_div, pack_codes, unpack_codes
from vllm_asym_moe.core.codes import Codes
from vllm_asym_moe.formats.base import Shape, WeightScheme, WeightSpec, not_decoded
from vllm_asym_moe.formats.config import SECTION, QuantConfig
from vllm_asym_moe.formats.fields import field, mapping, strings
from vllm_asym_moe.formats.transposed import (
    Transposed,
    check_settings,
    flat_config,
    group_size,
)

METHOD = "GPTQ"
_ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}  # a one in each code of a word
_OLD_3_BIT_OFFSETS = (
    0x24924924,
    0x92492492 - 2**32,
    0x49249249,
)  # meant as ones, which they are not
# The releases of GPTQModel from which:
_BORROWS = (0, 9, 0)  # a zero point of 0 can be read back from version 1
_EXACT_3_BITS = (7, 0, 0)  # each 3-bit zero point is less one
_OWN_WIDTH = (7, 3, 2)  # a module's offset goes by its own width, and not by the config's


class Zeros(Enum):
    """How a writer stored its zero points."""

    PLAIN = auto()
    # Less one, so that 0 is all ones. Writers then wrap, borrow from the next, or overwrite it.
    LESS_ONE = auto()
    GPTQMODEL = auto()  # less one, borrowing within a word; 3-bit codes wrap


@dataclass(frozen=True)
class Gptq(Transposed):
    zeros: Zeros
    offsets: tuple[int, ...] = ()  # taken from a row's words in turn, in the place of the ones

    @property
    def may_be_ambiguous(self) -> bool:
        return self.zeros == Zeros.LESS_ONE

    def codes_shape(self, spec: WeightSpec) -> Shape:
        return ceil_div(spec.columns * spec.scheme.bits, 32), spec.rows

    def size(self, codes_shape: Shape, bits: int) -> tuple[int, int]:
        return codes_shape[1], codes_shape[0] * 32 // bits

    def pack_quantized(self, suffix: str, tensor: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
        if suffix == self.zero:
            tensor = self._shifted(tensor, spec.scheme.bits, spec.rows, 1)
        return tensor.T if tensor.ndim == 2 else tensor

    def value_problem(self, suffix: str, tensor: torch.Tensor, spec: WeightSpec) -> str | None:
        bits = spec.scheme.bits
        if suffix == self.zero and spec.scheme.symmetric:
            return self._off_middle(tensor, spec)
        is_doubtful = suffix == self.zero and self.may_be_ambiguous
        if is_doubtful and (unpack_codes(tensor, bits, spec.rows, False) == 2**bits - 1).any():
            return (
                f"holds an ambiguous zero point: in GPTQ's version 1, a stored {2**bits - 1} is 0 "
                f"or {2**bits}, and may have changed its neighbours. Only GPTQModel's files, and "
                "version 2 (gptq_v2), hold a zero point of 0"
            )
        return super().value_problem(suffix, tensor, spec)

    def encode(self, weight: Codes, bits: int) -> dict[str, torch.Tensor]:
        zero = pack_codes(weight.zero[0].T, bits)
        return {
            self.codes: pack_codes(weight.codes[0], bits).T.contiguous(),
            self.scale: weight.scale[0].half().T.contiguous(),
            self.zero: self._shifted(zero, bits, weight.zero.shape[1], -1),
        }

    def _off_middle(self, words: torch.Tensor, spec: WeightSpec) -> str | None:
        """Either version will do: some symmetric files, Qwen3.5's among them, declare the other."""
        bits, middle = spec.scheme.bits, 2 ** (spec.scheme.bits - 1)
        zero = unpack_codes(self._shifted(words, bits, spec.rows, 1), bits, spec.rows, False)
        if not (others := zero[zero != middle]).numel():
            return None
        if unpack_codes(words, bits, spec.rows, False).unique().tolist() in (
            [middle - 1],
            [middle],
        ):
            return None
        return f"holds a zero point of {others[0]}, not {middle}, but the config says symmetric"

    def _shifted(self, words: torch.Tensor, bits: int, count: int, sign: int) -> torch.Tensor:
        """From stored zero points to true ones, or back if `sign` is -1."""
        if self.zeros == Zeros.PLAIN:
            return words
        if len(self.offsets) > 1:
            return words + sign * words.new_tensor(self.offsets * words.shape[1])[: words.shape[1]]
        if self.offsets or bits in _ONES:
            return words + sign * (self.offsets[0] if self.offsets else _ONES[bits])
        return pack_codes((unpack_codes(words, bits, count, False) + sign % 256) % 2**bits, bits)


def parse(section: Mapping[str, Any]) -> QuantConfig:
    version = field(section, "checkpoint_format format", str, SECTION, "gptq").lower()
    if version not in ("gptq", "gptq_v2") or section.get("is_marlin_format"):
        raise not_decoded(METHOD, f"is packed for {'marlin' if version == 'gptq' else version}")
    format = Gptq(Zeros.PLAIN) if version == "gptq_v2" else _version_1(section)
    overrides, ignore = {}, []
    for pattern, changes in mapping(section.get("dynamic") or {}, "dynamic").items():
        target, where = "re:" + re.sub(r"^[+-]:", "", pattern), f"dynamic[{pattern[:80]!r}]"
        if pattern.startswith("-:"):
            ignore.append(target)
        elif target not in overrides:
            overrides[target] = _scheme({**section, **mapping(changes, where)}, format, where)
    if blocks := section.get("modules_in_block_to_quantize"):
        nested = blocks if isinstance(blocks, list) and isinstance(blocks[0], list) else [blocks]
        names = (name for row in nested for name in strings(row, "modules_in_block_to_quantize"))
        ignore.append(f"re:(?!.*(?:lm_head|{'|'.join(map(re.escape, names))}))")
    return flat_config(METHOD, section, _scheme(section, format, SECTION), overrides, ignore)


def _scheme(settings: Mapping[str, Any], format: Gptq, where: str) -> WeightScheme:
    if (bits := field(settings, "bits", int, where)) not in (2, 3, 4, 8):
        raise not_decoded(METHOD, f"has {bits}-bit weights")
    check_settings(settings, METHOD, where)
    size = group_size(settings, METHOD, where)
    # Static groups are formed before the columns are reordered, so they are stored in order.
    reordered = field(settings, "desc_act", bool, where, False) and not settings.get(
        "static_groups"
    )
    symmetric = field(settings, "sym", bool, where, True)
    return WeightScheme(format, bits, size, symmetric, reordered=reordered and size is not None)


def _version_1(section: Mapping[str, Any]) -> Gptq:
    writers = mapping(section.get("meta") or {}, "meta").get("quantizer")
    found = re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})\.(\d{1,9})", str(writers))
    release = tuple(map(int, found.groups())) if found else ()
    bits = field(section, "bits", int, SECTION)
    if release < _BORROWS:
        return Gptq(Zeros.LESS_ONE)
    if release < _OWN_WIDTH and bits in _ONES:
        return Gptq(Zeros.GPTQMODEL, (_ONES[bits],))
    if release < _EXACT_3_BITS:
        return Gptq(Zeros.GPTQMODEL, _OLD_3_BIT_OFFSETS)
    rules = mapping(section.get("dynamic") or {}, "dynamic").values()
    if release < _OWN_WIDTH and any(mapping(r, "dynamic").get("bits", 3) != 3 for r in rules):
        raise not_decoded(METHOD, "has zero points of other widths that were shifted as 3-bit ones")
    return Gptq(Zeros.GPTQMODEL)
