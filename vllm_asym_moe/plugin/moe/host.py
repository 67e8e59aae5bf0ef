"""A layer whose experts lie in pinned host memory. Its parameters are the GPU's views of that.

A kernel stores to such a view very slowly. So the host writes what is staged, and a layer is
repacked on the GPU and comes back in one copy for each tensor. No address ever changes.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

from vllm_asym_moe.core.cache import CachedExperts, ExpertCache
from vllm_asym_moe.core.pinned import pinned_empty
from vllm_asym_moe.plugin.offload_compat import device_view


class HostExperts:
    """The layer holds it, and its method does not: that outlives a deleted model for a while."""

    def __init__(self, like: Mapping[str, torch.Tensor], device: torch.device) -> None:
        """`like` has the parameters' names and forms. Raises MemoryError."""
        self.device = device
        self.cached: CachedExperts | None = None  # else the kernels read the views
        self._tensors: dict[str, torch.Tensor] = {}
        self.views: dict[str, torch.Tensor] = {}
        for name, tensor in like.items():
            self._pin(name, tensor)

    def behind(self, parameter: torch.Tensor) -> torch.Tensor:
        """The host's own tensor, if the parameter is a view of one."""
        for name, view in self.views.items():
            if view.data_ptr() == parameter.data_ptr():
                return self._tensors[name].view(parameter.dtype)
        return parameter

    @contextmanager
    def on_device(self, layer: Any) -> Iterator[None]:
        """A layerwise update has brought parameters that are there already. vLLM then copies each
        onto the one that it replaced, which torch skips, as they have become the same memory."""
        for name in self._tensors.keys() & layer._parameters.keys():
            parameter = getattr(layer, name)
            if (staged := self.behind(parameter)) is not parameter:
                parameter.data = staged.to(self.device, copy=True)
        yield
        for name in list(self._tensors):
            parameter = getattr(layer, name)
            if parameter.nbytes != self._tensors[name].nbytes:  # no header foretold these scales
                del self._tensors[name], self.views[name]
                with suppress(MemoryError):  # they then stay on the GPU
                    self._pin(name, parameter)
            if name in self._tensors:
                self._tensors[name].view(parameter.dtype).copy_(parameter.data)
                parameter.data = self.views[name].view(parameter.dtype)
        self.forget()

    def forget(self) -> None:
        if self.cached:
            self.cached.cache.clear()

    def join(self, layer: Any, cached: CachedExperts) -> None:
        self.cached = cached
        for name in self.views:
            parameter = getattr(layer, name)
            parameter.__class__, parameter.cache = _CachedParameter, cached.cache
        if cached.index == 0:
            # Sleep keeps a model's buffers. Garbage in these would send a kernel anywhere.
            for field, tensor in cached.cache.directory._asdict().items():
                layer.register_buffer(f"cache_{field}", tensor, persistent=False)

    def _pin(self, name: str, like: torch.Tensor) -> None:
        tensor = pinned_empty(like.shape, like.dtype)
        if self.device.type == "cuda" and not tensor.is_pinned():  # vLLM's view would be of a copy
            raise MemoryError("torch does not take the memory for pinned")
        self._tensors[name] = tensor
        self.views[name] = tensor if self.device.type == "cpu" else device_view(tensor)


class _CachedParameter(torch.nn.Parameter):
    cache: ExpertCache

    def copy_(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """All that vLLM calls for a reload with `is_checkpoint_format=False`."""
        self.cache.clear()
        return super().copy_(*args, **kwargs)


def host_of(layer: Any) -> HostExperts | None:
    return vars(layer).get("asym_moe_host")


def caches_in(model: torch.nn.Module) -> list[ExpertCache]:
    hosts = filter(None, map(host_of, model.modules()))
    return list(dict.fromkeys(host.cached.cache for host in hosts if host.cached))
