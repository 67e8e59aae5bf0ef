"""How LoRA gets into a layer. The caller computes the adapters' terms, and we add them in place."""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F

from vllm_asym_moe.core.layout import ExpertsLayout


class Adapter(Protocol):
    """The adapters of one batch. Each method gets the slots of some of its `tokens`, in order.

    A slot is one token's one choice. All tensors have the dtype of the layer's input. The rows of
    skipped slots may hold anything.
    """

    def add_gate_up(self, y: torch.Tensor, tokens: slice) -> None:
        """Add to `y`, [slots, gate's channels and then up's], what precedes the activation."""

    def add_down(self, y: torch.Tensor, h: torch.Tensor, tokens: slice) -> None:
        """Add to `y`, [slots, hidden], down's term for `h`, [slots, channels], times its weight."""


@dataclass(frozen=True)
class Delta:
    """What each slot adds to a GEMM's result. The matrix has `lead` channels of padding first."""

    values: torch.Tensor  # [slots, projections * channels]
    projections: int = 1  # 2 where the matrix interleaves gate and up
    lead: int = 0

    @property
    def channels(self) -> int:
        return self.values.shape[1] // self.projections

    def in_rows(self, rows: int) -> torch.Tensor:
        """float32 [slots, rows], as the matrix orders them."""
        values = self.values.unflatten(1, (self.projections, -1)).mT.flatten(1).float()
        before = self.lead * self.projections
        return F.pad(values, (before, rows - before - values.shape[1]))


@dataclass(frozen=True)
class Adapted:
    """Some tokens of a batch, between the adapter's channels and the layout's padded ones."""

    adapter: Adapter
    layout: ExpertsLayout
    tokens: slice

    def gate_up(self, like: torch.Tensor, slots: int) -> Delta:
        projections = 1 + self.layout.gated
        values = like.new_zeros(slots, projections * self.layout.channels)
        self.adapter.add_gate_up(values, self.tokens)
        return Delta(values, projections, self.layout.lead)

    def add_down(self, y: torch.Tensor, h: torch.Tensor) -> None:
        self.adapter.add_down(y, h.narrow(1, self.layout.lead, self.layout.channels), self.tokens)

    def down(self, h: torch.Tensor) -> Delta:
        values = h.new_zeros(len(h), self.layout.hidden_size)
        self.add_down(values, h)
        return Delta(values)
