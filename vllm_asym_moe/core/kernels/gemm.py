"""What the decode and the grouped kernel both take."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from vllm_asym_moe.core.activation import Activation
from vllm_asym_moe.core.adapter import Adapted, Delta
from vllm_asym_moe.core.kernels.activation import ActivationConstants
from vllm_asym_moe.core.kernels.epilogue import DeltaConstants
from vllm_asym_moe.core.kernels.unpack import constants_of
from vllm_asym_moe.core.layout import PackedMatrix


@dataclass(frozen=True)
class Gemm:
    """A matrix, and what follows it: an activation, routing weights, or nothing."""

    matrix: PackedMatrix
    activation: Activation | None = None
    gated: bool = False
    topk_weights: torch.Tensor | None = None  # [tokens, top_k]
    order: torch.Tensor | None = None  # PackedExperts', by which each slot's input is gathered
    delta: Delta | None = None  # added before the activation, or after the routing weights
    adapted: Adapted | None = None  # for down, whose delta waits for its input

    @property
    def arguments(self) -> dict[str, Any]:
        delta = self.delta
        return {
            "topk_weights_ptr": self.topk_weights,
            "delta_ptr": delta and delta.values,
            "MATRIX": constants_of(self.matrix.layout),
            "ELEMENT": self.matrix.layout.element,
            "ACTIVATION": self.activation and _constants(self.activation, self.gated),
            "DELTA": delta and DeltaConstants(delta.projections, delta.lead, delta.channels),
        }


@cache
def _constants(activation: Activation, gated: bool) -> ActivationConstants:
    return ActivationConstants(**vars(activation), gated=gated)
