"""Checkpoints that store gate and up as one tensor.

vLLM cuts such a tensor in two along its first axis and passes the halves on as gate and up. Mostly
that is what they are. They are not when the rows are interleaved, when the cut falls inside a word
of zero points, or when vLLM has guessed that the tensor is transposed. Then we join them again.
"""

from dataclasses import replace

import torch

from vllm_asym_moe.checkpoint.tensor_rules import ZERO_POINT, WeightRules
from vllm_asym_moe.core.bitpack import unpack_codes
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.moe.staging import Projection
from vllm_asym_moe.plugin.validation import check_tensor


class GateUpJoiner:
    def __init__(self, interleaved: bool) -> None:
        self._interleaved = interleaved
        self._first_halves: dict[tuple[int, str], torch.Tensor] = {}

    def needs_whole(
        self,
        name: str,
        tensor: torch.Tensor,
        suffix: str,
        projection: Projection,
        rules: WeightRules,
    ) -> bool:
        if projection.places == 1 or tensor.numel() == 0 or tensor.ndim == 0:
            return False
        if _is_transposed(tensor) and rules.problem(suffix, tensor.dtype, tensor.shape):
            return True
        in_words = suffix == ZERO_POINT and tensor.dtype == torch.int32
        cut_in_word = in_words and len(tensor) * 32 != rules.out_features * rules.format.bits
        if not self._interleaved and not cut_in_word:
            return False
        return _is_half(name, tensor, len(projection.formats))

    def join(self, half: torch.Tensor, suffix: str, expert: int) -> torch.Tensor | None:
        """None for the first half, the tensor as it was stored for the second."""
        first = self._first_halves.pop((expert, suffix), None)
        if first is None:
            self._first_halves[expert, suffix] = half
            return None
        return (
            torch.cat([first.mT, half.mT], 1) if _is_transposed(first) else torch.cat([first, half])
        )


def split_gate_up(
    name: str,
    tensor: torch.Tensor,
    suffix: str,
    rules: WeightRules,
    dtype: torch.dtype,
    interleaved: bool,
) -> tuple[torch.Tensor, ...]:
    """Gate's and up's tensors. `rules` are those of one of them."""
    whole = replace(rules, out_features=2 * rules.out_features)
    check_tensor(name, suffix, tensor, whole, dtype)
    if suffix == ZERO_POINT and tensor.dtype == torch.int32:
        bits = rules.format.bits
        with reported(ValueError, about=name):
            unsigned = unpack_codes(tensor.mT, bits, whole.out_features).mT
        tensor = (unsigned.short() - 2 ** (bits - 1)).to(torch.int8)
    return (tensor[0::2], tensor[1::2]) if interleaved else tensor.chunk(2)


def _is_transposed(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 2 and tensor.shape[1] > 1 and tensor.stride(0) < tensor.stride(1)


def _is_half(name: str, tensor: torch.Tensor, num_experts: int) -> bool:
    """vLLM passes a half under the same name as a whole, so only its memory tells them apart."""
    source = tensor._base
    size = tensor.untyped_storage().nbytes() if source is None else source.nbytes
    share = size / tensor.nbytes
    if round(share) == 2 or round(share / num_experts) == 2:
        return True
    if share in (1, num_experts):
        return False
    raise AsymMoEError(
        f"{name} is part of a larger buffer, so we cannot tell whether gate and up were stored "
        "as one tensor. Use --load-format safetensors"
    )
