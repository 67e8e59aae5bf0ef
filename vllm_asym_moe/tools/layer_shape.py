"""The sizes and the scheme of a layer that a command builds without a checkpoint's weights."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from vllm_asym_moe.checkpoint.model_config import declared_activation, declared_dtype, declared_size
from vllm_asym_moe.checkpoint.modules import ExpertLayer
from vllm_asym_moe.core.weight import Grouping
from vllm_asym_moe.formats.base import Format, WeightScheme
from vllm_asym_moe.formats.compressed_tensors.tensors import METHOD, PACK_QUANTIZED

if TYPE_CHECKING:  # it needs compressed-tensors, which the kernels' tests do without
    from vllm_asym_moe.checkpoint.description import Checkpoint


@dataclass(frozen=True)
class LayerShape:
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    gated: bool = True
    activation: str = "silu"
    bits: int = 4
    group_size: int | None = 32
    dtype: torch.dtype = torch.bfloat16
    symmetric: bool = False
    reordered: bool = False
    # What vLLM's own layer is built from. Ours is the same for all.
    method: str = METHOD
    format: Format = PACK_QUANTIZED
    down: Grouping | None = None  # where it is not that of gate and up

    @property
    def scheme(self) -> WeightScheme:
        form = self.bits, self.group_size, self.symmetric
        return WeightScheme(self.format, *form, reordered=self.reordered)

    def in_scheme(self, scheme: WeightScheme) -> "LayerShape":
        return replace(
            self,
            **scheme.grouping._asdict(),
            symmetric=scheme.symmetric,
            reordered=scheme.reordered,
            format=scheme.format or PACK_QUANTIZED,
            down=None,
        )


@dataclass(frozen=True)
class Site:
    """All that vLLM needs to build a layer."""

    shape: LayerShape
    device: torch.device
    of_experts: bool
    ep_size: int = 1
    has_bias: bool = False


def shape_of_experts(checkpoint: "Checkpoint", layer: ExpertLayer) -> LayerShape:
    """A quantized layer as our kernels hold it. Its top_k is 0 if the config gives none."""
    assert layer.schemes is not None
    config, stored = checkpoint.model_config, layer.schemes.shape(layer.hidden, layer.intermediate)
    gate_up, down = _covering(stored.gate_up), _covering(stored.down)
    shape = LayerShape(
        layer.experts,
        declared_size(config, "top_k") or 0,
        layer.hidden,
        layer.intermediate,
        layer.gated,
        declared_activation(config),
        dtype=getattr(torch, declared_dtype(config)),
        method=checkpoint.quant_config.method,
    ).in_scheme(layer.schemes.distinct[0])
    return replace(shape, **gate_up._asdict(), down=None if down == gate_up else down)


def _covering(schemes: Collection[Grouping]) -> Grouping:
    """The widest width and the finest group."""
    finest = math.gcd(*(scheme.group_size or 0 for scheme in schemes))
    return Grouping(max(scheme.bits for scheme in schemes), finest or None)
