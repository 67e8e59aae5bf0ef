"""Our kernel for dense layers, behind vLLM's interface for mixed-precision ones."""

from functools import cache
from typing import Any, NamedTuple

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.kernels.linear import MPLinearKernel, register_linear_kernel
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import PlatformEnum

from vllm_asym_moe.core.layout import MatrixLayout, PackedMatrix
from vllm_asym_moe.core.linear import linear
from vllm_asym_moe.core.packing import pack_linear
from vllm_asym_moe.core.selfcheck import check_linear
from vllm_asym_moe.core.tiling.plan import Plan
from vllm_asym_moe.core.weight import QuantizedWeight
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.moe.staging import SUFFIXES
from vllm_asym_moe.plugin.support import group_refusal

# What the check at load chose. An op's arguments are only tensors and numbers.
_plans: dict[tuple[MatrixLayout, torch.dtype], Plan | None] = {}


@cache
def register_kernel(config_class: type) -> None:
    """Append our kernel to vLLM's, which are tried first, for models of this config."""
    AsymLinearKernel.config_class = config_class
    for platform in (PlatformEnum.ROCM, PlatformEnum.CUDA, PlatformEnum.CPU):
        register_linear_kernel(AsymLinearKernel, platform, "mp")


@torch.library.custom_op("asym_moe::linear", mutates_args=())
def linear_op(
    x: torch.Tensor,
    codes: torch.Tensor,
    scale: torch.Tensor,
    zero: torch.Tensor,
    exponent: torch.Tensor,
    rows: int,
    bits: int,
    group_size: int,
) -> torch.Tensor:
    """Opaque to torch.compile, so that the choice of kernel by token count stays at run time."""
    layout = MatrixLayout(rows, x.shape[1], bits, group_size)
    matrix = PackedMatrix(layout, codes, scale, zero, exponent)
    return linear(x, matrix, plan=_plans.get((layout, x.dtype)))


@linear_op.register_fake
def _(
    x: torch.Tensor, codes: Any, scale: Any, zero: Any, exponent: Any, rows: int, *_: int
) -> torch.Tensor:
    return x.new_empty(x.shape[0], rows)


class Loaded(NamedTuple):
    words: torch.Tensor
    scale: torch.Tensor
    zero: torch.Tensor | None


class AsymLinearKernel(MPLinearKernel):
    config_class: type

    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @classmethod
    def can_implement(cls, c: Any) -> tuple[bool, str | None]:
        serving = getattr(get_current_vllm_config_or_none(), "quant_config", None)
        if serving is not None and not isinstance(serving, cls.config_class):
            return False, "it serves only with --quantization asym_moe"
        if getattr(c, "has_g_idx", False):
            return False, "it takes columns that are sorted by group"
        weight_type = c.weight_type
        middle = 0 if c.zero_points else 2 ** (weight_type.size_bits - 1)
        if not weight_type.is_integer() or weight_type.is_signed() or weight_type.bias != middle:
            return False, f"the weight type {weight_type} is not supported"
        if c.act_type not in (torch.float16, torch.bfloat16, torch.float32):
            return False, f"activations of type {c.act_type} are not supported"
        reason = group_refusal(None if c.group_size == -1 else c.group_size)
        return reason is None, reason

    def loaded(self, layer: Any) -> Loaded:
        zero = layer.weight_zero_point.data if self.config.zero_points else None
        return Loaded(layer.weight_packed.data, layer.weight_scale.data, zero)

    def process_weights_after_loading(self, layer: Any) -> None:
        """If it raises, the layer is as it was loaded, and another kernel can take it."""
        c, (words, scale, zero) = self.config, self.loaded(layer)
        weight = QuantizedWeight(
            packed=words[None],
            scale=scale[None],
            zero_point=None if zero is None else zero[None],
            bits=c.weight_type.size_bits,
            group_size=None if c.group_size == -1 else c.group_size,
            in_features=c.partition_weight_shape[0],
        )
        matrix = pack_linear(weight)
        self.layout = matrix.layout
        _plans[self.layout, c.act_type] = check_linear(matrix, dtype=c.act_type)
        for field, tensor in matrix.tensors():
            replace_parameter(layer, SUFFIXES[field], tensor)
            compat.offload_again(getattr(layer, SUFFIXES[field]))

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        out = torch.ops.asym_moe.linear(
            x.reshape(-1, x.shape[-1]),
            layer.weight_packed,
            layer.weight_scale,
            layer.weight_zero_point,
            layer.weight_exponent,
            self.layout.rows,
            self.layout.bits,
            self.layout.group_size,
        ).reshape(*x.shape[:-1], self.layout.rows)
        return out if bias is None else out + bias
