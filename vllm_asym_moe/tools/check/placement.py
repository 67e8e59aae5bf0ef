"""The ways to spread a model over some cards, and the memory that each card then needs."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.model_config import model_type, text_config
from vllm_asym_moe.checkpoint.names import LANGUAGE, is_host_table
from vllm_asym_moe.plugin.compat import Release
from vllm_asym_moe.plugin.offload_plan import Layer
from vllm_asym_moe.tools.check.budget import Batch, Overhead, usable_bytes, utilization_for
from vllm_asym_moe.tools.check.kv_cache import Pool, default_context
from vllm_asym_moe.tools.check.kv_layers import KvLayers
from vllm_asym_moe.tools.check.weights import RankWeights, rank_weights, rounded_bytes
from vllm_asym_moe.tools.machine import Card

# vLLM's classes for these model types have no pipeline stages.
_NO_PIPELINE = ("alice_ai", "diffusion_gemma_text", "zaya")
# Sizes that ranks must divide, besides those that `rank_weights` knows.
_SHARED_HEADS = ("linear_num_key_heads", "linear_num_heads", "mamba_n_heads", "mamba_num_heads")


class Model:
    """A checkpoint's sizes, for any number of ranks."""

    def __init__(self, checkpoint: Checkpoint, ours: set[str], release: Release) -> None:
        self.checkpoint, self.release = checkpoint, release
        self.default_context = default_context(checkpoint.model_config, release)
        tables = (module for name, module in checkpoint.dense.items() if is_host_table(name))
        self.table_bytes = sum(module.nbytes for module in tables)
        self._ours = ours
        self.weights, self.by_layer = cache(self._weights), cache(self._by_layer)
        self.pool = cache(self._pool)

    @cached_property
    def kv_layers(self) -> KvLayers:
        return KvLayers(self.checkpoint)

    @cached_property
    def overhead(self) -> Overhead:
        return Overhead(self.checkpoint, self.kv_layers)

    def divides(self, tp: int) -> bool:
        sizes = map(text_config(self.checkpoint.model_config).get, _SHARED_HEADS)
        return not any(type(n) is int and n % tp for n in sizes) and not self.weights(tp).problems

    @property
    def has_stages(self) -> bool:
        config = self.checkpoint.model_config
        is_entangled = self.table_bytes or text_config(config).get("num_kv_shared_layers")
        return not (is_entangled or self.kv_layers.is_rough or model_type(config) in _NO_PIPELINE)

    def layer_of(self, name: str) -> int | None:
        """None for what every stage may hold, such as the embedding or an encoder."""
        tower, layer = self.checkpoint.towers.place_of(name)
        return layer if tower == LANGUAGE else None

    def _weights(self, tp: int) -> RankWeights:
        return rank_weights(self.checkpoint, self._ours, tp)

    def _by_layer(self, tp: int, int8: bool) -> Counter[int | None]:
        held = dict(self.weights(tp).held)
        for names, _, rounded in rounded_bytes(self.checkpoint, tp) if int8 else ():
            held |= dict.fromkeys(names, 0) | {names[0]: rounded}
        sums = Counter[int | None]()
        for name, nbytes in held.items():
            sums[self.layer_of(name)] += nbytes
        return sums

    def _pool(self, tp: int) -> Pool:
        return Pool.of(self.kv_layers.caches(tp), self.kv_layers.is_rough)


class Stage(NamedTuple):
    """One pipeline stage, on the tightest of its cards."""

    layers: range
    usable_bytes: int
    weight_bytes: int
    experts: list[Layer]
    other_layer_bytes: int  # what vLLM's offloader can take besides those


