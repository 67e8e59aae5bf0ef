"""The sizes and the scheme of a layer that a command builds without a checkpoint's weights."""

from dataclasses import dataclass, replace

import torch

from vllm_asym_moe.formats.base import Format, WeightScheme
from vllm_asym_moe.formats.compressed_tensors.tensors import METHOD, PACK_QUANTIZED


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
        )


@dataclass(frozen=True)
class Site:
    """All that vLLM needs to build a layer."""

    shape: LayerShape
    device: torch.device
    of_experts: bool
    ep_size: int = 1
    has_bias: bool = False
