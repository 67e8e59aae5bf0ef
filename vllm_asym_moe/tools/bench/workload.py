"""One rank's part of a layer, with random weights: the experts, or a dense layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from vllm_asym_moe.core.activation import as_activation
from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.linear import linear
from vllm_asym_moe.core.moe import fused_moe
from vllm_asym_moe.core.packing import pack_experts, pack_linear
from vllm_asym_moe.core.selfcheck import check_experts, check_linear
from vllm_asym_moe.core.share import ExpertsShape
from vllm_asym_moe.core.tiling.plan import Plan, Problem
from vllm_asym_moe.core.weight import QuantizedWeight
from vllm_asym_moe.core.window import Window
from vllm_asym_moe.formats.base import WeightScheme
from vllm_asym_moe.tools.bench.batch import Batch, copies_needed, sample_of
from vllm_asym_moe.tools.bench.cases import (
    random_inputs,
    random_orders,
    random_projections,
    random_weight,
)
from vllm_asym_moe.tools.bench.dense_cases import DenseShard
from vllm_asym_moe.tools.layer_shape import LayerShape, Site
from vllm_asym_moe.tools.machine import measuring_device

# A head sees one token of each request, and its output for a long prompt would take gigabytes.
_HEAD_TOKENS, _CHECKED_HEAD_TOKENS = 256, 32

# Told what is being done, how many steps are finished, and how many there are.
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Shard:
    """A rank's part of the experts, padded out as the plugin pads one that starts in a group."""

    shape: LayerShape
    down: WeightScheme
    local_experts: int
    ep_size: int = 1


def limited(tokens: int, shard: Shard | DenseShard) -> int:
    """The batch that is measured in place of one of so many tokens."""
    return min(tokens, _HEAD_TOKENS) if isinstance(shard, DenseShard) and shard.is_head else tokens


