"""Decide in which schemes a layer of experts is built, and who serves it.

With the flag, vLLM gets only what our tests see it compute rightly. Without it, vLLM keeps all that
it has a better or a named kernel for, unless it is known to be wrong there.
"""

import logging
import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from vllm import envs
from vllm.config import CUDAGraphMode, get_current_vllm_config
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.platforms import current_platform

from vllm_asym_moe.formats.base import FLOATS, REDOWNLOAD
from vllm_asym_moe.formats.experts import ROLES, ExpertSchemes, configured_schemes
from vllm_asym_moe.plugin import NAME, compat, support
from vllm_asym_moe.plugin.claims import ExpertsClaim
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.load import not_streamed
from vllm_asym_moe.plugin.moe.experts import activation_of
from vllm_asym_moe.plugin.moe.method import AsymMoEMethod
from vllm_asym_moe.plugin.moe.placement import placement_of

if TYPE_CHECKING:
    from vllm_asym_moe.plugin.config import AsymMoEConfig

# These deliver a plain list of tokens. The others batch them by expert, or need a vendor's kernel.
_ALL2ALL_BACKENDS = ("allgather_reducescatter", "naive", "deepep_high_throughput")
# What tests/plugin/test_handover.py runs. An activation joins these with its test.
_TESTED_ACTIVATIONS = ("silu", "gelu_tanh", "relu2_no_mul")


def experts_method(config: "AsymMoEConfig", layer: Any, prefix: str) -> Any:
    moe, schemes = layer.moe_config, _schemes(config, layer, prefix)
    claim = layer.asym_moe_claim = ExpertsClaim(
        config.source,
        prefix,
        None,
        schemes,
        moe.hidden_dim_unpadded,
        moe.intermediate_size_per_partition_unpadded * moe.tp_size,
        compat.projection_names(layer),
        moe.has_bias,
        interleaved=moe.activation.value == "swigluoai",
    )
    if schemes is None:
        return UnquantizedFusedMoEMethod(moe)
    if compat.is_requantized() and (config.is_asked_for or not schemes.unsupported):
        raise AsymMoEError(f"--quantization-config would quantize {prefix} again. Leave it out")
    conflict = _conflict(layer)
    if config.is_asked_for and (refusal := conflict or support.untested_format(prefix, schemes)):
        raise AsymMoEError(refusal)
    if reason := conflict or _request_for_vllm(moe) or schemes.unsupported:
        placement_of(config).hand_over()
        return _hand_over(config, layer, schemes, reason.partition(". ")[0])
    if not config.is_asked_for and (method := _hip_method(config, layer, schemes)):
        return method
    if config.source.settings.kernels == "torch" and _captures_graphs():
        raise AsymMoEError("a graph cannot capture `kernels: torch`. Pass --enforce-eager")
    claim.method = AsymMoEMethod(config, moe, schemes, _scale_dtypes(config, prefix))
    return claim.method


def _scale_dtypes(config: "AsymMoEConfig", prefix: str) -> dict[str, torch.dtype]:
    """By matrix, as far as the files' headers tell."""
    stored = config.matcher.experts(prefix) if config.matcher else None
    dtypes: dict[str, torch.dtype] = {}
    for module in stored.modules if stored else ():
        format = module.spec and module.spec.format
        entry = format and module.tensors.get(format.scale)
        if format and entry and (held := format.held_scale(entry.torch_dtype)) in FLOATS:
            matrix, dtype = "w2" if "down" in module.roles else "w13", getattr(torch, held)
            dtypes[matrix] = torch.promote_types(dtype, dtypes.get(matrix, dtype))
    return dtypes


def _schemes(config: "AsymMoEConfig", layer: Any, prefix: str) -> ExpertSchemes | None:
    """The config decides where the files have no such layer."""
    names, count = compat.projection_names(layer), layer.moe_config.num_logical_experts
    stored = config.matcher.experts(prefix) if config.matcher else None
    if stored is None:
        with reported():
            schemes = configured_schemes(config.renamed, prefix, names, count)
    elif (schemes := stored.schemes) is not None:
        roles = ROLES[-len(names) :]
        if len(schemes.distinct) == 1:  # Whether each expert is there shows as they are loaded.
            schemes = ExpertSchemes(dict.fromkeys(roles, (schemes.distinct[0],) * count))
        elif stored.experts != count or tuple(schemes.by_role) != roles:
            raise AsymMoEError(
                f"{stored.prefix} holds {stored.experts} experts of {len(schemes.by_role)} "
                f"projections, and the model's config gives {count} of {len(roles)}. {REDOWNLOAD}"
            )
    family, stacked = config.source.model_type, stored is not None and stored.modules[0].stacked
    if schemes and (refusal := support.experts_refusal(prefix, schemes, family, stacked)):
        raise AsymMoEError(refusal)
    return schemes