@dataclass(frozen=True)
class Placement:
    model: Model
    cards: Sequence[Card]
    tp: int
    stages: list[Stage]
    utilization: float | None

    @classmethod
    def of(
        cls, model: Model, cards: Sequence[Card], tp: int, int8: bool, on_rocm: bool
    ) -> "Placement":
        utilization = utilization_for(cards)
        usable = [usable_bytes(card, utilization, model.release, on_rocm) for card in cards]
        rooms = [min(usable[first : first + tp]) for first in range(0, len(cards), tp)]
        by_layer, count = model.by_layer(tp, int8), model.kv_layers.layers
        sizes = even_partition(count, len(rooms))
        if len(rooms) > 1 and max(rooms) > 1.1 * min(rooms):
            fixed = by_layer[None] + model.overhead.nbytes(Batch.on(cards[0]), tp, len(cards), 0)
            in_layers = by_layer.total() - by_layer[None]
            sizes = _partition(count, [room - fixed for room in rooms], in_layers)
        stages = []
        for room, ends in zip(rooms, pairwise(accumulate(sizes, initial=0)), strict=True):
            layers, named = range(*ends), model.weights(tp).experts
            experts = [each for name, each in named.items() if model.layer_of(name) in layers]
            held = sum(by_layer[layer] for layer in layers)
            other = held - sum(each.nbytes for each in experts)
            stages.append(Stage(layers, room, held + by_layer[None], experts, other))
        return cls(model, cards, tp, stages, utilization)

    @property
    def batch(self) -> Batch:
        return max(map(Batch.on, self.cards))

    def overhead_bytes(self, context: int) -> int:
        return self.model.overhead.nbytes(self.batch, self.tp, len(self.cards), context)

    def kv_bytes(self, stage: Stage, context: int) -> int:
        in_flight = (len(self.stages) + 1) * self.batch.tokens
        return self.model.pool(self.tp).needed_bytes(stage.layers, context, in_flight)

    def excess(self, stage: Stage, context: int) -> int:
        """What must leave the stage's card. Negative: that much is to spare."""
        needed = stage.weight_bytes + self.overhead_bytes(context) + self.kv_bytes(stage, context)
        return needed - stage.usable_bytes

    def worst_excess(self, context: int) -> int:
        return max(self.excess(stage, context) for stage in self.stages)

    def longest_context(self, most: int) -> int:
        """With nothing offloaded. `most`, or a multiple of 1,024 below it."""
        if self.worst_excess(most) <= 0:
            return most
        return 1024 * bisect_right(range(1024, most, 1024), 0, key=self.worst_excess)


def splits(model: Model, cards: Sequence[Card], tp: int | None) -> Iterator[tuple[list[Card], int]]:
    """Each choice of cards with its tensor-parallel size, the fewest cards first."""
    kinds: dict[str, list[Card]] = {}  # vLLM picks its kernels for one architecture
    for card in cards:
        kinds.setdefault(card.architecture, []).append(card)
    for count in [tp] if tp else range(1, len(cards) + 1):
        for alike in (each for each in kinds.values() if len(each) >= count):
            roomiest = sorted(alike, key=lambda card: -card.free_bytes)[:count]
            roomiest.sort(key=lambda card: card.index)
            for chosen in [alike[:count]] + [roomiest] * (roomiest != alike[:count]):
                yield from ((chosen, width) for width in ([tp] if tp else _widths(model, chosen)))


def even_partition(layers: int, stages: int) -> list[int]:
    """vLLM's default, whose last stage never gets a spare layer."""
    spare = range(stages - 1 - layers % stages, stages - 1)
    return [layers // stages + (stage in spare) for stage in range(stages)]


def _widths(model: Model, cards: Sequence[Card]) -> Iterator[int]:
    """The widest that divides the model. Unequal cards are used best as stages of their own."""
    count = len(cards)
    powers = (2**n for n in reversed(range(count.bit_length())))
    widest = next(tp for tp in powers if tp == 1 or (count % tp == 0 and model.divides(tp)))
    is_unequal = max(c.memory_bytes for c in cards) > 1.1 * min(c.memory_bytes for c in cards)
    for tp in dict.fromkeys((widest, 1) if is_unequal else (widest,)):
        if tp == count or (model.has_stages and count // tp <= model.kv_layers.layers):
            yield tp


def _partition(layers: int, rooms: Sequence[int], total_bytes: int) -> list[int]:
    """By their room. Every stage offloads as much as the others, so any lack is shared evenly."""
    sizes, each = [1] * len(rooms), max(total_bytes, sum(rooms)) / layers
    for _ in range(layers - len(rooms)):
        sizes[max(range(len(rooms)), key=lambda stage: rooms[stage] - each * sizes[stage])] += 1
    return sizes
