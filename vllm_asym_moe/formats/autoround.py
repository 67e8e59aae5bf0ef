"""AutoRound: GPTQ's or AWQ's tensors, under a config of its own."""

import re
from collections.abc import Mapping
from typing import Any

from vllm_asym_moe.formats.awq import AwqGemm
from vllm_asym_moe.formats.base import Format, WeightScheme, not_decoded
from vllm_asym_moe.formats.config import SECTION, QuantConfig
from vllm_asym_moe.formats.fields import field, mapping
from vllm_asym_moe.formats.gptq import Gptq, Zeros
from vllm_asym_moe.formats.transposed import (
    check_settings,
    flat_config,
    group_size,
)

METHOD = "AutoRound"
_UNQUANTIZED_BITS = 16
_PATTERN = re.compile(r"[*+?^$()\[\]{}|\\]")  # any other key of extra_config is a module's name


def parse(section: Mapping[str, Any]) -> QuantConfig:
    packing = _packing(section)
    overrides, ignore = {}, []
    for key, changes in mapping(section.get("extra_config") or {}, "extra_config").items():
        where = f"extra_config[{key[:80]!r}]"
        target = f"re:.*?(?:{key})" if _PATTERN.search(key) else key
        given = {name: each for name, each in mapping(changes, where).items() if each is not None}
        settings = {**section, **given}
        in_fp8 = settings.get("bits") == 8 and "fp" in str(settings.get("data_type"))
        if in_fp8 or field(settings, "bits", int, where) >= _UNQUANTIZED_BITS:
            ignore.append(target)
        else:
            overrides[target] = _scheme(settings, packing, where)
    return flat_config(METHOD, section, _scheme(section, packing, SECTION), overrides, ignore)


def _packing(section: Mapping[str, Any]) -> Format:
    """Older releases name it under `backend`."""
    key = "packing_format" if section.get("packing_format") else "backend"
    name = field(section, key, str, SECTION, "auto_round:auto_gptq").lower()
    if "awq" in name:
        return AwqGemm()
    # Release 0.5 packed GPTQModel's format with AutoGPTQ's code.
    is_plain = "gptqmodel" in name and not str(section.get("autoround_version")).startswith("0.5.")
    if name == "auto" or ("gptq" in name and not is_plain):
        return Gptq(Zeros.LESS_ONE)
    if not re.fullmatch(r"auto_round(:(gptqmodel.*|exllamav2|triton.*))?", name):
        raise not_decoded(METHOD, f"is packed for {name}")
    return Gptq(Zeros.PLAIN)


def _scheme(settings: Mapping[str, Any], packing: Format, where: str) -> WeightScheme:
    if (kind := field(settings, "data_type", str, where, "int")) not in (
        "int",
        "int_sym",
        "int_asym",
    ):
        raise not_decoded(METHOD, f"has weights of type {kind}")
    if field(settings, "act_bits", int, where, _UNQUANTIZED_BITS) < _UNQUANTIZED_BITS:
        raise not_decoded(METHOD, "quantizes its activations")
    check_settings(settings, METHOD, where)
    if not 2 <= (bits := field(settings, "bits", int, where)) <= 8:
        raise not_decoded(METHOD, f"has {bits}-bit weights")
    if packing == AwqGemm() and not 4 <= bits <= 7:
        raise not_decoded(METHOD, f"has {bits}-bit weights in AWQ's packing")
    symmetric = field(settings, "sym", bool, where, True) and packing != AwqGemm()
    return WeightScheme(packing, bits, group_size(settings, METHOD, where), symmetric)
