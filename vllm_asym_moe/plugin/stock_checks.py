"""For integer experts that we hand to vLLM: the checks on the tensors that its loader lacks."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from vllm.config import get_current_vllm_config

from vllm_asym_moe.checkpoint.config import WeightFormat
from vllm_asym_moe.checkpoint.tensor_rules import WeightRules
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.errors import REDOWNLOAD, AsymMoEError, reported
from vllm_asym_moe.plugin.validation import check_tensor


def with_checks(method: Any, weights: WeightFormat, refusal: str) -> Any:
    """`refusal` starts the message for whatever vLLM then raises."""
    stock = type(method)
    kind = type(stock.__name__, (_Checks, stock), {})  # vLLM's loaders go by the class's name
    checked: Any = object.__new__(kind)
    vars(checked).update(vars(method), _weights=weights, _refusal=refusal)
    return checked


class _Checks:
    _weights: WeightFormat
    _refusal: str

    def create_weights(self, layer: Any, weight_loader: Callable[..., Any], **sizes: Any) -> None:
        moe, names = layer.moe_config, compat.projection_names(layer)
        shard_ids = (*("w1", "w3")[: len(names) - 1], "w2")
        shape = moe.intermediate_size_per_partition_unpadded * moe.tp_size, moe.hidden_dim_unpadded
        rules = {
            shard_id: WeightRules(self._weights, *(shape[::-1] if shard_id == "w2" else shape))
            for shard_id in shard_ids
        }
        local_index = layer.expert_map_manager.map_global_to_local
        expected = {
            (expert, shard_id, suffix): (
                f"{layer.layer_name}.{expert % moe.num_logical_experts}.{name}.{suffix}"
            )
            for expert in range(moe.num_experts)
            if local_index(expert) >= 0
            for shard_id, name in zip(shard_ids, names, strict=True)
            for suffix in rules[shard_id].required
        }
        dummy = get_current_vllm_config().load_config.load_format == "dummy"
        self._missing = {} if dummy else dict(expected)

        @wraps(weight_loader)
        def load(
            param: Any,
            loaded_weight: torch.Tensor,
            weight_name: str,
            shard_id: str,
            expert_id: int,
            return_success: bool = False,
        ) -> Any:
            suffix = "weight" + weight_name.rpartition("_weight")[2]
            if loaded_weight.ndim == 3 or shard_id not in rules:  # the model's own arrangement
                self._tick_off(suffix, [shard_id] if shard_id in rules else shard_ids)
            elif name := expected.get(key := (expert_id, shard_id, suffix)):
                check_tensor(name, suffix, loaded_weight, rules[shard_id], sizes["params_dtype"])
                self._missing.pop(key, None)
            about = f"{self._refusal}: it cannot load {weight_name}"
            with reported(RuntimeError, AssertionError, about=about):
                return weight_loader(
                    param, loaded_weight, weight_name, shard_id, expert_id, return_success
                )

        with reported(ValueError, AssertionError, about=self._refusal):
            super().create_weights(layer, weight_loader=load, **sizes)  # type: ignore[misc]

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._missing:
            raise AsymMoEError(f"the checkpoint lacks {min(self._missing.values())}. {REDOWNLOAD}")
        super().process_weights_after_loading(layer)  # type: ignore[misc]

    def _tick_off(self, suffix: str, shard_ids: Sequence[str]) -> None:
        for key in [key for key in self._missing if key[1] in shard_ids and key[2] == suffix]:
            del self._missing[key]
