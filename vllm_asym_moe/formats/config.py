"""A parsed quantization config: its schemes, and the modules that it names for each."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_asym_moe.formats.base import CheckpointError, Format, WeightScheme
from vllm_asym_moe.formats.patterns import Patterns

MAX_GROUPS = 10_000
MAX_TRANSFORMS = 256
SECTION = "quantization_config"
LINEAR = ("Linear",)
HEAD = "re:.*lm_head$"
# Some configs leave it unsaid that routers are unquantized, which matters without headers.
_ROUTERS = r"re:.*\.(gate|router|shared_expert_gate)$"


@dataclass(frozen=True)
class QuantConfig:
    method: str  # as people call it
    format: Format  # whose names all of its tensors have. Each scheme has its own
    groups: Mapping[str, WeightScheme]  # by the config's name for each
    by_target: Mapping[str, WeightScheme]
    targets: Patterns
    ignore: Patterns
    # (targets, ignore) of each transform that must be applied to activations at run time.
    transforms: Sequence[tuple[Patterns, Patterns]] = ()
    # The bits to which it would quantize the activations of weights that we serve.
    narrow_inputs: Mapping[WeightScheme, int] = field(default_factory=dict)
    plain_kv_scales: bool = False  # any are scalars, which no `kv_cache_scheme` need declare
    renames: Mapping[str, str] = field(default_factory=dict)  # of the endings of tensors' names

    def __post_init__(self) -> None:
        if len(self.transforms) > MAX_TRANSFORMS:  # each module is tried against all of them
            raise CheckpointError(
                f"transform_config is past the limit of {MAX_TRANSFORMS} transforms at run time"
            )

    @property
    def schemes(self) -> list[WeightScheme]:
        return list(dict.fromkeys(self.groups.values()))

    def scheme_of(self, name: str, classes: Collection[str] = LINEAR) -> WeightScheme | None:
        """What the config alone says of a module. None: it is not quantized."""
        target = self.targets.match(name, classes)
        return self.by_target[target] if target and not self.ignore.match(name, classes) else None

    def ranked(self, spellings: Iterable[str], classes: Collection[str]) -> Iterator[WeightScheme]:
        """The schemes that target a module under any spelling of its name, the likeliest first."""
        for name in dict.fromkeys(spellings):
            yield from (self.by_target[target] for target in self.targets.matches(name))
        for target in sorted(self.targets.entries.intersection(classes)):
            yield self.by_target[target]

    def is_transformed(self, name: str, classes: Collection[str] = LINEAR) -> bool:
        return any(
            targets.match(name, classes) and not ignore.match(name, classes)
            for targets, ignore in self.transforms
        )


def ordered_config(
    method: str,
    declared: Sequence[WeightScheme],  # which no rule need name
    rules: Mapping[str, WeightScheme],  # by target; the first match counts
    ignore: Collection[str],
    **fields: Any,
) -> QuantConfig:
    """For any config but compressed-tensors', which ranks its targets in a way of its own."""
    schemes = dict.fromkeys([*declared, *rules.values()])
    if len(schemes) > MAX_GROUPS:
        raise CheckpointError(f"{SECTION} is past the limit of {MAX_GROUPS:,} schemes")
    format = declared[0].format
    assert format is not None
    return QuantConfig(
        method,
        format,
        {f"scheme_{number}": scheme for number, scheme in enumerate(schemes)},
        rules,
        Patterns(rules, SECTION, in_order=True),
        Patterns([*ignore, _ROUTERS], SECTION),
        **fields,
    )
