"""Decide how a dense layer, an embedding or an output head is built, and who serves it."""

import copy
import logging
from typing import TYPE_CHECKING, Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import (
    LinearBase,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.platforms import current_platform

from vllm_asym_moe.checkpoint.modules import Module
from vllm_asym_moe.checkpoint.names import DRAFT
from vllm_asym_moe.core.arguments import KERNEL_DTYPES
from vllm_asym_moe.formats.base import WeightScheme
from vllm_asym_moe.plugin import compat, int8_choice, support
from vllm_asym_moe.plugin.claims import DenseClaim
from vllm_asym_moe.plugin.dense import int8_compat
from vllm_asym_moe.plugin.dense.int8 import Int8LinearMethod
from vllm_asym_moe.plugin.dense.method import AsymLinearMethod
from vllm_asym_moe.plugin.dense.staging import DenseMethod
from vllm_asym_moe.plugin.dense.vllm_kernels import VllmKernelMethod, vllm_kernel
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.support import DenseSite

if TYPE_CHECKING:
    from vllm_asym_moe.plugin.config import AsymMoEConfig

KERNEL_NAME = "AsymLinearKernel"  # as VLLM_DISABLED_KERNELS calls ours
# The modules of the layers that DeepSeek-V1's and MiniCPM3's attention builds without a name.
_UNNAMED = {
    QKVParallelLinear: support.FUSED["qkv_proj"][0],
    RowParallelLinear: ["o_proj"],
    ReplicatedLinear: ["q_a_proj"],
}


def dense_method(config: "AsymMoEConfig", layer: Any, prefix: str) -> Any:
    site = _site(layer)
    claim = layer.asym_moe_claim = _claim(config, layer, prefix, site)
    scheme, share = claim.scheme, site.columns // site.ranks
    if scheme and config.is_asked_for and (reason := support.dense_refusal(scheme, share)):
        raise AsymMoEError(f"no kernel serves {prefix}: {reason}")
    if scheme and not scheme.unsupported and site.kind != "embedding":
        if compat.is_requantized():  # which vLLM cannot do to packed integers either
            raise AsymMoEError(f"--quantization-config would quantize {prefix} again. Leave it out")
        claim.method = _method(config, layer, prefix, scheme, site)
    elif not scheme and config.source.settings.dense == "int8":
        round_if_fit(layer, claim)
    with reported(ValueError, NotImplementedError, about=f"vLLM cannot serve {prefix}"):
        outer = config.vllm_method(layer, prefix)
    if claim.method and hasattr(outer, "quant_method"):  # it rotates the activations around ours
        outer.quant_method = claim.method
        return outer
    return claim.method or outer


def _site(layer: Any) -> DenseSite:
    if not isinstance(layer, LinearBase):
        kind: Any = "head" if isinstance(layer, ParallelLMHead) else "embedding"
        return DenseSite(kind, layer.embedding_dim)
    share = vars(layer).get("input_size_per_partition", layer.input_size)
    return DenseSite("linear", layer.input_size, layer.input_size // share)


def _rows(layer: Any) -> tuple[int, list[int]]:
    """Of the whole weight, and this rank's of each fused part."""
    if isinstance(layer, LinearBase):
        return layer.output_size, getattr(layer, "output_partition_sizes", [layer.output_size])
    return layer.org_vocab_size, [layer.num_embeddings_padded // layer.tp_size]


def _claim(config: "AsymMoEConfig", layer: Any, prefix: str, site: DenseSite) -> DenseClaim:
    source, matcher = config.source, config.matcher
    modules = _modules(config, layer, prefix, site)
    if not modules and not (matcher and matcher.knows(prefix)):
        return DenseClaim(source, prefix, None, config.configured_scheme(layer, prefix))
    claim = DenseClaim(source, prefix, None, None, tuple(module.name for module in modules))
    if any(module.scheme for module in modules):
        assert source.checkpoint is not None
        with reported():
            reason = support.unpack_reason(source.checkpoint, modules, site)
        claim.unpack_reason = reason or _vllm_unpack_reason(config, layer, prefix, modules, site)
        claim.scheme = None if claim.unpack_reason else modules[0].scheme
    return claim


def _modules(config: "AsymMoEConfig", layer: Any, prefix: str, site: DenseSite) -> list[Module]:
    """The checkpoint's, that the layer will be loaded from."""
    if (matcher := config.matcher) is None:
        return []
    if not prefix and site.kind == "linear":
        return matcher.in_every_layer(_UNNAMED.get(type(layer), ()), site.columns)
    parent, dot, leaf = prefix.rpartition(".")
    declared = config.packed_modules_mapping.get(leaf, [])
    for leaves in ([leaf], declared, *support.FUSED.get(leaf, [])):
        found = (matcher.by_name(parent + dot + each, site.columns) for each in leaves)
        if modules := [module for module in found if module is not None]:
            return modules
    if site.kind != "linear":
        return []
    if modules := matcher.siblings(prefix, layer.output_size, site.columns):
        return modules
    modules = matcher.by_shape(prefix, layer.output_size, site.columns)
    if len({module.scheme for module in modules}) > 1:
        scheme = config.configured_scheme(layer, prefix)
        modules = [module for module in modules if module.scheme == scheme]
    return modules


def _vllm_unpack_reason(
    config: "AsymMoEConfig", layer: Any, prefix: str, modules: list[Module], site: DenseSite
) -> str | None:
    """The reasons that show only in vLLM's own model. They cost memory, and never stop a load."""
    scheme, (rows, parts) = modules[0].scheme, _rows(layer)
    assert scheme is not None
    assert config.matcher is not None
    if scheme.can_unpack and compat.loader_reads_weight(config.source.model_type, modules[0].name):
        return "vLLM's loader reads the weight of such a layer directly"
    if scheme.can_unpack and not all(map(config.matcher.renames_alike, modules)):
        return "vLLM's loader knows only the names of their unquantized tensors"
    if scheme.unsupported:
        can_unpack = scheme.can_unpack and site.kind == "linear"
        return _vllm_refusal(config, layer, prefix, scheme, site) if can_unpack else None
    if prefix.endswith(".in_proj") and parts != [rows] and len(parts) == 1:
        return "Mamba's groups do not divide among the ranks, and vLLM then cuts a plain weight"
    if len(parts) > len(modules) and parts[-1] < 16 and sum(parts) % 16 == 0:
        return "vLLM pads their layer with rows of an unquantized weight"
    only_ours = not support.vllm_can_shard(scheme, site.columns, site.ranks, [rows, *parts])
    if envs.VLLM_BATCH_INVARIANT and only_ours and site.kind != "embedding":
        return "the sums of the only kernel for them depend on the batch size"
    return None


def round_if_fit(layer: Any, claim: DenseClaim) -> None:
    if KERNEL_NAME in envs.VLLM_DISABLED_KERNELS:
        raise AsymMoEError(f'"dense": "int8" needs {KERNEL_NAME}, which VLLM_DISABLED_KERNELS has')
    if int8_compat.asks_for_monokernel(get_current_vllm_config()):
        raise AsymMoEError('--monokernel needs the 16-bit weights that "dense": "int8" replaces')
    claim.keep_reason = _keep_reason(layer, claim, _site(layer))
    claim.method = None if claim.keep_reason else Int8LinearMethod(claim.source, claim.prefix)


def _keep_reason(layer: Any, claim: DenseClaim, site: DenseSite) -> str | None:
    """Those of `int8_choice`, and the ones that show only in vLLM's model and options."""
    source, vllm_config, (_, parts) = claim.source, get_current_vllm_config(), _rows(layer)
    name, ranks = claim.prefix or next(iter(claim.modules), ""), getattr(layer, "tp_size", 1)
    ranks = 1 if isinstance(layer, RowParallelLinear | ReplicatedLinear) else ranks
    # Only the files' names tell some encoders from the language model.
    places = [source.towers.place_of(each) for each in (name, *claim.modules[:1])]
    for place in places:
        sizes = site, sum(parts) * ranks, source.config, ranks
        if reason := int8_choice.keep_reason(name, place, *sizes):
            return reason
    if compat.is_requantized():
        return "given to --quantization-config"
    if envs.VLLM_BATCH_INVARIANT:  # our kernel's sums depend on the batch size
        return "under VLLM_BATCH_INVARIANT"
    if getattr(layer, "params_dtype", source.dtype) != source.dtype:
        return "in a dtype of their own"
    is_draft = places[0].tower == DRAFT or source.model_config is not vllm_config.model_config
    if (is_draft or site.kind == "head") and int8_compat.draft_reads_weights(vllm_config):
        return "read by the draft"
    if site.kind == "head" and int8_compat.reads_head(vllm_config):
        return int8_choice.READ
    return None


def _vllm_refusal(
    config: "AsymMoEConfig", layer: Any, prefix: str, scheme: WeightScheme, site: DenseSite
) -> str | None:
    """For FP8 and W8A8, whose kernels depend on the card and the release."""
    probe, (rows, parts) = copy.copy(layer), _rows(layer)
    probe._parameters, probe._buffers, probe._modules = {}, {}, {}
    probe.allow_fp8_block_shape_mismatch = True  # which the real layer may yet allow
    probe.asym_moe_claim = DenseClaim(config.source, prefix, None, scheme)
    sizes = site.columns // site.ranks, parts, site.columns, rows, layer.params_dtype
    try:
        with torch.device("meta"):
            config.vllm_method(probe, prefix).create_weights(probe, *sizes, weight_loader=None)
    except (ValueError, NotImplementedError):
        return f"this vLLM has no kernel here for such a layer in {scheme}"
    return None


def _method(
    config: "AsymMoEConfig", layer: Any, prefix: str, scheme: WeightScheme, site: DenseSite
) -> DenseMethod:
    """vLLM's kernel, unless it is a generic one that no option asks for, or there is none."""
    rows, parts = _rows(layer)
    ours = AsymLinearMethod(config, prefix, scheme, site)
    is_named = compat.linear_backend(get_current_vllm_config()) != "auto"
    is_off = is_named or KERNEL_NAME in envs.VLLM_DISABLED_KERNELS
    if support.vllm_can_shard(scheme, site.columns, site.ranks, [rows, *parts]):
        dtype = getattr(layer, "params_dtype", torch.get_default_dtype())
        try:
            kernel = vllm_kernel(scheme, site, parts, dtype)
        except ValueError as error:
            if is_off:
                raise AsymMoEError(f"no kernel serves {prefix}: {error}") from error
        else:
            is_generic = type(kernel).__name__ in compat.GENERIC_DENSE_KERNELS
            # Anywhere else, ours would be the torch path.
            on_kernels = current_platform.is_cuda_alike() and dtype in KERNEL_DTYPES
            gives_way = is_generic and on_kernels and not (is_off or envs.VLLM_BATCH_INVARIANT)
            if not (gives_way or compat.misreads_zero_points(kernel)):
                return VllmKernelMethod(config, prefix, scheme, site)
            line = f"asym_moe serves dense layers in place of vLLM's {type(kernel).__name__}"
            config.summary.log_once(logging.INFO, line)
    if envs.VLLM_BATCH_INVARIANT:
        config.summary.log_once(
            logging.WARNING,
            f"VLLM_BATCH_INVARIANT does not hold for dense layers such as {prefix}: only "
            "asym_moe's kernel serves them, and its sums depend on the batch size",
            key="batch invariance",
        )
    return ours
