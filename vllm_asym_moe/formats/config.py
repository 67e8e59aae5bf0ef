"""A parsed quantization config: its schemes, and the modules that it names for each."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from vllm_asym_moe.formats.base import CheckpointError, Format, WeightScheme

MAX_GROUPS = 10_000
MAX_PATTERNS = 100_000  # `re:` entries in one list; plain names are not counted
MAX_PATTERN_LENGTH = 100_000
LINEAR = ("Linear",)
_STANDS_ALONE = re.compile(r"\\[1-9]|\(\?[^:=!<]")  # back references, named groups and flags


class Patterns:
    """Module names, `re:` patterns and class names."""

    def __init__(
        self, entries: Collection[str], where: str = "the config", in_order: bool = False
    ) -> None:
        """`in_order`: patterns rank as listed, and not sorted as compressed-tensors has them."""
        self.entries, self.in_order = frozenset(entries), in_order
        listed = dict.fromkeys(entries) if in_order else sorted(self.entries)
        patterns = [entry for entry in listed if entry.startswith("re:")]
        if len(patterns) > MAX_PATTERNS or any(len(p) > MAX_PATTERN_LENGTH for p in patterns):
            raise CheckpointError(
                f"{where} is past the limit of {MAX_PATTERNS:,} patterns, "
                f"of {MAX_PATTERN_LENGTH:,} characters each"
            )
        # Compiled here, since re's own cache holds only 512.
        self._patterns = {entry: _compile(entry, where) for entry in patterns}
        # Most names match none, which one joined pattern tells much sooner.
        joinable = not any(map(_STANDS_ALONE.search, patterns))
        joined = "|".join(f"(?:{each.pattern})" for each in self._patterns.values())
        self._any = _compile(joined if joinable else "", where)

    def matches(self, name: str, classes: Collection[str] = ()) -> Iterator[str]:
        """A name outranks a pattern, and that a class."""
        if name in self.entries:
            yield name
        if self._any.match(name):
            yield from (entry for entry, pattern in self._patterns.items() if pattern.match(name))
        yield from sorted(self.entries.intersection(classes))

    def match(self, name: str, classes: Collection[str] = ()) -> str | None:
        return next(self.matches(name, classes), None)


@dataclass(frozen=True)
class QuantConfig:
    method: str  # as people call it
    format: Format
    groups: Mapping[str, WeightScheme]  # by the config's name for each
    by_target: Mapping[str, WeightScheme]
    targets: Patterns
    ignore: Patterns
    # (targets, ignore) of each transform that must be applied to activations at run time.
    transforms: Sequence[tuple[Patterns, Patterns]] = ()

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


def _compile(entry: str, where: str) -> re.Pattern[str]:
    try:
        return re.compile(entry.removeprefix("re:"))
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise CheckpointError(f"{where} holds the bad pattern {entry[:80]!r}: {error}") from error
