"""No model starts with a parameter that nothing was loaded into."""

import re
from collections.abc import Collection, Iterator

import torch

from vllm_asym_moe.plugin.load import Load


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


def _first_bytes(parameter: torch.Tensor) -> torch.Tensor:
    rows = parameter.data[(0,) * max(parameter.ndim - 1, 0)].reshape(-1)[:64]
    return rows.contiguous().view(torch.uint8).clone()
