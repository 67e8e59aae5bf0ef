"""Llama 4's and Mistral's loaders permute the rows of queries and keys, for their rotary embedding.

They know `weight`, but not each tensor of a quantized weight. We permute the others alike.
"""

from weakref import WeakMethod

import torch

from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.errors import reported

_PERMUTED = ("q_proj", "k_proj", "wq", "wk")


class RotaryRows:
    def __init__(self, model: torch.nn.Module) -> None:
        with reported(AttributeError, about="this vLLM's loader is not one that we know"):
            hook = compat.rotary_hook(model)
        self._hook = hook and WeakMethod(hook)

    def permuted(
        self, module: str, suffix: str, tensor: torch.Tensor, columns: int
    ) -> torch.Tensor:
        """The model is asked, so a tensor that its loader will permute is left as it is."""
        hook = self._hook and self._hook()
        if not (hook and module.rpartition(".")[2] in _PERMUTED and tensor.ndim == 2):
            return tensor
        rows = torch.arange(len(tensor), dtype=torch.int32, device="cpu")
        probe = rows[:, None].expand(-1, columns)
        weight, own = (hook(f"{module}.{each}", probe)[1] for each in ("weight", suffix))
        is_missed = own is probe and weight is not probe
        return tensor[weight[:, 0].long().to(tensor.device)] if is_missed else tensor
