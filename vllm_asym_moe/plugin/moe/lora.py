"""LoRA on experts. vLLM's kernels compute each adapter's terms, and ours add them in."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.distributed import tensor_model_parallel_all_gather, tensor_model_parallel_all_reduce
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin

from vllm_asym_moe.core.layout import ExpertsLayout
from vllm_asym_moe.plugin import compat


def lora_refusal(layer: Any, lora_config: Any, down_reordered: bool) -> str | None:
    """Why an adapter would be misread, or meet the wrong tokens or experts. vLLM may not ask."""
    parallel = layer.moe_config.moe_parallel_config
    if lora_config.lora_dtype != layer.params_dtype:
        return "vLLM's kernels misread them where --lora-dtype is not the model's dtype"
    if parallel.enable_eplb:
        return "--enable-eplb moves experts without their adapters"
    if parallel.use_ep and layer.expert_map_manager.placement_strategy != "linear":
        return "vLLM splits adapters only as --expert-placement-strategy linear splits experts"
    if parallel.pcp_size > 1:
        return "prefill context parallel gathers tokens without their adapters"
    if parallel.dp_size > 1 and compat.release() < compat.DATA_PARALLEL_LORA:
        return "before vLLM 0.36, data-parallel ranks may each load their own adapters"
    if parallel.dp_size > 1 and down_reordered and not parallel.use_ep:
        return "data parallel without --enable-expert-parallel splits their reordered channels"
    return None


def has_no_adapters(context: Any) -> bool:
    """No token has an adapter. vLLM captures such a batch only in a graph of its own."""
    own_tokens = context.local_token_lora_mapping is None
    return own_tokens and bool(context.punica_wrapper.token_mapping_meta.no_lora_flag_cpu)


class Helpers(LoRAExpertsMixin):
    """vLLM's calls to its LoRA kernels, for one layer."""

    def __init__(self, moe: Any, layout: ExpertsLayout) -> None:
        # For swigluoai, newer releases would interleave gate and up's terms in an extra pass.
        self.moe_config = copy(moe)
        self.moe_config.activation = MoEActivation.SILU
        self.interleaved = moe.activation == MoEActivation.SWIGLUOAI
        # vLLM reads the shapes and the device of unquantized weights, and none of their values.
        hidden, channels = layout.hidden_size, layout.channels
        nothing = torch.empty(()).expand
        self.weights = {
            "w1": nothing(moe.num_local_experts, (1 + layout.gated) * channels, hidden),
            "w2": nothing(moe.num_local_experts, hidden, channels),
        }


@dataclass
class BatchAdapters:
    """The `Adapter` of one call to a layer."""

    helpers: Helpers
    context: Any  # vLLM's MoELoRAContext
    x: torch.Tensor
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor
    expert_map: torch.Tensor | None
    _sorted: tuple[Any, ...] = ()  # the slots of the last tokens, by adapter and expert

    def __post_init__(self) -> None:
        # vLLM's kernels take no strides for these.
        self.topk_weights = self.topk_weights.contiguous()
        self.topk_ids = self.topk_ids.contiguous()

    def add_gate_up(self, y: torch.Tensor, tokens: slice) -> None:
        context, ids = self.context, self.topk_ids[tokens]
        if tokens.start:
            mapping = context.local_token_lora_mapping
            if mapping is None:
                mapping = context.punica_wrapper.token_mapping_meta.token_lora_mapping
            context = replace(context, local_token_lora_mapping=mapping[tokens])
        self._sorted = self.helpers.apply_w13_lora(
            context,
            y=y.unflatten(0, ids.shape),
            x=self.x[tokens],
            topk_ids=ids,
            expert_map=self.expert_map,
            **self._shared(tokens),
        )
        if self.helpers.interleaved and context.w13_num_slices == 1:  # as the fused weight is
            y.copy_(y.unflatten(1, (-1, 2)).mT.flatten(1))

    def add_down(self, y: torch.Tensor, h: torch.Tensor, tokens: slice) -> None:
        slots, experts, count, mapping = self._sorted
        self.helpers.apply_w2_lora(
            self.context,
            y=y.unflatten(0, self.topk_ids[tokens].shape),
            x=h,
            sorted_token_ids_lora=slots,
            expert_ids_lora=experts,
            num_tokens_post_padded_lora=count,
            token_lora_mapping=mapping,
            **self._shared(tokens),
        )

    def _shared(self, tokens: slice) -> dict[str, Any]:
        weights = self.topk_weights[tokens]
        sizes = {"num_tokens": len(weights), "top_k_num": weights.shape[1]}
        return {"topk_weights": weights, **sizes, **self.helpers.weights}


@dataclass
class ReorderedAdapters:
    """Where we sorted each expert's channels by down's groups. Adapters keep the stored order.

    Under tensor parallel, a rank's sorted channels then lie in every rank's share of an adapter.
    """

    adapters: BatchAdapters
    order: torch.Tensor  # int32 [local experts, all ranks' channels]: where each was stored

    def add_gate_up(self, y: torch.Tensor, tokens: slice) -> None:
        sources = self._sources(tokens)
        stored = torch.zeros_like(y)
        self.adapters.add_gate_up(stored, tokens)
        stored = stored.unflatten(1, (-1, sources.shape[1]))
        if self.adapters.context.tp_size > 1:
            stored = tensor_model_parallel_all_gather(stored)
        y += stored.take_along_dim(sources[:, None], 2).flatten(1)

    def add_down(self, y: torch.Tensor, h: torch.Tensor, tokens: slice) -> None:
        stored = h.new_zeros(len(h), self.order.shape[1]).scatter_(1, self._sources(tokens), h)
        if self.adapters.context.tp_size > 1:
            stored = tensor_model_parallel_all_reduce(stored)
        self.adapters.add_down(y, self._own(stored), tokens)

    def _sources(self, tokens: slice) -> torch.Tensor:
        """int64 [slots, channels]. A skipped slot gets any expert's."""
        experts, expert_map = self.adapters.topk_ids[tokens].flatten(), self.adapters.expert_map
        if expert_map is not None:
            experts = expert_map[experts]
        return self._own(self.order)[experts].long()

    def _own(self, channels: torch.Tensor) -> torch.Tensor:
        context = self.adapters.context
        return channels.chunk(context.tp_size, 1)[context.tp_rank]
