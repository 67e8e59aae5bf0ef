"""Dense layers keep vLLM's scheme and kernels. We add the checks that its loader lacks."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsWNA16,
)

from vllm_asym_moe.core.selfcheck import KernelCheckError
from vllm_asym_moe.formats.base import REDOWNLOAD, WeightScheme, WeightSpec
from vllm_asym_moe.formats.compressed_tensors.tensors import (
    PACKED,
    SCALE,
    ZERO_POINT,
    packed_zero_points,
)
from vllm_asym_moe.plugin import compat, support
from vllm_asym_moe.plugin.arrivals import Arrivals, part_name
from vllm_asym_moe.plugin.dense.kernel import AsymLinearKernel
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.summary import Summary
from vllm_asym_moe.plugin.validation import check_loaded


class CheckedWNA16(CompressedTensorsWNA16):
    optional_parts: tuple[str, ...] = ()  # of a fused layer

    def __init__(self, original: Any, scheme: WeightScheme, summary: Summary) -> None:
        self.__dict__.update(vars(original))  # the constructor's arguments differ by release
        self._scheme, self._summary = scheme, summary

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        about = f"no kernel serves {self.layer_name}"
        if reason := support.dense_refusal(
            self._scheme.group_size, sizes["input_size_per_partition"]
        ):
            raise AsymMoEError(f"{about}: {reason}")
        with reported(ValueError, AssertionError, about=about):
            super().create_weights(layer, **sizes)
            if compat.misreads_zero_points(self.kernel):
                self.kernel: Any = AsymLinearKernel(self.kernel.config, PACKED, SCALE, ZERO_POINT)
        self._spec = WeightSpec(self._scheme, sizes["output_size"], sizes["input_size"])
        self._arrivals = Arrivals(layer)
        for suffix in self._spec.required:
            parameter = getattr(layer, suffix)
            parameter.data.zero_()  # for rows that no tensor fills
            parameter.weight_loader = _checking(
                parameter.weight_loader, self.layer_name, suffix, self._spec, sizes["params_dtype"]
            )
            self._arrivals.watch(suffix, parameter)

    def check_loaders(self, layer: Any) -> None:
        """Some models give `weight` and `weight_scale` a loader that shards in its own way."""
        watched = {hasattr(getattr(layer, s).weight_loader, "watched") for s in self._spec.required}
        if len(watched) > 1:
            raise AsymMoEError(
                f"vLLM's model would shard the scales of {self.layer_name} differently from its "
                "codes. Use a smaller tensor-parallel size"
            )

    def process_weights_after_loading(self, layer: Any) -> None:
        # Nothing arrives for dummy weights, or for a layer that a reload leaves as it is.
        for suffix in self._spec.required if any(self._arrivals.seen.values()) else ():
            for part in self._arrivals.lacking(layer, suffix, self.optional_parts):
                name = part_name(layer, self.layer_name, part)
                raise AsymMoEError(f"the checkpoint lacks {name}.{suffix}. {REDOWNLOAD}")
        self._arrivals.seen.clear()
        device = layer.weight_packed.device  # some kernels delete this parameter
        with reported(ValueError, KernelCheckError, about=self.layer_name):
            super().process_weights_after_loading(layer)
        if not self._summary.layouts:
            self._summary.announce(device, plan=None)


def _checking(
    loader: Callable[..., Any], layer_name: str, suffix: str, spec: WeightSpec, dtype: torch.dtype
) -> Callable[..., Any]:
    """vLLM's loader casts any dtype, and takes the first rows and columns of too large a tensor."""
    name, bits = f"{layer_name}.{suffix}", spec.scheme.bits

    @wraps(loader)
    def load(param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # A fused layer arrives in parts, so vLLM is left to notice too few rows.
        height = len(loaded_weight) if loaded_weight.ndim else 0
        in_words = suffix == ZERO_POINT and loaded_weight.dtype != torch.int8
        rows = height * 32 // bits if in_words else min(height, spec.rows)
        check_loaded(name, suffix, loaded_weight, replace(spec, rows=rows), dtype)
        if loaded_weight.is_meta:  # or vLLM's plan of a reload would copy it without us
            loaded_weight = loaded_weight.new_empty(loaded_weight.shape)
        about = f"{name}, of shape {list(loaded_weight.shape)}, does not fit its layer"
        with reported(AssertionError, RuntimeError, ValueError, about=about):
            if suffix == ZERO_POINT:
                loaded_weight = packed_zero_points(loaded_weight, bits)
            return loader(param, loaded_weight, *args, **kwargs)

    return load
