"""`fused_moe`: check the arguments, choose a path, run it."""

import torch

from vllm_asym_moe.core import reference
from vllm_asym_moe.core.activation import Activation, as_activation
from vllm_asym_moe.core.adapter import Adapter
from vllm_asym_moe.core.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_tensor,
    check_type,
    uses_triton,
)
from vllm_asym_moe.core.cache import CachedExperts
from vllm_asym_moe.core.layout import PackedExperts
from vllm_asym_moe.core.tiling.plan import Plan


def fused_moe(
    x: torch.Tensor,
    experts: PackedExperts,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    activation: Activation | str = "silu",
    expert_map: torch.Tensor | None = None,
    backend: str = "auto",
    out: torch.Tensor | None = None,
    plan: Plan | None = None,
    adapter: Adapter | None = None,
) -> torch.Tensor:
    """For each token, the weighted sum of its chosen experts' outputs.

    Args:
        x: [tokens, hidden], float16 or bfloat16. The torch path also takes float32.
        experts: from `pack_experts`, or a layer of an `ExpertCache`.
        topk_weights: float [tokens, top_k].
        topk_ids: int32 or int64 [tokens, top_k]. An id that names no expert, such as -1, is
            skipped, whatever its weight.
        activation: a name, or an `Activation` with its parameters.
        expert_map: for each global expert id, its index in `experts`, or -1 to skip it.
        backend: "triton", "torch", or "auto": Triton for 16-bit tensors on a GPU or under
            TRITON_INTERPRET=1, else torch.
        out: a contiguous tensor like `x` for the result.
        plan: kernel variant and tiles; by default those for the current GPU and this shape.
        adapter: adds LoRA's terms to each slot.
    """
    if not isinstance(experts, PackedExperts):
        raise TypeError(f"experts must come from pack_experts, got {type(experts).__name__}")
    check_type("plan", plan, Plan, optional=True)
    device = experts.device
    check_tensor("x", x, ("tokens", experts.layout.hidden_size), FLOAT_DTYPES, device)
    check_tensor("topk_ids", topk_ids, (len(x), "top_k"), INDEX_DTYPES, device)
    check_tensor("topk_weights", topk_weights, topk_ids.shape, FLOAT_DTYPES, device)
    if expert_map is not None:
        check_tensor("expert_map", expert_map, ("global experts",), INDEX_DTYPES, device)
        if len(expert_map) == 0:
            raise ValueError("expert_map must have an entry for each global expert, got none")
    if (order := experts.order) is not None:
        shape = (experts.num_experts, "orders", x.shape[1])
        check_tensor("experts.order", order, shape, (torch.int32,), device)
        if not 0 < order.shape[1] <= 1 + experts.layout.gated or not order[:1].is_contiguous():
            raise ValueError("experts.order must hold one contiguous row, or gate's and then up's")
    if out is None:
        out = torch.empty(x.shape, dtype=x.dtype, device=device)
    check_tensor("out", out, x.shape, (x.dtype,), device)
    if not out.is_contiguous():
        raise ValueError("out must be contiguous")
    activation = as_activation(activation, experts.layout.gated)
    on_triton = uses_triton(backend, device, x.dtype)

    if topk_ids.numel() == 0 or experts.num_experts == 0:
        return out.zero_()
    layer = x, experts, topk_weights, topk_ids, activation, expert_map
    with torch.cuda.device_of(x):  # Triton launches on the current device
        if isinstance(experts, CachedExperts):
            experts.cache.fetch(experts.index, topk_ids, expert_map, on_triton)
        if not on_triton:
            return out.copy_(reference.moe(*layer, adapter))

        from vllm_asym_moe.core.pipeline import experts as pipeline  # imports Triton

        pipeline.moe(*layer, out, plan, adapter)
    return out
