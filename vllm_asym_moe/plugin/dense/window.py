"""Our kernel on a rank's window, for a layer whose share vLLM's own parameters cannot hold."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm.model_executor.parameter import BasevLLMParameter, ChannelQuantScaleParameter
from vllm.model_executor.utils import replace_parameter

from vllm_asym_moe.core.bitpack import pack_codes, unpack_codes
from vllm_asym_moe.core.codes import group_count
from vllm_asym_moe.core.reordering import spread
from vllm_asym_moe.core.weight import GROUP_MULTIPLE
from vllm_asym_moe.core.window import Window
from vllm_asym_moe.formats.compressed_tensors.tensors import PACKED, SCALE, SHAPE, ZERO_POINT
from vllm_asym_moe.plugin.dense.convert import ORDER
from vllm_asym_moe.plugin.dense.kernel import AsymLinearKernel, Loaded


class KernelConfig(NamedTuple):
    """What a kernel reads of vLLM's config for one, whose constructor differs by release."""

    partition_weight_shape: tuple[int, int]  # columns and rows
    weight_type: Any
    act_type: torch.dtype
    group_size: int
    zero_points: bool
    has_g_idx: bool = False


class WindowKernel(AsymLinearKernel):
    def __init__(self, config: KernelConfig, window: Window, rank: int) -> None:
        super().__init__(config, PACKED, SCALE, ZERO_POINT)
        self.window, self._rank = window, rank

    def create_weights(self, layer: Any, weight_loader: Callable[..., Any]) -> None:
        window, (width, rows) = self.window, self.config.partition_weight_shape
        groups = group_count(width, window.group_size)
        if window.scattered:
            groups = group_count(layer.input_size, window.stored.group_size)
        forms = {
            PACKED: (width * window.stored.bits // 32, torch.int32),
            SCALE: (groups, self.config.act_type),
        }
        if self.config.zero_points:
            forms[ZERO_POINT] = (groups, torch.uint8)
        for name, (count, dtype) in forms.items():
            # Of this class, vLLM shards and fuses the rows, and leaves the columns alone.
            parameter = ChannelQuantScaleParameter(
                data=torch.empty(rows, count, dtype=dtype),
                output_dim=0,
                weight_loader=weight_loader,
            )
            layer.register_parameter(name, parameter)
        shape = torch.zeros(2, dtype=torch.int64)
        layer.register_parameter(SHAPE, BasevLLMParameter(data=shape, weight_loader=weight_loader))

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        # Outside our op, so that torch.compile can merge the padding into what computes `x`.
        return super().apply_weights(layer, self.window.padded(x, self._rank), bias)

    def loaded(self, layer: Any) -> Loaded:
        weight = super().loaded(layer)
        words, scale, zero = self._spread(layer, weight) if self.window.scattered else weight
        bits = self.window.stored.bits
        return Loaded(words, scale, None if zero is None else pack_codes(zero.T, bits).T)

    def _spread(self, layer: Any, weight: Loaded) -> Loaded:
        """Also leaves the layer the order in which to gather its inputs."""
        window, bits = self.window, self.window.stored.bits
        inputs, groups = spread(getattr(layer, ORDER)[0], window.width)
        zero = None if weight.zero is None else weight.zero[:, groups]
        # Padding multiplies the first input, so its weight must be zero.
        padding = 2 ** (bits - 1) if zero is None else zero.repeat_interleave(GROUP_MULTIPLE, 1)
        order = inputs.clamp(min=0)
        codes = unpack_codes(weight.words, bits, window.width)[:, order + window.lead(self._rank)]
        replace_parameter(layer, ORDER, order[None].int())
        words = pack_codes(codes.where(inputs >= 0, padding), bits)
        return Loaded(words, weight.scale[:, groups], zero)
