"""The check of each quantized tensor on its way into a layer."""

import torch

from vllm_asym_moe.formats.base import BIAS, WeightSpec
from vllm_asym_moe.plugin.errors import AsymMoEError, reported


def check_loaded(
    name: str, suffix: str, tensor: torch.Tensor, spec: WeightSpec, dtype: torch.dtype
) -> None:
    """`dtype` is the one that the model computes in."""
    with reported():
        spec.check(name, suffix, tensor)
    if suffix in (spec.format.scale, BIAS) and dtype == torch.float16 != tensor.dtype:
        largest = 0 if tensor.is_meta else tensor.abs().max().item()
        if largest > torch.finfo(dtype).max:
            raise AsymMoEError(
                f"{name} holds {largest:g}, and float16 ends at 65504. Serve with --dtype bfloat16"
            )
