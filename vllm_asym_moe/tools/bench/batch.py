"""A layer's inputs with their answer, and how any implementation is checked and timed on them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from vllm_asym_moe.core.accuracy import relative_error
from vllm_asym_moe.core.arguments import interpreting
from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.tools.bench.timing import UNCACHED_BYTES, seconds_per_call

_MAX_COPIES = 512
# A weight that this many tokens share costs far more to multiply than to fetch, on any card.
_COMPUTE_BOUND_TOKENS = 256

# Holds its weights, and takes x, then for experts also topk_weights and topk_ids.
Layer = Callable[..., torch.Tensor]


def copies_needed(nbytes: int) -> int:
    """Copies of a layer that together are larger than the cache."""
    return 1 if interpreting() else min(ceil_div(UNCACHED_BYTES, nbytes), _MAX_COPIES)


def sample_of(tokens: int, most: int | None, device: torch.device) -> torch.Tensor:
    """The tokens that are checked: evenly spread, from the first to the last."""
    return torch.linspace(0, tokens - 1, min(tokens, most or tokens), device=device).round().long()


@dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    # One routing, with its experts renamed so that no two of these read the same one.
    rotations: list[tuple[torch.Tensor, ...]]
    sample: torch.Tensor
    expected: torch.Tensor  # for the sample and the first rotation, from the torch path in float32
    experts_read: int = 1
    tokens_per_expert: float = 1

    def error(self, layer: Layer) -> float:
        with _poisoned_memory():
            y = layer(self.x, *self.rotations[0])
        return relative_error(y[self.sample], self.expected) if y.isfinite().all() else math.inf

    def seconds(self, copies: Sequence[Layer]) -> float:
        """The time of a call, over every rotation on every copy. A slow call needs fewer copies."""
        count = ceil_div(len(copies), math.ceil(self.tokens_per_expert / _COMPUTE_BOUND_TOKENS))
        return seconds_per_call(
            [partial(layer, self.x, *each) for each in self.rotations for layer in copies[:count]]
        )


@contextmanager
def _poisoned_memory() -> Iterator[None]:
    """New tensors hold NaN. Else they may hold the right answer, left by the kernel before."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
