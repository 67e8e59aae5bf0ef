"""What every launcher needs."""

from typing import Any

import torch

from vllm_asym_moe.core.kernels.amd import EXTERN_LIBS
from vllm_asym_moe.core.layout import unaliased
from vllm_asym_moe.core.tiling.plan import Variant

_OPTIONS: dict[Variant, dict[str, Any]] = {
    "amd": {"extern_libs": EXTERN_LIBS},
    "hopper": {"launch_pdl": True},
    "portable": {},
}


def options(variant: Variant) -> dict[str, Any]:
    # Triton 3.9 announces that fusion will no longer be the default.
    return {"VARIANT": variant, "enable_fp_fusion": True, **_OPTIONS[variant]}


def scratch(like: torch.Tensor, rows: int, width: int, dtype: torch.dtype) -> torch.Tensor:
    """[rows, width], with rows that do not alias."""
    strides = (unaliased(width, dtype.itemsize), 1)
    return like.new_empty_strided((rows, width), strides, dtype=dtype)
