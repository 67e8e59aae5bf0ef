"""What the decode and the grouped kernel both take."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from vllm_asym_moe.core.activation import Activation
from vllm_asym_moe.core.adapter import Adapted, Delta
from vllm_asym_moe.core.layout import MatrixLayout, PackedMatrix


@dataclass(frozen=True)
class Gemm:
    """A matrix, and what follows it: an activation, routing weights, or nothing."""

    matrix: PackedMatrix
    activation: Activation | None = None
    gated: bool = False
    weights: torch.Tensor | None = None  # [tokens, top_k]
    order: torch.Tensor | None = None  # PackedExperts', by which each slot's input is gathered
    delta: Delta | None = None  # added before the activation, or after the routing weights
    adapted: Adapted | None = None  # for down, whose delta waits for its input

    @property
    def arguments(self) -> dict[str, Any]:
        matrix, layout, delta = self.matrix, self.matrix.layout, self.delta
        return {
            "codes_ptr": matrix.codes,
            "scale_ptr": matrix.scale,
            "zero_ptr": matrix.zero.view(torch.int16 if layout.bits == 4 else torch.int32),
            "bias_ptr": matrix.bias,
            "weights_ptr": self.weights,
            "delta_ptr": delta and delta.values,
            "DELTA": delta and (delta.places, delta.lead, delta.channels),
            "ACTIVATION": self.activation and tuple(vars(self.activation).values()),
            "GATED": self.gated,
            **_sizes(layout),
        }


@cache
def _sizes(layout: MatrixLayout) -> dict[str, Any]:
    return {
        "PANELS": layout.panels,
        "COLUMNS": layout.padded_columns,
        "BITS": layout.bits,
        "GROUP_SIZE": layout.group_size,
        "CODE_STRIDES": tuple(layout.code_strides),
        "GROUP_STRIDES": tuple(layout.group_strides),
    }
