"""AutoAWQ's `modules_to_not_convert`, from the tensors that a checkpoint really holds.

vLLM skips a layer when an entry is a substring of its own name for that layer. transformers reads
an entry as a pattern, in which a dot matches anything. An entry must be right both ways.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.formats.base import CheckpointError

LM_HEAD = "lm_head"


def modules_to_not_convert(checkpoint: Checkpoint, converted: Iterable[str]) -> list[str]:
    converted_names = "\n".join(converted)
    plain = list(_plain_layers(checkpoint))
    for name in plain:
        if clash := _first_match(name, converted_names):
            raise CheckpointError(
                f"{name} is unquantized and {clash} is quantized. AutoAWQ's "
                "modules_to_not_convert matches parts of names, so it cannot tell them apart."
            )

    # vLLM renames the layers inside vision towers and draft layers, so name the whole part too.
    # A tied head has no tensor, but it is a layer all the same.
    sizes = Counter(parent for name in plain for parent in _parents(name))
    whole = {p for p, size in sizes.items() if size > 1 and not _first_match(p, converted_names)}
    outermost = [
        parent for parent in sizes if parent in whole and whole.isdisjoint(_parents(parent))
    ]
    head = [] if _first_match(LM_HEAD, converted_names) else [LM_HEAD]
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


def _first_match(entry: str, lines: str) -> str | None:
    found = re.search(re.escape(entry).replace(r"\.", "."), lines)
    if found is None:
        return None
    return lines[lines.rfind("\n", 0, found.start()) + 1 :].partition("\n")[0]
