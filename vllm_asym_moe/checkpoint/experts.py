"""The verdict on one MoE layer: each expert's format, and whether we serve them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vllm_asym_moe.checkpoint.config import CheckpointError, Quantization, WeightFormat

# Configs name experts as transformers does, even where the files and vLLM say w1, w3 and w2.
_GATED_SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_STACKED_SPELLINGS = (("gate_up_proj", "gate_up_proj", "down_proj"), ("w13", "w13", "w2"))


@dataclass(frozen=True)
class ExpertFormats:
    """One format for each expert, by projection. `gate` is None for ungated experts."""

    gate: tuple[WeightFormat, ...] | None
    up: tuple[WeightFormat, ...]
    down: tuple[WeightFormat, ...]

    @property
    def distinct(self) -> list[WeightFormat]:
        return list(dict.fromkeys((*(self.gate or ()), *self.up, *self.down)))

    @property
    def obstacle(self) -> str | None:
        """Why we do not serve these experts. vLLM itself may."""
        return next((each.obstacle for each in self.distinct if each.obstacle), None)


def expert_formats(
    quantization: Quantization, prefix: str, projections: Sequence[str], num_experts: int
) -> ExpertFormats | None:
    """The formats of the experts under `prefix`, or None if all are stored unquantized.

    `projections` names (gate, up, down), or (up, down) for ungated experts. Raises
    CheckpointError for a layer that neither we nor vLLM can compute rightly.
    """
    # A class target may name the module that holds the experts, such as Llama4TextExperts.
    holders = [target for target in quantization.targets if target.endswith(("Experts", "MoE"))]
    classes = {"Linear", *(name for name in holders if name.isidentifier())}
    names = _config_names(quantization, prefix, projections, num_experts)
    formats = {name: quantization.format_of(name, classes) for row in names for name in row}

    if transformed := next((n for n in formats if quantization.is_transformed(n, classes)), None):
        raise CheckpointError(
            f"transform_config rotates the activations of {transformed} at run time, which no "
            "MoE kernel applies. Quantize the model with offline transforms only"
        )
    quantized = {name: each for name, each in formats.items() if each is not None}
    if not quantized:
        return None
    if plain := next((name for name in formats if name not in quantized), None):
        raise CheckpointError(
            f"only some experts of {prefix} are quantized: {next(iter(quantized))} is, and {plain} "
            "is not. Quantize all of a layer's experts, or ignore all of them"
        )
    *gate, up, down = (tuple(quantized[name] for name in row) for row in names)
    return ExpertFormats(gate[0] if gate else None, up, down)


def _config_names(
    quantization: Quantization, prefix: str, projections: Sequence[str], num_experts: int
) -> list[list[str]]:
    """Module names by projection and expert, in the spelling that the config itself uses."""
    spellings = _spellings(prefix, projections, num_experts)
    own = next(spellings)
    if any(quantization.targets_by_name(n) or quantization.ignores(n) for row in own for n in row):
        return own
    for other in spellings:
        first_expert = [row[0] for row in other]
        if any(map(quantization.targets_by_name, first_expert)):
            return other
        if all(map(quantization.ignores, first_expert)):
            return other
    if quantization.targets_by_name(prefix):  # the one module that holds stacked experts
        return [[prefix] * num_experts for _ in projections]
    return own


def _spellings(
    prefix: str, projections: Sequence[str], num_experts: int
) -> Iterator[list[list[str]]]:
    gated = len(projections) == 3
    for spelling in (projections, *(_GATED_SPELLINGS if gated else ())):
        yield [[f"{prefix}.{e}.{name}" for e in range(num_experts)] for name in spelling]
    for spelling in _STACKED_SPELLINGS if gated else (projections,):
        yield [[f"{prefix}.{name}"] * num_experts for name in spelling]
        yield [[f"{prefix}.{e}.{name}" for e in range(num_experts)] for name in spelling]
