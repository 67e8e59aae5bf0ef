"""ModelOpt's and Quark's scales for the KV cache, which many models' loaders drop or reject."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention

from vllm_asym_moe.checkpoint.names import Place, split_name
from vllm_asym_moe.core.log import logger

_SCALES = ("q_scale", "k_scale", "v_scale", "prob_scale")


class KvScales:
    def __init__(self, model: torch.nn.Module, place_of: Callable[[str], Place]) -> None:
        self._place_of, self._has_warned = place_of, False
        self._layers: dict[Place, list[Any]] = defaultdict(list)
        for layer in model.modules():
            if isinstance(layer, Attention | MLAAttention):
                self._layers[place_of(layer.layer_name)].append(weakref.proxy(layer))

    def take(self, name: str, tensor: torch.Tensor) -> bool:
        """False leaves the tensor to the model's loader."""
        module, suffix = split_name(name)
        layers = self._layers[self._place_of(module)] if suffix in _SCALES else []
        # They were measured on keys and values, and might clip the latent that is cached instead.
        if layers and all(isinstance(layer, MLAAttention) for layer in layers):
            return True
        if len(layers) != 1:
            return False
        if (parameter := getattr(layers[0], suffix, None)) is not None:
            parameter.weight_loader(parameter, tensor)
        elif layers[0].kv_cache_dtype.startswith("fp8") and not self._has_warned:
            logger.warning("asym_moe leaves out %s and its like: this attention takes none", name)
            self._has_warned = True
        return True