def shards(shape: LayerShape, tp: int, expert_parallel: bool = False) -> list[Shard]:
    """The distinct parts that `tp` ranks hold, the first rank's first."""
    if not 0 < shape.top_k <= shape.experts:
        raise ValueError(f"A token cannot choose {shape.top_k} of {shape.experts} experts.")
    if expert_parallel:
        if not 2 <= tp <= shape.experts:
            raise ValueError(
                f"--enable-expert-parallel needs a --tensor-parallel-size from 2 to "
                f"{shape.experts}, the number of experts, not {tp}."
            )
        counts = dict.fromkeys([ceil_div(shape.experts, tp), shape.experts // tp])
        return [replace(shards(shape, 1)[0], local_experts=n, ep_size=tp) for n in counts]
    if tp < 1 or shape.intermediate % tp:
        raise ValueError(
            f"--tensor-parallel-size {tp} does not divide the experts' intermediate size, "
            f"{shape.intermediate}."
        )
    as_activation(shape.activation, shape.gated)  # raises on one that we lack
    down = shape.down or shape.scheme
    groupings = [shape.scheme.grouping], [down.grouping]
    whole = ExpertsShape(shape.hidden, shape.intermediate, shape.gated, *groupings)
    parts = (
        (
            replace(shape, intermediate=held.columns),
            replace(down, group_size=down.group_size and held.group_size),
        )
        for held in (whole.layout(rank, tp).down for rank in range(tp))
    )
    return [Shard(*part, shape.experts) for part in dict.fromkeys(parts)]


class Workload(ABC):
    order: torch.Tensor | None = None  # int32 [experts, columns], if its inputs are gathered
    window: Window | None = None  # of a dense layer whose share no kernel of vLLM's takes

    def __init__(self, name: str, shape: LayerShape, packed: Any, problem: Problem) -> None:
        self.name, self.shape, self.packed, self.problem = name, shape, packed, problem
        self.device = measuring_device()
        self._copies: list[Any] = []

    @property
    def site(self) -> Site:
        return Site(self.shape, self.device, of_experts=False)

    @property
    @abstractmethod
    def weights(self) -> list[QuantizedWeight]:
        """A dense layer's one, or gate if there is one, up and down."""

    @abstractmethod
    def batch(self, tokens: int, skew: float, checked: int | None = None) -> Batch:
        """`checked` limits the tokens whose answer is computed."""

    @abstractmethod
    def serving_plan(self) -> Plan | None:
        """After the same check as at load."""

    @abstractmethod
    def _ours(self, packed: Any, *inputs: torch.Tensor, **options: Any) -> torch.Tensor: ...

    def our_error(self, batch: Batch, plan: Plan) -> float:
        return batch.error(partial(self._ours, self.packed, backend="triton", plan=plan))

    def our_seconds(self, batch: Batch, plan: Plan) -> float:
        if not self._copies:
            more = range(1, copies_needed(self.packed.nbytes))
            self._copies = [self.packed, *(deepcopy(self.packed) for _ in more)]
        layers = [partial(self._ours, each, backend="triton", plan=plan) for each in self._copies]
        return batch.seconds(layers)

    def free_copies(self) -> None:
        self._copies = []


def workload_of(shard: Shard | DenseShard) -> Workload:
    if not isinstance(shard, DenseShard):
        return ExpertsWorkload(shard)
    return RoundedWorkload(shard) if shard.rounded_from else DenseWorkload(shard)


class ExpertsWorkload(Workload):
    def __init__(self, shard: Shard) -> None:
        shape, generator = shard.shape, torch.Generator(measuring_device()).manual_seed(0)
        local = replace(shape, experts=shard.local_experts)
        weights = random_projections(local, generator, fused=True)
        if shard.down.grouping != shape.scheme.grouping:
            other = local.in_scheme(shard.down)
            weights["down"] = random_weight(other, shape.hidden, shape.intermediate, generator)
        self.has_bias = shape.activation == "swigluoai"  # gpt-oss. Zeros cost what any bias does
        for name, weight in weights.items() if self.has_bias else ():
            weights[name] = replace(
                weight, bias=torch.zeros_like(weight.scale[..., 0], dtype=shape.dtype)
            )
        self.projections, self.ep_size = weights, shard.ep_size
        self.activation = as_activation(shape.activation, shape.gated)
        self.expert_map = None
        if shard.ep_size > 1:  # the rank holds the first experts
            ids = torch.arange(shape.experts, dtype=torch.int32, device=generator.device)
            self.expert_map = ids.masked_fill(ids >= local.experts, -1)
        experts = pack_experts(gate=weights.get("gate"), up=weights["up"], down=weights["down"])
        if shape.reordered:
            self.order = random_orders(local.experts, shape.hidden, generator)
            experts = replace(experts, order=self.order[:, None])
        problem = Problem.of_experts(experts, shape.dtype, shape.top_k, self.expert_map)
        super().__init__("experts", shape, experts, problem)

    @property
    def site(self) -> Site:
        return Site(self.shape, self.device, True, self.ep_size, self.has_bias)

    @property
    def weights(self) -> list[QuantizedWeight]:
        return list(self.projections.values())

    def batch(self, tokens: int, skew: float, checked: int | None = None) -> Batch:
        generator = torch.Generator(self.device).manual_seed(tokens)
        x, weights, ids = random_inputs(self.shape, tokens, generator, skew)
        used, places = ids.unique(return_inverse=True)
        # This rank gets its share of the experts in use, rounded up, so it is never idle.
        local, total = self.problem.local_experts, self.problem.global_experts
        shares = torch.arange(len(used) + 1, device=self.device) * -local // total
        is_local, read = shares.diff() != 0, ceil_div(len(used) * local, total)
        elsewhere = (local + (~is_local).cumsum(0) - 1).int()
        names = torch.randperm(local, generator=generator, device=self.device).int()
        rotations: list[tuple[torch.Tensor, ...]] = [
            (weights, elsewhere.masked_scatter(is_local, part)[places])
            for part in names.split(read)
            if len(part) == read
        ]
        sample = sample_of(tokens, checked, self.device)
        inputs = (each[sample] for each in (x.float(), *rotations[0]))
        expected = self._ours(self.packed, *inputs, backend="torch")
        return Batch(x, rotations, sample, expected, read, ids.numel() / len(used))

    def serving_plan(self) -> Plan | None:
        return check_experts(
            self.packed,
            dtype=self.shape.dtype,
            top_k=self.shape.top_k,
            activation=self.activation,
            expert_map=self.expert_map,
        )

    def _ours(self, packed: Any, *inputs: torch.Tensor, **options: Any) -> torch.Tensor:
        x, weights, ids = inputs
        options |= {"activation": self.activation, "expert_map": self.expert_map}
        return fused_moe(x, packed, weights, ids, **options)


class DenseWorkload(Workload):
    def __init__(self, shard: DenseShard) -> None:
        shape, generator = shard.shape, torch.Generator(measuring_device()).manual_seed(0)
        self.window = window = shard.window
        held = (
            replace(shape, hidden=window.width, group_size=window.group_size) if window else shape
        )
        self.weight = random_weight(held, held.intermediate, held.hidden, generator)
        matrix = pack_linear(self.weight)
        if shape.reordered:
            gathered = window.width if window and window.scattered else shape.hidden
            self.order = random_orders(1, gathered, generator) % shape.hidden
        super().__init__(shard.name, shape, matrix, Problem.of_linear(matrix, shape.dtype))

    @property
    def weights(self) -> list[QuantizedWeight]:
        return [self.weight]

    def batch(self, tokens: int, skew: float, checked: int | None = None) -> Batch:
        x = random_inputs(self.shape, tokens, torch.Generator(self.device).manual_seed(tokens))[0]
        sample = sample_of(tokens, checked, self.device)
        expected = self._ours(self.packed, x[sample].float(), backend="torch")
        return Batch(x, [()], sample, expected, tokens_per_expert=tokens)

    def serving_plan(self) -> Plan | None:
        return check_linear(self.packed, dtype=self.shape.dtype)

    def _ours(self, packed: Any, *inputs: torch.Tensor, **options: Any) -> torch.Tensor:
        x = inputs[0] if self.order is None else inputs[0].index_select(1, self.order[0])
        return linear(self.window.padded(x, 0) if self.window else x, packed, **options)


class RoundedWorkload(DenseWorkload):
    """A layer that vLLM alone holds in 16 bits. Its baseline loads the packed weight's values."""

    def __init__(self, shard: DenseShard) -> None:
        super().__init__(shard)
        del self.weight  # a head's takes a gigabyte
        self.is_head = shard.is_head

    def batch(self, tokens: int, skew: float, checked: int | None = None) -> Batch:
        return super().batch(tokens, skew, _CHECKED_HEAD_TOKENS if self.is_head else checked)
