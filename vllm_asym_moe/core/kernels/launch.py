"""What every launcher needs."""

from typing import Any

import torch
import triton

from vllm_asym_moe.core.kernels.amd import EXTERN_LIBS
from vllm_asym_moe.core.layout import unaliased
from vllm_asym_moe.core.tiling.plan import Variant

FUSED = {"enable_fp_fusion": True}  # Triton 3.9 warns that this will no longer be the default
_TRITON = tuple(map(int, triton.__version__.split(".")[:2]))


def options(variant: Variant) -> dict[str, Any]:
    linked = {"extern_libs": EXTERN_LIBS} if variant == "amd" else {}
    return {"VARIANT": variant, **FUSED, **linked}


def cache_hint(stream: bool, variant: Variant) -> str:
    """For `load4`: how to keep weights out of the caches, where Triton can say so."""
    if not stream or variant == "portable":
        return ""
    return "evict_first" if variant == "hopper" else ".cs" if _TRITON >= (3, 8) else ""


def scratch(like: torch.Tensor, rows: int, width: int, dtype: torch.dtype) -> torch.Tensor:
    """[rows, width], with rows that do not alias."""
    strides = (unaliased(width, dtype.itemsize), 1)
    return like.new_empty_strided((rows, width), strides, dtype=dtype)
