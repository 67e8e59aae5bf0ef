"""Bytes of weights on the fullest tensor-parallel rank."""

import re
from functools import lru_cache

import torch

from vllm_asym_moe.checkpoint.audit import ExpertSizes
from vllm_asym_moe.checkpoint.config import WeightFormat
from vllm_asym_moe.checkpoint.experts import ExpertFormats
from vllm_asym_moe.checkpoint.inventory import ExpertLayer, Module
from vllm_asym_moe.checkpoint.tensor_rules import SCALE
from vllm_asym_moe.core.layout import plan_experts
from vllm_asym_moe.core.weight import Scheme

# Routers and the low-rank projections of latent attention, which every rank holds whole.
_REPLICATED = re.compile(r"\.(gate|router(\.\w+)?|shared_expert_gate|q_a_proj|kv_a_proj\w*)$")


def packed_expert_bytes(
    layer: ExpertLayer, formats: ExpertFormats, sizes: ExpertSizes, tp: int
) -> int:
    """Exactly what the plugin's packed layout takes, less any bias."""
    dtypes = {module.tensors[SCALE].dtype for module in layer.modules if SCALE in module.tensors}
    scale_dtype = torch.float16 if dtypes in ({"F16"}, {"BF16"}) else torch.float32
    gate_up, down = frozenset((*(formats.gate or ()), *formats.up)), frozenset(formats.down)
    one = _one_expert_bytes(sizes, formats.gate is not None, gate_up, down, scale_dtype, tp)
    return sizes.experts * one


def stored_bytes(module: Module, tp: int, key_value_heads: int | None) -> int:
    """An estimate for a module that vLLM keeps, in the checkpoint's own dtype."""
    is_matrix = any(len(entry.shape) > 1 for entry in module.tensors.values())
    if not is_matrix or _REPLICATED.search(module.name):
        return module.nbytes
    if key_value_heads and module.leaf in ("k_proj", "v_proj"):
        return module.nbytes // min(tp, key_value_heads)
    return module.nbytes // tp


@lru_cache
def _one_expert_bytes(
    sizes: ExpertSizes,
    gated: bool,
    gate_up: frozenset[WeightFormat],
    down: frozenset[WeightFormat],
    scale_dtype: torch.dtype,
    tp: int,
) -> int:
    share = -(-sizes.intermediate // tp)
    schemes = [[Scheme(each.bits, each.group_size) for each in side] for side in (gate_up, down)]
    return max(
        plan_experts(sizes.hidden, share, gated, schemes[0], schemes[1], first).nbytes(scale_dtype)
        for first in range(0, sizes.intermediate, share)
    )