def _conflict(layer: Any) -> str | None:
    """A sentence on what our kernels cannot do here, and one on the remedy."""
    name, parallel = layer.layer_name, layer.moe_config.moe_parallel_config
    if layer.expert_map_manager.num_fused_shared_experts:
        return (
            f"VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS fuses the shared experts into {name}, "
            "whatever their scheme. Serve without that"
        )
    if parallel.use_all2all_kernels and parallel.all2all_backend not in _ALL2ALL_BACKENDS:
        return (
            f"--all2all-backend {parallel.all2all_backend} needs a kernel for {name} that we have "
            f"not tested. Use one of {', '.join(_ALL2ALL_BACKENDS)}"
        )
    if compat.asks_for_quantized_activations(get_current_vllm_config()):
        return (
            f"--quantization-config quantizes the activations of {name}, which our kernels do "
            "not. Serve without that"
        )
    if layer.params_dtype == torch.float32 and _captures_graphs():
        return (
            "float32 runs on plain torch, which a graph cannot capture. "
            "Pass --dtype bfloat16, or --enforce-eager"
        )
    try:
        activation_of(layer.moe_config)
    except ValueError as error:
        return f"{name}: {error}"
    return None


def _request_for_vllm(moe: Any) -> str | None:
    if moe.moe_backend != "auto":
        return f"--moe-backend {moe.moe_backend} asks for another kernel"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and our sums depend on the batch size"
    return None


def _hip_method(config: "AsymMoEConfig", layer: Any, schemes: ExpertSchemes) -> Any:
    try:
        method = config.vllm_method(layer, layer.layer_name)
    except Exception:  # it refuses with many types
        return None
    kernel = compat.experts_kernel(method)
    if not compat.is_hip(kernel) or _known_fault(layer, schemes, kernel):
        return None
    line = f"asym_moe leaves experts to vLLM's {kernel.__name__}, unless --quantization is {NAME}"
    config.summary.log_once(logging.INFO, line)
    placement_of(config).hand_over()
    return method


def _hand_over(config: "AsymMoEConfig", layer: Any, schemes: ExpertSchemes, reason: str) -> Any:
    """vLLM's own method for the layer, after one line in the log."""
    refusal = f"our kernels do not serve {layer.layer_name}, because {reason}"
    remedy = "Quantize the model" if reason == schemes.unsupported else "Serve"
    remedy += " without that"
    if floats := next((each for each in schemes.distinct if each.is_ours_alone), None):
        raise AsymMoEError(
            f"{refusal}, and we give {floats} to no other kernel. {remedy}. {support.PLUGIN_OFF}"
        )
    if config.is_asked_for and compat.takes_adapters(layer, get_current_vllm_config()):
        raise AsymMoEError(
            f"{refusal}, and vLLM's for these weights may leave out a LoRA adapter. {remedy}, or "
            "leave the experts out of --lora-target-modules"
        )
    try:
        method = config.vllm_method(layer, layer.layer_name)
    except Exception as error:  # often a bare assertion
        said = _known_fault(layer, schemes, None) or str(error).rstrip(".") or "it has no kernel"
        raise AsymMoEError(f"{refusal}. Nor does this vLLM: {said}. {remedy}") from error
    kernel = compat.experts_kernel(method)
    if fault := _known_fault(layer, schemes, kernel):
        raise AsymMoEError(f"{refusal}. Nor does this vLLM: {fault}. {remedy}")
    if config.is_asked_for and (untested := _untested(layer.moe_config, schemes, kernel)):
        raise AsymMoEError(
            f"{refusal}, and we have not tested {untested}. {remedy}, or try --moe-backend triton. "
            + support.PLUGIN_OFF
        )
    level = logging.WARNING if config.is_asked_for else logging.INFO
    line = f"asym_moe leaves experts to vLLM's own kernels, because {reason}"
    config.summary.log_once(level, line, key="hand-over")
    if config.is_asked_for:
        method.process_weights_after_loading = partial(_process_if_streamed, weakref.ref(method))
    return method


def _process_if_streamed(method: Any, layer: Any) -> None:
    """Without our stream, vLLM's loader may pass over another format's tensors in silence."""
    claim = layer.asym_moe_claim
    if not (claim.is_streamed or claim.source.load_format == "dummy"):
        raise not_streamed(claim.prefix)
    type(method()).process_weights_after_loading(method(), layer)


def _known_fault(layer: Any, schemes: ExpertSchemes, kernel: type | None) -> str | None:
    """Of the kernel that vLLM has chosen, if it has one."""
    claim = layer.asym_moe_claim
    if claim.source.model_type in support.GPT_OSS and not schemes.distinct[0].symmetric:
        return "its loader for gpt-oss skips zero points"
    lineage = [each.__name__ for each in kernel.mro()] if kernel else []
    is_triton = lineage[:1] == [compat.OLD_GENERIC_METHOD] or compat.GENERIC_EXPERTS in lineage
    if is_triton and compat.takes_adapters(layer, get_current_vllm_config()):
        return f"its {lineage[0]} would leave out a LoRA adapter"
    if kernel and compat.cannot_create_weights(kernel):
        return f"it fails to build its {lineage[0]}"
    asks_for_generic = layer.moe_config.moe_backend in ("auto", "triton")
    is_generic = asks_for_generic and not (kernel and compat.is_hip(kernel))
    return support.vllm_fault(schemes, compat.release(), current_platform.is_rocm(), is_generic)


def _untested(moe: Any, schemes: ExpertSchemes, kernel: type) -> str | None:
    scheme = schemes.distinct[0]
    if kernel.__name__ != (compat.W8A8_EXPERTS if scheme.is_w8a8 else compat.GENERIC_EXPERTS):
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


def _captures_graphs() -> bool:
    config = get_current_vllm_config()
    on_gpu = config.device_config.device_type == "cuda"
    return on_gpu and config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
