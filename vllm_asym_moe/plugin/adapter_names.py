"""Find the modules that a LoRA adapter names. vLLM leaves out any that it does not, in silence.

PEFT names them as transformers does, such as Mixtral's `mlp.experts`, which vLLM calls
`block_sparse_moe.experts`.
"""

import re
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.models.utils import WeightsMapper

from vllm_asym_moe.checkpoint.names import LANGUAGE, Place, Towers, split_at_layer
from vllm_asym_moe.core.log import logger
from vllm_asym_moe.plugin import compat

_FACTOR = re.compile(r"(.+)(\.lora_[AB]\.weight)")
# The routed experts, and what follows for one of them or for PEFT's nested parameters.
_EXPERTS = re.compile(r"((?:.*\.)?experts)((?:\..*)?)")


class AdapterNames:
    """For one model, to which it holds no reference."""

    def __init__(self, model: torch.nn.Module, towers: Towers, vllm_config: Any) -> None:
        self._towers = towers
        self._modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
        self._layers: dict[Place, str] = {}  # those that this rank has
        self._experts: dict[Place, str] = {}
        self._untargeted: set[str] = set()
        for name, module in model.named_modules():
            place, (layer, inner) = towers.place_of(name), split_at_layer(name)
            if place.tower == LANGUAGE and inner:
                self._layers.setdefault(place, layer)
                if isinstance(module, MoERunner):
                    self._experts.setdefault(place, name)
                    if not compat.takes_adapters(module.routed_experts, vllm_config):
                        self._untargeted.add(name)

    def find(self, module: str) -> str:
        """vLLM's name. Raises ValueError where the module's layer has no such part."""
        place, experts = self._towers.place_of(module), _EXPERTS.fullmatch(module)
        if place not in self._layers:
            return module
        own_experts = self._experts.get(place)
        if experts and (found := experts[1] if experts[1] in self._modules else own_experts):
            if found in self._untargeted:
                self._untargeted.clear()
                logger.warning(
                    "asym_moe: this LoRA adapter's weights for the experts are left out, because "
                    "--lora-target-modules does not list `experts`"
                )
            return found + experts[2]

        _, inner = split_at_layer(module)
        candidates = [module, f"{self._layers[place]}.{inner}"]
        if own_experts and inner.startswith("mlp."):  # the router and the shared experts
            candidates.append(own_experts.rpartition(".")[0] + inner.removeprefix("mlp"))
        # The last part may be one that vLLM fuses with others, such as q_proj.
        for candidate in candidates:
            if candidate.rpartition(".")[0] in self._modules:
                return candidate
        raise ValueError(
            f"asym_moe: the LoRA adapter has weights for {module}, which vLLM's model lacks"
        )


@dataclass
class AdapterMapper(WeightsMapper):
    """The model's own mapper, which vLLM also asks for the names of an adapter's tensors."""

    names: AdapterNames = field(kw_only=True)

    def _map_name_with_shard(self, key: str) -> tuple[str, Any] | None:
        mapped = super()._map_name_with_shard(key)
        if mapped and (factor := _FACTOR.fullmatch(mapped[0])):
            return self.names.find(factor[1]) + factor[2], mapped[1]
        return mapped


def map_adapter_names(model: Any, towers: Towers, vllm_config: Any) -> None:
    own = getattr(model, "hf_to_vllm_mapper", None) or WeightsMapper()
    rules = {each.name: getattr(own, each.name) for each in fields(WeightsMapper)}
    model.hf_to_vllm_mapper = AdapterMapper(**rules, names=AdapterNames(model, towers, vllm_config))
