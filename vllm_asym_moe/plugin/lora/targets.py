"""Find the layer for each tensor of an adapter. One that has none stops the adapter's load."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora import lora_weights
from vllm.lora.layers import FusedMoEWithLoRA
from vllm.lora.lora_weights import LoRALayerWeights, PackedLoRALayerWeights
from vllm.lora.utils import get_adapter_absolute_path
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import PPMissingLayer, StageMissingLayer

from vllm_asym_moe.checkpoint.names import DRAFT, ENCODER, LANGUAGE, split_at_layer
from vllm_asym_moe.checkpoint.peft import CLASSIFIERS, PeftAdapter, read_adapter
from vllm_asym_moe.core.log import logger
from vllm_asym_moe.formats.base import CheckpointError
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.errors import AsymMoEError
from vllm_asym_moe.plugin.lora.dense import DenseTarget
from vllm_asym_moe.plugin.lora.experts import EXPERTS, ExpertsTarget
from vllm_asym_moe.plugin.lora.hooks import CheckedLoRAModel
from vllm_asym_moe.plugin.lora.layers import ignores_adapters
from vllm_asym_moe.plugin.source import Source

_EMBEDDING, _HEAD = "embed_tokens", "lm_head"
_TABLES = {
    **dict.fromkeys((_EMBEDDING, "embeddings", "embedding"), _EMBEDDING),
    **dict.fromkeys((_HEAD, "unembed_tokens"), _HEAD),
}
# What transformers and vLLM call the same part of a layer.
_SYNONYMS = {
    re.compile(r"^(.*\.)?experts$"): "experts",
    re.compile(r"^(block_sparse_moe|feed_forward|moe)\."): "mlp.",
    re.compile(r"^mlp\.router(\.layer)?$"): "mlp.gate",
    re.compile(r"^mlp\.shared_(expert|mlp)\."): "mlp.shared_experts.",
}


class Targets:
    """The layers that vLLM's manager of adapters has wrapped."""

    def __init__(self, manager: Any, source: Source) -> None:
        self._manager, self._towers = manager, source.towers
        # Without our flag, --lora-target-modules picks from an adapter, as vLLM documents.
        self._may_pick = not source.is_asked_for and manager.lora_config.target_modules is not None
        self._config = manager.model.config.get_text_config()
        configs = (self._config, manager.model.config)
        self._is_tied = any(getattr(each, "tie_word_embeddings", False) for each in configs)
        mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
        self._mapper = mapper and compat.rename_mapper(mapper)
        rotary = compat.rotary_hook(manager.model)
        self._targets: dict[str, DenseTarget | ExpertsTarget] = {}
        # A module's name or key gives the wrapped layer, and the module's name as a part of it.
        self._index: dict[str, set[tuple[str, str]]] = defaultdict(set)
        for name, wrapper in manager.modules.items():
            if isinstance(wrapper, FusedMoEWithLoRA):
                self._targets[name] = ExpertsTarget(wrapper, self._config.model_type)
                self._add(name, name, name)
            else:
                target = DenseTarget(manager, name, source.towers.place_of(name), rotary)
                self._targets[name] = target
                for part in target.spans:
                    self._add(part, name, part)
        wrapped = {wrapper: name for name, wrapper in manager.modules.items()}
        self._tables: dict[str, Any] = {}
        self._absent: list[str] = []  # on another pipeline stage, or a tower that is turned off
        for name, module in manager.model.named_modules(remove_duplicate=False):
            if module in wrapped:
                self._add(name, wrapped[module], wrapped[module])
            elif isinstance(module, VocabParallelEmbedding):
                self._tables[self._key(name.removesuffix(".base_layer"))] = module
            elif isinstance(module, PPMissingLayer | StageMissingLayer):
                self._absent.append(f"{self._key(name).rstrip('.')}.")

    def load(self, request: Any) -> CheckedLoRAModel:
        """Nothing in the server changes before this returns."""
        try:
            adapter = PeftAdapter(*_read(request), self._manager.lora_config.lora_dtype)
            classifier = {
                name: tensor
                for name, tensor in adapter.others.items()
                if not self._is_own_table(name, tensor)
            }
            for name in classifier:
                if name.rpartition(".")[0] not in CLASSIFIERS:
                    raise AsymMoEError(f"it holds {name!r}, which is no LoRA factor")
            rank = self._manager.lora_config.max_lora_rank
            checked = CheckedLoRAModel(request.lora_int_id, rank, self._weights(adapter))
            if classifier:
                self._add_classifier(checked, classifier)
            return checked
        except FileNotFoundError as error:
            raise LoRAAdapterNotFoundError(request.lora_name, request.lora_path) from error
        except (AsymMoEError, CheckpointError) as error:
            about = f"the LoRA adapter {request.lora_name!r} is refused"
            raise AsymMoEError(f"{about}: {error.args[0]}") from error

    def _weights(self, adapter: PeftAdapter) -> dict[str, Any]:
        """Under the wrapped layers' own names, so vLLM finds nothing to fuse or to scale."""
        layers: dict[str, dict[str, str]] = defaultdict(dict)
        left_out = []
        for module, stored in adapter.modules.items():
            experts = EXPERTS.fullmatch(module)
            name = self._renamed(experts[1] if experts else module)
            found = self._index.get(name) or self._index.get(self._key(name), set())
            layer, part = next(iter(found)) if len(found) == 1 else (None, "")
            if layer and not (reason := self._refusal(layer)):
                layers[layer][module] = part
            elif layer is None and self._may_pick:
                left_out.append(module)
            # Training on text leaves an image encoder's B at zero, and so the merge leaves it out.
            elif not self._is_absent(name) and stored.b.any():
                reason = reason if layer else self._why_unwrapped(name)
                raise AsymMoEError(f"vLLM would leave out {module!r}. {reason}")
        if left_out:
            logger.warning(
                "--lora-target-modules leaves out this adapter's %s and %d more",
                left_out[0],
                len(left_out) - 1,
            )
        factors = {name: self._targets[name].factors(adapter, own) for name, own in layers.items()}
        nothing = torch.zeros(1, 1)  # vLLM wants some, also on a pipeline stage that has none
        return {
            name: PackedLoRALayerWeights(name, 1, [1] * len(a), a, b)
            if isinstance(a, list)
            else LoRALayerWeights(name, 1, 1, a, b)
            for name, (a, b) in (factors or {"": (nothing, nothing)}).items()
        }

    def _add_classifier(self, adapter: CheckedLoRAModel, tensors: dict[str, torch.Tensor]) -> None:
        head = next(iter(tensors)).rpartition(".")[0]
        weight, bias = (tensors.pop(f"{head}.{each}", None) for each in ("weight", "bias"))
        if tensors or weight is None or not getattr(self._manager, "supported_modules_to_save", ()):
            raise AsymMoEError(f"it replaces {head!r}, which this server cannot")
        adapter.modules_to_save = {head: lora_weights.LoRAFullModuleWeights(head, weight, bias)}
        compat.check_classifier(self._manager, adapter)

    def _renamed(self, module: str) -> str:
        """As the model renames the module's weight when it loads a checkpoint."""
        names = self._mapper.apply_list([f"{module}.weight"]) if self._mapper else ()
        return next(iter(names), module).removesuffix(".weight")

    def _refusal(self, layer: str) -> str | None:
        if self._key(layer) in _TABLES and self._is_tied:
            return "The model ties its embedding to its head, so a merge would change both"
        return ignores_adapters(self._manager, layer, self._config.model_type)

    def _why_unwrapped(self, name: str) -> str:
        config = self._manager.lora_config
        if config.target_modules is not None:
            return "Add it to --lora-target-modules, where the routed experts are `experts`"
        if self._key(name) in _TABLES and not getattr(config, "enable_embedding_modules", True):
            return "Serve with --enable-lora-embedding-modules"
        if self._towers.place_of(name).tower == ENCODER:
            return "Serve with --enable-tower-connector-lora, or with --language-model-only"
        return "Its model has no such layer, or no LoRA for it"

    def _is_absent(self, name: str) -> bool:
        """A draft counts too, since it changes no answer."""
        tower, layer = self._towers.place_of(name)
        if tower == DRAFT and "mtp" not in name:  # or it is a layer of a deeper model
            return (layer or 0) < (getattr(self._config, "num_nextn_predict_layers", None) or 0)
        if tower not in (LANGUAGE, ENCODER):
            return True
        return f"{self._key(name)}.".startswith(tuple(self._absent))

    def _is_own_table(self, name: str, saved: torch.Tensor) -> bool:
        """PEFT saves the embedding and the head beside their factors, and loads them over the
        model's. A quantized one cannot be compared, so only its frozen copy passes."""
        module = name.removesuffix(".weight").removesuffix(".base_layer")
        if (key := self._key(module)) not in _TABLES or not name.endswith(".weight"):
            return False
        if (table := self._tables.get(key)) is None:
            return True  # on another pipeline stage
        same = saved.shape[1:] == (table.embedding_dim,) and len(saved) <= table.org_vocab_size
        weight, rows = getattr(table, "weight", None), table.shard_indices
        if weight is None or weight.itemsize == 1 or not weight.is_floating_point():
            same = same and ".base_layer." in name
        elif same:
            own = saved[rows.org_vocab_start_index : rows.org_vocab_end_index].to(weight.dtype)
            # Either may have been rounded to bf16.
            same = torch.allclose(own, weight[: len(own)].cpu(), rtol=2**-7, atol=1e-6)
        if not same:
            raise AsymMoEError(f"it replaces {module!r} with other weights, as new tokens need")
        return True

    def _add(self, module: str, layer: str, part: str) -> None:
        for each in (module, self._key(module)):
            self._index[each].add((layer, part))

    def _key(self, name: str) -> str:
        """What the adapter's name for a module of the language model has in common with vLLM's."""
        tower, layer = self._towers.place_of(name)
        if tower != LANGUAGE:
            return name
        if layer is None:
            return _TABLES.get(name.rpartition(".")[2], name)
        inner = split_at_layer(name)[1]
        for pattern, synonym in _SYNONYMS.items():
            inner = pattern.sub(synonym, inner)
        return f"{layer}.{inner}"


def _read(request: Any) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    if getattr(request, "tensorizer_config_dict", None):
        raise AsymMoEError("the plugin does not read tensorizer's files")
    if given := compat.adapter_in_request(request):
        return given[0], {name: each.cpu() for name, each in given[1].items()}
    return read_adapter(Path(get_adapter_absolute_path(request.lora_path)))
