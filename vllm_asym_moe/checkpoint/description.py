"""The one description of a checkpoint, which the plugin, `check` and `export-awq` all go by."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from vllm_asym_moe.checkpoint.expert_layers import ExpertDescriber
from vllm_asym_moe.checkpoint.files import Shards, read_config, read_shards
from vllm_asym_moe.checkpoint.headers import read_tensor
from vllm_asym_moe.checkpoint.locations import Location
from vllm_asym_moe.checkpoint.model_config import declared_size, declared_sizes, text_config
from vllm_asym_moe.checkpoint.modules import ExpertLayer, Module, group_tensors
from vllm_asym_moe.checkpoint.names import DRAFT, SPEECH, Towers, is_host_table
from vllm_asym_moe.checkpoint.schemes import SchemeFinder
from vllm_asym_moe.formats import scaled_bytes
from vllm_asym_moe.formats.base import CheckpointError, WeightSpec
from vllm_asym_moe.formats.config import QuantConfig
from vllm_asym_moe.formats.detect import find_section, parse_section

_DRAFT_KEY = re.compile(r"nextn|mtp")
_DRAFT_MODULE = re.compile(r"mtp|eh_proj|[eh]norm|shared_head")


@dataclass
class Checkpoint:
    location: Location
    model_config: Mapping[str, Any]
    quant_config: QuantConfig
    shards: Shards
    towers: Towers
    dense: dict[str, Module]  # everything but routed experts
    expert_layers: dict[str, ExpertLayer]
    problems: list[str] = field(default_factory=list)
    draft_problems: list[str] = field(default_factory=list)  # only for speculative decoding

    def modules(self) -> Iterator[Module]:
        yield from self.dense.values()
        for layer in self.expert_layers.values():
            yield from layer.modules

    @cached_property
    def has_draft_layers(self) -> bool:
        return any(self.towers.place_of(name).tower == DRAFT for name in self.dense)

    def exact_spec(self, module: Module) -> WeightSpec:
        """Headers do not tell a padded last word from a full one. Raises CheckpointError."""
        assert module.spec is not None
        if (entry := module.tensors.get(module.spec.format.shape or "")) is None:
            return module.spec
        said = read_tensor(self.location, entry).flatten().tolist()[-2:]
        if len(said) == 2 and all(type(size) is int and size > 0 for size in said):
            spec = replace(module.spec, rows=said[0], columns=said[1])
            forms = ((s, module.tensors[s].torch_dtype, module.shape(s)) for s in spec.required)
            if not any(spec.form_problem(*form) for form in forms):
                return spec
        raise CheckpointError(f"{entry.name} says {said}, which the weight's tensors do not fit.")

    def record(self, name: str, problems: list[str]) -> None:
        """Problems of the module or layer `name`, under the part of the model that needs it."""
        if problems and (tower := self.towers.place_of(name).tower) != SPEECH:
            (self.draft_problems if tower == DRAFT else self.problems).extend(problems)


def read_checkpoint(location: Location) -> Checkpoint:
    """As `vllm serve` would find it with no options. Raises FileFault or CheckpointError."""
    model_config = read_config(location)
    quant_config = parse_section(find_section(model_config))
    return describe(location, model_config, quant_config, read_shards(location))


def describe(
    location: Location, model_config: Mapping[str, Any], quant_config: QuantConfig, shards: Shards
) -> Checkpoint:
    """Reads no tensor. Raises CheckpointError for a config that leaves nothing to describe."""
    if not quant_config.groups:
        raise CheckpointError("The checkpoint is not quantized: no config group has weights.")
    dense, layers = ({}, {}) if shards.faults else group_tensors(shards.tensors.values())
    towers = Towers.among(layers, dense, declared_size(model_config, "layers"))
    checkpoint = Checkpoint(location, model_config, quant_config, shards, towers, dense, layers)
    if shards.faults:  # Each tensor of a damaged file would be called missing, hiding the cause.
        checkpoint.problems += shards.faults
        return checkpoint

    finder = SchemeFinder(quant_config)
    uniform = len(declared_sizes(model_config, "intermediate")) < 2
    describer = ExpertDescriber(quant_config, finder, uniform)
    for prefix, layer in layers.items():
        checkpoint.record(prefix, describer.describe(layer))
    for name, module in dense.items():
        if finder.is_quantized(module) and not is_host_table(name):
            checkpoint.record(name, _describe_dense(module, finder))
    checkpoint.problems += _undeclared_layers(checkpoint)
    if not checkpoint.problems and not any(module.scheme for module in checkpoint.modules()):
        checkpoint.problems.append("The checkpoint is not quantized, though its config says so.")
    return checkpoint


def _describe_dense(module: Module, finder: SchemeFinder) -> list[str]:
    if finder.is_undeclared_fp8(module):
        module.scheme, problems = scaled_bytes.UNDECLARED_FP8, list[str]()
    else:
        problems = finder.assign(module, None, [module.name], module.classes)
    if module.scheme and module.scheme.is_bytes and not problems:
        shapes = {suffix: module.shape(suffix) for suffix in module.tensors}
        problems += filter(None, [scaled_bytes.problem(module.name, shapes)])
    if module.scheme and not module.scheme.can_unpack and (module.is_router or module.is_embedding):
        problems.append(
            f"{module.name} cannot be served: vLLM may build it unquantized, and we cannot "
            f"unpack it, because {module.scheme.unsupported}. Leave it unquantized."
        )
    if module.is_embedding and module.spec and module.spec.format.rows_axis:
        problems.append(
            f"{module.name} is an embedding that is quantized along its vocabulary, which the "
            "plugin does not decode. Leave it unquantized."
        )
    return problems


def _undeclared_layers(checkpoint: Checkpoint) -> Iterator[str]:
    """Layers after the declared ones are a draft model's, if anything says that there is one."""
    config = checkpoint.model_config
    if any(_DRAFT_KEY.search(key) and value for key, value in text_config(config).items()):
        return
    names = (*checkpoint.dense, *checkpoint.expert_layers)
    after = [name for name in names if checkpoint.towers.place_of(name).tower == DRAFT]
    if after and not any(map(_DRAFT_MODULE.search, after)):
        yield (
            f"{after[0]} lies after the {checkpoint.towers.layers} layers that the config "
            "declares. Use the config.json that was saved with the weights."
        )
