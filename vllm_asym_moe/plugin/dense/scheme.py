"""Dense layers keep vLLM's scheme. We add our kernel, and the checks that its loader lacks."""

from dataclasses import replace
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsWNA16,
)

from vllm_asym_moe.core.selfcheck import KernelCheckError
from vllm_asym_moe.core.window import Window
from vllm_asym_moe.formats.base import REDOWNLOAD, WeightSpec
from vllm_asym_moe.formats.compressed_tensors.tensors import (
    PACK_QUANTIZED,
    PACKED,
    SCALE,
    ZERO_POINT,
)
from vllm_asym_moe.plugin import compat, support
from vllm_asym_moe.plugin.arrivals import Arrivals, part_name
from vllm_asym_moe.plugin.claims import DenseClaim
from vllm_asym_moe.plugin.dense.choice import prefers_ours
from vllm_asym_moe.plugin.dense.kernel import AsymLinearKernel
from vllm_asym_moe.plugin.dense.loader import DenseLoader
from vllm_asym_moe.plugin.dense.order import InputOrder
from vllm_asym_moe.plugin.dense.window import KernelConfig, WindowKernel
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.summary import Summary


class CheckedWNA16(CompressedTensorsWNA16):
    optional_parts: tuple[str, ...] = ()  # of a fused layer
    kernel: Any
    _order: InputOrder | None = None
    _spare: Any = None  # vLLM's kernel, until ours has taken the first weights in its place

    def __init__(self, original: Any, claim: DenseClaim, summary: Summary) -> None:
        self.__dict__.update(vars(original))  # the constructor's arguments differ by release
        assert claim.scheme is not None
        assert claim.built is not None
        self._stored, self._built = claim.scheme, claim.built
        self._ranks, self._summary = claim.ranks, summary

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        about, built = f"no kernel serves {self.layer_name}", self._built
        columns, share = sizes["input_size"], sizes["input_size_per_partition"]
        if reason := support.dense_refusal(built, share):
            raise AsymMoEError(f"{about}: {reason}")
        rows = getattr(layer, "org_vocab_size", sizes["output_size"])  # a head's is padded
        parts, rank = sizes["output_partition_sizes"], layer.tp_rank if self._ranks > 1 else 0
        self._window = support.dense_window(built, columns, self._ranks, [rows, *parts])
        with reported(ValueError, AssertionError, about=about):
            if self._window:
                self._create_window(layer, self._window, rank, sizes)
            else:
                super().create_weights(layer, **sizes)
                self._choose_kernel()
        if envs.VLLM_BATCH_INVARIANT and isinstance(self.kernel, AsymLinearKernel):
            self._summary.warn_once(
                f"VLLM_BATCH_INVARIANT does not hold for dense layers such as {self.layer_name}: "
                "only asym_moe's kernel serves them, and its sums depend on the batch size",
                key="batch invariance",
            )
        self._additional_config = get_current_vllm_config().additional_config
        arriving = replace(built, bits=self._stored.bits, reordered=False)
        self._spec, self._arrivals = WeightSpec(arriving, rows, columns), Arrivals(layer)
        loader = DenseLoader(
            self.layer_name,
            self._spec,
            may_be_padded=self._stored.format == PACK_QUANTIZED,
            bits=built.bits,
            dtype=sizes["params_dtype"],
            window=self._window,
            rank=rank,
        )
        for suffix in self._spec.required:
            parameter = getattr(layer, suffix)
            parameter.data.zero_()  # for rows that no tensor fills
            parameter.weight_loader = loader.wrap(parameter.weight_loader, suffix)
            self._arrivals.watch(suffix, parameter)
        if built.reordered:
            self._order = InputOrder(layer, self.layer_name, len(parts), share, rank)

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
        arrived = any(self._arrivals.seen.values())
        for suffix in self._spec.required if arrived else ():
            for part in self._arrivals.lacking(layer, suffix, self.optional_parts):
                name = part_name(layer, self.layer_name, part)
                raise AsymMoEError(f"the checkpoint lacks {name}.{suffix}. {REDOWNLOAD}")
        if arrived and self.optional_parts:
            self._zero_unfilled_scales(layer)
        if self._order:
            self._order.finish(expected=arrived)
            if arrived and not (self._window and self._window.scattered):
                self._order.sort(layer, self._built.bits)
        self._arrivals.seen.clear()
        device = layer.weight_packed.device  # some kernels delete this parameter
        with reported(ValueError, KernelCheckError, about=self.layer_name):
            self._repack(layer)
        if isinstance(self.kernel, AsymLinearKernel):
            self._key_compile_cache(layer)
        if not self._summary.layouts:
            self._summary.announce(device, plan=None)

    def _zero_unfilled_scales(self, layer: Any) -> None:
        """A reload may come in new memory, whose contents the repack would refuse as scales."""
        unfilled = self._arrivals.lacking(layer, SCALE)
        parts = layer.weight_scale.data.split(layer.output_partition_sizes)
        for part, scales in zip("qkv", parts, strict=False):
            if part in unfilled:
                scales.zero_()

    def _create_window(self, layer: Any, window: Window, rank: int, sizes: dict[str, Any]) -> None:
        # vLLM's scheme would set these, and its LoRA layers read them.
        for name in ("input_size_per_partition", "output_partition_sizes", "params_dtype"):
            setattr(layer, name, sizes[name])
        rows = layer.output_size_per_partition = sum(layer.output_partition_sizes)
        config = KernelConfig(
            (window.width, rows),
            self.quant_type,
            layer.params_dtype,
            window.group_size or -1,
            zero_points=not self._built.symmetric,
        )
        self.kernel = WindowKernel(config, window, rank)
        self.kernel.create_weights(layer, sizes["weight_loader"])

    def _choose_kernel(self) -> None:
        chosen = self.kernel
        if (wrong := compat.misreads_zero_points(chosen)) or prefers_ours(chosen):
            self.kernel = AsymLinearKernel(chosen.config, PACKED, SCALE, ZERO_POINT)
            self._spare = None if wrong else chosen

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
