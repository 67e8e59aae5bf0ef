"""A layer with random weights, and batches that read them from memory, never from a cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch

from vllm_asym_moe.core.accuracy import relative_error
from vllm_asym_moe.core.activation import as_activation
from vllm_asym_moe.core.arguments import interpreting
from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.layout import PackedExperts
from vllm_asym_moe.core.moe import fused_moe
from vllm_asym_moe.core.packing import pack_experts
from vllm_asym_moe.core.shard import ExpertsShape
from vllm_asym_moe.core.tiling.plan import Plan, Problem
from vllm_asym_moe.core.weight import Scheme
from vllm_asym_moe.tools.bench.cases import (
    LayerShape,
    random_inputs,
    random_projections,
    random_weight,
)
from vllm_asym_moe.tools.bench.timing import UNCACHED_BYTES, measuring_device, seconds_per_call

MAX_TOKENS = 8192
_MAX_COPIES = 512

Weights = TypeVar("Weights")
# Told what is being done, how many steps are finished, and how many there are.
Progress = Callable[[str, int, int], None]


def token_counts(most: int) -> list[int]:
    return [2**power for power in range(most.bit_length())]


@dataclass(frozen=True)
class Shard:
    """A rank's part of a layer, padded out as the plugin pads one that starts inside a group."""

    shape: LayerShape
    down_group_size: int | None


def shards(shape: LayerShape, tp: int) -> list[Shard]:
    """The distinct parts that `tp` ranks hold, the first rank's first."""
    if not 0 < shape.top_k <= shape.experts:
        raise ValueError(f"A token cannot choose {shape.top_k} of {shape.experts} experts.")
    if tp < 1 or shape.intermediate % tp:
        raise ValueError(f"--tp {tp} does not divide the experts' width, {shape.intermediate}.")
    as_activation(shape.activation, shape.gated)  # raises on one that we lack
    schemes = [Scheme(shape.bits, shape.group_size)]
    whole = ExpertsShape(shape.hidden, shape.intermediate, shape.gated, schemes, schemes)
    downs = (whole.layout(rank, tp).down for rank in range(tp))
    parts = (
        Shard(replace(shape, intermediate=down.columns), shape.group_size and down.group_size)
        for down in downs
    )
    return list(dict.fromkeys(parts))


@dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    topk_weights: torch.Tensor
    # One routing, with its experts renamed so that no two of these share an expert.
    rotations: list[torch.Tensor]
    expected: torch.Tensor  # for the first rotation, from the torch path in float32
    experts_read: int


class Workload:
    def __init__(self, shard: Shard) -> None:
        self.shape, self.device = shard.shape, measuring_device()
        shape, generator = self.shape, torch.Generator(self.device).manual_seed(0)
        self.projections = random_projections(shape, generator)
        if shard.down_group_size != shape.group_size:
            finer = replace(shape, group_size=shard.down_group_size)
            self.projections["down"] = random_weight(
                finer, shape.hidden, shape.intermediate, generator
            )
        self.activation = as_activation(shape.activation, shape.gated)
        self.experts = pack_experts(
            gate=self.projections.get("gate"),
            up=self.projections["up"],
            down=self.projections["down"],
        )
        self.problem = Problem.of_experts(self.experts, shape.dtype, shape.top_k)
        self._copies = self.copies(self.experts)

    def copies(self, weights: Weights) -> list[Weights]:
        """Enough of this layer, in any layout, that together they are larger than the cache."""
        count = 1 if interpreting() else ceil_div(UNCACHED_BYTES, self.experts.nbytes)
        return [weights, *(deepcopy(weights) for _ in range(min(count, _MAX_COPIES) - 1))]

    def batch(self, tokens: int, skew: float) -> Batch:
        generator = torch.Generator(self.device).manual_seed(tokens)
        x, weights, ids = random_inputs(self.shape, tokens, generator, skew)
        used, ranks = ids.unique(return_inverse=True)
        names = torch.randperm(self.shape.experts, generator=generator, device=self.device).int()
        rotations = [part[ranks] for part in names.split(len(used)) if len(part) == len(used)]
        expected = fused_moe(
            x.float(),
            self.experts,
            weights,
            rotations[0],
            activation=self.activation,
            backend="torch",
        )
        return Batch(x, weights, rotations, expected, len(used))

    def our_error(self, batch: Batch, plan: Plan) -> float:
        with poisoned_memory():
            y = self._ours(batch, plan, self.experts, batch.rotations[0])
        return relative_error(y, batch.expected)

    def our_seconds(self, batch: Batch, plan: Plan) -> float:
        return seconds(partial(self._ours, batch, plan), self._copies, batch)

    def _ours(
        self, batch: Batch, plan: Plan, experts: PackedExperts, ids: torch.Tensor
    ) -> torch.Tensor:
        inputs = batch.x, experts, batch.topk_weights, ids
        return fused_moe(*inputs, activation=self.activation, backend="triton", plan=plan)


def seconds(
    layer: Callable[[Weights, torch.Tensor], object], copies: Sequence[Weights], batch: Batch
) -> float:
    """The time of `layer(weights, topk_ids)`, over every rotation on every copy."""
    calls = [partial(layer, weights, ids) for ids in batch.rotations for weights in copies]
    return seconds_per_call(calls)


@contextmanager
def poisoned_memory() -> Iterator[None]:
    """New tensors hold NaN. Else they may hold the right answer, left by the kernel before."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
