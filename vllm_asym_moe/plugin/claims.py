"""What was decided for a layer as vLLM built it, which its tensors must then be made to fit."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vllm_asym_moe.formats.base import WeightScheme
from vllm_asym_moe.formats.experts import ExpertSchemes
from vllm_asym_moe.plugin.source import Source

if TYPE_CHECKING:
    from vllm_asym_moe.plugin.load import StagedMethod
    from vllm_asym_moe.plugin.moe.placement import Placement


@dataclass
class Claim:
    source: Source
    prefix: str
    # Where the method is ours. `layer.quant_method` may be a wrapper of vLLM's around it.
    method: "StagedMethod | None"
    placement: "Placement | None" = field(default=None, kw_only=True)  # of the model's experts


@dataclass
class DenseClaim(Claim):
    scheme: WeightScheme | None  # None: the layer is unquantized
    modules: tuple[str, ...] = ()  # the checkpoint's, which it is loaded from
    unpack_reason: str | None = None  # why it is unquantized, if they are not
    keep_reason: str | None = None  # what it is, if "dense": "int8" leaves it unquantized


@dataclass
class ExpertsClaim(Claim):
    schemes: ExpertSchemes | None  # None: the layer is unquantized
    hidden: int
    intermediate: int  # of all ranks together
    projections: tuple[str, ...]  # vLLM's names for them
    has_bias: bool
    interleaved: bool  # gate and up, where they are stored as one weight
    is_streamed: bool = False  # whether its model has our `load_weights`

    def size(self, role: str) -> tuple[int, int]:
        size = self.intermediate, self.hidden
        return size[::-1] if role == "down" else size


def claim_of(layer: Any) -> Claim | None:
    """Not by `getattr`, which LoRA's wrappers pass on to the layer inside."""
    return vars(layer).get("asym_moe_claim")
