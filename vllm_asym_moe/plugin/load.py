"""One load of a model's weights: the first, or an update, which may take several calls.

All that has arrived so far is held here and nowhere else, so a load that fails leaves nothing
behind. vLLM's own count of unloaded parameters is off for quantized models.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from fnmatch import fnmatchcase
from functools import wraps
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from vllm_asym_moe.checkpoint.names import PROJECTIONS
from vllm_asym_moe.formats.base import BIAS, REDOWNLOAD, WEIGHT
from vllm_asym_moe.formats.compressed_tensors.tensors import PACK_QUANTIZED, PACKED
from vllm_asym_moe.plugin import parts
from vllm_asym_moe.plugin.claims import claim_of
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.parts import WHOLE, Part
from vllm_asym_moe.plugin.source import Source

_KV_MODULE = re.compile(r"[kv]_(proj|norm)")


class StagedMethod:
    """A quantization method whose tensors wait in its parameters, and are then repacked."""

    source: Source
    load: "LayerLoad | None" = None  # while one is under way
    has_loaded = False

    def parameters_to_watch(self, layer: Any) -> Iterable[tuple[str, torch.Tensor]]:
        raise NotImplementedError

    def begin(self, layer: Any) -> None:
        """Before each load of the model, whether or not it brings this layer."""

    def fit(self, parameter: str, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """A watched tensor, as vLLM's weight loader can copy it into that parameter."""
        return tensor

    def loadable(self, layer: Any) -> AbstractContextManager[None]:
        """Around each call of the model's `load_weights`."""
        return nullcontext()

    def lacking(self, load: "LayerLoad") -> Iterable[str]:
        """The tensors that have not arrived for the parameters that are not watched."""
        return ()

    def repack(self, layer: Any, load: "LayerLoad | None") -> None:
        """Runs again on every reload, and then must leave each tensor at its address."""
        raise NotImplementedError

    def process_weights_after_loading(self, layer: Any) -> None:
        if (load := self.load) is None:
            if self.has_loaded or self.source.load_format != "dummy":
                raise not_streamed(getattr(claim_of(layer), "prefix", ""))
            self.repack(layer, None)
        else:
            with load.owner.dropped_on_failure():
                load.owner.before_repacking(load)
                self.repack(layer, load)
            load.finish()
        self.has_loaded = True


def not_streamed(layer: str) -> AsymMoEError:
    return AsymMoEError(
        f"the weights of {layer} did not pass the plugin's checks. If an update has failed, start "
        "a new one. Otherwise this vLLM or --load-format loads the model in a way that the plugin "
        "cannot follow: use the default format, and a tested release"
    )


