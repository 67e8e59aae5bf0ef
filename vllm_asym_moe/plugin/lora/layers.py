"""vLLM's LoRA layers: mend those that would miss an adapter, and say what the rest cannot take."""

from functools import partial
from typing import Any

import torch
from vllm.lora.layers import (
    ColumnParallelLinearWithLoRA,
    FusedMoEWithLoRA,
    ReplicatedLinearWithLoRA,
)
from vllm.lora.utils import is_in_target_modules
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear

from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.errors import AsymMoEError


def mend(manager: Any) -> None:
    _wrap_plain_routers(manager)
    wrappers = {each.base_layer: each for each in manager.modules.values()}
    for layer, wrapper in wrappers.items():
        in_halves = type(wrapper).slice_lora_b is ColumnParallelLinearWithLoRA.slice_lora_b
        if in_halves and wrapper.is_merged_col_linear:
            wrapper.slice_lora_b = partial(_own_rows, layer)
    # vLLM wraps a layer under one of its names. Whatever holds it under another, as the experts'
    # runner holds the router, would go on calling the plain layer.
    for holder in set(manager.model.modules()) - set(wrappers.values()):
        for name, child in list(holder.named_children()):
            if isinstance(child, LinearBase) and child in wrappers:
                setattr(holder, name, wrappers[child])


def ignores_adapters(manager: Any, name: str, model_type: str) -> str | None:
    """Why a layer that vLLM has wrapped would still compute without its adapter."""
    wrapper, (parent, _, leaf) = manager.modules[name], name.rpartition(".")
    if isinstance(wrapper, FusedMoEWithLoRA):
        return _experts_ignore_adapters(wrapper)
    if leaf == "kv_b_proj" and not compat.adapts_absorbed_weight(wrapper):
        return "It folds that weight into latent attention at start. Train without it"
    block = manager.model.get_submodule(parent)
    if compat.READ_DIRECTLY.fullmatch(f"{model_type}.{leaf}") or compat.calls_a_copy(block, leaf):
        return "This model reads that layer's weight itself. Train without it"
    for runner in block.modules():
        is_holder = isinstance(runner, MoERunner) and wrapper in runner.children()
        if is_holder and compat.fuses_router(runner):
            return "It fuses the router with the shared expert's gate. Train without them"
    return None


def check_rank(module: str, rank: int, wrapper: Any) -> None:
    for_experts = isinstance(wrapper, FusedMoEWithLoRA)
    limit = (wrapper.w2_lora_b_stacked if for_experts else wrapper.lora_b_stacked)[0].shape[-1]
    if rank > limit:
        option = "--max-lora-rank" + " and any --max-expert-lora-rank" * for_experts
        raise AsymMoEError(f"{module!r} has rank {rank}, and the limit is {limit}. Raise {option}")


def _experts_ignore_adapters(wrapper: Any) -> str | None:
    moe, method = wrapper.moe_config, wrapper.base_layer.routed_experts.quant_method
    kernel = type(method.moe_kernel.fused_experts)
    interleaves = compat.release() >= compat.INTERLEAVES_ADAPTERS
    misplaced = moe.activation == MoEActivation.SWIGLUOAI and not interleaves
    is_generic = compat.GENERIC_EXPERTS in (each.__name__ for each in kernel.mro())
    if kernel.__module__.startswith("vllm.") and (is_generic or misplaced):
        return f"Its {kernel.__name__} runs these experts. Serve with --quantization asym_moe"
    if moe.moe_parallel_config.enable_eplb:
        return "--enable-eplb moves experts without their adapters"
    return None


def _own_rows(layer: Any, b: torch.Tensor) -> torch.Tensor:
    """A rank's rows of each part. vLLM takes any merged layer to have two equal parts."""
    parts = b.split(layer.output_sizes)
    return torch.cat([part.chunk(layer.tp_size)[layer.tp_rank] for part in parts])


class _RouterWithLoRA(ReplicatedLinearWithLoRA):
    """Called as an nn.Linear is, on inputs that the model may have cast to float32."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits = torch.nn.functional.linear(x, self.base_layer.weight, self.base_layer.bias)
        return compat.add_adapters(self, x.to(self.lora_config.lora_dtype), logits)


def _wrap_plain_routers(manager: Any) -> None:
    """In older releases the routers of GLM and others are nn.Linear, which vLLM does not wrap."""
    config = manager.lora_config
    for name, experts in list(manager.modules.items()):
        block = manager.model.get_submodule(parent := name.rpartition(".")[0])
        plain, name = getattr(block, "gate", None), f"{parent}.gate"
        targeted = is_in_target_modules(name, config.target_modules)
        if isinstance(experts, FusedMoEWithLoRA) and type(plain) is torch.nn.Linear and targeted:
            layer = ReplicatedLinear(plain.in_features, plain.out_features, bias=False)
            for own, parameter in plain.named_parameters():
                setattr(layer, own, parameter)
            block.gate = _RouterWithLoRA(layer)
            block.gate.create_lora_weights(config.max_loras, config)
            block.gate.set_mapping(experts.punica_wrapper)
            manager.register_module(name, block.gate)
