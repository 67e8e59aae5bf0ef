"""Decide what the export will write, and refuse what AutoAWQ cannot hold, before any writing."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from vllm_asym_moe.checkpoint.config import (
    CheckpointError,
    Quantization,
    WeightFormat,
    parse_quantization,
)
from vllm_asym_moe.checkpoint.identify import compressed_tensors_section
from vllm_asym_moe.checkpoint.inventory import (
    QUANTIZED_SUFFIXES,
    ROLES,
    Inventory,
    Module,
    format_of_expert,
    take_inventory,
)
from vllm_asym_moe.checkpoint.moe_shape import text_config
from vllm_asym_moe.checkpoint.tensor_rules import (
    BIAS,
    GROUP_INDEX,
    PACKED,
    SHAPE,
    ZERO_POINT,
    WeightRules,
)
from vllm_asym_moe.core.weight import GROUP_MULTIPLE
from vllm_asym_moe.tools.export_awq.gemm import COLUMNS_PER_WORD
from vllm_asym_moe.tools.export_awq.skip_list import LM_HEAD, modules_to_not_convert
from vllm_asym_moe.tools.export_awq.source import Source, first_of
from vllm_asym_moe.tools.export_awq.tensor_files import read_tensor

_USUAL_GROUP_SIZES = (32, 64, 128)
_UNSTACKED_NAMES = {"gate_up_proj": ("gate_proj", "up_proj"), "w13": ("w1", "w3")}
# These interleave or transpose their stacked experts.
_OWN_STACKING = ("gpt_oss", "llama4_text")
_FOLDED_LOCATIONS = ("weight_input", "weight_output")


@dataclass(frozen=True)
class Conversion:
    """One AutoAWQ weight: a module, or some rows of one expert of a stacked module."""

    name: str
    module: Module
    rules: WeightRules  # of the source's matrix
    rows: range
    expert: int | None = None  # within a stacked module


@dataclass(frozen=True)
class Plan:
    conversions: list[Conversion]
    kept_tensors: list[str]
    group_size: int
    config: dict[str, Any]
    notes: list[str]


def plan_export(source: Source) -> Plan:
    """Raises CheckpointError, which names the tensors."""
    section = compressed_tensors_section(source.config)
    quantization = parse_quantization(section)
    inventory = take_inventory(source.tensors)
    problems = list(_unsupported_sections(section))
    conversions: list[Conversion] = []
    for module, stored in _quantized_modules(inventory, quantization):
        try:
            conversions += _conversions(source, module, _rules(source, module, stored))
        except CheckpointError as error:
            problems.append(str(error))
    if problems:
        raise CheckpointError(first_of(problems))
    if not conversions:
        raise CheckpointError(f"No tensor ends in {PACKED}, so there is nothing to convert.")

    group_size = _common_group_size(conversions)
    names = [conversion.name for conversion in conversions]
    awq = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group_size,
        "zero_point": True,
        "version": "gemm",
        "modules_to_not_convert": modules_to_not_convert(inventory, names),
    }
    if any(name.endswith(LM_HEAD) for name in names):
        awq[LM_HEAD] = True
    kept = [
        name
        for module in inventory.modules()
        for suffix, name in module.tensor_names.items()
        if suffix not in QUANTIZED_SUFFIXES
    ]
    notes = list(_notes(conversions, group_size, LM_HEAD in awq))
    if _transforms(section):
        notes.append("transform_config is left out: its rotations are already in the weights.")
    return Plan(conversions, kept, group_size, _with_quantization(source.config, awq), notes)


def _unsupported_sections(section: Any) -> Iterator[str]:
    if section.get("kv_cache_scheme"):
        yield "kv_cache_scheme quantizes the KV cache, and an AutoAWQ config has no place for it."
    for name, group in (section.get("config_groups") or {}).items():
        if group.get("weights") is None and (
            group.get("input_activations") or group.get("output_activations")
        ):
            yield f"config_groups.{name} quantizes activations, which AutoAWQ cannot."
    for name, scheme in _transforms(section).items():
        if any(args["location"] not in _FOLDED_LOCATIONS for args in scheme.get("apply", ())):
            yield f"transform_config's {name} rotates activations, which AutoAWQ cannot."


def _transforms(section: Any) -> dict[str, Any]:
    return (section.get("transform_config") or {}).get("config_groups", {})


def _quantized_modules(
    inventory: Inventory, quantization: Quantization
) -> Iterator[tuple[Module, WeightFormat | None]]:
    for module in inventory.dense.values():
        if module.quantized:
            yield module, quantization.format_of(module.name)
    for layer in inventory.expert_layers.values():
        if not layer.quantized:
            continue
        if plain := next((module for module in layer.modules if not module.quantized), None):
            raise CheckpointError(
                f"{plain.name} is unquantized, unlike other experts of its layer. "
                "AutoAWQ quantizes all of a layer's experts or none."
            )
        formats = layer.formats(quantization)
        for module in layer.modules:
            yield module, format_of_expert(formats, module) if formats else None


def _rules(source: Source, module: Module, stored: WeightFormat | None) -> WeightRules:
    name = module.tensor_name(PACKED if PACKED in module.tensors else "weight")
    if module.is_embedding:
        raise CheckpointError(f"{name} is a quantized embedding, which AutoAWQ cannot hold.")
    if stored is None:
        raise CheckpointError(f"{name} is quantized, but the config does not target its module.")
    if stored.obstacle or stored.bits != 4:
        reason = stored.obstacle or f"it has {stored.bits} bits, and AutoAWQ has 4"
        raise CheckpointError(f"{name} cannot be converted: {reason}.")

    rows, words = module.packed_shape()
    columns = words * COLUMNS_PER_WORD
    if entry := module.tensors.get(SHAPE):  # Only this tells a padded last word from a full one.
        sizes = read_tensor(source.folder, entry).flatten().tolist()[-2:]
        if entry.dtype not in ("I32", "I64") or len(sizes) != 2 or min(sizes) < 1:
            raise CheckpointError(f"{module.tensor_name(SHAPE)} is {sizes}, not a matrix's shape.")
        rows, columns = sizes
    rules = WeightRules(stored, rows, columns)
    if problem := next(module.problems(rules), None):
        raise CheckpointError(problem)
    _check_optional_tensors(source, module, rules)
    return rules


def _check_optional_tensors(source: Source, module: Module, rules: WeightRules) -> None:
    """Each of these may be left out only if it says nothing."""
    if entry := module.tensors.get(GROUP_INDEX):
        groups = read_tensor(source.folder, entry)
        if not (groups.diff() >= 0).all():
            raise CheckpointError(
                f"{module.tensor_name(GROUP_INDEX)} scatters the columns of each group, "
                "which AutoAWQ cannot."
            )
    if rules.format.symmetric and (entry := module.tensors.get(ZERO_POINT)):
        zero = 0 if entry.dtype == "I8" else 0x88888888 - 2**32
        if (read_tensor(source.folder, entry) != zero).any():
            raise CheckpointError(
                f"{module.tensor_name(ZERO_POINT)} is not zero, but the config says symmetric."
            )


def _conversions(source: Source, module: Module, rules: WeightRules) -> list[Conversion]:
    name, whole = module.tensor_name(PACKED), range(rules.out_features)
    conversions = [Conversion(module.name, module, rules, whole)]
    if module.stacked:
        conversions = _unstack(source, conversions[0])
    if len(conversions[0].rows) % COLUMNS_PER_WORD:
        raise CheckpointError(
            f"{name} has {len(conversions[0].rows)} outputs, and AutoAWQ needs a multiple of 8."
        )
    if rules.in_features % GROUP_MULTIPLE:
        raise CheckpointError(
            f"{name} has {rules.in_features} inputs, which no AutoAWQ group size divides."
        )
    return conversions


def _unstack(source: Source, stacked: Conversion) -> list[Conversion]:
    """AutoAWQ has tensors for each expert, with gate and up apart."""
    module = stacked.module
    prefix, experts = module.name.rpartition(".")[0], module.tensors[PACKED].shape[0]
    own_stacking = text_config(source.config).get("model_type") in _OWN_STACKING
    if own_stacking or BIAS in module.tensors or not prefix.endswith("experts"):
        raise CheckpointError(
            f"{module.tensor_name(PACKED)} stacks its experts in this family's own way, "
            "which AutoAWQ has no names for."
        )
    for suffix, entry in module.tensors.items():
        if suffix != SHAPE and entry.shape[0] != experts:
            raise CheckpointError(
                f"{module.tensor_name(suffix)} stacks {entry.shape[0]} experts, not {experts}."
            )
    leaves = _UNSTACKED_NAMES.get(module.leaf, (module.leaf,))
    size = len(stacked.rows) // len(ROLES[module.leaf])
    return [
        replace(
            stacked,
            name=f"{prefix}.{expert}.{leaf}",
            rows=range(part * size, (part + 1) * size),
            expert=expert,
        )
        for expert in range(experts)
        for part, leaf in enumerate(leaves)
    ]


def _common_group_size(conversions: list[Conversion]) -> int:
    """AutoAWQ has one group size and no ragged groups. Splitting a group changes no weight."""
    rules = {conversion.rules for conversion in conversions}
    sizes = [each.format.group_size or max(_USUAL_GROUP_SIZES) for each in rules]
    return math.gcd(*sizes, *(each.in_features for each in rules))


def _notes(conversions: list[Conversion], group_size: int, quantized_head: bool) -> Iterator[str]:
    split = [each for each in conversions if each.rules.format.group_size != group_size]
    if split:
        yield (
            f"AutoAWQ has one group size, so {len(split):,} weights, such as {split[0].name}, "
            f"were split into groups of {group_size}. Their values are the same."
        )
    if group_size not in _USUAL_GROUP_SIZES:
        yield f"Most AWQ kernels take groups of 32, 64 or 128 only, and these are of {group_size}."
    if quantized_head:
        yield 'lm_head is quantized. vLLM reads the config\'s "lm_head": true; others may not.'


def _with_quantization(config: dict[str, Any], awq: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    config.pop("compression_config", None)
    # An engine that loads the language model alone looks only in the nested section.
    for nested in config.values():
        if isinstance(nested, dict) and nested.get("quantization_config"):
            nested["quantization_config"] = awq
    return {**config, "quantization_config": awq}
