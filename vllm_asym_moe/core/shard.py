"""A tensor-parallel rank's share of a layer's experts."""

from collections.abc import Collection
from dataclasses import dataclass

from vllm_asym_moe.core.layout import ExpertsLayout, plan_experts
from vllm_asym_moe.core.weight import Scheme


@dataclass(frozen=True)
class ExpertsShape:
    """All that the layout of a whole layer's experts depends on."""

    hidden: int
    intermediate: int
    gated: bool
    gate_up: Collection[Scheme]
    down: Collection[Scheme]

    def channels(self, rank: int, ranks: int) -> range:
        """The intermediate channels that `rank` holds."""
        share = self.intermediate // ranks
        return range(rank * share, (rank + 1) * share)

    def layout(self, rank: int, ranks: int) -> ExpertsLayout:
        own = self.channels(rank, ranks)
        return plan_experts(self.hidden, len(own), self.gated, self.gate_up, self.down, own.start)
