"""No model starts with a parameter that nothing was loaded into.

vLLM's own check of this is off for quantized models, and passes over every linear layer.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from vllm_asym_moe.formats.base import REDOWNLOAD
from vllm_asym_moe.plugin.arrivals import Arrivals, part_name
from vllm_asym_moe.plugin.dense.scheme import CheckedWNA16
from vllm_asym_moe.plugin.errors import AsymMoEError
from vllm_asym_moe.plugin.moe.method import AsymMoEMethod

# Parameters that vLLM's quantization methods fill themselves, or do without.
_OPTIONAL = re.compile(r"weight_shape|weight_order|g_idx|_ub$|^w_zp$|workspace")
_KV_CACHE_SCALE = re.compile(r"([qkv]|prob)_(scale|zero_point)")
_KV_PARTS = ("k", "v")
_SHARED_KV_MODULE = re.compile(r"[kv]_(proj|norm)")


class FirstLoad:
    """Made before the model loads its checkpoint, and asked afterwards."""

    def __init__(self, model: torch.nn.Module, is_draft: bool) -> None:
        self._model = model
        self._layers: list[tuple[str, Any, Arrivals, Collection[str]]] = []
        self._before: dict[int, torch.Tensor] = {}
        sharing = _attention_that_shares_kv(model)
        for name, layer in model.named_modules():
            parent, _, leaf = name.rpartition(".")
            if not any(name for name, _ in _required(layer)) or (
                parent in sharing and _SHARED_KV_MODULE.fullmatch(leaf)
            ):
                continue
            if is_draft and isinstance(layer, VocabParallelEmbedding):
                continue  # it may get the target model's
            if isinstance(scheme := getattr(layer, "scheme", None), CheckedWNA16):
                scheme.check_loaders(layer)
            arrivals = Arrivals(layer)
            self._layers.append((name, layer, arrivals, _KV_PARTS if parent in sharing else ()))
            for own, parameter in _required(layer):
                self._before[id(parameter)] = _first_bytes(parameter)
                # Model code compares a loader with the default one, so that stays as it is.
                loader = getattr(parameter, "weight_loader", default_weight_loader)
                if loader is not default_weight_loader:
                    arrivals.watch(own, parameter)

    def check(self, loaded: Collection[str] | None) -> None:
        """`loaded` is what the model's `load_weights` returned."""
        lacking = [*self._unloaded_parameters(loaded), *self._unloaded_buffers(loaded or ())]
        if lacking:
            others = f" and {len(lacking) - 1} more" * (len(lacking) > 1)
            raise AsymMoEError(
                f"the checkpoint lacks {lacking[0]}{others}, or this vLLM does not know the name "
                f"that it has there. {REDOWNLOAD}"
            )

    def _unloaded_parameters(self, loaded: Collection[str] | None) -> Iterator[str]:
        named = dict(self._model.named_parameters(remove_duplicate=False))
        filled = {id(named[name]) for name in loaded or () if name in named}
        for _, layer, arrivals, _ in self._layers:  # a tied parameter has two layers
            filled |= {id(each) for own, each in _required(layer) if arrivals.seen[own]}
        for name, layer, arrivals, optional in self._layers:
            for own, parameter in _required(layer):
                if not arrivals.seen[own] and (id(parameter) in filled or self._changed(parameter)):
                    continue
                if loaded is None and not hasattr(parameter, "weight_loader"):
                    continue  # nothing tells a norm of ones from one that was never loaded
                filled.add(id(parameter))
                for part in arrivals.lacking(layer, own, optional):
                    suffix = own if part is None else own.removeprefix("w13_").removeprefix("w2_")
                    yield f"{part_name(layer, name, part)}.{suffix}".lstrip(".")

    def _unloaded_buffers(self, loaded: Collection[str]) -> Iterator[str]:
        """Most buffers are no checkpoint's. One that is loaded in another layer is."""
        kinds = {re.sub(r"\d+", "", name) for name in loaded}
        for name, _ in self._model.named_buffers():
            if name not in loaded and re.sub(r"\d+", "", name) in kinds:
                yield name

    def _changed(self, parameter: torch.Tensor) -> bool:
        """Some models copy a tensor in, and do not report it."""
        before = self._before.get(id(parameter))
        return before is None or not torch.equal(before, _first_bytes(parameter))


def allow_shared_kv(model: torch.nn.Module) -> None:
    """Tell the layers that check their own tensors, at every load, which they may do without."""
    for name in _attention_that_shares_kv(model):
        for layer in model.get_submodule(name).children():
            if isinstance(scheme := getattr(layer, "scheme", None), CheckedWNA16):
                scheme.optional_parts = _KV_PARTS


def _attention_that_shares_kv(model: torch.nn.Module) -> set[str]:
    """Blocks that read another layer's KV cache, and so need no keys or values of their own."""
    return {
        name.rpartition(".")[0]
        for name, layer in model.named_modules()
        if vars(layer).get("kv_sharing_target_layer_name")
    }


def _required(layer: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    method = getattr(layer, "quant_method", None) if layer._parameters else None
    for name, parameter in layer.named_parameters(recurse=False):
        # Our own experts say by themselves what they lack.
        ours = isinstance(method, AsymMoEMethod) and name.startswith(("w13_", "w2_"))
        has_default = isinstance(method, BaseKVCacheMethod) and _KV_CACHE_SCALE.fullmatch(name)
        is_optional = ours or has_default or (method is not None and _OPTIONAL.search(name))
        if parameter.numel() and not parameter.is_meta and not is_optional:
            yield name, parameter


def _first_bytes(parameter: torch.Tensor) -> torch.Tensor:
    rows = parameter.data[(0,) * max(parameter.ndim - 1, 0)].reshape(-1)[:64]
    return rows.contiguous().view(torch.uint8).clone()
