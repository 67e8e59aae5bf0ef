"""What was decided for each layer as vLLM built it, which its tensors must then be made to fit."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch

from vllm_asym_moe.formats.base import WeightScheme
from vllm_asym_moe.formats.experts import ExpertSchemes
from vllm_asym_moe.plugin import compat, support
from vllm_asym_moe.plugin.source import Source


@dataclass(frozen=True)
class Claim:
    source: Source
    prefix: str


@dataclass(frozen=True)
class DenseClaim(Claim):
    scheme: WeightScheme | None  # None: the layer is unquantized
    modules: tuple[str, ...] = ()  # the checkpoint's, which it is loaded from
    unpack_reason: str | None = None  # why it is unquantized, if they are not
    ranks: int = 1  # that share its inputs

    @property
    def built(self) -> WeightScheme | None:
        return self.scheme and support.dense_scheme(self.scheme, compat.release())


@dataclass(frozen=True)
class ExpertsClaim(Claim):
    schemes: ExpertSchemes | None  # None: the layer is unquantized
    hidden: int
    intermediate: int  # of all ranks together
    projections: tuple[str, ...]  # vLLM's names for them
    has_bias: bool
    interleaved: bool  # gate and up, where they are stored as one weight
    ours: bool = False  # our kernels serve the layer

    def size(self, role: str) -> tuple[int, int]:
        size = self.intermediate, self.hidden
        return size[::-1] if role == "down" else size


CLAIMS: WeakKeyDictionary[torch.nn.Module, Claim] = WeakKeyDictionary()
