"""Experts that our kernels do not serve. vLLM gets those that our tests see it compute rightly."""

from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform

from vllm_asym_moe.formats.experts import ExpertSchemes
from vllm_asym_moe.plugin import compat, support
from vllm_asym_moe.plugin.errors import AsymMoEError
from vllm_asym_moe.plugin.summary import Summary

# These deliver a plain list of tokens. The others batch them by expert, or need a vendor's kernel.
_ALL2ALL_BACKENDS = ("allgather_reducescatter", "naive", "deepep_high_throughput")
# What tests/plugin/test_handover.py runs. A kernel or a feature joins these with its test.
_TESTED_KERNELS = {False: "TritonWNA16Experts", True: "TritonExperts"}  # by whether it is W8A8
_TESTED_ACTIVATIONS = ("silu", "gelu_tanh", "relu2_no_mul")


def unsupported_option(layer: Any) -> str | None:
    """Why the server's options ask for vLLM's kernels. Raises where those would not do either."""
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    name, backend = layer.layer_name, parallel.all2all_backend
    if layer.expert_map_manager.num_fused_shared_experts:
        raise AsymMoEError(
            f"VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS fuses the shared experts into {name}, "
            "whatever their scheme. Serve without that"
        )
    if parallel.use_all2all_kernels and backend not in _ALL2ALL_BACKENDS:
        raise AsymMoEError(
            f"--all2all-backend {backend} needs a kernel for {name} that we have not tested. "
            f"Use one of {', '.join(_ALL2ALL_BACKENDS)}"
        )
    if compat.asks_for_quantized_activations(get_current_vllm_config()):
        raise AsymMoEError(
            f"--quantization-config quantizes the activations of {name}, which our kernels do "
            "not. Serve without that"
        )
    if moe.moe_backend != "auto":
        return f"--moe-backend {moe.moe_backend} asks for another kernel"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and our sums depend on the batch size"
    return None


def hand_over(
    layer: Any,
    schemes: ExpertSchemes,
    reason: str,
    vllm_method: Callable[[Any, str], Any],
    summary: Summary,
) -> Any:
    """vLLM's own method for the layer, after one warning. Raises unless it is a tested one."""
    refusal = f"our kernels do not serve {layer.layer_name}, because {reason}"
    remedy = (
        "Quantize the model without that" if reason == schemes.unsupported else "Serve without that"
    )
    fault = support.handover_fault(schemes, compat.release(), current_platform.is_rocm())
    if compat.takes_adapters(layer, get_current_vllm_config()):
        raise AsymMoEError(
            f"{refusal}, and vLLM's for these weights may leave out a LoRA adapter. {remedy}, or "
            "leave the experts out of --lora-target-modules"
        )
    if fault and layer.moe_config.moe_backend in ("auto", "triton"):
        raise AsymMoEError(f"{refusal}. Nor does this vLLM: {fault}. {remedy}")
    try:
        method = vllm_method(layer, layer.layer_name)
    except Exception as error:  # often a bare assertion
        said = str(error).rstrip(".") or "it has no kernel for them"
        raise AsymMoEError(f"{refusal}. Nor does this vLLM: {said}. {remedy}") from error
    if untested := _untested(layer.moe_config, schemes, method):
        raise AsymMoEError(
            f"{refusal}, and we have not tested {untested}. {remedy}, or try --moe-backend triton. "
            + support.PLUGIN_OFF
        )
    summary.warn_once(f"asym_moe leaves experts to vLLM's own kernels, because {reason}")
    return method


def _untested(moe: Any, schemes: ExpertSchemes, method: Any) -> str | None:
    scheme = schemes.distinct[0]
    kernel = compat.experts_kernel(method)
    if kernel.__name__ != _TESTED_KERNELS[scheme.is_w8a8]:
        return f"vLLM's {kernel.__name__} on these weights"
    if moe.has_bias:
        return "vLLM's kernel with a bias"
    sizes = moe.hidden_dim_unpadded, moe.intermediate_size_per_partition_unpadded
    in_whole_groups = scheme.group_size and not any(size % scheme.group_size for size in sizes)
    if not (scheme.is_w8a8 or in_whole_groups):
        return "vLLM's kernel on anything but whole groups"
    if moe.activation.value not in _TESTED_ACTIVATIONS or moe.swiglu_alpha or moe.swiglu_beta:
        return f"vLLM's kernel with this model's activation, {moe.activation.value}"
    return None
