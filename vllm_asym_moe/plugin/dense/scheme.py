"""Dense layers keep vLLM's scheme. We add our kernel, and the checks that its loader lacks."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsWNA16,
)

from vllm_asym_moe.core.selfcheck import KernelCheckError
from vllm_asym_moe.formats.base import REDOWNLOAD, WeightSpec
from vllm_asym_moe.formats.compressed_tensors.tensors import (
    PACKED,
    SCALE,
    ZERO_POINT,
    packed_zero_points,
)
from vllm_asym_moe.plugin import compat, support
from vllm_asym_moe.plugin.arrivals import Arrivals, part_name
from vllm_asym_moe.plugin.claims import DenseClaim
from vllm_asym_moe.plugin.dense.choice import prefers_ours
from vllm_asym_moe.plugin.dense.kernel import AsymLinearKernel
from vllm_asym_moe.plugin.dense.order import InputOrder
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.summary import Summary
from vllm_asym_moe.plugin.validation import check_loaded


class CheckedWNA16(CompressedTensorsWNA16):
    optional_parts: tuple[str, ...] = ()  # of a fused layer
    kernel: Any
    _order: InputOrder | None = None
    _spare: Any = None  # vLLM's kernel, until ours has taken the first weights in its place

    def __init__(self, original: Any, claim: DenseClaim, summary: Summary) -> None:
        self.__dict__.update(vars(original))  # the constructor's arguments differ by release
        assert claim.scheme is not None
        assert claim.built is not None
        self._stored, self._ranks, self._summary = claim.scheme, claim.ranks, summary
        self._scheme = replace(claim.built, reordered=False)
        self._spread = self._stored.reordered and self._ranks > 1

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        about, inputs = f"no kernel serves {self.layer_name}", sizes["input_size_per_partition"]
        if self._spread:
            columns = support.built_columns(self._stored, sizes["input_size"], self._ranks)
            sizes |= {"input_size": columns, "input_size_per_partition": columns // self._ranks}
        if reason := support.dense_refusal(
            self._scheme.group_size, sizes["input_size_per_partition"]
        ):
            raise AsymMoEError(f"{about}: {reason}")
        with reported(ValueError, AssertionError, about=about):
            super().create_weights(layer, **sizes)
            self._choose_kernel()
        layer.input_size_per_partition = inputs
        self._additional_config = get_current_vllm_config().additional_config
        self._spec = WeightSpec(self._scheme, sizes["output_size"], sizes["input_size"])
        self._arrivals = Arrivals(layer)
        for suffix in self._spec.required:
            parameter = getattr(layer, suffix)
            parameter.data.zero_()  # for rows that no tensor fills
            parameter.weight_loader = _checking(
                parameter.weight_loader, self.layer_name, suffix, self._spec, sizes["params_dtype"]
            )
            self._arrivals.watch(suffix, parameter)
        if self._stored.reordered:
            parts, width = len(sizes["output_partition_sizes"]), sizes["input_size_per_partition"]
            self._order = InputOrder(layer, self.layer_name, parts, width, self._ranks)

    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if self._order:
            x = x.index_select(-1, layer.weight_order[0])
        return super().apply_weights(layer, x, bias)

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
        if self._order:
            self._order.finish(expected=any(self._arrivals.seen.values()))
        self._arrivals.seen.clear()
        device = layer.weight_packed.device  # some kernels delete this parameter
        with reported(ValueError, KernelCheckError, about=self.layer_name):
            self._repack(layer)
        if isinstance(self.kernel, AsymLinearKernel):
            self._key_compile_cache(layer)
        if not self._summary.layouts:
            self._summary.announce(device, plan=None)

    def _choose_kernel(self) -> None:
        chosen = self.kernel
        # Some of vLLM's kernels take their sizes from the layer, which a spread weight outgrows.
        if (wrong := self._spread or compat.misreads_zero_points(chosen)) or prefers_ours(chosen):
            self.kernel = AsymLinearKernel(chosen.config, PACKED, SCALE, ZERO_POINT)
            self._spare = None if wrong else chosen
        if envs.VLLM_BATCH_INVARIANT and isinstance(self.kernel, AsymLinearKernel):
            self._summary.warn_once(
                f"VLLM_BATCH_INVARIANT does not hold for dense layers such as {self.layer_name}: "
                "only asym_moe's kernel serves them, and its sums depend on the batch size",
                key="batch invariance",
            )

    def _repack(self, layer: Any) -> None:
        # A reload cannot change the kernel, since captured graphs hold it.
        spare, self._spare = self._spare, None
        name = type(spare).__name__
        try:
            super().process_weights_after_loading(layer)
        except (ValueError, KernelCheckError) as error:
            if spare is None:
                raise
            self._summary.warn_once(
                f"asym_moe leaves dense layers such as {self.layer_name} to vLLM's {name}: {error}",
                key=type(error).__name__,
            )
            self.kernel = spare
            super().process_weights_after_loading(layer)
        else:
            if spare is not None:  # vLLM may have logged that it uses its own
                self._summary.say_once(f"asym_moe serves dense layers in place of vLLM's {name}")

    def _key_compile_cache(self, layer: Any) -> None:
        """vLLM loads a compiled graph by its config's hash, without guards. One that was traced
        with another kernel, or another layout of ours, must not be given these tensors."""
        if isinstance(config := self._additional_config, dict):
            shapes = sorted(tuple(each.shape) for each in layer.parameters(recurse=False))
            config.setdefault("asym_moe_dense_layers", {})[self.layer_name] = str(shapes)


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
