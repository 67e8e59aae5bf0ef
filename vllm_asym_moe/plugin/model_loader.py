"""Put our stream in front of a model's `load_weights`.

A quantization config is shown single layers, and never the model. So torch tells us of each module
as it is registered, and a model that holds our layers gets a `load_weights` of its own, as vLLM's
reload gives it. No class is changed.
"""

import weakref
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.offloader import get_offloader

from vllm_asym_moe.plugin.adapter_names import map_adapter_names
from vllm_asym_moe.plugin.claims import CLAIMS
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.stream import Weights, WeightStream
from vllm_asym_moe.plugin.unloaded import FirstLoad, allow_shared_kv

_loading: ContextVar[bool] = ContextVar("asym_moe_loading", default=False)
# How vLLM's loaders meet a tensor that has no parameter, or one of another shape.
_MISFITS = (AssertionError, AttributeError, KeyError, IndexError, RuntimeError, ValueError)


@cache
def watch_models(config_class: type) -> None:
    def on_registration(parent: Any, name: str, child: torch.nn.Module | None) -> None:
        is_model = hasattr(type(parent), "embed_input_ids") or hasattr(
            type(parent), "compute_logits"
        )
        if not is_model or not hasattr(type(parent), "load_weights") or child is None:
            return
        # The Transformers back end puts vLLM's layers into a child that it has registered already.
        ours = isinstance(vars(parent).get("quant_config"), config_class)
        if "load_weights" not in vars(parent) and (ours or _has_our_layers(child)):
            parent.load_weights = ModelLoader(parent)

    register_module_module_registration_hook(on_registration)


class ModelLoader:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = weakref.ref(model)  # a cycle would keep a deleted model's memory
        self._stream: WeightStream | None = None
        self._first = True

    def __call__(self, weights: Weights, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        first, self._first = self._first, False
        # Models are nested, and only the outermost sees the tensors' whole names.
        if _loading.get() or not (self._stream or _has_our_layers(model)):
            return type(model).load_weights(model, weights, *args, **kwargs)
        _refuse_a_reload_under_prefetching()
        if self._stream is None:
            self._stream = WeightStream(model)
            allow_shared_kv(model)
            if (config := get_current_vllm_config_or_none()) and config.lora_config:
                map_adapter_names(model, self._stream.source.towers, config)
        stream = self._stream
        first_load = (
            FirstLoad(model, stream.is_draft) if first and stream.source.loads_whole else None
        )
        token = _loading.set(True)
        try:
            with reported():
                loaded = type(model).load_weights(model, stream(weights), *args, **kwargs)
        except (AsymMoEError, torch.OutOfMemoryError):
            raise
        except _MISFITS as error:
            said = " ".join(str(error).split())[:300] or "its shape is another"
            raise AsymMoEError(
                f"vLLM's {type(model).__name__} cannot load {stream.current}: {said}. "
                "`vllm-asym-moe check` compares the checkpoint with its config"
            ) from error
        finally:
            _loading.reset(token)
        if first_load:
            first_load.check(loaded)
        return loaded


def _refuse_a_reload_under_prefetching() -> None:
    """vLLM would write into the buffers that layers share, and the next prefetch would bring back
    the old codes beside our new exponents. Those buffers exist once the first load is over."""
    if getattr(get_offloader(), "buffer_pool", None) is not None:
        raise AsymMoEError(
            "vLLM cannot reload weights that --offload-group-size keeps on the CPU. Start the "
            "server on the new checkpoint, or offload with --cpu-offload-gb"
        )


def _has_our_layers(module: torch.nn.Module) -> bool:
    return any(layer in CLAIMS for layer in module.modules())
