"""AutoAWQ's `modules_to_not_convert`, from the tensors that a checkpoint really holds.

vLLM skips a layer when an entry is a substring of its own name for that layer. transformers reads
an entry as a pattern, in which a dot matches anything. An entry must be right both ways.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.formats.base import CheckpointError
from vllm_asym_moe.formats.patterns import Patterns

LM_HEAD = "lm_head"


def modules_to_not_convert(checkpoint: Checkpoint, converted: Iterable[str]) -> list[str]:
    plain = list(_plain_layers(checkpoint))
    sizes = Counter(parent for name in plain for parent in _parents(name))
    parts = [parent for parent, size in sizes.items() if size > 1]
    clashes = _first_matches([LM_HEAD, *plain, *parts], converted)
    for name in plain:
        if clash := clashes.get(name):
            raise CheckpointError(
                f"{name} is unquantized and {clash} is quantized. AutoAWQ's "
                "modules_to_not_convert matches parts of names, so it cannot tell them apart."
            )

    # vLLM renames the layers inside vision towers and draft layers, so name the whole part too.
    # A tied head has no tensor, but it is a layer all the same.
    whole = set(parts).difference(clashes)
    outermost = [
        parent for parent in sizes if parent in whole and whole.isdisjoint(_parents(parent))
    ]
    head = [] if LM_HEAD in clashes else [LM_HEAD]
    return list(dict.fromkeys([*head, *outermost, *plain]))


def _plain_layers(checkpoint: Checkpoint) -> Iterator[str]:
    for name, module in checkpoint.dense.items():
        if name and module.is_matrix and not module.scheme:
            yield name
    # To vLLM, all of a layer's experts are one layer, under this name.
    yield from (prefix for prefix, layer in checkpoint.expert_layers.items() if not layer.schemes)


def _parents(name: str) -> list[str]:
    """a.b.c and a.b.c. both give a. and a.b."""
    return [name[: dot.end()] for dot in re.finditer(r"\.(?=.)", name)]


def _first_matches(entries: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    """For each entry that matches a part of any name, the first such name."""
    by_pattern = {"re:.*?" + ".".join(map(re.escape, each.split("."))): each for each in entries}
    patterns, found = Patterns(by_pattern, "modules_to_not_convert"), dict[str, str]()
    for name in names:
        for pattern in patterns.matches(name):
            found.setdefault(by_pattern[pattern], name)
    return found
