"""The schemes of one MoE layer's experts, and what a config alone says of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from vllm_asym_moe.core.layout import common_element
from vllm_asym_moe.core.share import ExpertsShape
from vllm_asym_moe.core.weight import Grouping
from vllm_asym_moe.formats.base import CheckpointError, WeightScheme
from vllm_asym_moe.formats.config import QuantConfig

# Configs name experts as transformers does, even where the files and vLLM say w1, w3 and w2.
SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
FUSED_SPELLINGS = (("gate_up_proj", "gate_up_proj", "down_proj"), ("w13", "w13", "w2"))
ROLES = ("gate", "up", "down")


@dataclass(frozen=True)
class ExpertSchemes:
    """One scheme for each expert, by role. Ungated experts have no "gate"."""

    by_role: Mapping[str, tuple[WeightScheme, ...]]

    @cached_property
    def distinct(self) -> list[WeightScheme]:
        return list(dict.fromkeys(scheme for row in self.by_role.values() for scheme in row))

    @cached_property
    def unsupported(self) -> str | None:
        if reason := next((each.unsupported for each in self.distinct if each.unsupported), None):
            return reason
        try:
            for groupings in self._groupings if len(self.distinct) > 1 else ():
                common_element(groupings)
        except ValueError as error:
            return str(error)
        return None

    def shape(self, hidden: int, intermediate: int) -> ExpertsShape:
        return ExpertsShape(hidden, intermediate, "gate" in self.by_role, *self._groupings)

    @property
    def _groupings(self) -> list[set[Grouping]]:
        """Of gate and up, and of down."""
        return [
            {scheme.grouping for role in roles for scheme in self.by_role.get(role, ())}
            for roles in (ROLES[:2], ROLES[2:])
        ]


def expert_classes(config: QuantConfig) -> set[str]:
    """A class target may name the module that holds the experts, such as Llama4TextExperts."""
    holders = (target for target in config.by_target if target.endswith(("Experts", "MoE")))
    return {"Linear", *(name for name in holders if name.isidentifier())}


def rotation_problem(name: str) -> str:
    return (
        f"transform_config rotates the activations of {name} at run time, which no MoE kernel "
        "applies. Quantize the model with offline transforms only."
    )


def partial_problem(prefix: str, quantized: str, plain: str) -> str:
    return (
        f"only some experts of {prefix} are quantized: {quantized} is, and {plain} is not. "
        "Quantize all of a layer's experts, or none."
    )


def configured_schemes(
    config: QuantConfig, prefix: str, projections: Sequence[str], experts: int
) -> ExpertSchemes | None:
    """For a layer without headers. None: unquantized. Raises CheckpointError.

    `projections` names (gate, up, down), or (up, down) for ungated experts.
    """
    classes, names = expert_classes(config), _config_names(config, prefix, projections, experts)
    schemes = {name: config.scheme_of(name, classes) for row in names for name in row}
    if rotated := next((name for name in schemes if config.is_transformed(name, classes)), None):
        raise CheckpointError(rotation_problem(rotated))
    quantized = {name: each for name, each in schemes.items() if each is not None}
    if not quantized:
        return None
    if plain := next((name for name in schemes if name not in quantized), None):
        raise CheckpointError(partial_problem(prefix, next(iter(quantized)), plain))
    rows = (tuple(quantized[name] for name in row) for row in names)
    return ExpertSchemes(dict(zip(ROLES[-len(names) :], rows, strict=True)))


def _config_names(
    config: QuantConfig, prefix: str, projections: Sequence[str], experts: int
) -> list[list[str]]:
    """Module names by projection and expert, in the spelling that the config itself uses."""
    spellings = _spellings(prefix, projections, experts)
    own = next(spellings)
    if any(config.targets.match(n) or config.ignore.match(n) for row in own for n in row):
        return own
    for other in spellings:
        first = [row[0] for row in other]
        if any(map(config.targets.match, first)) or all(map(config.ignore.match, first)):
            return other
    if config.targets.match(prefix):  # the one module that holds stacked experts
        return [[prefix] * experts for _ in projections]
    return own


def _spellings(prefix: str, projections: Sequence[str], experts: int) -> Iterator[list[list[str]]]:
    gated = len(projections) == 3
    for spelling in (projections, *(SPELLINGS if gated else ())):
        yield [[f"{prefix}.{e}.{name}" for e in range(experts)] for name in spelling]
    for spelling in FUSED_SPELLINGS if gated else (projections,):
        yield [[f"{prefix}.{name}"] * experts for name in spelling]
        yield [[f"{prefix}.{e}.{name}" for e in range(experts)] for name in spelling]
