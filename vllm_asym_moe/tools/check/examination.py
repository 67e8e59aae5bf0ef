"""Walk a checkpoint's layers, and fill in the report: who serves each, its bytes, its faults."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from vllm_asym_moe.checkpoint import audit, stock
from vllm_asym_moe.checkpoint.config import CheckpointError, Quantization, WeightFormat
from vllm_asym_moe.checkpoint.decoder import find_decoder, missing_modules
from vllm_asym_moe.checkpoint.experts import ExpertFormats
from vllm_asym_moe.checkpoint.inventory import ExpertLayer, Inventory, Module
from vllm_asym_moe.checkpoint.moe_shape import declared_size, text_config
from vllm_asym_moe.checkpoint.tensor_rules import PACKED, WeightRules
from vllm_asym_moe.tools.check.memory import packed_expert_bytes, stored_bytes
from vllm_asym_moe.tools.check.report import ExpertGroup, Memory, Report

_ALWAYS_LINEAR = re.compile(r"\.([qkvo]|gate|up|down)_proj$")
_SPLIT_BY_COLUMN = ("o_proj", "down_proj", "out_proj")
_FUSED_WITH = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
_HANDED_OVER = (
    "The plugin leaves experts to vLLM, because {}. "
    "The load stops if vLLM has no right kernel for them on this GPU."
)
_TARGETED_ROUTERS = (
    "The routers are unquantized, but the config targets them, and some of vLLM's models then "
    "fail to load. Add them to the config's ignore."
)


class Examination:
    def __init__(
        self,
        config: Mapping[str, Any],
        quantization: Quantization,
        inventory: Inventory,
        report: Report,
    ) -> None:
        self.config, self.quantization, self.inventory = config, quantization, inventory
        self.report, self.tp = report, report.tp
        self.decoder = find_decoder(config, inventory)
        self.key_value_heads = declared_size(config, "key_value_heads")
        self.hidden = declared_size(config, "model_hidden")
        self.model_type = str(text_config(config).get("model_type"))
        self.memory = Memory()

    def run(self) -> None:
        report = self.report
        for prefix, layer in self.inventory.expert_layers.items():
            self._record(prefix, self._expert_layer(layer))
        for name, module in self.inventory.dense.items():
            self._record(name, self._dense_module(module))
        report.problems += missing_modules(self.config, self.inventory, self.decoder)
        report.problems += self._split_problems()
        if not any(module.quantized for module in self.inventory.modules()):
            report.problems.insert(0, "The checkpoint is not quantized, though its config says so.")
        elif not self.inventory.expert_layers and declared_size(self.config, "experts"):
            report.problems.append("config.json declares experts, but no tensor is an expert's.")
        report.memory_per_rank = self.memory

    def _record(self, name: str, problems: Iterable[str]) -> None:
        found = []
        try:
            for problem in problems:
                found.append(problem)
        except CheckpointError as error:
            found.append(str(error))
        if self.decoder.is_draft(name):
            self.report.warnings += [f"Only for speculative decoding: {p}" for p in found[:1]]
        else:
            self.report.problems += found

    def _warn_once(self, warning: str) -> None:
        if warning not in self.report.warnings:
            self.report.warnings.append(warning)

    def _expert_layer(self, layer: ExpertLayer) -> Iterator[str]:
        formats = layer.formats(self.quantization)
        in_decoder = self.decoder.holds(layer.prefix)
        experts, hidden, intermediate = (
            declared_size(self.config, what) if in_decoder else None
            for what in ("experts", "hidden", "intermediate")
        )
        sizes = audit.expert_sizes(layer, formats, (experts, hidden, intermediate))
        refusal = self._refusal(layer, formats) if formats else None
        served_by = "nobody" if refusal else "vllm"
        if refusal:
            yield refusal
        elif formats and formats.obstacle:
            self._warn_once(_HANDED_OVER.format(formats.obstacle))
            if self._can_judge(layer.modules[0], formats.down[0]):
                yield from audit.expert_problems(layer, formats, sizes)
        else:
            served_by = "asym_moe" if formats else "vllm"
            yield from audit.expert_problems(layer, formats, sizes)
        if not self.decoder.is_draft(layer.prefix):
            self._list_experts(layer, formats, sizes, served_by)

    def _refusal(self, layer: ExpertLayer, formats: ExpertFormats) -> str | None:
        machine = self.report.machine
        if fault := stock.loader_obstacle(self.model_type, formats.distinct):
            return f"{layer.prefix} cannot be loaded: {fault}."
        if formats.obstacle and (
            fault := stock.handover_obstacle(formats.distinct, machine.release, machine.rocm)
        ):
            return (
                f"Our kernels do not serve {layer.prefix}, because {formats.obstacle}. "
                f"Nor does this vLLM: {fault}."
            )
        return None

    def _can_judge(self, module: Module, stored: WeightFormat) -> bool:
        """We know the tensors of packed integers only. Warns of any others."""
        if not stored.obstacle or (PACKED in module.tensors and not stored.is_float):
            return True
        if module.quantized:
            self._warn_once("Quantized weights that are not packed integers were not checked.")
        return False

    def _list_experts(
        self,
        layer: ExpertLayer,
        formats: ExpertFormats | None,
        sizes: audit.ExpertSizes,
        served_by: str,
    ) -> None:
        names = [str(each) for each in formats.distinct] if formats else []
        gated = len(layer.projections) == 3
        group = ExpertGroup(
            sizes.experts, sizes.hidden, sizes.intermediate, gated, names, served_by
        )
        groups = self.report.expert_groups
        alike = next((each for each in groups if replace(each, layers=[]) == group), None)
        if alike is None:
            groups.append(alike := group)
        alike.layers.append(layer.prefix)
        if formats and served_by == "asym_moe":
            self.memory.our_experts_bytes += packed_expert_bytes(layer, formats, sizes, self.tp)
        else:
            self.memory.other_bytes += sum(module.nbytes for module in layer.modules) // self.tp

    def _dense_module(self, module: Module) -> Iterator[str]:
        classes = ("Embedding",) if module.is_embedding else ("Linear",)
        stored = self.quantization.format_of(module.name, classes)
        in_decoder = self.decoder.holds(module.name)
        if not self.decoder.is_draft(module.name):
            self.memory.other_bytes += stored_bytes(module, self.tp, self.key_value_heads)
            if module.quantized or module.is_plain_matrix:
                kind = str(stored) if stored and module.quantized else "unquantized"
                self.report.dense_layers[kind] = self.report.dense_layers.get(kind, 0) + 1

        is_linear = in_decoder and _ALWAYS_LINEAR.search(module.name) is not None
        hidden = self.hidden if in_decoder else None
        if stored and not self._can_judge(module, stored):
            return
        if problem := audit.dense_disagreement(module, stored, is_linear):
            yield problem
        elif stored and module.quantized:
            rules = audit.dense_rules(module, stored, hidden)
            problems = list(audit.weight_problems(module, rules))
            yield from problems or self._kernel_problems(module, rules)
        elif hidden and module.is_plain_matrix:
            yield from audit.plain_dense_problems(module, hidden)
            if stored and module.leaf in ("gate", "router"):
                self._warn_once(_TARGETED_ROUTERS)
        if is_linear:
            yield from self._fusion_problems(module)

    def _kernel_problems(self, module: Module, rules: WeightRules) -> Iterator[str]:
        words, release = module.shape(PACKED)[1], self.report.machine.release
        if obstacle := stock.dense_width_obstacle(rules.format, rules.in_features, words, release):
            yield f"{module.name} cannot be loaded: {obstacle}."
        is_split = self.decoder.holds(module.name) and module.leaf in _SPLIT_BY_COLUMN
        ranks = self.tp if is_split else 1
        if obstacle := stock.dense_obstacle(rules.format.group_size, rules.in_features // ranks):
            whole_fits = not stock.dense_obstacle(rules.format.group_size, rules.in_features)
            advice = "Use a smaller --tp" if whole_fits else "Quantize with a smaller group size"
            yield f"No kernel serves {module.name}: {obstacle}. {advice}."

    def _fusion_problems(self, module: Module) -> Iterator[str]:
        first = f"{module.name.rpartition('.')[0]}.{_FUSED_WITH.get(module.leaf)}"
        if first in self.inventory.dense:
            own, other = (self.quantization.format_of(name) for name in (module.name, first))
            if own != other:
                yield (
                    f"{module.name} is {own or 'unquantized'} and {first} is "
                    f"{other or 'unquantized'}, but vLLM fuses them into one layer. "
                    "Quantize them alike."
                )

    def _split_problems(self) -> Iterator[str]:
        sizes = {"expert channels": {g.intermediate_size for g in self.report.expert_groups}}
        sizes["attention heads"] = {declared_size(self.config, "heads") or self.tp}
        if self.key_value_heads and self.tp % self.key_value_heads:  # else ranks share a head
            sizes["key-value heads"] = {self.key_value_heads}
        for what, counts in sizes.items():
            for count in counts:
                if count % self.tp:
                    yield f"--tp {self.tp} does not divide the model's {count} {what}."
