"""Where vLLM counts on a 16-bit `weight`, and the private names that int8 dense layers need."""

from typing import Any

import torch
from vllm.model_executor.model_loader.reload import layerwise, meta

from vllm_asym_moe.plugin.compat import release


def reload_only(layer: Any, name: str, parameter: Any) -> None:
    """Have a layerwise update load this one, in place of those that the layer was built with."""
    own = meta.sanitize_layer_refs(meta.to_meta_tensor(parameter), layer)
    record = layerwise.get_layerwise_info(layer)
    record.restore_metadata = {name: own}, record.restore_metadata[1]


def leave_fast_paths(module: Any) -> None:
    """On NVIDIA's cards, some modules choose a GEMM of their own by a `weight`, as they are built.

    These are DeepSeek's fused projection, Hunyuan's gated attention and Kimi's delta attention.
    """
    for name in ("_use_min_latency_gemm", "use_hpc_gated_mla", "_projection_overlap_max_tokens"):
        if vars(module).get(name):
            setattr(module, name, False)


def patches_sparsely() -> bool:
    """While it does, vLLM has `copy_` keep the old value wherever the new one is NaN."""
    return torch.Tensor.copy_.__name__ == "copy_non_nan_"


def asks_for_monokernel(vllm_config: Any) -> bool:
    """Those kernels are given the address of each 16-bit weight."""
    return getattr(vllm_config.kernel_config, "monokernel", False)


def reads_head(vllm_config: Any) -> bool:
    """For logits in another dtype, to make a classifier of its rows, or to tie it once loaded."""
    if (model := vllm_config.model_config) is None:
        return False
    may_tie = getattr(model, "word_embeddings_untied_by_checkpoint", False)
    return may_tie or model.head_dtype != model.dtype or model.runner_type == "pooling"


def draft_reads_weights(vllm_config: Any) -> bool:
    """Its own or the target's head, as DFlash and DSpark do. A method that we do not know may."""
    if (draft := vllm_config.speculative_config) is None:
        return False
    calls = ["mtp", "draft_model", "ngram", "ngram_gpu", "suffix", "medusa", "mlp_speculator"]
    calls += ["eagle", "eagle3"] * (release() >= (0, 36))  # before, it may compare the two heads
    return draft.method not in calls or bool(getattr(draft, "draft_lm_head_quantization", None))
