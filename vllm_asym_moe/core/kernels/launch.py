"""What every launcher needs."""

from typing import Any

import torch

from vllm_asym_moe.core.kernels.amd import EXTERN_LIBS
from vllm_asym_moe.core.layout import unaliased
from vllm_asym_moe.core.tiling.plan import Variant


def options(variant: Variant) -> dict[str, Any]:
    linked = {"extern_libs": EXTERN_LIBS} if variant == "amd" else {}
    # Triton 3.9 announces that fusion will no longer be the default.
    return {"VARIANT": variant, "enable_fp_fusion": True, **linked}


def scratch(like: torch.Tensor, rows: int, width: int, dtype: torch.dtype) -> torch.Tensor:
    """[rows, width], with rows that do not alias."""
    strides = (unaliased(width, dtype.itemsize), 1)
    return like.new_empty_strided((rows, width), strides, dtype=dtype)
