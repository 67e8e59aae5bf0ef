"""ModelOpt's and Quark's scales for the KV cache, which many models' loaders drop or reject."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.platforms import current_platform

from vllm_asym_moe.checkpoint.names import Place, split_name
from vllm_asym_moe.core.log import logger

_SCALES = ("q_scale", "k_scale", "v_scale", "prob_scale")


class KvScales:
    def __init__(self, model: torch.nn.Module, place_of: Callable[[str], Place]) -> None:
        self._place_of, self._has_warned = place_of, False
        self._layers: dict[Place, list[Any]] = defaultdict(list)
        for layer in model.modules():
            if hasattr(layer, "_k_scale") and isinstance(layer, AttentionLayerBase):
                self._layers[place_of(str(layer.layer_name))].append(weakref.proxy(layer))

    def route(self, name: str, tensor: torch.Tensor) -> torch.Tensor | None:
        """What is left for the model's loader."""
        module, suffix = split_name(name)
        layers = self._layers[self._place_of(module)] if suffix in _SCALES else []
        # They were measured on keys and values, and might clip the latent that is cached instead.
        if layers and all(isinstance(layer, MLAAttention) for layer in layers):
            return None
        if len(layers) != 1:
            return tensor
        if (parameter := getattr(layers[0], suffix, None)) is not None:
            parameter.weight_loader(parameter, tensor)
        elif not isinstance(layers[0], Attention):
            # Qwen4 loads them itself, and makes no allowance for an FP8 of half the range.
            return 2 * tensor if current_platform.is_fp8_fnuz() else tensor
        elif layers[0].kv_cache_dtype.startswith("fp8") and not self._has_warned:
            logger.warning("asym_moe leaves out %s and its like: this attention takes none", name)
            self._has_warned = True
        return None
