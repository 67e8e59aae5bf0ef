"""No model starts, or goes on after an update, with a parameter that nothing was loaded into."""

import re
from collections.abc import Collection, Iterator

import torch

from vllm_asym_moe.plugin.load import LayerLoad, Load


class Unloaded:
    """Made before a model's first load, and asked afterwards."""

    def __init__(self, model: torch.nn.Module, load: Load) -> None:
        self._model, self._load = model, load
        self._layers = [layer for layer in load.layers if not layer.is_optional]
        self._before = {
            id(parameter): _first_bytes(parameter)
            for layer in self._layers
            for parameter in layer.parameters.values()
            if not parameter.is_meta  # as it is where vLLM quantizes while loading
        }

    def names(self, loaded: Collection[str] | None) -> Iterator[str]:
        """`loaded` is what the model's `load_weights` returned."""
        named = dict(self._model.named_parameters(remove_duplicate=False))
        filled = self._load.copied | {id(named[name]) for name in loaded or () if name in named}
        for layer in self._layers:  # a tied parameter has two layers
            filled |= {id(each) for name, each in layer.parameters.items() if layer.arrived[name]}
        for layer in self._layers:
            for name, parameter in layer.parameters.items():
                # Nothing tells a norm of ones from one that was never loaded.
                is_unknown = loaded is None and not hasattr(parameter, "weight_loader")
                if not (id(parameter) in filled or is_unknown or self._has_changed(parameter)):
                    filled.add(id(parameter))
                    yield from layer.lacking([name])
        # Most buffers are no checkpoint's. One that is loaded in another layer is.
        kinds = {re.sub(r"\d+", "", name) for name in loaded or ()}
        for name, _ in self._model.named_buffers():
            if re.sub(r"\d+", "", name) in kinds and name not in (loaded or ()):
                yield name

    def _has_changed(self, parameter: torch.Tensor) -> bool:
        """Some models copy a tensor in, and do not report it."""
        before = self._before.get(id(parameter))
        return before is None or not torch.equal(before, _first_bytes(parameter))


class Expected:
    """What an update must bring for each layer that it changes: all that the first load did."""

    def __init__(self, model: torch.nn.Module) -> None:
        # A layerwise update parts a tied parameter in two, and fills only one.
        first: dict[int, str] = {}
        named = model.named_parameters(remove_duplicate=False)
        self._first_name = {name: first.setdefault(id(each), name) for name, each in named}
        self._names: set[str] | None = None  # after dummy weights, it stays unknown
        self._buffers = {name for name, _ in model.named_buffers()}

    def learn(self, load: Load) -> None:
        self._names = self._filled(load)

    def lacking(self, load: Load) -> Iterator[str]:
        filled = self._filled(load)
        # As vLLM alone lets a partial update do with a bias. What it took away cannot be kept.
        may_keep = load.may_be_partial and not load.source.is_asked_for
        for layer in load.layers:
            if layer.is_optional or (load.may_be_partial and not layer.has_begun):
                continue
            for parameter, tensor in layer.parameters.items():
                if may_keep and not tensor.is_meta:
                    continue
                name = self._name(layer, parameter)
                known = parameter in layer.watched if self._names is None else name in self._names
                if known and name not in filled:
                    yield from layer.lacking([parameter])
        if not load.may_be_partial:
            yield from sorted(self._buffers.intersection(self._names or ()) - filled)

    def _filled(self, load: Load) -> set[str]:
        return set(map(self._plain, load.reported)) | {
            self._name(layer, name)
            for layer in load.layers
            for name, parameter in layer.parameters.items()
            if layer.arrived[name] or id(parameter) in load.copied
        }

    def _name(self, layer: LayerLoad, parameter: str) -> str:
        return self._plain(f"{layer.name}.{parameter}".lstrip("."))

    def _plain(self, name: str) -> str:
        name = name.replace(".base_layer.", ".")  # LoRA's wrappers come after the first load
        return self._first_name.get(name, name)


def _first_bytes(parameter: torch.Tensor) -> torch.Tensor:
    rows = parameter.data[(0,) * max(parameter.ndim - 1, 0)].reshape(-1)[:64]
    return rows.contiguous().view(torch.uint8).clone()
