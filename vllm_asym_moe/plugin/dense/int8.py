"""A 16-bit dense layer that is rounded to int8 as it loads.

The layer holds only the packed tensors, from the start. vLLM's loaders want a `weight`, so it has
a stand-in without memory while it is built and while it is loaded, and none when it runs. Each call
of a loader fills scratch memory, and the rows that it wrote are rounded at once. So nothing waits
for another part, and the order of the tensors does not matter.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import MethodType
from typing import Any

import torch
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)

from vllm_asym_moe.core.layout import PANEL_ROWS, PackedMatrix
from vllm_asym_moe.core.log import logger
from vllm_asym_moe.core.rounding import int8_layout, pack_rounded
from vllm_asym_moe.core.selfcheck import KernelCheckError
from vllm_asym_moe.formats.base import REDOWNLOAD, WEIGHT
from vllm_asym_moe.plugin.claims import claim_of
from vllm_asym_moe.plugin.dense import int8_compat
from vllm_asym_moe.plugin.dense.method import OnOurKernel
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.load import LayerLoad, StagedMethod, not_streamed
from vllm_asym_moe.plugin.parts import SUFFIXES, loaded_parameters
from vllm_asym_moe.plugin.source import Source

_UNWRITTEN = 0x7FA5  # a float's top 16 bits: a NaN in each type, and none that arithmetic yields
_CHUNK = 2**26  # weights that are rounded at once
_REMEDY = 'Serve without "dense": "int8"'


@register_weight_loader_v2_supported_method
class Int8LinearMethod(StagedMethod, OnOurKernel, LinearMethodBase):
    """No `UnquantizedLinearMethod`, since models take that for leave to read `weight`."""

    _loader: Any = None  # vLLM's or the model's, once we have taken its place

    def __init__(self, source: Source, prefix: str) -> None:
        self.source, self.prefix = source, prefix

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        shape = sum(output_partition_sizes), input_size_per_partition
        layout = int8_layout(*shape)
        assert layout is not None
        self.set_layout(layer, layout, shape[1], output_partition_sizes, params_dtype)
        is_linear = isinstance(layer, LinearBase)
        plain = UnquantizedLinearMethod() if is_linear else UnquantizedEmbeddingMethod()
        plain.create_weights(layer, 1, [1], input_size, output_size, params_dtype, **attributes)
        # No parameter yet, or an offloader would give it memory. torch refuses a copy into it.
        self._stand_in = vars(layer)[WEIGHT] = layer._parameters.pop(WEIGHT)
        self._stand_in.data = self._stand_in.data.expand(shape)
        self._device = self._stand_in.device
        self._allocate(layer)

    def parameters_to_watch(self, layer: Any) -> Iterable[tuple[str, torch.Tensor]]:
        self._take_loader(layer)
        others = (each for each in loaded_parameters(layer) if not each[0].startswith(WEIGHT))
        # A layerwise update has brought a `weight` of its own.
        return [(WEIGHT, getattr(layer, WEIGHT, self._stand_in)), *others]

    @contextmanager
    def loadable(self, layer: Any) -> Iterator[None]:
        """The model's loader finds the parameters of an unquantized layer, and no others."""
        if WEIGHT in layer._parameters:  # a layerwise update has seen to that
            yield
            return
        self._stand_in.data[0, 0].fill_(torch.nan)  # for whoever reads it
        packed = {SUFFIXES[field]: layer._parameters.pop(SUFFIXES[field]) for field in self.fields}
        vars(layer).update(packed)
        layer.weight = self._stand_in
        try:
            yield
        finally:
            del layer.weight
            for name, parameter in packed.items():
                setattr(layer, name, parameter)

    def repack(self, layer: Any, load: LayerLoad | None) -> None:
        self._take_loader(layer)
        layer._parameters.pop(WEIGHT, None)
        self._allocate(layer)
        if load is None:  # --load-format dummy
            dummy = self._stand_in.data.new_empty(self._stand_in.shape).uniform_(-1e-3, 1e-3)
            written = self._store(layer, dummy)
        else:
            written = load.scratch.get(WEIGHT, self._no_rows())
            if load.arrived[WEIGHT] and not written.any():
                raise AsymMoEError(f"vLLM's model puts {self.prefix} elsewhere. {_REMEDY}")
        matrix = self.matrix(layer)
        if not written.all():  # rows that the model does without, which a sleep may have spoilt
            for field in self.fields:
                held = matrix.panels(field)
                held.masked_fill_(~written.to(held.device), 0)
        with reported(KernelCheckError, about=f"{_REMEDY}, since no kernel takes {self.prefix}"):
            self.check(matrix)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self.multiply(layer, x, bias)

    def _take_loader(self, layer: Any) -> None:
        """Once the model is built, since it may give `weight` a loader of its own."""
        if self._loader is not None:
            return
        is_intact = vars(layer).pop(WEIGHT, None) is self._stand_in
        if not is_intact or self._stand_in.stride() != (0, 0):
            raise AsymMoEError(f"vLLM's model replaces the weight of {self.prefix}. {_REMEDY}")
        if isinstance(layer, LinearBase):  # vLLM tells only its parameters of `disable_tp`
            self._stand_in.tp_rank, self._stand_in.tp_size = layer.tp_rank, layer.tp_size
        self._loader = self._stand_in.weight_loader
        # Bound to the layer, because vLLM's record for reloads knows how to let go of only those.
        self._stand_in.weight_loader = MethodType(_load_weight, layer)
        int8_compat.reload_only(layer, WEIGHT, self._stand_in)

    def receive(self, layer: Any, param: Any, *args: Any, **kwargs: Any) -> Any:
        if param.is_meta:  # a layerwise update counts what would be copied
            return self._loader(param, *args, **kwargs)
        if self.load is None:
            raise not_streamed(self.prefix)
        if int8_compat.patches_sparsely():
            raise AsymMoEError(f"a sparse update needs the 16 bits of {self.prefix}. {_REMEDY}")
        held = param.data
        param.data = held if held.is_contiguous() else held.new_empty(held.shape)
        try:
            param.data.view(torch.int16).fill_(_UNWRITTEN)
            result = self._loader(param, *args, **kwargs)
            self._allocate(layer)
            written = self._store(layer, param.data)
        finally:
            param.data = held
        self.load.scratch[WEIGHT] = written | self.load.scratch.get(WEIGHT, False)
        return result

    def _store(self, layer: Any, weight: torch.Tensor) -> torch.Tensor:
        """Round the rows that were written into their places. Returns which those are."""
        written, matrix = self._no_rows(), self.matrix(layer)
        rows = written.view(-1)[: len(weight)]
        rows.copy_(weight.view(torch.int16)[:, weight.itemsize // 2 - 1] != _UNWRITTEN)
        panels = written.flatten(1).any(1).nonzero().flatten().tolist()
        step = max(_CHUNK // (PANEL_ROWS * weight.shape[1]), 1)
        for first in range(panels[0], panels[-1] + 1, step) if panels else ():
            span = slice(first, min(first + step, panels[-1] + 1))
            own = slice(span.start * PANEL_ROWS, span.stop * PANEL_ROWS)
            is_whole = bool(rows[own].all())
            if not is_whole:
                weight[own].masked_fill_(~rows[own, None].to(weight.device), 0)
            rounded = self._rounded(weight[own])
            for field in self.fields:
                held, new = matrix.panels(field)[0, span], rounded.panels(field)[0]
                if not is_whole:
                    new = new.where(written[span].to(new.device), held.to(new.device))
                held.copy_(new)
        return written

    def _rounded(self, weight: torch.Tensor) -> PackedMatrix:
        try:
            return pack_rounded(weight, replace(self.layout, rows=len(weight)))
        except ValueError as error:
            if weight.isfinite().all():
                raise
            raise AsymMoEError(
                f"{self.prefix}.{WEIGHT} holds values that are not finite numbers in "
                f"{str(self.dtype).removeprefix('torch.')}. {REDOWNLOAD}"
            ) from error

    def _no_rows(self) -> torch.Tensor:
        """A mask in the shape of the panels."""
        return torch.zeros(self.layout.panels, 1, PANEL_ROWS, dtype=torch.bool, device="cpu")

    def _allocate(self, layer: Any) -> None:
        """Again in a layerwise update, which takes them away and then copies the new ones over."""
        if not hasattr(layer, SUFFIXES["codes"]):
            matrix = PackedMatrix.empty(self.layout, 1, self.dtype, self._device)
            for field, tensor in matrix.tensors():
                setattr(layer, SUFFIXES[field], torch.nn.Parameter(tensor.zero_(), False))


def _load_weight(
    layer: Any, param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    return layer.asym_moe_claim.method.receive(layer, param, loaded_weight, *args, **kwargs)


def _method_of(layer: Any) -> Int8LinearMethod | None:
    method = getattr(claim_of(layer), "method", None)
    return method if isinstance(method, Int8LinearMethod) else None


def settle(model: torch.nn.Module) -> None:
    """Once the model is built."""
    for module in model.modules():
        if any(map(_method_of, [module, *module.children()])):
            int8_compat.leave_fast_paths(module)
    _announce(model)


def _announce(model: torch.nn.Module) -> None:
    rounded, before, after = 0, 0, 0
    kept: Counter[str] = Counter()
    for layer in model.modules():
        if method := _method_of(layer):
            rounded += 1
            before += method.layout.rows * method.layout.columns * method.dtype.itemsize
            after += method.layout.nbytes(method.dtype)
        elif isinstance(layer, LinearBase | ParallelLMHead):
            claim = claim_of(layer)
            reason = getattr(claim, "keep_reason", None) if claim else "never quantized by vLLM"
            if reason:
                kept[reason] += 1
    sizes = (f"{count / 2**20:,.1f} MiB" for count in (after, before, before - after))
    line = "asym_moe rounds {} dense layers to int8: {} in place of {}, which saves {} on this rank"
    line = line.format(rounded, *sizes) if rounded else "asym_moe rounds no dense layer to int8"
    if kept:
        line += "; left as they are: " + ", ".join(f"{n} {why}" for why, n in kept.most_common())
    (logger.info if rounded else logger.warning)("%s", line)
