"""A model's `load_weights`, with our stream in front of it and a `Load` around it.

vLLM shows a quantization config single layers, and never the model. So torch tells us of each
module as it is registered, and a model that holds our layers gets a `load_weights` of its own. No
class is changed. If this hook misses a model, its layers refuse to be repacked.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from vllm_asym_moe.plugin import compat, lora
from vllm_asym_moe.plugin.claims import claim_of
from vllm_asym_moe.plugin.dense import int8
from vllm_asym_moe.plugin.dense.unasked import claim_unasked
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.load import Load
from vllm_asym_moe.plugin.stream import Weights, WeightStream
from vllm_asym_moe.plugin.unloaded import Expected, Unloaded

# How vLLM's loaders meet a tensor that has no parameter, or one of another shape.
_MISFITS = (AssertionError, AttributeError, KeyError, IndexError, RuntimeError, ValueError)
# The models inside one that has been loaded. LoRA and drafts go on registering modules in them.
_NESTED: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


@cache
def watch_models(config_class: type) -> None:
    def on_registration(parent: Any, name: str, child: torch.nn.Module | None) -> None:
        if child is None or not compat.is_model(parent) or parent in _NESTED:
            return
        if "load_weights" not in vars(parent):
            # The Transformers back end puts vLLM's layers into a child that it has registered.
            has_config = isinstance(vars(parent).get("quant_config"), config_class)
            if not (has_config or _has_claims(child)):
                return
            parent.load_weights = loader = ModelLoader(parent)
            parent.eval = loader.eval
        if isinstance(parent.load_weights, ModelLoader) and not parent.load_weights.has_begun:
            claim_unasked(parent, name, child)

    if name := compat.missing_private_name():
        raise AsymMoEError(f"this vLLM has no {name}, which the plugin needs. Use a tested release")
    register_module_module_registration_hook(on_registration)


class ModelLoader:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = weakref.ref(model)  # a cycle would keep a deleted model's memory
        self._stream: WeightStream | None = None
        self._load: Load | None = None
        self._path: str | None = None  # of the checkpoint that was last taken

    @property
    def has_begun(self) -> bool:
        return self._stream is not None

    def __call__(self, weights: Weights, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        if self._stream is None and not _has_claims(model):
            return type(model).load_weights(model, weights, *args, **kwargs)
        stream = self._stream or self._take_over(model)
        source, is_first = stream.source, self._load is None
        is_update = compat.update_has_begun(model, self._end_update)
        if self._load is None or is_update or not self._load.is_open:
            self._load = self._begin(model, stream, is_update)
        load = self._load

        with load.dropped_on_failure(), self._misfits_reported(model, load), load.loadable():
            from_files = is_update and self._is_from_files(weights)
            is_whole = is_first and not is_update and source.loads_whole
            unloaded = Unloaded(model, load) if is_whole else None
            loaded = type(model).load_weights(model, stream(weights, load), *args, **kwargs)
            load.reported.update(loaded or ())
            if unloaded:
                self._expected.learn(load)
                load.close(unloaded.names(loaded))
            elif from_files:
                load.may_be_partial = False
                load.close(self._expected.lacking(load))
        return loaded

    def eval(self) -> torch.nn.Module:
        """vLLM ends each load with this call. With dummy weights, it is the first that we see."""
        model: Any = self._model()
        if self._stream is None and _has_claims(model):
            self._take_over(model)
        return type(model).eval(model)

    def _take_over(self, model: Any) -> WeightStream:
        # Models are nested. The outermost is called first, and only it sees the whole names.
        for inner in model.modules():
            if inner is not model and compat.is_model(inner):
                _NESTED.add(inner)
                if isinstance(vars(inner).get("load_weights"), ModelLoader):
                    del inner.load_weights, inner.eval
        claims = filter(None, map(claim_of, model.modules()))
        for placement in dict.fromkeys(claim.placement for claim in claims if claim.placement):
            placement.settle()
            weakref.finalize(model, placement.let_go).atexit = False
        with reported():
            self._stream = stream = WeightStream(model)
        self._path, self._expected = stream.source.path, Expected(model)
        compat.mend_expert_mapping(model)
        if stream.source.settings.dense == "int8":
            int8.settle(model)
        if stream.source.lora:
            lora.install(model, stream.source)
        return stream

    def _begin(self, model: Any, stream: WeightStream, is_update: bool) -> Load:
        last = self._load
        if (last or is_update) and compat.prefetches_weights():
            # The next prefetch would bring back the old codes, beside our new exponents.
            raise AsymMoEError(
                "vLLM cannot reload weights that --offload-group-size keeps on the CPU. Start the "
                "server on the new checkpoint, or offload with --cpu-offload-gb"
            )
        if last and last.is_open:  # it was given up
            last.drop()
        is_layerwise = bool(last or is_update) and not compat.reloads_directly(model)
        load = Load(model, stream.source, stream.is_draft)
        load.is_layerwise = is_layerwise
        # A failed update may have replaced any layer, so only a whole one repairs the model.
        load.may_be_partial = is_layerwise and not (last and last.has_failed)
        return load

    def _end_update(self) -> None:
        if self._load is None or self._load.has_failed:
            raise AsymMoEError("this update of the weights has failed. Start a new one")
        self._load.close(self._expected.lacking(self._load))

    def _is_from_files(self, weights: Weights) -> bool:
        """Raises for files whose config gives their tensors another meaning."""
        assert self._stream is not None
        source = self._stream.source
        if source.path == self._path and not compat.reads_files(weights):
            return False
        try:
            source.check_replacement()
        except BaseException:
            source.model_config.model = self._path  # or it would be blamed for the next update too
            raise
        self._path = source.path
        return True

    @contextmanager
    def _misfits_reported(self, model: Any, load: Load) -> Iterator[None]:
        try:
            yield
        except (AsymMoEError, torch.OutOfMemoryError):
            raise
        except _MISFITS as error:
            said = " ".join(str(error).split())[:300] or "its shape is another"
            raise AsymMoEError(
                f"vLLM's {type(model).__name__} cannot load {''.join(load.names[-1:])}: {said}. "
                "`vllm-asym-moe check` compares the checkpoint with its config"
            ) from error


def _has_claims(module: torch.nn.Module) -> bool:
    return any(map(claim_of, module.modules()))
