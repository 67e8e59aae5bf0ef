"""NVIDIA's ModelOpt: NVFP4, alone or beside FP8."""

import re
from collections.abc import Mapping
from itertools import chain
from typing import Any

from vllm_asym_moe.core.element import NVFP4
from vllm_asym_moe.formats.base import CheckpointError, WeightScheme, not_decoded
from vllm_asym_moe.formats.config import HEAD, LINEAR, SECTION, QuantConfig, ordered_config
from vllm_asym_moe.formats.fields import field, mapping, strings
from vllm_asym_moe.formats.floats import (
    DeepSeekBlocks,
    Float4,
    Float8,
    Float8Blocks,
    MiniMaxFloat8,
    MxFloat8,
)
from vllm_asym_moe.formats.patterns import from_wildcards

METHOD, FILE = "ModelOpt", "hf_quant_config.json"
_MIXED, _LAYERS = "MIXED_PRECISION", "quantized_layers"
_NVFP4, _FP8 = Float4(NVFP4).scheme, Float8().scheme
# Pairs that differ only in their scale's name. Either may be stored where the other is declared.
_BLOCKS = Float8Blocks().scheme, DeepSeekBlocks().scheme
_MXFP8 = MxFloat8().scheme, MiniMaxFloat8().scheme
_WEIGHT_ONLY = {"W4A16_NVFP4": _NVFP4, "W8A16_FP8": _FP8, "FP8_PB_WO": _BLOCKS[0]}
_SCHEMES = _WEIGHT_ONLY | {
    "NVFP4": _NVFP4,
    "FP8": _FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8,
    "FP8_BLOCK_SCALES": _BLOCKS[1],
    "MXFP8": _MXFP8[0],
}
# Settings under which the tensors mean something else.
_VARIANTS = ("weight_scale_encoding", "pre_quant_scale", "has_zero_point", "lora_rank")


def matches(section: Any) -> bool:
    """vLLM gives the file's content a `quant_method` of its own, or an empty one."""
    if not isinstance(section, Mapping):
        return False
    producer = section.get("producer")
    name = isinstance(producer, Mapping) and producer.get("name")
    return str(section.get("quant_method") or name).lower().startswith("modelopt")


def lacks_layers(section: Any) -> bool:
    """Older releases list a mixed checkpoint's layers only in their own file."""
    is_mixed = matches(section) and str(section.get("quant_algo")).upper() == _MIXED
    return is_mixed and _LAYERS not in section


def nested_algorithm(section: Any) -> str | None:
    """What a section in the form of ModelOpt's own file declares."""
    settings = section.get("quantization") if matches(section) else None
    return str(settings.get("quant_algo")).upper() if isinstance(settings, Mapping) else None


def parse(section: Mapping[str, Any]) -> QuantConfig:
    settings = mapping(section.get("quantization", section), f"{SECTION}.quantization")
    algorithms = dict.fromkeys((HEAD, *LINEAR), _algorithm(settings, SECTION, _MIXED))
    if _MIXED in algorithms.values():
        if not (layers := mapping(settings.get(_LAYERS) or {}, _LAYERS)):
            raise CheckpointError(f"{SECTION} is {_MIXED}, but has no {_LAYERS}. Download {FILE}.")
        places = {name: f"{_LAYERS}[{name[:80]!r}]" for name in layers}
        found = {name: _algorithm(mapping(layers[name], at), at) for name, at in places.items()}
        algorithms = dict(sorted(found.items(), key=lambda each: each[1]))  # for few groups
    rules = {name: _SCHEMES[algorithm] for name, algorithm in algorithms.items()}
    if _NVFP4 not in rules.values():
        raise not_decoded(METHOD, "is all in FP8")
    narrow = {_SCHEMES[each] for each in algorithms.values() if each not in _WEIGHT_ONLY}
    pairs = (pair for pair in (_BLOCKS, _MXFP8) if not set(pair).isdisjoint(rules.values()))
    key = "ignore" if "ignore" in settings else "exclude_modules"
    return ordered_config(
        METHOD,
        [_NVFP4, *chain(*pairs)],
        rules,
        [each for name in strings(settings.get(key) or [], key) for each in _excluded(name)],
        narrow_inputs={scheme: scheme.bits for scheme in narrow},
        plain_kv_scales=True,
    )


def _algorithm(settings: Mapping[str, Any], where: str, *others: str) -> str:
    name = field(settings, "quant_algo", str, where).upper()
    if name not in (*_SCHEMES, *others):
        raise not_decoded(METHOD, f"has weights in {name}")
    if variant := next((key for key in _VARIANTS if settings.get(key)), None):
        raise not_decoded(METHOD, f"has {variant}: {settings[variant]!r}")
    scheme: WeightScheme | None = _SCHEMES.get(name)
    if scheme == _NVFP4 and (size := field(settings, "group_size", int, where, 16)) != 16:
        raise not_decoded(METHOD, f"has NVFP4 in groups of {size}, not 16")
    return name


def _excluded(name: str) -> list[str]:
    """Before release 0.39, a name without wildcards could be any part of a module's."""
    pattern = from_wildcards(name)
    return [name, rf"re:(.*\.)?{re.escape(name)}(\.|$)"] if pattern == name else [pattern]
