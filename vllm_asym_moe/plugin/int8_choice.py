"""Which 16-bit dense layers `"dense": "int8"` rounds. `check`, `bench` and `tune` ask the same.

Nothing here imports vLLM.
"""

import re
from collections.abc import Mapping
from typing import Any

from vllm_asym_moe.checkpoint.model_config import model_type, text_config, ties_embeddings
from vllm_asym_moe.checkpoint.names import DRAFT, LANGUAGE, Place
from vllm_asym_moe.core.rounding import int8_layout
from vllm_asym_moe.plugin.support import DenseSite

READ = "read by the model"
_SMALL = 256  # rows or columns; half the hidden size where that is less
# Their outputs choose among experts or tokens, or set how fast a recurrent state decays.
_GATE = re.compile(
    r"(^|\.)(\w*router\w*|indexer)(\.|$)"
    r"|(^|\.)(gate|\w+_experts?_gate|wg|in_proj_(ba|b|a)|(b|dt|x|[fg]_[ab])_proj)$"
)
# TYPE:NAME of those whose `weight` vLLM's model reads, on some card, without asking for its form.
_READ_DIRECTLY = re.compile(
    r".*\.(kv_b_proj|wo_a|res_proj|conv1d|qkv_indexer_proj|v_experts\.\d+)"
    r"|(deepseek_v32|glm_moe_dsa|glm5)\w*:.*\.eh_proj"
    r"|deepseek_v41\w*:.*head"
    r"|(flint|inkling|muse_spark|zaya)\w*:.*"
)
# Kimi-K3 joins these to its router on gfx950.
_LATENT_FRONT = re.compile(r"\.(shared_experts\.(gate|up|gate_up)|routed_expert_down)_proj$")


def keep_reason(
    name: str,
    place: Place,
    site: DenseSite,
    rows: int,
    model_config: Mapping[str, Any],
    row_ranks: int = 1,
) -> str | None:
    """What the layer is, if it keeps its 16 bits. None if it is rounded.

    `name` is vLLM's or the checkpoint's. `rows` are those of all the parts that vLLM fuses, and
    `row_ranks` share them. `model_config` is config.json.
    """
    if place.tower not in (LANGUAGE, DRAFT):
        return "encoder"
    if site.kind == "linear" and place == Place(LANGUAGE, None):  # a projector, or a classifier
        return "outside the layers"
    if site.kind == "embedding":
        return "embedding"
    if site.kind == "head" and ties_embeddings(model_config):
        return "tied to the embedding"
    if site.kind == "linear" and _GATE.search(name):
        return "router or gate"
    if site.kind == "head" and text_config(model_config).get("use_ordered_embeddings"):
        return READ  # Nemotron's draft picks rows of it
    if _READ_DIRECTLY.fullmatch(f"{model_type(model_config)}:{name}"):
        return READ
    if text_config(model_config).get("routed_expert_hidden_size") and _LATENT_FRONT.search(name):
        return READ
    hidden = text_config(model_config).get("hidden_size")
    least = min(_SMALL, hidden // 2) if isinstance(hidden, int) else _SMALL
    share = rows // row_ranks, site.columns // site.ranks
    if min(rows, site.columns) < least or 0 in share or int8_layout(*share) is None:
        return "small"
    return None
