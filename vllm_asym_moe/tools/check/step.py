"""The weights that the fullest rank reads in one request's decode step."""

from collections.abc import Mapping

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.model_config import declared_size
from vllm_asym_moe.checkpoint.modules import Module
from vllm_asym_moe.checkpoint.names import LANGUAGE
from vllm_asym_moe.tools.check.report import StepBytes
from vllm_asym_moe.tools.check.weights import rounded_bytes


def step_bytes(checkpoint: Checkpoint, held: Mapping[str, int], tp: int) -> StepBytes | None:
    """`held` has the bytes on that rank, by module or layer of experts. None: top-k is unknown."""
    config = checkpoint.model_config
    read = {n: size for n, size in held.items() if checkpoint.towers.place_of(n).tower == LANGUAGE}
    layers = [layer for prefix, layer in checkpoint.expert_layers.items() if prefix in read]
    top_k = declared_size(config, "top_k") or 0
    if layers and not top_k:
        return None
    experts = sum(
        read.pop(layer.prefix) * min(top_k, layer.experts) // layer.experts for layer in layers
    )

    modules = [checkpoint.dense[name] for name in read]
    tables = sorted((each for each in modules if each.is_embedding), key=_tokens_first)
    is_tied = not any(each.is_head for each in modules)
    for table in tables[is_tied:]:  # a step reads one row of them
        del read[table.name]

    saved = 0
    for names, plain, rounded in rounded_bytes(checkpoint, tp):
        read |= dict.fromkeys(names, 0) | {names[0]: plain}
        saved += plain - rounded
    total = experts + sum(read.values())
    return StepBytes(total, experts, total - saved)


def _tokens_first(table: Module) -> tuple[int, int]:
    """A table of positions has fewer rows, and one that serves every layer has longer ones."""
    rows = max(entry.shape[:1] for entry in table.tensors.values())
    return -sum(rows), table.nbytes
