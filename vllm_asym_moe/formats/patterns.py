"""Match modules against a config's names and `re:` patterns, in bounded time.

A config may hold a pattern for each expert, so a name is tried only against those whose literal
text it contains. A pattern may backtrack for years, so matching has a budget of CPU time.
"""

import re
import sys
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import regex  # vLLM's engine for the same patterns. Unlike re, it can time out in any thread

from vllm_asym_moe.formats.base import CheckpointError

if sys.version_info >= (3, 11):
    from re import _parser as parser  # type: ignore[attr-defined]
else:
    import sre_parse as parser

MAX_PATTERNS = 100_000  # `re:` entries in one list; plain names are not counted
MAX_PATTERN_LENGTH = 100_000
# Each name adds this to a reserve of CPU seconds. A rule for each expert uses a tenth of it.
SECONDS_PER_NAME, RESERVE_SECONDS = 2e-3, 3.0
_SECONDS_PER_STEP = 1.0
_MAX_UNROLLED = 1024  # what the minimums of a pattern's repeats may add to its length
_MAX_ALTERNATIVES, _MAX_LITERALS = 16, 32  # indexed for one pattern; the rest counts as a gap
_GAP = "\0"
_WILDCARD = re.compile(r"(\*+|\?|\[[^][]+\])")


def from_wildcards(entry: str) -> str:
    """The entry for a name that may hold a shell's wildcards."""
    pieces = _WILDCARD.split(entry)
    if len(pieces) == 1 or entry.startswith("re:"):
        return entry
    pieces[::2] = map(re.escape, pieces[::2])
    pieces[1::2] = ({"*": ".*", "?": "."}.get(w[0], w.replace("[!", "[^")) for w in pieces[1::2])
    return f"re:{''.join(pieces)}$"


def wildcard_stem(entry: str) -> str | None:
    """The name, if `from_wildcards` made the entry of a name and a star."""
    stem = entry.removeprefix("re:").removesuffix(".*$").replace("\\", "")
    return stem if from_wildcards(f"{stem}*") == entry else None


class Patterns:
    """Module names, `re:` patterns and class names."""

    def __init__(
        self, entries: Collection[str], where: str = "the config", in_order: bool = False
    ) -> None:
        """`in_order`: patterns rank as listed, and not sorted as compressed-tensors has them."""
        self.entries, self.in_order, self._where = frozenset(entries), in_order, where
        listed = dict.fromkeys(entries) if in_order else sorted(self.entries)
        self._patterns = patterns = [entry for entry in listed if entry.startswith("re:")]
        if len(patterns) > MAX_PATTERNS or any(len(p) > MAX_PATTERN_LENGTH for p in patterns):
            raise CheckpointError(
                f"{where} is past the limit of {MAX_PATTERNS:,} patterns, "
                f"of {MAX_PATTERN_LENGTH:,} characters each"
            )
        self._index = _Index()
        for rank, entry in enumerate(patterns):
            for literals in self._required_literals(entry):
                self._index.add(literals, rank)
        self._compiled: dict[str, Any] = {}
        self._reserve = RESERVE_SECONDS

    def matches(self, name: str, classes: Collection[str] = ()) -> Iterator[str]:
        """A name outranks a pattern, and that a class. Raises CheckpointError past the budget."""
        if name in self.entries:
            yield name
        if self._patterns:
            self._reserve = min(self._reserve + SECONDS_PER_NAME, RESERVE_SECONDS)
            start = time.thread_time()
            candidates = [self._patterns[r] for r in sorted(set(self._index.find(name.casefold())))]
            self._spend(start, name, "its patterns")
            yield from (entry for entry in candidates if self._is_match(entry, name))
        yield from sorted(self.entries.intersection(classes))

    def match(self, name: str, classes: Collection[str] = ()) -> str | None:
        return next(self.matches(name, classes), None)

    def _required_literals(self, entry: str) -> list[list[str]]:
        try:
            tree = parser.parse(entry.removeprefix("re:"))
            if _unrolled_length(tree) > len(entry) + _MAX_UNROLLED:
                raise OverflowError(f"its repeats are past the limit of {_MAX_UNROLLED:,}")
            texts = _texts(tree)
        except (re.error, OverflowError, RecursionError, ValueError) as error:
            raise self._bad_pattern(entry, error) from error
        return [list(filter(None, text.split(_GAP)))[:_MAX_LITERALS] for text in texts]

    def _is_match(self, entry: str, name: str) -> bool:
        if entry not in self._compiled:
            try:
                self._compiled[entry] = regex.compile(entry.removeprefix("re:"))
            except (regex.error, RecursionError, ValueError) as error:
                raise self._bad_pattern(entry, error) from error
        start, subject = time.thread_time(), f"the pattern {entry[:80]!r}"
        try:
            found = self._compiled[entry].match(name, concurrent=False, timeout=_SECONDS_PER_STEP)
        except (TimeoutError, MemoryError):
            raise self._too_slow(name, subject) from None
        self._spend(start, name, subject)
        return found is not None

    def _spend(self, start: float, name: str, subject: str) -> None:
        # Capped, so that one pause of the garbage collector cannot empty the reserve.
        self._reserve -= min(time.thread_time() - start, _SECONDS_PER_STEP)
        if self._reserve < 0:
            raise self._too_slow(name, subject)

    def _too_slow(self, name: str, subject: str) -> CheckpointError:
        return CheckpointError(
            f"{self._where} is past the time limit for matching {subject} against {name}. "
            "Write the patterns without nested repeats, or list the modules by name"
        )

    def _bad_pattern(self, entry: str, error: Exception) -> CheckpointError:
        return CheckpointError(f"{self._where} holds the bad pattern {entry[:80]!r}: {error}")


