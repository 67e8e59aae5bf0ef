"""A batch in chunks whose scratch memory is bounded, each as the kernels can read it."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch.utils.dlpack import from_dlpack, to_dlpack

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.layout import MatrixLayout

# These also keep every offset into a chunk under 2**31.
MAX_SCRATCH_BYTES = 2**30
MAX_CHUNK_TOKENS = 2**14


def chunks(tokens: int, bytes_per_token: int) -> Iterator[slice]:
    """Chunks of nearly equal size, so that none reads all the weights for just a few tokens."""
    most = min(MAX_CHUNK_TOKENS, MAX_SCRATCH_BYTES // bytes_per_token)
    # A multiple of 8 tokens keeps every chunk's start on a 16-byte boundary.
    size = 8 * ceil_div(tokens, 8 * ceil_div(tokens, max(most // 8, 1) * 8))
    return (slice(start, start + size) for start in range(0, tokens, size))


def as_input(x: torch.Tensor, layout: MatrixLayout) -> torch.Tensor:
    """`x` contiguous, aligned, and as wide as the matrix."""
    if x.shape[1] != layout.padded_columns:
        x = F.pad(x, (0, layout.padded_columns - x.shape[1]))
    if x.stride() != (x.shape[1], 1) or x.data_ptr() % 16:
        x = torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)
    return in_own_storage(x)


def in_own_storage(view: torch.Tensor) -> torch.Tensor:
    """The same memory, cut loose from a storage of 2 GiB or more.

    On AMD, Triton compiles a kernel again for a tensor in such a storage, and that would stall
    the first large batch.
    """
    if view.untyped_storage().nbytes() < 2**31 or view.is_meta:
        return view
    return from_dlpack(to_dlpack(view))
