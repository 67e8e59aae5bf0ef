"""Dense layers keep vLLM's scheme and kernels. We add the checks that its loader lacks."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsWNA16,
)

from vllm_asym_moe.checkpoint.config import WeightFormat
from vllm_asym_moe.checkpoint.stock import dense_width_obstacle
from vllm_asym_moe.checkpoint.tensor_rules import PACKED, SCALE, ZERO_POINT, WeightRules
from vllm_asym_moe.core.bitpack import as_unsigned, pack_codes
from vllm_asym_moe.core.selfcheck import KernelCheckError
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.arrivals import Arrivals, part_name
from vllm_asym_moe.plugin.dense.kernel import AsymLinearKernel, register_kernel
from vllm_asym_moe.plugin.errors import REDOWNLOAD, AsymMoEError, reported
from vllm_asym_moe.plugin.summary import Summary
from vllm_asym_moe.plugin.validation import check_tensor


def checked(scheme: Any, summary: Summary) -> Any:
    """`scheme` with checks on its tensors, if it is the one for pack-quantized weights."""
    if type(scheme) is not CompressedTensorsWNA16:
        return scheme
    register_kernel()
    return CheckedWNA16(scheme, summary)


class CheckedWNA16(CompressedTensorsWNA16):
    def __init__(self, stock: Any, summary: Summary) -> None:
        self.__dict__.update(vars(stock))  # the constructor's arguments change between releases
        self.summary = summary
        group_size = self.group_size if self.group_size > 0 else None
        self._format = WeightFormat(self.num_bits, group_size, bool(self.symmetric))

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        with reported(ValueError, AssertionError, about=f"no kernel serves {self.layer_name}"):
            super().create_weights(layer, **sizes)
            if compat.misreads_zero_points(self.kernel):
                self.kernel: Any = AsymLinearKernel(self.kernel.config, PACKED, SCALE, ZERO_POINT)
        self._rules = WeightRules(self._format, sizes["output_size"], sizes["input_size"])
        for suffix in self._rules.required:
            parameter = getattr(layer, suffix)
            parameter.weight_loader = _checking(
                parameter.weight_loader, self.layer_name, suffix, self._rules, sizes["params_dtype"]
            )
        self._arrivals = Arrivals(layer)
        for suffix in self._rules.required:
            getattr(layer, suffix).data.zero_()  # for rows of padding
            self._arrivals.watch(suffix, getattr(layer, suffix))
        self._dummy = get_current_vllm_config().load_config.load_format == "dummy"

    def process_weights_after_loading(self, layer: Any) -> None:
        if any(self._arrivals.seen.values()) or not self._dummy:
            self._check_complete(layer)
        self._arrivals.seen.clear()
        device = layer.weight_packed.device  # some kernels delete this parameter
        with reported(ValueError, KernelCheckError, about=self.layer_name):
            super().process_weights_after_loading(layer)
        if not self.summary.layouts:
            self.summary.announce(device, plan=None)

    def _check_complete(self, layer: Any) -> None:
        for suffix in self._rules.required:
            for part in self._arrivals.lacking(layer, suffix):
                name = part_name(layer, self.layer_name, part)
                raise AsymMoEError(f"the checkpoint lacks {name}.{suffix}. {REDOWNLOAD}")


def _check_codes(name: str, packed: torch.Tensor, rules: WeightRules) -> None:
    rows, words = packed.shape
    if rows > rules.out_features:
        raise AsymMoEError(
            f"{name} {rules.problem(PACKED, packed.dtype, packed.shape)}. {REDOWNLOAD}"
        )
    if obstacle := dense_width_obstacle(rules.format, rules.in_features, words, compat.release()):
        raise AsymMoEError(f"{name}: {obstacle}")


def _checking(
    stock: Callable[..., Any], layer_name: str, suffix: str, rules: WeightRules, dtype: torch.dtype
) -> Callable[..., Any]:
    """vLLM's loader casts any dtype, and takes the first columns of a tensor that has too many."""
    name, bits = f"{layer_name}.{suffix}", rules.format.bits

    @wraps(stock)
    def load(param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # A fused layer arrives in parts, so vLLM is left to notice too few rows.
        rows = len(loaded_weight) if loaded_weight.ndim else 0
        in_words = suffix == ZERO_POINT and loaded_weight.dtype != torch.int8
        part = WeightRules(rules.format, rows * 32 // bits if in_words else rows, rules.in_features)
        check_tensor(name, suffix, loaded_weight, part, dtype)
        if suffix == PACKED:
            _check_codes(name, loaded_weight, rules)
        about = f"{name}, of shape {list(loaded_weight.shape)}, does not fit its layer"
        with reported(AssertionError, RuntimeError, ValueError, about=about):
            if suffix == ZERO_POINT and not in_words:
                loaded_weight = pack_codes(as_unsigned(loaded_weight, bits).mT, bits).mT
            return stock(param, loaded_weight, *args, **kwargs)

    return load
