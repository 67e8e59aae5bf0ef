"""The order in which a reordered dense layer's inputs are gathered, whichever kernel follows."""

from typing import Any

import torch
from vllm.model_executor.utils import set_weight_attrs

from vllm_asym_moe.core.reordering import column_order, take_codes
from vllm_asym_moe.formats.base import REDOWNLOAD
from vllm_asym_moe.plugin.dense.convert import ORDER
from vllm_asym_moe.plugin.errors import AsymMoEError


class InputOrder:
    """Adds the parameter and loads it. Holds no reference to the layer."""

    def __init__(self, layer: Any, name: str, parts: int, share: int, rank: int) -> None:
        self._name, self._inputs = name, slice(rank * share, (rank + 1) * share)
        self._first: torch.Tensor | None = None  # of this load
        # A row for each part, because a reload counts what is copied. They are all alike.
        order = torch.nn.Parameter(torch.zeros(parts, share, dtype=torch.int32), False)
        set_weight_attrs(order, {"weight_loader": self._load})
        layer.register_parameter(ORDER, order)

    def finish(self, expected: bool) -> None:
        first, self._first = self._first, None
        if expected and first is None:
            raise AsymMoEError(f"the checkpoint lacks the g_idx of {self._name}. {REDOWNLOAD}")

    def sort(self, layer: Any, bits: int) -> None:
        """Put the loaded columns in their groups' order, and keep that in the groups' place."""
        words, groups = layer.weight_packed.data, getattr(layer, ORDER).data
        order, held = column_order(groups[0]), words.shape[1] * 32 // bits
        padding = torch.arange(len(order), held, device=order.device)
        words.copy_(take_codes(words, bits, held, torch.cat([order, padding]), bits))
        groups.copy_(order)

    def _load(self, param: torch.Tensor, loaded_weight: torch.Tensor, shard_id: Any = None) -> None:
        own = loaded_weight[self._inputs]
        count = len(shard_id) if isinstance(shard_id, tuple) else None if shard_id is None else 1
        if own.is_meta:  # or vLLM's plan of a reload would copy it without us
            own = own.new_empty(own.shape)
        elif self._first is None:
            self._first = own
        elif not own.equal(self._first):
            raise AsymMoEError(
                f"the weights that vLLM fuses into {self._name} differ in g_idx. Start the server "
                "on a folder of these safetensors files, whose headers let us unpack them"
            )
        param.data[:count].copy_(own)