class LayerLoad:
    """What has arrived for one of the model's modules."""

    def __init__(self, owner: "Load", name: str, layer: Any, parent: Any) -> None:
        self.owner, self.name, self.layer = owner, name, layer
        self.method: StagedMethod | None = getattr(claim_of(layer), "method", None)
        self.arrived: dict[str, set[Part]] = defaultdict(set)  # by parameter
        self.scratch: dict[Hashable, Any] = {}  # the method's: orders, and what waits for them
        self.is_finished = self.is_optional = False
        self.optional_parts: Collection[Part] = ()
        self._rows = parts.rows_of_parts(layer, parent)
        watched = self.method.parameters_to_watch if self.method else parts.loaded_parameters
        self.parameters: dict[str, Any] = dict(watched(layer))
        self.watched: set[str] = set()  # those whose arrival we would see

    @property
    def has_begun(self) -> bool:
        return any(self.arrived.values())

    def watch(self, undo: ExitStack) -> None:
        for name, parameter in self.parameters.items():
            # Model code compares a loader with the default one, so that stays as it is.
            loader = getattr(parameter, "weight_loader", default_weight_loader)
            if loader is not default_weight_loader:
                parameter.weight_loader = watcher = self._watcher(name, loader)
                undo.callback(_unwatch, parameter, watcher)
                self.watched.add(name)
        if self.method:
            self.method.load = self
            self.method.begin(self.layer)

    def absent(self, parameter: str) -> list[Part]:
        """The parts of a parameter that have not arrived, optional ones too."""
        seen = self.arrived[parameter]
        every = parts.experts_parts(self.layer, parameter) or list(self._rows) or [WHOLE]
        if seen and (WHOLE in seen or seen.isdisjoint(every)):  # or a subclass's own names
            return []
        return [part for part in every if part not in seen]

    def lacking(self, parameters: Iterable[str]) -> Iterator[str]:
        for parameter in parameters:
            for part in self.absent(parameter):
                if part not in self.optional_parts:
                    yield parts.tensor_name(self.layer, self.name, parameter, part)
        yield from self.method.lacking(self) if self.method else ()

    def finish(self) -> None:
        self.is_finished = True
        self.scratch.clear()
        if self.method and self.method.load is self:
            self.method.load = None
        if not self.owner.is_open:  # or a deleted model's memory would wait for the collector
            self.owner.layers.remove(self)

    def _watcher(self, name: str, loader: Any) -> Any:
        @wraps(loader)
        def load(param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if loaded_weight.is_meta:  # vLLM plans a transfer
                return loader(param, loaded_weight, *args, **kwargs)
            filled = parts.parts_in_call(self.layer, loaded_weight, args, kwargs)
            if (self.method or name in (WEIGHT, PACKED)) and loaded_weight.ndim == 2:
                self._check_size(name, loaded_weight.shape, filled)
            self.arrived[name].update(filled)
            if self.method is None or self.is_finished:
                return loader(param, loaded_weight, *args, **kwargs)
            about = f"{self.name}.{name}, of shape {list(loaded_weight.shape)}, does not fit"
            with reported(AssertionError, RuntimeError, ValueError, about=about):
                device = loaded_weight.device if param.is_meta else param.device
                return loader(param, self.method.fit(name, loaded_weight, device), *args, **kwargs)

        return load

    def _check_size(self, name: str, shape: Sequence[int], filled: Sequence[Part]) -> None:
        """vLLM would take the first rows and columns of a weight that has too many."""
        if all(part in self._rows for part in filled):
            rows, columns = sum(self._rows[part] for part in filled), self.layer.input_size
            if shape[0] > rows or shape[1] > columns:
                raise AsymMoEError(
                    f"{parts.tensor_name(self.layer, self.name, name, filled[0])} has shape "
                    f"{list(shape)}, and the model's config makes the weight [{rows}, {columns}]. "
                    + REDOWNLOAD
                )


class Load:
    def __init__(self, model: torch.nn.Module, source: Source, is_draft: bool) -> None:
        self.source = source
        self.names: list[str] = []  # of the tensors that the model was given
        self.reported: set[str] = set()  # the parameters that the model says it has loaded
        self.waiting: dict[str, dict[str, torch.Tensor]] = {}  # a dense module's, for the rest
        self.waiting_for: dict[str, str] = {}  # the suffix of one that each still lacks
        self.copied: set[int] = set()  # the ids of parameters that the stream filled itself
        self.is_open, self.has_failed = True, False
        self.is_layerwise = False  # vLLM repacks each layer as soon as it is whole
        self.may_be_partial = False  # layers that get nothing keep their weights
        self._undo, self.layers = ExitStack(), list(self._layers_of(model, is_draft))
        for layer in self.layers:
            layer.watch(self._undo)

    @contextmanager
    def dropped_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.drop()
            raise

    @contextmanager
    def loadable(self) -> Iterator[None]:
        with ExitStack() as stack:
            for each in self.layers:
                if each.method and not each.is_finished:
                    stack.enter_context(each.method.loadable(each.layer))
            yield

    def drop(self) -> None:
        self._undo.close()
        for layer in self.layers:
            layer.finish()
        self.layers, self.names, self.waiting = [], [], {}
        self.is_open, self.has_failed = False, True

    def before_repacking(self, layer: LayerLoad) -> None:
        if self.is_open and self.is_layerwise:
            self.refuse(layer.lacking(filter(_is_needed_to_repack, layer.parameters)))
        else:
            self.close()

    def close(self, unloaded: Iterable[str] = ()) -> None:
        """Raises unless all has arrived. `unloaded` names what the caller knows to be missing."""
        if not self.is_open:
            return
        with self.dropped_on_failure():
            waiting = (f"{module}.{self.waiting_for[module]}" for module in self.waiting)
            self.refuse(waiting)
            self.refuse(dict.fromkeys([*self._lacking(), *unloaded]))
        self._undo.close()
        for layer in self.layers:
            if self.is_layerwise and not layer.has_begun:
                layer.finish()  # vLLM will not repack it
        self.layers = [each for each in self.layers if each.method and not each.is_finished]
        self.is_open, self.names = False, []

    def refuse(self, lacking: Iterable[str]) -> None:
        optional = self.source.settings.optional_weights
        names = [name for name in lacking if not any(fnmatchcase(name, p) for p in optional)]
        if not names:
            return
        what = names[0] + f" and {len(names) - 1} more" * (len(names) > 1)
        wanted = self._identity(names[0])
        if given := next((name for name in self.names if self._identity(name) == wanted), None):
            raise AsymMoEError(
                f"nothing was loaded into {what}: vLLM's loader for this model passes over the "
                f"checkpoint's {given}. The files are sound. Try a newer vLLM, and report the model"
            )
        raise AsymMoEError(f"the checkpoint lacks {what}. {REDOWNLOAD}")

    def _lacking(self) -> Iterator[str]:
        """Of our layers, and of any parameter that has arrived in part."""
        for layer in self.layers:
            may_get_nothing = layer.is_optional or self.may_be_partial
            if layer.method and may_get_nothing and not layer.has_begun:
                continue
            begun = (name for name in layer.parameters if layer.arrived[name])
            needed = filter(_is_needed_to_repack, layer.parameters if layer.method else ())
            yield from layer.lacking(dict.fromkeys([*needed, *begun]))

    def _layers_of(self, model: torch.nn.Module, is_draft: bool) -> Iterator[LayerLoad]:
        modules = dict(model.named_modules())
        # Attention that reads another layer's KV cache needs no keys or values of its own.
        sharing = {
            name.rpartition(".")[0]
            for name, module in modules.items()
            if vars(module).get("kv_sharing_target_layer_name")
        }
        for name, module in modules.items():
            parent, _, leaf = name.rpartition(".")
            own_name = name or getattr(claim_of(module), "prefix", "")
            layer = LayerLoad(self, own_name, module, modules.get(parent))
            layer.optional_parts = ("k", "v") if parent in sharing else ()
            from_target = is_draft and isinstance(module, VocabParallelEmbedding)
            layer.is_optional = from_target or bool(
                parent in sharing and _KV_MODULE.fullmatch(leaf)
            )
            if layer.parameters or layer.method:
                yield layer

    def _identity(self, name: str) -> Hashable:
        """What the files' and vLLM's names for one tensor have in common."""
        owner, leaf, suffix = f"..{name}".split(".")[-3:]
        suffix = self.source.quant_config.format.renamed(suffix, PACK_QUANTIZED)
        if not suffix.startswith((WEIGHT, BIAS)):  # its own name tells it apart
            return self.source.towers.place_of(name), suffix
        expert = owner if owner.isdigit() or "shared" in owner else None
        return self.source.towers.place_of(name), suffix, PROJECTIONS.get(leaf, leaf), expert


def _is_needed_to_repack(parameter: str) -> bool:
    return parameter.startswith(WEIGHT)


def _unwatch(parameter: Any, watcher: Any) -> None:
    if parameter.weight_loader is watcher:
        parameter.weight_loader = watcher.__wrapped__
