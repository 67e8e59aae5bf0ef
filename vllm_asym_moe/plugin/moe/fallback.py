"""Layers that our kernels do not serve: vLLM gets those that it computes rightly."""

from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.platforms import current_platform

from vllm_asym_moe.checkpoint.config import WeightFormat
from vllm_asym_moe.checkpoint.experts import ExpertFormats
from vllm_asym_moe.checkpoint.stock import handover_obstacle
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.errors import AsymMoEError
from vllm_asym_moe.plugin.stock_checks import with_checks
from vllm_asym_moe.plugin.summary import Summary

# These deliver a plain list of tokens. The others batch them by expert, or need a vendor's kernel.
_ALL2ALL_BACKENDS = ("allgather_reducescatter", "naive", "deepep_high_throughput")
# Stock kernels that read zero points. Others may accept the layer and leave them out.
_READ_ZERO_POINTS = ("MARLIN", "BATCHED_MARLIN", "TRITON")


def deployment_obstacle(layer: Any) -> str | None:
    """Why the server's options rule out our kernels, whatever the weights are."""
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    if layer.expert_map_manager.num_fused_shared_experts:
        return "VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS fuses the shared experts into them"
    if moe.is_lora_enabled:
        raise AsymMoEError(
            f"--enable-lora covers {layer.layer_name}. Our kernels apply no adapter, and vLLM's "
            "for these weights would leave it out. Merge the adapter before you quantize"
        )
    if moe.moe_backend != "auto":
        return f"--moe-backend {moe.moe_backend} asks for another kernel"
    if parallel.use_all2all_kernels and parallel.all2all_backend not in _ALL2ALL_BACKENDS:
        return f"--all2all-backend {parallel.all2all_backend} needs another kernel"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and our sums depend on the batch size"
    return None


def hand_over(
    layer: Any,
    formats: ExpertFormats,
    reason: str,
    stock_method: Callable[[Any, str], Any],
    summary: Summary,
) -> Any:
    """vLLM's own method for the layer, after one warning. Raises if it would not be right."""
    refusal = f"our kernels do not serve {layer.layer_name}, because {reason}. Nor does this vLLM"
    remedy = "Quantize the model without that" if formats.obstacle else "Serve without that"
    fault = handover_obstacle(formats.distinct, compat.release(), current_platform.is_rocm())
    if fault is None:
        try:
            method = stock_method(layer, layer.layer_name)
        except Exception as error:  # often a bare assertion
            said = str(error).rstrip(".") or "it has no kernel for them"
            raise AsymMoEError(f"{refusal}: {said}. {remedy}") from error
        fault = _stock_fault(layer, formats.distinct[0], method)
    if fault is not None:
        raise AsymMoEError(f"{refusal}: {fault}. {remedy}")
    summary.warn_once(f"asym_moe leaves experts to vLLM's own kernels, because {reason}")
    (weights,) = formats.distinct
    if "WNA16" in type(method).__name__ and not weights.is_float:
        return with_checks(method, weights, refusal)
    return method


def _stock_fault(layer: Any, weights: WeightFormat, method: Any) -> str | None:
    """What the kernel that vLLM has chosen would get wrong without a message."""
    moe, kind = layer.moe_config, type(method).__name__
    if "Unquantized" in kind:
        return "it would take these experts for unquantized"
    if layer.expert_map_manager.num_fused_shared_experts:
        return "it would load the shared experts without checking their scheme"

    weight_only = "WNA16" in kind or "W4A16" in kind
    backend = getattr(getattr(method, "wna16_backend", None), "name", "")
    if not weights.symmetric and backend not in _READ_ZERO_POINTS:
        return "it would leave out the zero points"
    if not weight_only:
        return None
    if weights.quantizes_activations:
        return "it would leave the activations unquantized"
    if weights.reordered and "MARLIN" not in backend:
        return "it would leave out the order of the columns"
    if moe.has_bias:
        return "not all of its kernels add the experts' bias"
    return None
