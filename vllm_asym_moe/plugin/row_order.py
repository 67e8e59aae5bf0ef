"""Llama 4's and Mistral's loaders reorder the rows of queries and keys, for their rotary embedding.

They know `weight`, but not each tensor of a quantized weight. We give the others the same order.
"""

from weakref import WeakMethod

import torch
from vllm.model_executor.layers.linear import QKVParallelLinear

from vllm_asym_moe.checkpoint.names import LANGUAGE, Place
from vllm_asym_moe.formats.compressed_tensors.tensors import (
    PACKED,
    SCALE,
    ZERO_POINT,
    plain_zero_points,
)
from vllm_asym_moe.plugin.claims import CLAIMS, DenseClaim

# Each takes a tensor's name and the tensor, and returns both.
_HOOKS = ("permute_qk_weight_for_rotary", "maybe_remap_mistral")
_REORDERED = ("q_proj", "k_proj", "wq", "wk")


class RowOrder:
    def __init__(self, model: torch.nn.Module) -> None:
        hooks = (
            getattr(m, name) for m in model.modules() for name in _HOOKS if hasattr(type(m), name)
        )
        self._hook = next(map(WeakMethod, hooks), None)
        self._orders: dict[tuple[str, str, int], torch.Tensor | None] = {}
        self._attention: dict[Place, tuple[int, int]] = {}  # the bits and columns of each layer
        for layer in model.modules() if self._hook else ():
            claim = CLAIMS.get(layer)
            if isinstance(layer, QKVParallelLinear) and isinstance(claim, DenseClaim):
                place, scheme = claim.source.towers.place_of(claim.prefix), claim.scheme
                if scheme and scheme.format and place.tower == LANGUAGE:
                    self._attention[place] = scheme.bits, layer.input_size

    def apply(self, module: str, suffix: str, place: Place, tensor: torch.Tensor) -> torch.Tensor:
        leaf = module.rpartition(".")[2]
        is_weights = suffix in (PACKED, SCALE, ZERO_POINT) and tensor.ndim == 2
        if not (is_weights and leaf in _REORDERED and place in self._attention):
            return tensor
        bits, columns = self._attention[place]
        rows = tensor
        if suffix == ZERO_POINT:
            rows = plain_zero_points(tensor, bits, len(tensor) * 32 // bits)
        if (key := (leaf, suffix, len(rows))) not in self._orders:
            self._orders[key] = self._missing_order(module, suffix, len(rows), columns)
        order = self._orders[key]
        return tensor if order is None else rows[order.to(rows.device)]

    def _missing_order(
        self, module: str, suffix: str, rows: int, columns: int
    ) -> torch.Tensor | None:
        """The model is asked, so a release that reorders this tensor itself is left to."""
        hook = self._hook() if self._hook else None
        assert hook is not None
        probe = torch.arange(rows, dtype=torch.int32, device="cpu")[:, None].expand(rows, columns)
        weight, own = (hook(f"{module}.{each}", probe)[1] for each in ("weight", suffix))
        return weight[:, 0].long() if own is probe and weight is not probe else None
