"""Parse a compressed-tensors `quantization_config`."""

import json
from collections.abc import Collection, Mapping
from itertools import groupby
from typing import Any

from compressed_tensors.config import CompressionFormat
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.transform import TransformConfig
from pydantic import ValidationError

from vllm_asym_moe.core.element import FP8, MXFP4, NVFP4
from vllm_asym_moe.core.weight import GROUP_SIZES, is_group_size
from vllm_asym_moe.formats.base import CheckpointError, WeightScheme
from vllm_asym_moe.formats.compressed_tensors.tensors import (
    METHOD,
    MXFP4_PACKED,
    NVFP4_PACKED,
    PACK_QUANTIZED,
)
from vllm_asym_moe.formats.config import LINEAR, MAX_GROUPS, Patterns, QuantConfig
from vllm_asym_moe.formats.fields import field, mapping, strings

_STORAGES = [each.value for each in CompressionFormat]
_REORDERINGS = ("group", "dynamic", "true")
# The storage of each float that we read. Integers are `pack-quantized`.
_FLOATS = {NVFP4: "nvfp4-pack-quantized", MXFP4: "mxfp4-pack-quantized", FP8: "float-quantized"}


def matches(section: Any) -> bool:
    """Never raises: vLLM asks about every model that anyone serves."""
    method = section.get("quant_method") if isinstance(section, Mapping) else None
    is_renamed = method == "mxfp4" and "config_groups" in section  # by vLLM, for Kimi-K3
    return is_renamed or str(method).lower().replace("_", "-") == "compressed-tensors"


def has_zero_points(section: Any) -> bool:
    """Whether any group holds asymmetric integer weights. Never raises."""
    groups = section.get("config_groups") if matches(section) else None
    if not isinstance(groups, Mapping):
        return False
    weights = (group.get("weights") for group in groups.values() if isinstance(group, Mapping))
    return any(
        args.get("symmetric") is False and str(args.get("type", "int")).lower() == "int"
        for args in weights
        if isinstance(args, Mapping)
    )


def parse(section: Mapping[str, Any], takes_float4: bool = True) -> QuantConfig:
    """Raises CheckpointError for a malformed config, and for weights stored sparsely."""
    sparsity = mapping(section.get("sparsity_config") or {}, "sparsity_config")
    if sparsity.get("format", "dense") != "dense":  # "dense" only records that zeros are there
        raise CheckpointError(
            f"sparsity_config stores the weights as {sparsity['format']!r}, "
            "and only dense storage is served"
        )
    config_groups = mapping(section.get("config_groups") or {}, "config_groups")
    if len(config_groups) > MAX_GROUPS:
        raise CheckpointError(f"config_groups is past the limit of {MAX_GROUPS:,} groups")
    groups, by_target, narrow_inputs = {}, {}, {}
    for name, group in config_groups.items():
        where = f"config_groups.{name}"
        targets = strings(mapping(group, where).get("targets"), f"{where}.targets")
        if group.get("weights") is not None:
            storage = group.get("format") or section.get("format")
            groups[name] = _scheme(group, storage, where)
            if takes_float4 and (float4 := _float4(group, storage)):
                groups[name] = float4
                if inputs := group.get("input_activations"):
                    at = f"{where}.input_activations"
                    narrow_inputs[float4] = field(mapping(inputs, at), "num_bits", int, at, 8)
            by_target.update(dict.fromkeys(targets, groups[name]))
    return QuantConfig(
        METHOD,
        PACK_QUANTIZED,
        groups,
        by_target,
        Patterns(by_target, "config_groups"),
        Patterns(strings(section.get("ignore") or [], "ignore"), "ignore"),
        _online_transforms(section.get("transform_config")),
        narrow_inputs,
    )


def group_of(scheme: WeightScheme, targets: Collection[str] = LINEAR) -> dict[str, Any]:
    """The entry of config_groups for such weights in order, and 16-bit activations."""
    storage = _FLOATS.get(scheme.element, "pack-quantized")
    strategy = (
        "tensor_" * scheme.element.has_row_scale + "group" if scheme.group_size else "channel"
    )
    weights = {
        "num_bits": scheme.bits,
        "type": "float" if scheme.is_float else "int",
        "symmetric": scheme.symmetric,
        "strategy": strategy,
        "group_size": scheme.group_size,
    }
    return {"targets": list(targets), "weights": weights, "format": storage}


def section_of(config: QuantConfig) -> dict[str, Any]:
    """What another format's config says, for its weights once they are converted."""
    runs = groupby(config.by_target, config.by_target.__getitem__)  # vLLM takes the first match
    groups = (group_of(scheme, list(targets)) for scheme, targets in runs)
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": sorted(config.ignore.entries),
    }


