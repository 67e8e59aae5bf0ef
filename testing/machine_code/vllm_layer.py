"""vLLM's Triton path for zero-point experts, put together from its source, without vLLM."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton.language as tl

from testing.machine_code.vllm_source import VllmPackage
from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.weight import QuantizedWeight

_FIELDS = ("codes", "scale", "zero")
_COMPUTE_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@dataclass(frozen=True)
class VllmMatrix:
    """One projection of every expert, as vLLM's kernel reads it."""

    codes: torch.Tensor  # uint8 [E, N, K * bits / 8]
    scale: torch.Tensor  # [E, N, K / group_size]
    zero: torch.Tensor  # uint8 [E, N * bits / 8, K / group_size]
    bits: int
    group_size: int

    @classmethod
    def from_codes(
        cls, codes: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor, bits: int
    ) -> "VllmMatrix":
        """From one unsigned byte a code: `codes` [E, N, K], `scale` and `zero` [E, N, groups]."""
        group_size = codes.shape[-1] // scale.shape[-1]
        if bits == 4:
            codes = codes[..., 0::2] | codes[..., 1::2] << 4
            zero = zero[:, 0::2] | zero[:, 1::2] << 4
        return cls(codes.contiguous(), scale.contiguous(), zero.contiguous(), bits, group_size)

    @property
    def rows(self) -> int:
        return self.scale.shape[1]


def vllm_matrices(projections: dict[str, QuantizedWeight]) -> tuple[VllmMatrix, VllmMatrix]:
    """vLLM's two matrices from the arguments of `pack_experts`: gate above up, and down."""

    def joined(parts: Sequence[object], axis: int) -> dict[str, Any]:
        return {name: torch.cat([getattr(part, name) for part in parts], axis) for name in _FIELDS}

    def convert(*names: str) -> VllmMatrix:
        weights = [projections[name] for name in names if name in projections]
        experts = []
        for index in range(weights[0].num_experts):  # one at a time, since unpacked they are large
            parts = [weight.select(slice(index, index + 1)).unpack() for weight in weights]
            experts.append(VllmMatrix.from_codes(**joined(parts, 1), bits=weights[0].bits))
        return replace(experts[0], **joined(experts, 0))

    return convert("gate", "up"), convert("down")


class AlignedSlots(NamedTuple):
    """Slots sorted by expert, each expert's padded to whole blocks with the slot count."""

    slots: torch.Tensor
    experts: torch.Tensor
    padded_count: torch.Tensor


def _sort_into_blocks(topk_ids: torch.Tensor, rows: int, num_experts: int) -> AlignedSlots:
    ids, order = topk_ids.flatten().long().sort(stable=True)
    counts = ids.new_zeros(num_experts).scatter_add_(0, ids, torch.ones_like(ids))
    padding = -counts % rows
    ends = (counts + padding).cumsum(0)
    positions = torch.arange(len(ids), device=ids.device) + (padding.cumsum(0) - padding)[ids]
    most = min(len(ids) + num_experts * (rows - 1), len(ids) * rows)
    slots = ids.new_full((most,), len(ids))
    slots[positions] = order
    starts = torch.arange(ceil_div(most, rows), device=ids.device) * rows
    experts = torch.searchsorted(ends, starts, right=True)
    return AlignedSlots(slots.int(), experts.int(), ends[-1:].int())


class VllmLayer:
    def __init__(self, package: VllmPackage) -> None:
        self._package = package

    def tiles(
        self, gate_up: VllmMatrix, down: VllmMatrix, tokens: int, top_k: int
    ) -> dict[str, int]:
        return self._package.choose_tiles(
            gate_up.codes.shape,
            down.codes.shape,
            top_k,
            f"int{down.bits}_w{down.bits}a16",
            tokens,
            [0, down.group_size],
        )

    def matmul(
        self,
        x: torch.Tensor,
        matrix: VllmMatrix,
        out: torch.Tensor,
        blocks: AlignedSlots,
        tiles: dict[str, int],
        topk_weights: torch.Tensor | None = None,
    ) -> None:
        """Fill `out` [tokens, top_k, N] from `x`, which has a row for each token or each slot."""
        self._package.launch(
            x,
            matrix.codes,
            out,
            matrix.scale,
            matrix.zero,
            topk_weights,
            *blocks,
            mul_routed_weight=topk_weights is not None,
            top_k=out.shape[0] * out.shape[1] // len(x),
            config=tiles,
            compute_type=_COMPUTE_TYPES[x.dtype],
            use_int8_w8a16=matrix.bits == 8,
            use_int4_w4a16=matrix.bits == 4,
            block_shape=[0, matrix.group_size],
        )

    def moe(
        self,
        x: torch.Tensor,
        gate_up: VllmMatrix,
        down: VllmMatrix,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
    ) -> torch.Tensor:
        """The layer: two GEMMs, with its sort, SwiGLU and sum in torch."""
        tokens, top_k = topk_ids.shape
        tiles = self.tiles(gate_up, down, tokens, top_k)
        blocks = _sort_into_blocks(topk_ids, tiles["BLOCK_SIZE_M"], len(down.codes))
        projected = x.new_empty(tokens, top_k, gate_up.rows)
        self.matmul(x, gate_up, projected, blocks, tiles)
        weighted = x.new_empty(tokens, top_k, down.rows)
        gate, up = projected.flatten(0, 1).float().chunk(2, -1)
        self.matmul((F.silu(gate) * up).to(x.dtype), down, weighted, blocks, tiles, topk_weights)
        return weighted.sum(1)
