"""AMD's Quark: MXFP4 and int4, alone or beside FP8."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from vllm_asym_moe.core.bitpack import swap_bits
from vllm_asym_moe.core.codes import Codes
from vllm_asym_moe.core.element import FP8, MXFP4
from vllm_asym_moe.formats.awq import INTO_ORDER, AwqGemm
from vllm_asym_moe.formats.base import (
    WEIGHT,
    WeightScheme,
    WeightSpec,
    not_decoded,
)
from vllm_asym_moe.formats.config import HEAD, LINEAR, SECTION, QuantConfig, ordered_config
from vllm_asym_moe.formats.fields import field, mapping, strings
from vllm_asym_moe.formats.floats import OF_ACTIVATIONS, Float4, Float8
from vllm_asym_moe.formats.patterns import from_wildcards
from vllm_asym_moe.formats.transposed import group_size

METHOD = "Quark"
_SIGNS = 0x88888888 - 2**32  # flipping them adds 8 to each two's complement code
_ROTATIONS = ("online_r1_rotation", "r4", "online_had")  # at run time
# Attention's scales, as vLLM's loaders know them.
_RENAMES = {
    ".k_proj.output_scale": ".k_proj.k_scale",
    ".v_proj.output_scale": ".v_proj.v_scale",
    ".q_proj.output_scale": ".attn.q_scale",
    ".prob_output_scale": ".attn.prob_scale",
}


@dataclass(frozen=True)
class QuarkInt4(AwqGemm):
    """AWQ's shapes, and with `pack_method: reorder` its order."""

    signed: bool
    in_order: bool

    codes, scale, zero = WEIGHT, "weight_scale", "weight_zero_point"
    group_index, leftovers = "weight_g_idx", OF_ACTIVATIONS

    def pack_quantized(self, suffix: str, tensor: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
        if suffix in (self.codes, self.zero):
            tensor = self._changed(tensor, INTO_ORDER[::-1])
        return super().pack_quantized(suffix, tensor, spec)

    def encode(self, weight: Codes, bits: int = 4) -> dict[str, torch.Tensor]:
        tensors = super().encode(weight, bits)
        return tensors | {s: self._changed(tensors[s], INTO_ORDER) for s in (self.codes, self.zero)}

    def value_problem(self, suffix: str, tensor: torch.Tensor, spec: WeightSpec) -> str | None:
        if suffix == self.zero and spec.scheme.symmetric and tensor.any():
            return "is not zero, but the config says symmetric"
        return super().value_problem(suffix, tensor, spec)

    def _changed(self, words: torch.Tensor, swaps: list[tuple[int, int]]) -> torch.Tensor:
        """Into AWQ's words, or back."""
        words = swap_bits(words.clone(), swaps) if self.in_order else words
        return words ^ _SIGNS if self.signed else words


def parse(section: Mapping[str, Any]) -> QuantConfig:
    _check_algorithms(section.get("algo_config") or [])
    export = mapping(section.get("export"), f"{SECTION}.export")
    stored = field(export, "weight_format", str, "export", "real_quantized")
    if stored != "real_quantized":
        raise not_decoded(METHOD, f"is exported as {stored}")
    packing = field(export, "pack_method", str, "export", "reorder")
    if packing not in ("order", "reorder"):
        raise not_decoded(METHOD, f"is packed by the method {packing}")

    rules, narrow_inputs = {}, {}
    excluded = strings(section.get("exclude") or [], "exclude")
    # vLLM may have the head under a prefix.
    ignore = [HEAD if name == "lm_head" else from_wildcards(name) for name in excluded]
    for target, (where, settings) in _rules(section).items():
        if settings.get("bias"):
            raise not_decoded(METHOD, "quantizes its biases")
        if settings.get("weight") is not None:
            rules[target] = _scheme(settings["weight"], packing == "order", f"{where}.weight")
            if (bits := _input_bits(settings.get("input_tensors"), f"{where}.input_tensors")) < 16:
                narrow_inputs[rules[target]] = bits
        elif target not in (HEAD, *LINEAR):
            ignore.append(target)
    if not (first := next((each for each in rules.values() if each.element != FP8), None)):
        raise not_decoded(METHOD, "is all in FP8" if rules else "quantizes no weight")
    fields = {"narrow_inputs": narrow_inputs, "plain_kv_scales": True, "renames": _RENAMES}
    return ordered_config(METHOD, [first], rules, ignore, **fields)


def _rules(section: Mapping[str, Any]) -> dict[str, tuple[str, Mapping[str, Any]]]:
    """By target, in Quark's order: a layer's name, its class, and then any layer."""
    named, typed = (
        mapping(section.get(key) or {}, key)
        for key in ("layer_quant_config", "layer_type_quant_config")
    )
    found = {from_wildcards(n): (f"layer_quant_config[{n[:80]!r}]", named[n]) for n in named}
    rest = "global_quant_config", section.get("global_quant_config") or {}
    if "Linear" in typed:
        rest = "layer_type_quant_config.Linear", typed["Linear"]
    found |= {target: rest for target in (HEAD, *LINEAR) if target not in found}
    return {target: (where, mapping(each, where)) for target, (where, each) in found.items()}


def _scheme(weight: Any, in_order: bool, where: str) -> WeightScheme:
    if isinstance(weight, list) and len(weight) != 1:
        raise not_decoded(METHOD, "quantizes its weights or their scales in several stages")
    weight = mapping(weight[0] if isinstance(weight, list) else weight, where)
    dtype, spread = (field(weight, key, str, where) for key in ("dtype", "qscheme"))
    axis = field(weight, "ch_axis", int, where, 0 if spread == "per_channel" else -1)
    if weight.get("is_dynamic"):
        raise not_decoded(METHOD, "quantizes its weights at run time")
    if dtype == "fp8_e4m3" and (spread == "per_tensor" or (spread, axis) == ("per_channel", 0)):
        return Float8().scheme
    if dtype not in ("fp4", "int4", "uint4") or spread != "per_group" or axis not in (-1, 1):
        raise not_decoded(METHOD, f"has {dtype} weights with scales {spread} along axis {axis}")
    size = group_size(weight, METHOD, where)
    scale = field(weight, "scale_format", str, where, "float")
    if dtype == "fp4":
        if (size, scale) != (32, "e8m0"):
            raise not_decoded(METHOD, f"has fp4 weights with {scale} scales in groups of {size}")
        return Float4(MXFP4).scheme
    if (zero := field(weight, "zero_point_type", str, where, "int32")) != "int32":
        raise not_decoded(METHOD, f"has zero points in {zero}")
    signed = dtype == "int4"
    symmetric = signed and field(weight, "symmetric", bool, where, False)
    return WeightScheme(QuarkInt4(signed, in_order), 4, size, symmetric)


def _input_bits(inputs: Any, where: str) -> int:
    if not inputs:
        return 16
    dtype = str(mapping(inputs[0] if isinstance(inputs, list) else inputs, where).get("dtype"))
    return next((bits for bits in (16, 4, 6) if str(bits) in dtype.split("_")[0]), 8)


def _check_algorithms(algorithms: Any) -> None:
    """Most change only the weights. Older releases store a single one, without a list."""
    for each in algorithms if isinstance(algorithms, list) else [algorithms]:
        if mapping(each, "algo_config").get("name") == "svdquant":
            raise not_decoded(METHOD, "adds a low-rank branch to its weights (svdquant)")
        if key := next((key for key in _ROTATIONS if each.get(key)), None):
            raise not_decoded(METHOD, f"rotates its activations ({key})")
