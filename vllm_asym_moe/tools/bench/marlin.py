"""vLLM's Marlin kernel for int4 experts with zero points, the second baseline on NVIDIA."""

from typing import Any

import torch

from vllm_asym_moe.core.bitpack import pack_codes
from vllm_asym_moe.tools.bench.vllm_layer import VllmLayer, VllmMatrix
from vllm_asym_moe.tools.bench.vllm_steps import AlignedSlots

_UINT4 = 4 << 8 | 1 << 50  # vLLM's ScalarType id: four mantissa bits, and its default NaN rule
_LOCKS_PER_MULTIPROCESSOR = 4
_BLOCK_ROWS = (8, 16, 32, 48, 64)


class MarlinMatrix(VllmMatrix):
    """codes int32 [E, K / 16, 2 N], scale [E, groups, N], zero int32 [E, groups, N / 8]."""

    @classmethod
    def from_codes(
        cls, codes: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor, bits: int
    ) -> "MarlinMatrix":
        experts, rows, columns = codes.shape
        groups = scale.shape[-1]
        if bits != 4 or rows % 64 or columns % 64 or groups == 1:
            raise ValueError("it takes int4 in groups, and sizes that are multiples of 64")
        # Tiles of 64 rows by 16 columns, in the order in which a warp's threads hold them.
        codes = codes.view(experts, rows // 64, 4, 2, 8, columns // 16, 2, 4, 2)
        codes = codes.permute(0, 5, 1, 4, 7, 2, 8, 3, 6).reshape(experts, columns // 16, -1)
        scale = scale.mT.reshape(experts, groups, -1, 8, 8).mT.reshape(experts, groups, rows)
        zero = zero.mT.reshape(experts, groups, -1, 4, 2, 8).permute(0, 1, 2, 5, 4, 3).flatten(2)
        return cls(pack_codes(codes, 4), scale, pack_codes(zero, 4), bits, columns // groups)

    @property
    def rows(self) -> int:
        return self.scale.shape[2]


class Marlin(VllmLayer):
    """vLLM's layer with another GEMM: `op` is `_moe_C.moe_wna16_marlin_gemm`."""

    def __init__(self, op: Any, multiprocessors: int, device: torch.device) -> None:
        self._op = op
        locks = multiprocessors * _LOCKS_PER_MULTIPROCESSOR
        self._locks = torch.zeros(locks, dtype=torch.int32, device=device)
        self._no_weights = torch.empty(1, dtype=torch.float32, device=device)

    def tiles(
        self, gate_up: VllmMatrix, down: VllmMatrix, tokens: int, top_k: int
    ) -> dict[str, int]:
        slots_each = tokens * top_k / len(down.codes)
        roomy = (rows for rows in _BLOCK_ROWS if slots_each < 0.9 * rows)
        return {"BLOCK_SIZE_M": next(roomy, _BLOCK_ROWS[-1])}

    def matmul(
        self,
        x: torch.Tensor,
        matrix: VllmMatrix,
        out: torch.Tensor,
        blocks: AlignedSlots,
        tiles: dict[str, int],
        topk_weights: torch.Tensor | None = None,
    ) -> None:
        out = out.flatten(0, 1)
        known = {
            "a": x,
            "c_or_none": out,
            "b_q_weight": matrix.codes,
            "b_scales": matrix.scale,
            "b_zeros_or_none": matrix.zero,
            "workspace": self._locks,
            "sorted_token_ids": blocks.slots,
            "expert_ids": blocks.experts,
            "num_tokens_past_padded": blocks.padded_count,
            "topk_weights": self._no_weights if topk_weights is None else topk_weights,
            "moe_block_size": tiles["BLOCK_SIZE_M"],
            "top_k": len(out) // len(x),
            "mul_topk_weights": topk_weights is not None,
            "b_type_id": _UINT4,
            "size_m": len(x),
            "size_n": matrix.rows,
            "size_k": x.shape[1],
            "is_full_k": True,
            "use_atomic_add": False,
            "use_fp32_reduce": True,
            "is_zp_float": False,
            "thread_k": -1,
            "thread_n": -1,
            "blocks_per_sm": -1,
        }
        # Releases differ in which optional tensors they take.
        self._op(*(known.get(argument.name) for argument in self._op.default._schema.arguments))
