"""The order in which a reordered dense layer's inputs are gathered, whichever kernel follows."""

from typing import Any

import torch
from vllm.model_executor.utils import set_weight_attrs

from vllm_asym_moe.formats.base import REDOWNLOAD
from vllm_asym_moe.plugin.dense.convert import ORDER
from vllm_asym_moe.plugin.errors import AsymMoEError


class InputOrder:
    """Adds the parameter and loads it. Holds no reference to the layer."""

    def __init__(self, layer: Any, name: str, parts: int, width: int, ranks: int) -> None:
        self._name, self._ranks, self._rank = name, ranks, layer.tp_rank if ranks > 1 else 0
        self._first: torch.Tensor | None = None  # of this load
        # A row for each part, because a reload counts what is copied. They are all alike.
        order = torch.nn.Parameter(torch.zeros(parts, width, dtype=torch.int32), False)
        set_weight_attrs(order, {"weight_loader": self._load})
        layer.register_parameter(ORDER, order)

    def finish(self, expected: bool) -> None:
        first, self._first = self._first, None
        if expected and first is None:
            raise AsymMoEError(f"the checkpoint lacks the g_idx of {self._name}. {REDOWNLOAD}")

    def _load(self, param: torch.Tensor, loaded_weight: torch.Tensor, shard_id: Any = None) -> None:
        own = loaded_weight.chunk(self._ranks)[self._rank]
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
