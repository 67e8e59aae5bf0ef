"""Dense layers on vLLM's own kernels, which are reached through its compressed-tensors scheme."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsWNA16,
)

from vllm_asym_moe.core.bitpack import pack_codes
from vllm_asym_moe.formats.base import WeightScheme
from vllm_asym_moe.plugin.dense.staging import DenseMethod
from vllm_asym_moe.plugin.support import DenseSite


def vllm_kernel(scheme: WeightScheme, site: DenseSite, parts: list[int], dtype: torch.dtype) -> Any:
    """The one that vLLM chooses for such a layer. Raises ValueError where it has none."""
    with torch.device("meta"):
        return _create(torch.nn.Module(), "", scheme, site, parts, sum(parts), dtype, None).kernel


@register_weight_loader_v2_supported_method
class VllmKernelMethod(DenseMethod):
    """The layer has the scheme and the parameters that vLLM would give it."""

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
        sizes = self.site, output_partition_sizes, output_size, params_dtype
        layer.scheme = _create(layer, self.prefix, self.stored, *sizes, attributes["weight_loader"])
        self.prepare(layer, output_partition_sizes, self.stored.bits, params_dtype)

    def pack_zeros(self, zeros: torch.Tensor) -> torch.Tensor:
        return pack_codes(zeros.mT, self.stored.bits).mT

    def process(self, layer: Any) -> None:
        if self.stored.reordered:
            layer.weight_packed.data.copy_(self.sorted_codes(layer))
        layer.scheme.process_weights_after_loading(layer)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return layer.scheme.apply_weights(layer, self.gathered(layer, x), bias)


def _create(
    layer: Any,
    name: str,
    stored: WeightScheme,
    site: DenseSite,
    parts: list[int],
    rows: int,
    dtype: torch.dtype,
    weight_loader: Any,
) -> Any:
    scheme = CompressedTensorsWNA16(
        strategy="group" if stored.group_size else "channel",
        num_bits=stored.bits,
        group_size=stored.group_size,
        symmetric=stored.symmetric,
        layer_name=name,
    )
    scheme.create_weights(
        layer,
        output_size=rows,
        input_size=site.columns,
        output_partition_sizes=parts,
        input_size_per_partition=site.columns // site.ranks,
        params_dtype=dtype,
        weight_loader=weight_loader,
    )
    return scheme
