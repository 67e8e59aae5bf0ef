"""Fused mixture-of-experts layers on integer weights with zero points, NVFP4 and MXFP4."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm_asym_moe.core.activation import Activation
    from vllm_asym_moe.core.cache import ExpertCache
    from vllm_asym_moe.core.layout import PackedExperts
    from vllm_asym_moe.core.moe import fused_moe
    from vllm_asym_moe.core.packing import pack_experts
    from vllm_asym_moe.core.weight import QuantizedWeight

__version__ = "0.2.0"
__all__ = [
    "Activation",
    "ExpertCache",
    "PackedExperts",
    "QuantizedWeight",
    "fused_moe",
    "pack_experts",
]

_HOMES = {
    "Activation": "activation",
    "ExpertCache": "cache",
    "PackedExperts": "layout",
    "QuantizedWeight": "weight",
    "fused_moe": "moe",
    "pack_experts": "packing",
}


def __getattr__(name: str) -> Any:
    # Resolved on first use, so that the command line starts without torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.core.{_HOMES[name]}"), name)
