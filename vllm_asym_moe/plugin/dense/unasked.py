"""For int8: large layers that a model builds without asking the quantization config."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)

from vllm_asym_moe.plugin.claims import DenseClaim, claim_of
from vllm_asym_moe.plugin.dense.build import round_if_fit
from vllm_asym_moe.plugin.dense.int8 import Int8LinearMethod
from vllm_asym_moe.plugin.source import Source


def claim_unasked(model: torch.nn.Module, name: str, child: Any) -> None:
    """As `model`, which has layers of ours, registers `child`."""
    modules = [*model.modules(), *child.modules()]
    source = next((claim.source for claim in map(claim_of, modules) if claim), None)
    if not source or source.settings.dense != "int8":
        return
    if isinstance(child, ParallelLMHead):
        _claim_head(source, name, child)
    for path, layer in list(child.named_modules(prefix=name)):
        if type(getattr(layer, "eh_proj", None)) is torch.nn.Linear:
            _claim_draft_input(source, path, layer)


def _claim_head(source: Source, name: str, head: Any) -> None:
    """gpt-oss, Qwen3-Next and others build theirs so."""
    # A draft of its own may be taking its target's loaded head.
    is_target = source.model_config is get_current_vllm_config().model_config
    if is_target and not claim_of(head) and type(head.quant_method) is UnquantizedEmbeddingMethod:
        _round(source, name, head, head.num_embeddings_padded)


def _claim_draft_input(source: Source, path: str, layer: Any) -> None:
    """DeepSeek's and GLM's drafts join an embedding and a hidden state in a plain torch layer."""
    plain, name = layer.eh_proj, f"{path}.eh_proj"
    sizes = plain.in_features, plain.out_features, plain.bias is not None
    ours = ReplicatedLinear(*sizes, params_dtype=plain.weight.dtype, prefix=name, return_bias=False)
    if _round(source, name, ours, plain.out_features):
        layer.eh_proj = ours


def _round(source: Source, name: str, layer: Any, all_rows: int) -> bool:
    """Give an unquantized layer our method, unless it has to keep its 16 bits."""
    stored = source.checkpoint.dense if source.checkpoint else ()
    modules = tuple(each for each in stored if f".{each}".endswith(f".{name}"))
    claim = layer.asym_moe_claim = DenseClaim(source, name, None, None, modules)
    round_if_fit(layer, claim)
    if not isinstance(claim.method, Int8LinearMethod):
        return False
    (rows, columns), loader = layer.weight.shape, layer.weight.weight_loader
    sizes = columns, [rows], columns, all_rows, layer.weight.dtype
    del layer.weight
    layer.quant_method = claim.method
    claim.method.create_weights(layer, *sizes, weight_loader=loader)
    return True
