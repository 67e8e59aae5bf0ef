"""Our kernels on one rank's tokens. vLLM's modular kernel adds the dispatch between ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import vllm.model_executor.layers.fused_moe.modular_kernel as mk
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from vllm_asym_moe.core.activation import Activation
from vllm_asym_moe.core.adapter import Adapter
from vllm_asym_moe.core.layout import PackedExperts
from vllm_asym_moe.core.moe import fused_moe
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.moe.lora import BatchAdapters, Helpers, ReorderedAdapters, has_no_adapters


def activation_of(moe: Any) -> Activation:
    """Raises ValueError for an activation, or a parameter of one, that we would not apply."""
    name = moe.activation.value.removesuffix("_no_mul")
    gate_cap, up_cap = compat.situ_caps(moe)
    return Activation(
        # The same formula as swigluoai, but with SiLU's defaults.
        "silu" if name == "swigluoai_uninterleave" else name,
        limit=moe.swiglu_limit,
        alpha=moe.swiglu_alpha,
        beta=moe.swiglu_beta,
        gate_cap=gate_cap,
        up_cap=up_cap if up_cap is not None and up_cap > 0 else None,
    )


def _supported(*_: Any) -> bool:
    return True


class LayerTensors(NamedTuple):
    """Read from the layer at each call, since offloading and reloading swap them."""

    experts: PackedExperts
    expert_map: torch.Tensor | None
    channel_order: torch.Tensor | None  # see `Orders.of_channels`


class AsymExperts(LoRAExpertsMixin, mk.FusedMoEExpertsModular):
    # Only vLLM's kernel oracles ask these, and we are chosen in config.py instead.
    _supports_current_device = _supports_no_act_and_mul = staticmethod(_supported)
    _supports_quant_scheme = _supports_activation = staticmethod(_supported)
    _supports_parallel_config = staticmethod(_supported)

    def __init__(
        self,
        moe_config: Any,
        quant_config: Any,
        tensors: Callable[[], LayerTensors],
        options: dict[str, Any],  # for `fused_moe`
        lora: Helpers | None,
    ) -> None:
        super().__init__(moe_config=moe_config, quant_config=quant_config)
        self._tensors, self._options, self._lora = tensors, options, lora

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.Standard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()  # our kernels weight and sum the experts themselves

    def moe_problem_size(
        self, a1: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor, topk_ids: torch.Tensor
    ) -> tuple[int, ...]:
        """Experts, tokens, gate and up's rows, hidden size, top-k."""
        rows = self._tensors().experts.layout.gate_up.rows
        return len(w1), len(a1), rows, a1.shape[1], topk_ids.shape[1]

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (1,), (1,), (M, K)  # only the output: fused_moe allocates its own bounded scratch

    def apply(
        self,
        *,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        self.run(hidden_states, topk_weights, topk_ids, apply_router_weight_on_input, out=output)

    def run(
        self,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        weighted_input: bool,  # vLLM's prepare step has already scaled the tokens
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The result is as wide as `x`, and never in its memory: shared experts may yet read it."""
        experts, expert_map, channel_order = self._tensors()
        if weighted_input:
            topk_weights = torch.ones_like(topk_weights)
        # The kernels were compiled for these two dtypes before the first request. vLLM's routers
        # give them, so nothing is converted but DeepEP's int64 ids.
        routing = topk_weights.float(), topk_ids.int()
        hidden = experts.layout.hidden_size
        padding = x.shape[1] - hidden  # some all-to-all back ends round the size up
        adapter: Adapter | None = None
        if (context := self._lora_context) and not has_no_adapters(context):
            assert self._lora is not None
            stored = BatchAdapters(self._lora, context, x, *routing, expert_map)
            adapter = stored if channel_order is None else ReorderedAdapters(stored, channel_order)
        result = fused_moe(
            x[:, :hidden] if padding else x,
            experts,
            *routing,
            expert_map=expert_map,
            out=None if padding else out,
            adapter=adapter,
            **self._options,
        )
        if not padding:
            return result
        if out is None:
            return F.pad(result, (0, padding))
        out[:, :hidden], out[:, hidden:] = result, 0
        return out