def _float4(group: Mapping[str, Any], storage: Any) -> WeightScheme | None:
    """Of a group that `_scheme` has found valid, if it is NVFP4 or MXFP4."""
    weights = {"symmetric": True, "dynamic": False, **group["weights"]}
    is_reordered = str(weights.get("actorder")).lower() in _REORDERINGS
    for scheme in (NVFP4_PACKED.scheme, MXFP4_PACKED.scheme):
        own = group_of(scheme)
        is_alike = all(weights.get(key) == value for key, value in own["weights"].items())
        is_more = is_reordered or weights["dynamic"] or group.get("output_activations")
        if is_alike and storage in (own["format"], "mixed-precision") and not is_more:
            return scheme
    return None


def _scheme(group: Mapping[str, Any], storage: Any, where: str) -> WeightScheme:
    weights = mapping(group["weights"], f"{where}.weights")
    # Strictly, so that has_zero_points, which parses nothing, reads the same config as we do.
    field(weights, "num_bits", int, f"{where}.weights", 8)
    field(weights, "group_size", int, f"{where}.weights", -1)
    field(weights, "symmetric", bool, f"{where}.weights", True)
    if storage not in _STORAGES:
        raise CheckpointError(
            f"The format of {where} is {storage!r}, which compressed-tensors does not know. "
            "Packed integers are 'pack-quantized'"
        )
    # Releases of compressed-tensors disagree on which values of actorder they parse.
    args = _validated(QuantizationArgs, {**weights, "actorder": None}, f"{where}.weights")
    reordered = str(weights.get("actorder")).lower() in _REORDERINGS
    inputs, outputs = group.get("input_activations"), group.get("output_activations")
    # Only pack-quantized stores weight-only integers in a config that mixes formats.
    weight_only = args.type == "int" and not inputs
    packed = storage == "pack-quantized" or (storage == "mixed-precision" and weight_only)
    strategy = getattr(args.strategy, "value", args.strategy)
    group_size = args.group_size if strategy == "group" else None
    reasons = {
        f"the weights are {args.num_bits}-bit floats, not integers": args.type != "int",
        "the activations are quantized too": inputs or outputs,
        f"the weights are stored as {storage!r}, not as 'pack-quantized'": not packed,
        f"the weights have {args.num_bits} bits, not 2 to 8": not 2 <= args.num_bits <= 8,
        "the weights' scales are dynamic": args.dynamic,
        f"the strategy is {strategy!r}, not 'group' or 'channel'": (
            strategy not in ("group", "channel")
        ),
        f"the group size {group_size} is not {GROUP_SIZES}": (
            group_size and not is_group_size(group_size)
        ),
    }
    unsupported = next((reason for reason, holds in reasons.items() if holds), None)
    readable = packed and 2 <= args.num_bits <= 8
    by_token = {"num_bits": 8, "type": args.type, "strategy": "token", "dynamic": True}
    is_w8a8 = (
        isinstance(inputs, Mapping)
        and all(inputs.get(key) == value for key, value in by_token.items())
        and inputs.get("symmetric", True)
        and (args.num_bits, strategy, args.symmetric) == (8, "channel", True)
        and not (outputs or packed)
    )
    return WeightScheme(
        PACK_QUANTIZED if readable and strategy in ("group", "channel") else None,
        args.num_bits,
        group_size,
        args.symmetric,
        unsupported,
        is_float=args.type != "int",
        reordered=reordered and group_size is not None,
        is_w8a8=bool(is_w8a8),
        details=json.dumps([weights, inputs, outputs], default=str) if unsupported else "",
    )


def _online_transforms(section: Any) -> list[tuple[Patterns, Patterns]]:
    if not section:
        return []
    where = "transform_config"
    # The other locations are already folded into the weights, or belong to attention.
    return [
        (Patterns(args.targets, where), Patterns(args.ignore, where))
        for scheme in _validated(TransformConfig, section, where).config_groups.values()
        for args in scheme.apply
        if args.location in ("input", "output")
    ]


def _validated(model: Any, value: Any, where: str) -> Any:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join([where, *map(str, first["loc"])])
        if first["type"] == "extra_forbidden":
            raise CheckpointError(
                f"{where} is unknown to the installed compressed-tensors. Correct its spelling, "
                "or use a vLLM as new as the checkpoint"
            ) from error
        raise CheckpointError(f"{where} is not valid: {first['msg']}. Correct it") from error
    except (TypeError, NotImplementedError) as error:
        raise CheckpointError(f"{where} is not valid: {error}. Correct it") from error
