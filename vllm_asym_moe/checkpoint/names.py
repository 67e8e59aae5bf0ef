"""What a tensor's name says: its module, its expert, and its place in the model."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from vllm_asym_moe.formats.base import WEIGHT
from vllm_asym_moe.formats.experts import ROLES, SPELLINGS

# What each family calls the experts' projections, and the roles that a name covers.
PROJECTIONS = {
    **dict.fromkeys(("gate_proj", "w1", "linear"), ("gate",)),
    **dict.fromkeys(("up_proj", "w3", "linear_v"), ("up",)),
    **dict.fromkeys(("down_proj", "w2", "linear_1", "output_linear"), ("down",)),
    **dict.fromkeys(("gate_up_proj", "w13", "input_linear"), ("gate", "up")),
}
LANGUAGE, DRAFT, ENCODER, SPEECH = "language", "draft", "encoder", "speech"

_IN_LAYER = re.compile(r"(.*?(?:^|\.)(?:\w*layers?|\w*blocks?|h|mtp)\.)([0-9]{1,9})(?:\.(.*))?")
_TOWERS = {
    SPEECH: re.compile(r"talker|code2wav|token2wav"),  # the spoken output, which vLLM never loads
    DRAFT: re.compile(r"(^|\.)mtp"),
    ENCODER: re.compile(r"vis(ion|ual)|audio|speech|encoder|projector|(^|[._])(vit|mm)[._]"),
}
_ONE_EXPERT = re.compile(r"(.*\bexperts)\.([0-9]+)\.(.+)")
# Experts may be bare parameters: experts.down_proj, experts.down_proj_scale, experts.0.w2_bias.
_BARE = re.compile(r"(.*\bexperts(?:\.\d+)?\.(?:(?:gate_up|gate|up|down)_proj|w13|w2))(?:_(\w+))?")
_HOST_TABLE = re.compile(r"ngram_embedding\b|engram\.embed")
_SHORT_SUFFIXES = ("packed", "scale", "zero_point", "shape", "g_idx")


class Place(NamedTuple):
    """The files, vLLM and transformers name a layer differently, and agree on this."""

    tower: str
    layer: int | None


@dataclass(frozen=True)
class Towers:
    layers: int | None = None  # of the language model; those after them are draft layers
    other_stems: frozenset[str] = frozenset()  # of stacks of layers that are not its own
    is_encoder: bool = False  # as BERT is, with no other stack

    @classmethod
    def among(cls, experts: Iterable[str], dense: Iterable[str], layers: int | None) -> "Towers":
        """The language model is the stack of layers with experts, or else with most modules."""
        stems = (
            Counter(found[1] for name in names if (found := _IN_LAYER.fullmatch(name)))
            for names in (experts, dense)
        )
        ranked = dict.fromkeys(stem for counts in stems for stem, _ in counts.most_common())
        unnamed = [stem for stem in ranked if _tower(stem) == LANGUAGE]
        return cls(layers, frozenset(unnamed[1:]), [*map(_tower, ranked)] == [ENCODER])

    def place_of(self, name: str) -> Place:
        if not (found := _IN_LAYER.fullmatch(name)):
            return Place(_tower(name), None)
        tower, layer = ENCODER if found[1] in self.other_stems else _tower(found[1]), int(found[2])
        if self.is_encoder:
            return Place(LANGUAGE, layer)
        if tower in (LANGUAGE, DRAFT) and self.layers and layer >= self.layers:
            return Place(DRAFT, layer - self.layers)
        return Place(tower, layer)


class ExpertName(NamedTuple):
    prefix: str  # of the layer's experts, such as model.layers.0.mlp.experts
    expert: int | None  # None: its tensors hold every expert, on their first axis
    projection: str


def split_at_layer(name: str) -> tuple[str, str]:
    """The numbered layer that holds a module, and the module's name inside it, if any."""
    found = _IN_LAYER.fullmatch(name)
    return (found[1] + found[2], found[3] or "") if found else (name, "")


def split_name(tensor: str) -> tuple[str, str]:
    """The tensor's module and suffix."""
    module, _, suffix = tensor.rpartition(".")
    if not suffix.startswith(WEIGHT) and (bare := _BARE.fullmatch(tensor)):
        module, suffix = bare[1], bare[2] or WEIGHT
        return module, f"{WEIGHT}_{suffix}" if suffix in _SHORT_SUFFIXES else suffix
    return module, suffix


def expert_name(module: str, has_three_axes: bool) -> ExpertName | None:
    """None for a module that is no routed expert's."""
    if one := _ONE_EXPERT.fullmatch(module):
        return ExpertName(one[1], int(one[2]), one[3])
    parent, _, leaf = module.rpartition(".")
    stacked = parent.endswith(".experts") or (has_three_axes and _tower(parent) != ENCODER)
    if leaf in PROJECTIONS and stacked:
        return ExpertName(parent.removesuffix(".experts") + ".experts", None, leaf)
    return None


def separate_projections(projection: str) -> list[str]:
    """The usual names of the one or two projections that a stored one holds."""
    if len(PROJECTIONS[projection]) == 1 and projection != "output_linear":
        return [projection]
    return [SPELLINGS[projection == "w13"][ROLES.index(role)] for role in PROJECTIONS[projection]]


def is_host_table(name: str) -> bool:
    """vLLM keeps n-gram embeddings in host memory, in a form of their own."""
    return _HOST_TABLE.search(name) is not None


def within_layer(name: str) -> str:
    """model.layers.3.mlp.gate gives mlp.gate. A name outside the layers stays whole."""
    return found[3] or "" if (found := _IN_LAYER.fullmatch(name)) else name


def _tower(name: str) -> str:
    return next((tower for tower, pattern in _TOWERS.items() if pattern.search(name)), LANGUAGE)
