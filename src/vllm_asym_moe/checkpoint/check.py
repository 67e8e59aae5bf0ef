"""Will this checkpoint serve here? Judged from config.json and the safetensors headers alone."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from vllm_asym_moe.checkpoint import audit
from vllm_asym_moe.checkpoint.config import CheckpointError, Quantization, parse_quantization
from vllm_asym_moe.checkpoint.decoder import find_decoder, missing_modules
from vllm_asym_moe.checkpoint.identify import compressed_tensors_section
from vllm_asym_moe.checkpoint.inventory import (
    ExpertLayer,
    Inventory,
    Module,
    take_inventory,
)
from vllm_asym_moe.checkpoint.locations import FileFault, Location, locate
from vllm_asym_moe.checkpoint.machine import this_machine
from vllm_asym_moe.checkpoint.memory import packed_expert_bytes, stored_bytes
from vllm_asym_moe.checkpoint.moe_shape import declared_size
from vllm_asym_moe.checkpoint.reader import encoding_faults, read_config, read_shards
from vllm_asym_moe.checkpoint.report import ExpertGroup, Memory, Report

_ALWAYS_LINEAR = re.compile(r"\.([qkvo]|gate|up|down)_proj$")
_SPLIT_BY_COLUMN = ("o_proj", "down_proj", "out_proj")


def check(model: str, tp: int = 1, revision: str | None = None) -> Report:
    """Raises NoSuchModel. Whatever is wrong with a model that exists is in the report."""
    location = locate(model, revision)
    report = Report(model, tp, this_machine())
    try:
        _examine(location, report)
    except (FileFault, CheckpointError) as error:
        report.problems.append(str(error))
    report.warnings += _machine_warnings(report)
    if report.ok:
        words = ["vllm", "serve", model, "--quantization", "asym_moe"]
        words += ["--tensor-parallel-size", str(tp)] if tp > 1 else []
        words += ["--revision", revision] if revision else []
        report.serve_command = shlex.join(words)
    return report


def _examine(location: Location, report: Report) -> None:
    config = read_config(location)
    report.problems += encoding_faults(location)
    quantization = parse_quantization(compressed_tensors_section(config))
    report.formats = list(dict.fromkeys(map(str, quantization.targets.values())))
    if not report.formats:
        raise CheckpointError("The checkpoint is not quantized: no config group has weights.")

    shards = read_shards(location)
    report.tensors, report.shards = len(shards.tensors), len(shards.files)
    if shards.faults:  # Each tensor of a damaged file would be called missing, hiding the cause.
        report.problems += shards.faults
        return
    _Examination(config, quantization, take_inventory(shards.tensors), report).run()


class _Examination:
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

    def _expert_layer(self, layer: ExpertLayer) -> Iterator[str]:
        formats = layer.formats(self.quantization)
        in_decoder = self.decoder.holds(layer.prefix)
        experts, hidden, intermediate = (
            declared_size(self.config, what) if in_decoder else None
            for what in ("experts", "hidden", "intermediate")
        )
        sizes = audit.expert_sizes(layer, formats, (experts, hidden, intermediate))
        served_by = "asym_moe" if formats else "vllm"
        if formats and formats.obstacle:
            served_by = "nobody"
            yield f"{layer.prefix} is not served: {formats.obstacle}."
        else:
            yield from audit.expert_problems(layer, formats, sizes)
        if self.decoder.is_draft(layer.prefix):
            return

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
        if stored and stored.obstacle:
            return
        if problem := audit.dense_disagreement(module, stored, is_linear):
            yield problem
        elif stored and module.quantized:
            rules = audit.dense_rules(module, stored, self.hidden if in_decoder else None)
            yield from module.problems(rules)

    def _split_problems(self) -> Iterator[str]:
        sizes = {"expert channels": {g.intermediate_size for g in self.report.expert_groups}}
        sizes["attention heads"] = {declared_size(self.config, "heads") or self.tp}
        if self.key_value_heads and self.tp % self.key_value_heads:  # else ranks share a head
            sizes["key-value heads"] = {self.key_value_heads}
        for what, counts in sizes.items():
            for count in counts:
                if count % self.tp:
                    yield f"--tp {self.tp} does not divide the model's {count} {what}."


def _machine_warnings(report: Report) -> Iterator[str]:
    machine = report.machine
    if machine.vllm is None:
        yield "vLLM is not installed in this Python environment."
    if not machine.gpus:
        yield "No GPU is visible here."
        return
    if len(machine.gpus) < report.tp:
        yield f"--tp {report.tp} needs that many GPUs, and this machine shows {len(machine.gpus)}."
    room = min(gpu.memory_bytes for gpu in machine.gpus[: report.tp])
    if report.memory_per_rank and report.memory_per_rank.total_bytes > room:
        yield f"A rank's weights do not fit in the GPU's {room / 2**30:.1f} GiB. Raise --tp."
