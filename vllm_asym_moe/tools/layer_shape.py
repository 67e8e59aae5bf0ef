"""The sizes and the scheme of a layer that a command builds without a checkpoint's weights."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from vllm_asym_moe.checkpoint.model_config import declared_activation, declared_dtype, declared_size
from vllm_asym_moe.checkpoint.modules import ExpertLayer, Module
from vllm_asym_moe.core.element import FP8, Element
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
    # What vLLM's own layer is built from. Ours depends only on the format's element.
    method: str = METHOD
    format: Format = PACK_QUANTIZED
    input_bits: int = 16  # of the activations
    fp8_by_row: bool = False  # else FP8 without groups has one scale for the tensor
    down: WeightScheme | None = None  # where its grouping is not that of gate and up

    @property
    def element(self) -> Element:
        return self.format.element(self.bits)

    @property
    def scheme(self) -> WeightScheme:
        form, is_float = (self.bits, self.group_size, self.symmetric), self.element.code != "int"
        return WeightScheme(self.format, *form, is_float=is_float, reordered=self.reordered)

    def in_scheme(
        self, scheme: WeightScheme, narrow_inputs: Mapping[WeightScheme, int] | None = None
    ) -> "LayerShape":
        return replace(
            self,
            bits=scheme.bits,
            group_size=scheme.group_size,
            symmetric=scheme.symmetric,
            reordered=scheme.reordered,
            format=scheme.format or PACK_QUANTIZED,
            input_bits=(narrow_inputs or {}).get(scheme, 16),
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

    @property
    def splits_a_group(self) -> bool:
        """Of floats, whose groups vLLM cannot make smaller."""
        inputs = self.shape.intermediate if self.of_experts else self.shape.hidden
        return self.shape.scheme.is_float and inputs % (self.shape.group_size or inputs) > 0


def shape_of_experts(checkpoint: "Checkpoint", layer: ExpertLayer) -> LayerShape:
    """A quantized layer as our kernels hold it. Its top_k is 0 if the config gives none."""
    assert layer.schemes is not None
    config, roles = checkpoint.model_config, layer.schemes.by_role
    gate_up, down = _covering((*roles.get("gate", ()), *roles["up"])), _covering(roles["down"])
    shape = LayerShape(
        layer.experts,
        declared_size(config, "top_k") or 0,
        layer.hidden,
        layer.intermediate,
        layer.gated,
        declared_activation(config),
        dtype=getattr(torch, declared_dtype(config)),
        method=checkpoint.quant_config.method,
        fp8_by_row=has_fp8_by_row([*checkpoint.dense.values(), layer.modules[0]]),
    ).in_scheme(gate_up, checkpoint.quant_config.narrow_inputs)
    return replace(shape, down=None if down.grouping == gate_up.grouping else down)


def has_fp8_by_row(modules: Iterable[Module]) -> bool:
    """The scheme does not say, since our kernels have a scale for each row either way."""
    return any(
        spec.scheme.grouping == (FP8, None) and sum(module.shape(spec.format.scale)) > 2
        for module in modules
        if (spec := module.spec) and spec.format.scale in module.tensors
    )


def _covering(schemes: Sequence[WeightScheme]) -> WeightScheme:
    """The first, at the widest width and the finest group."""
    finest = math.gcd(*(scheme.group_size or 0 for scheme in schemes))
    return replace(schemes[0], bits=max(each.bits for each in schemes), group_size=finest or None)
