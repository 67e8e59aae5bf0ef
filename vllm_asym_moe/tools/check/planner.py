"""The ranks, context and offload with which a model starts on some cards."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from vllm_asym_moe.plugin.host_memory import share_to_pin
from vllm_asym_moe.plugin.offload_plan import OffloadPlan, plan_offload
from vllm_asym_moe.tools.check.placement import Model, Placement, Stage, even_partition, splits
from vllm_asym_moe.tools.check.report import HostMemory, Plan
from vllm_asym_moe.tools.machine import GIB, Card

USEFUL_CONTEXT, LEAST_CONTEXT = 16384, 4096
_PROCESS_BYTES = 3 * GIB // 2  # of host memory, for the API server and for each rank: an allowance
_UNLIMITED = 2**60


@dataclass(frozen=True)
class Planner:
    model: Model
    cards: Sequence[Card]
    host_bytes: int | None  # None: whatever it takes
    on_rocm: bool = True
    tp: int | None = None  # these two are the user's, and are kept
    context: int | None = None
    int8: bool = False

    def plan(self) -> Plan | None:
        return self.resident_plan() or self._offloading_plan()

    def resident_plan(self) -> Plan | None:
        """The whole context on the fewest cards, else the longest. Pipelines come second."""
        whole = self.context or self.model.default_context or USEFUL_CONTEXT
        for is_pipeline in (False, True):
            best, longest = None, self.useful_context - 1
            for placement in self.placements(is_pipeline):
                context = placement.longest_context(whole)
                if context > longest and self._host_holds(self._plan(placement, context)):
                    best, longest = placement, context
                if longest == whole:
                    break
            if best:
                return self._plan(best, longest)
        return None

    @property
    def useful_context(self) -> int:
        return self.context or min(USEFUL_CONTEXT, self.model.default_context or USEFUL_CONTEXT)

    @property
    def least_context(self) -> int:
        return self.context or min(LEAST_CONTEXT, self.useful_context)

    @cached_property
    def is_unified(self) -> bool:
        return any(card.is_integrated for card in self.cards)

    def placements(self, is_pipeline: bool | None = None) -> Iterator[Placement]:
        for cards, tp in splits(self.model, [*map(self._beside_host, self.cards)], self.tp):
            if is_pipeline in (None, tp < len(cards)):
                yield Placement.of(self.model, cards, tp, self.int8, self.on_rocm)

    def _offloading_plan(self) -> Plan | None:
        """As little as gives a useful context. Other weights than experts are the last to go."""
        placements = list(self.placements())
        for experts_only in (True, False):
            for context in dict.fromkeys((self.useful_context, self.least_context)):
                fitting = (
                    each for each in placements if self._can_shed(each, context, experts_only)
                )
                plans = filter(self._host_holds, (self._plan(each, context) for each in fitting))
                if best := min(plans, key=lambda plan: plan.offloaded_bytes, default=None):
                    return best
        return None

    def _can_shed(self, placement: Placement, context: int, experts_only: bool) -> bool:
        def most(stage: Stage) -> int:
            experts = sum(layer.nbytes for layer in stage.experts)
            return experts + (0 if experts_only else stage.other_layer_bytes)

        shed = (0 if self.is_unified else most(stage) for stage in placement.stages)
        excesses = (placement.excess(stage, context) for stage in placement.stages)
        return all(excess <= limit for excess, limit in zip(excesses, shed, strict=True))

    def _host_holds(self, plan: Plan) -> bool:
        """A server that pins nothing is given the benefit of the doubt."""
        pins = plan.cpu_offload_gb or plan.host.table_bytes
        return not pins or self.host_bytes is None or plan.host.least_bytes <= self.host_bytes

    def _beside_host(self, card: Card) -> Card:
        """An integrated GPU has what the firmware set aside, and what the host can spare."""
        if not card.is_integrated or self.host_bytes is None:
            return card
        spare = share_to_pin(self.host_bytes - self._host_base(len(self.cards)), len(self.cards))
        room = max(card.dedicated_bytes, spare)  # the driver allocates from one or the other
        return replace(card, used_bytes=max(card.used_bytes, card.memory_bytes - room))

    def _host_base(self, ranks: int) -> int:
        return self.model.table_bytes + (1 + ranks) * _PROCESS_BYTES

    def _plan(self, placement: Placement, context: int) -> Plan:
        stages, tp, ranks = placement.stages, placement.tp, len(placement.cards)
        gib = _rounded_up(max(0, placement.worst_excess(context)), stages[0].weight_bytes)
        base, host = self._host_base(ranks), self.host_bytes
        least, full, actual = (
            [_offload(stage, gib, room) for stage in stages]
            for room in (0, _UNLIMITED, share_to_pin((host or _UNLIMITED) - base, ranks))
        )
        overhead = placement.overhead_bytes(context)
        held = [s.weight_bytes - _freed(each) for s, each in zip(stages, actual, strict=True)]
        left = [s.usable_bytes - overhead - n for s, n in zip(stages, held, strict=True)]
        needed = [placement.kv_bytes(stage, context) for stage in stages]
        tightest = min(range(len(stages)), key=lambda n: left[n] / max(1, needed[n]))
        # torch rounds each tensor that vLLM's offloader pins up to a power of two.
        least_host = base + tp * sum(each.host_bytes + 2 * each.rest for each in least)
        is_shared = self.is_unified and stages[0].usable_bytes > placement.cards[0].dedicated_bytes
        if is_shared:
            least_host += tp * (sum(held) + sum(needed)) + ranks * overhead
        pinned = max(each.host_bytes * bool(each.capacities) for each in full)
        for_cache = bisect_left(range(_UNLIMITED), pinned, key=lambda n: share_to_pin(n, ranks))
        sizes = [len(stage.layers) for stage in stages]
        return Plan(
            gpus=[card.index for card in placement.cards],
            tensor_parallel_size=tp,
            pipeline_parallel_size=len(stages),
            layer_partition=None if sizes == even_partition(sum(sizes), len(sizes)) else sizes,
            max_model_len=context,
            default_max_model_len=self.model.default_context,
            max_num_seqs=self._requests(placement, left),
            gpu_memory_utilization=placement.utilization,
            cpu_offload_gb=gib,
            offloaded_bytes=tp * sum(map(_freed, actual)),
            usable_bytes=stages[tightest].usable_bytes,
            weight_bytes=held[tightest],
            expert_cache_bytes=actual[tightest].pool_bytes,
            host_expert_bytes=actual[tightest].host_bytes,
            overhead_bytes=overhead,
            kv_cache_bytes=left[tightest],
            kv_cache_tokens=context * left[tightest] // max(1, needed[tightest]),
            host=HostMemory(
                least_host,
                max(least_host, base + for_cache) if pinned else None,
                self.model.table_bytes,
                host,
                is_shared,
            ),
        )

    def _requests(self, placement: Placement, left: Sequence[int]) -> int | None:
        """With recurrent layers, vLLM refuses to capture graphs for more requests than blocks."""
        pool = self.model.pool(placement.tp)
        sizes = (max(1, pool.block_bytes(stage.layers)) for stage in placement.stages)
        blocks = max(1, min(nbytes // size for nbytes, size in zip(left, sizes, strict=True)))
        is_short = pool.has_states and blocks < placement.batch.requests
        return 2 ** (blocks.bit_length() - 1) if is_short else None


def _offload(stage: Stage, gib: float, room: int) -> OffloadPlan:
    plan = plan_offload(stage.experts, int(gib * GIB), room)
    return plan._replace(rest=min(plan.rest, stage.other_layer_bytes))


def _freed(plan: OffloadPlan) -> int:
    return plan.host_bytes - plan.pool_bytes + plan.rest


def _rounded_up(nbytes: int, weight_bytes: int) -> float:
    """In GiB, to a tenth, or finer for a model of less than 1 GiB."""
    digits = max(1, 1 - math.floor(math.log10(max(weight_bytes, 1) / GIB)))
    return math.ceil((nbytes + 1) / GIB * 10**digits) / 10**digits if nbytes else 0.0
