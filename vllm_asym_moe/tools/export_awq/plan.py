"""Decide what the export will write, and refuse what AutoAWQ cannot hold, before any writing."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.headers import TensorEntry, read_tensor
from vllm_asym_moe.checkpoint.model_config import model_type
from vllm_asym_moe.checkpoint.modules import Module
from vllm_asym_moe.checkpoint.names import separate_projections
from vllm_asym_moe.core.codes import Codes
from vllm_asym_moe.core.weight import GROUP_MULTIPLE
from vllm_asym_moe.formats.awq import ROWS_PER_WORD, AwqGemm
from vllm_asym_moe.formats.base import BIAS, CheckpointError, WeightScheme, WeightSpec
from vllm_asym_moe.formats.detect import find_section
from vllm_asym_moe.plugin.support import OWN_STACKING
from vllm_asym_moe.tools.export_awq.skip_list import LM_HEAD, modules_to_not_convert

_USUAL_GROUP_SIZES = (32, 64, 128)
_FOLDED_LOCATIONS = ("weight_input", "weight_output")


@dataclass(frozen=True)
class Conversion:
    """One AutoAWQ weight: a module, or some rows of one expert of a stacked module."""

    name: str
    module: Module
    spec: WeightSpec  # of the source's matrix
    rows: range
    expert: int | None = None  # within a stacked module

    def tensor(self, checkpoint: Checkpoint, suffix: str) -> torch.Tensor:
        entry = self.module.tensors[suffix]
        return read_tensor(
            checkpoint.location, entry if self.expert is None else entry.of_expert(self.expert)
        )

    def read(self, checkpoint: Checkpoint) -> Codes:
        tensors = {suffix: self.tensor(checkpoint, suffix) for suffix in self.spec.required}
        for suffix, tensor in tensors.items():
            self.spec.check(self.module.tensor_name(suffix), suffix, tensor)
        weight = self.spec.format.decode(tensors, self.spec, slice(self.rows.start, self.rows.stop))
        is_one_group = (weight.group_size or 0) > self.spec.columns  # which must not be padded out
        return replace(weight, group_size=None) if is_one_group else weight

    def target(self, group_size: int) -> WeightSpec:
        scheme = WeightScheme(AwqGemm(), 4, group_size, symmetric=False)
        return WeightSpec(scheme, len(self.rows), self.spec.columns)


@dataclass(frozen=True)
class ExportPlan:
    conversions: list[Conversion]
    kept: list[TensorEntry]
    group_size: int
    config: dict[str, Any]
    notes: list[str]


def plan_export(checkpoint: Checkpoint) -> ExportPlan:
    """Raises CheckpointError, with an argument for each problem."""
    section = find_section(checkpoint.model_config)
    problems = list(_unsupported_sections(section))
    conversions: list[Conversion] = []
    for module in checkpoint.modules():
        try:
            conversions += _conversions(checkpoint, module) if module.scheme else []
        except CheckpointError as error:
            problems.append(str(error))
    if problems:
        raise CheckpointError(*problems)

    group_size = _common_group_size(conversions)
    # No unquantized layer's name holds an expert's number, so the first expert stands for all.
    names = [each.name for each in conversions if not (each.expert or each.module.expert)]
    awq = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group_size,
        "zero_point": True,
        "version": "gemm",
        "modules_to_not_convert": modules_to_not_convert(checkpoint, names),
    }
    if any(name.endswith(LM_HEAD) for name in names):
        awq[LM_HEAD] = True
    kept = [
        entry
        for module in checkpoint.modules()
        for suffix, entry in module.tensors.items()
        if not (module.spec and module.spec.scheme.holds(suffix))
    ]
    notes = list(_notes(conversions, group_size, LM_HEAD in awq))
    if _transforms(section):
        notes.append("transform_config is left out: its rotations are already in the weights.")
    config = _with_quantization(checkpoint.model_config, awq)
    return ExportPlan(conversions, kept, group_size, config, notes)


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


def _conversions(checkpoint: Checkpoint, module: Module) -> list[Conversion]:
    assert module.scheme is not None
    scheme, codes = module.scheme, checkpoint.quant_config.format.codes
    name = module.tensor_name(codes) if codes in module.tensors else module.name
    if module.is_embedding:
        raise CheckpointError(f"{name} is a quantized embedding, which AutoAWQ cannot hold.")
    if scheme.is_ours_alone:
        raise CheckpointError(f"{name} is {scheme}, and AutoAWQ holds only integers.")
    if scheme.unsupported or scheme.bits != 4 or module.spec is None:
        reason = scheme.unsupported or f"it has {scheme.bits} bits, and AutoAWQ has 4"
        raise CheckpointError(f"{name} cannot be converted: {reason}.")
    if scheme.reordered:
        raise CheckpointError(f"{name} has actorder: group, which AutoAWQ has no form for.")
    spec = checkpoint.exact_spec(module)
    conversions = [Conversion(module.name, module, spec, range(spec.rows))]
    if module.stacked:
        conversions = _unstack(checkpoint, conversions[0])
    if (rows := len(conversions[0].rows)) % ROWS_PER_WORD:
        raise CheckpointError(f"{name} has {rows} outputs, and AutoAWQ needs a multiple of 8.")
    if spec.columns % GROUP_MULTIPLE:
        raise CheckpointError(
            f"{name} has {spec.columns} inputs, which no AutoAWQ group size divides."
        )
    return conversions


def _unstack(checkpoint: Checkpoint, stacked: Conversion) -> list[Conversion]:
    """AutoAWQ has tensors for each expert, with gate and up apart."""
    module, prefix = stacked.module, stacked.name.rpartition(".")[0]
    codes = module.tensors[stacked.spec.format.codes]
    own_stacking = model_type(checkpoint.model_config) in OWN_STACKING
    if own_stacking or BIAS in module.tensors or not prefix.endswith("experts"):
        raise CheckpointError(
            f"{codes.name} stacks its experts in this architecture's own way, "
            "which AutoAWQ has no names for."
        )
    leaves = separate_projections(module.leaf)
    size = len(stacked.rows) // len(leaves)
    return [
        replace(
            stacked,
            name=f"{prefix}.{expert}.{leaf}",
            rows=range(part * size, (part + 1) * size),
            expert=expert,
        )
        for expert in range(codes.shape[0])
        for part, leaf in enumerate(leaves)
    ]


def _common_group_size(conversions: list[Conversion]) -> int:
    """AutoAWQ has one group size and no ragged groups. Splitting a group changes no weight."""
    specs = {conversion.spec for conversion in conversions}
    sizes = [each.scheme.group_size or max(_USUAL_GROUP_SIZES) for each in specs]
    return math.gcd(*sizes, *(each.columns for each in specs))


def _notes(conversions: list[Conversion], group_size: int, quantized_head: bool) -> Iterator[str]:
    split = [each for each in conversions if each.spec.scheme.group_size != group_size]
    if split:
        yield (
            f"AutoAWQ has one group size, so {len(split):,} weights, such as {split[0].name}, "
            f"were split into groups of {group_size}. Their values are the same."
        )
    if group_size not in _USUAL_GROUP_SIZES:
        yield f"Most AWQ kernels take groups of 32, 64 or 128 only, and these are of {group_size}."
    if quantized_head:
        yield 'lm_head is quantized. vLLM reads the config\'s "lm_head": true; others may not.'


def _with_quantization(config: Mapping[str, Any], awq: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(dict(config))
    config.pop("compression_config", None)
    # An engine that loads the language model alone looks only in the nested section.
    for nested in config.values():
        if isinstance(nested, dict) and nested.get("quantization_config"):
            nested["quantization_config"] = awq
    return {**config, "quantization_config": awq}