@dataclass(slots=True)
class _Index:
    """A trie of patterns, by the literals that a name must contain, in their order."""

    ranks: list[int] = field(default_factory=list)
    children: dict[str, "_Index"] = field(default_factory=dict)
    lengths: set[int] = field(default_factory=set)  # of the children's literals

    def add(self, literals: list[str], rank: int) -> None:
        node = self
        for literal in literals:
            node.lengths.add(len(literal))
            node = node.children.setdefault(literal, _Index())
        node.ranks.append(rank)

    def find(self, text: str) -> Iterator[int]:
        yield from self.ranks
        literals: Collection[str] = self.children
        if len(literals) > len(self.lengths) * len(text):  # then the text has fewer pieces to try
            pieces = (text[at : at + n] for n in self.lengths for at in range(len(text) - n + 1))
            literals = self.children.keys() & pieces
        for literal in literals:
            if (at := text.find(literal)) >= 0:
                yield from self.children[literal].find(text[at + len(literal) :])


def _texts(tree: Any) -> list[str]:
    """Whatever the pattern matches is one of these, in any case, with any text in the gaps."""
    rows: list[list[str]] = [[]]
    for operator, argument in tree:
        options = [_GAP]
        if operator is parser.LITERAL and argument < 128:
            options = [chr(argument).lower()]
        elif operator is parser.SUBPATTERN:
            options = _texts(argument[-1])
        elif operator is parser.BRANCH:
            options = [text for branch in argument[1] for text in _texts(branch)]
        elif operator is parser.IN and all(each is parser.LITERAL for each, _ in argument):
            options = [_texts([each])[0] for each in argument]
        if len(options) > 1 and len(rows) * len(options) <= _MAX_ALTERNATIVES:
            rows = [[*row, option] for row in rows for option in options]
        else:
            for row in rows:
                row.append(options[0] if len(options) == 1 else _GAP)
    return ["".join(row) for row in rows]


def _unrolled_length(node: Any) -> int:
    """regex compiles a copy of a repeat's body for each time that it must match, and one more."""
    if not isinstance(node, parser.SubPattern):
        return sum(map(_unrolled_length, node)) if isinstance(node, list | tuple) else 0
    return sum(
        (argument[0] + 1) * _unrolled_length(argument[2])
        if str(operator).endswith("_REPEAT")
        else 1 + _unrolled_length(argument)
        for operator, argument in node
    )
