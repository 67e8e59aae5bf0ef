"""Which modules belong to the language model's layers, and which of those are missing."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from vllm_asym_moe.checkpoint.inventory import Inventory
from vllm_asym_moe.checkpoint.moe_shape import declared_size, text_config

_IN_LAYER = re.compile(r"(.*?(?:^|\.)layers\.)(\d+)\.(.+)")
_DRAFT = re.compile(r"(^|\.)mtp[._]")
_OTHER_MODEL = re.compile(r"vis(ion|ual)|audio|talker|(^|\.)mtp[._]")
# Parts that no family leaves out of a layer that is otherwise like its neighbours.
_ESSENTIAL = re.compile(r"\w+\.(([qkvo]|gate|up|down)_proj|gate|router(\.\w+)?)|(\w+\.)?experts")
_NORMS = ("input_layernorm", "post_attention_layernorm")


@dataclass(frozen=True)
class Decoder:
    stem: str | None  # such as "model.layers."
    layers: int | None  # as the config declares

    def holds(self, name: str) -> bool:
        place = _IN_LAYER.fullmatch(name)
        return place is not None and place[1] == self.stem and not self.is_draft(name)

    def is_draft(self, name: str) -> bool:
        """Whether vLLM loads this module only for speculative decoding."""
        place = _IN_LAYER.fullmatch(name)
        if place and place[1] == self.stem and self.layers:
            return int(place[2]) >= self.layers
        return _DRAFT.search(name) is not None


def find_decoder(config: Mapping[str, Any], inventory: Inventory) -> Decoder:
    names = [*inventory.expert_layers, *inventory.dense]
    stems = Counter(place[1] for name in names if (place := _IN_LAYER.fullmatch(name)))
    stem = next((s for s, _ in stems.most_common() if not _OTHER_MODEL.search(s)), None)
    return Decoder(stem, declared_size(config, "layers"))


def missing_modules(
    config: Mapping[str, Any], inventory: Inventory, decoder: Decoder
) -> Iterator[str]:
    """Whole layers, and whole modules that the other layers show to be missing."""
    parts: dict[int, set[str]] = defaultdict(set)
    for name in (*inventory.expert_layers, *inventory.dense):
        if (place := _IN_LAYER.fullmatch(name)) and decoder.holds(name):
            parts[int(place[2])].add(place[3])
    if not parts:
        return
    yield from _missing_ends(config, inventory)
    if decoder.layers and len(parts) < decoder.layers:
        first = next(layer for layer in range(len(parts) + 1) if layer not in parts)
        yield (
            f"{decoder.stem}{first} is missing: config.json declares {decoder.layers} layers, "
            f"and only {len(parts)} have tensors."
        )

    keys_are_values = bool(text_config(config).get("attention_k_eq_v"))
    for layer, own in parts.items():
        fuller = next((other for other, theirs in parts.items() if own < theirs), None)
        if fuller is None:
            continue
        absent = parts[fuller] - own
        for part in sorted(absent):
            if _is_needed(part, own, absent, keys_are_values):
                yield (
                    f"{decoder.stem}{layer}.{part} is missing: no tensor has that name, "
                    f"though layer {fuller} has one."
                )


def _is_needed(part: str, present: set[str], absent: set[str], keys_are_values: bool) -> bool:
    block, _, leaf = part.rpartition(".")
    if part in _NORMS:  # A layer with no attention or no MLP has no norm for it either.
        return len(absent) == 1
    if leaf in ("k_proj", "v_proj") and {f"{block}.k_proj", f"{block}.v_proj"} <= absent:
        return False  # It reads another layer's KV cache.
    if leaf == "v_proj" and keys_are_values:
        return False
    return bool(_ESSENTIAL.fullmatch(part)) and any(name.startswith(block) for name in present)


def _missing_ends(config: Mapping[str, Any], inventory: Inventory) -> Iterator[str]:
    """Families name these as they like, so any name of the right kind will do."""
    outside = [name for name in inventory.dense if not _IN_LAYER.fullmatch(name)]
    ends = {"embed_tokens": "emb|wte", "norm": "norm|ln_f"}
    ties = (each.get("tie_word_embeddings") for each in (config, text_config(config)))
    is_causal = "ForCausalLM" in str(config.get("architectures"))
    if is_causal and {tie for tie in ties if isinstance(tie, bool)} == {False}:
        ends["lm_head"] = "head|output|embed_out"
    for usual_name, pattern in ends.items():
        if not any(re.search(pattern, name) for name in outside):
            yield f"{usual_name}.weight is missing: no tensor outside the layers has such a name."
