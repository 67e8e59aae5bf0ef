"""What vLLM lets itself use of a card, and what it needs there besides weights and the KV cache."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.model_config import declared_size, text_config
from vllm_asym_moe.checkpoint.names import ENCODER
from vllm_asym_moe.core.pipeline.chunks import MAX_SCRATCH_BYTES
from vllm_asym_moe.plugin.compat import Release
from vllm_asym_moe.plugin.offload_plan import free_margin
from vllm_asym_moe.tools.check.kv_cache import OLDEST_READ
from vllm_asym_moe.tools.check.kv_layers import LATENTS, UP_PROJECTIONS, KvLayers
from vllm_asym_moe.tools.machine import GIB, Card

# vLLM's own figures.
UTILIZATION = 0.92
_LATENT_WORKSPACE_TOKENS = 2**16
_INDEXER_BYTES_PER_TOKEN, _INDEXER_LOGITS = 40 * 132, GIB // 2

# Our allowances, which no card has confirmed.
_DRIFT = GIB // 4  # of a desktop's use, between this check and the start
_GRAPHS_AND_RUNTIME = 5 * GIB // 4
_COLLECTIVES = GIB // 2
_ENCODER = 2 * GIB  # for the largest image or video, which vLLM tries at the start
_COPIES_OF_LOGITS, _COPIES_OF_STATES = 6, 24


class Batch(NamedTuple):
    """The defaults of --max-num-batched-tokens and --max-num-seqs."""

    tokens: int
    requests: int

    @classmethod
    def on(cls, card: Card) -> "Batch":
        if card.memory_bytes < 70 * GIB:
            return cls(2048, 256)
        return cls(8192 if card.memory_bytes < 160 * GIB else 16384, 1024)


def utilization_for(cards: Sequence[Card]) -> float | None:
    """vLLM refuses to start unless that share of each card is free. None: its default is."""
    share = min((card.free_bytes - _DRIFT) / card.memory_bytes for card in cards)
    # Of memory that it shares with the host, vLLM would otherwise take all.
    if share >= UTILIZATION and not any(card.is_integrated for card in cards):
        return None
    return max(0.0, min(UTILIZATION, math.floor(100 * share) / 100))


def usable_bytes(card: Card, utilization: float | None, release: Release, on_rocm: bool) -> int:
    """Newer releases take all but a margin, and fall back on the share if the driver cannot."""
    share = int(card.memory_bytes * (UTILIZATION if utilization is None else utilization))
    if release <= OLDEST_READ:
        return share
    return max(0, min(share, card.free_bytes - free_margin(on_rocm)))


class Overhead:
    """Activations at their peak, the kernels' scratch memory, graphs, and the runtime."""

    def __init__(self, checkpoint: Checkpoint, kv_layers: KvLayers) -> None:
        config, blocks = checkpoint.model_config, kv_layers.blocks
        hidden = text_config(config).get("hidden_size")
        self._hidden = hidden if type(hidden) is int else declared_size(config, "hidden") or 0
        self._vocabulary = declared_size(config, "vocabulary") or 2**18
        top_k = declared_size(config, "top_k") or 8
        layers = checkpoint.expert_layers.values()
        self._scratch = max((4 * top_k * (n.hidden + n.intermediate) for n in layers), default=0)
        latent = (block for block in blocks if block.size(*LATENTS))
        self._latent_rows = max((block.size(*UP_PROJECTIONS) for block in latent), default=0)
        self._is_sparse = any(block.index_bytes for block in blocks)
        self.has_encoder = any(
            checkpoint.towers.place_of(name).tower == ENCODER for name in checkpoint.dense
        )

    def nbytes(self, batch: Batch, tp: int, ranks: int, context: int) -> int:
        forward = 2 * _COPIES_OF_STATES * batch.tokens * self._hidden
        forward += min(MAX_SCRATCH_BYTES, batch.tokens * self._scratch)
        forward += 2 * _LATENT_WORKSPACE_TOKENS * self._latent_rows // tp
        forward += self._is_sparse * (_INDEXER_LOGITS + _INDEXER_BYTES_PER_TOKEN * context)
        sampler = 4 * _COPIES_OF_LOGITS * batch.requests * self._vocabulary
        peak = forward + max(sampler, _ENCODER * self.has_encoder)
        return peak + _GRAPHS_AND_RUNTIME + _COLLECTIVES * (ranks > 1)
