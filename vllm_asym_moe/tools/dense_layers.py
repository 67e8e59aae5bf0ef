"""How vLLM fuses dense weights and shares them among ranks, which a load learns from its layers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.model_config import declared_size
from vllm_asym_moe.checkpoint.modules import Module
from vllm_asym_moe.checkpoint.names import LANGUAGE, Place, is_host_table
from vllm_asym_moe.core.bitpack import round_up
from vllm_asym_moe.core.layout import MatrixLayout
from vllm_asym_moe.core.rounding import int8_layout
from vllm_asym_moe.formats.base import WEIGHT, CheckpointError
from vllm_asym_moe.plugin import int8_choice, support

MLP_OUTPUTS = ("down_proj", "w2", "output_linear")
FUSED_QKV = ("qkv_proj", "wqkv", "Wqkv", "query_key_value", "W_pack")
_SPLIT_BY_COLUMN = ("o_proj", "out_proj", "wo", "wo_b", "dense", *MLP_OUTPUTS)
# The low-rank projections of latent attention and experts, which every rank holds whole.
_REPLICATED = re.compile(r"shared_expert_gate|q_a_proj|kv_a_proj\w*|wq_a|wkv|fc[12]_latent_proj")
# vLLM builds them without the quantization config, so the plugin is never asked about them.
_UNASKED = re.compile(r"hyper_connection\.|\.compressor\.")
_VOCABULARY_MULTIPLE = 64  # to which vLLM pads a head

Split = Literal["rows", "columns", "none"]


class DenseWeight(NamedTuple):
    parts: tuple[int, ...]  # the rows of each part that vLLM fuses
    columns: int
    heads: tuple[int, ...] = ()  # in each part, or in a row-parallel layer's columns

    def on_rank(self, tp: int, row_parallel: bool) -> tuple[list[int], int] | None:
        """Its parts and columns on one rank. None: the ranks cannot share it."""
        units = self.heads or ((self.columns,) if row_parallel else self.parts)
        if units[0] % tp:
            return None
        if row_parallel:
            return list(self.parts), self.columns // tp
        # Where there are fewer key-value heads than ranks, each is on several ranks.
        return [rows // min(tp, n) for rows, n in zip(self.parts, units, strict=True)], self.columns


class PlainLayer(NamedTuple):
    """A linear layer or the head of the language model, held in 16 bits."""

    name: str
    weight: DenseWeight
    split: Split
    is_head: bool = False
    layer: int | None = 0  # None outside the numbered ones

    @classmethod
    def head(cls, name: str, vocabulary: int, columns: int) -> "PlainLayer":
        weight = DenseWeight((round_up(vocabulary, _VOCABULARY_MULTIPLE),), columns)
        return cls(name, weight, "rows", is_head=True, layer=None)

    def share(self, tp: int) -> tuple[int, int] | None:
        """One rank's rows and columns. None: the ranks cannot share it."""
        size = self.weight.on_rank(1 if self.split == "none" else tp, self.split == "columns")
        return size and (sum(size[0]), size[1])

    def rounded(self, tp: int, model_config: Mapping[str, Any]) -> MatrixLayout | None:
        """What `"dense": "int8"` makes of one rank's share. None: it keeps its 16 bits."""
        if (share := self.share(tp)) is None:
            return None
        row_ranks, ranks = (tp if self.split == each else 1 for each in ("rows", "columns"))
        site = support.DenseSite("head" if self.is_head else "linear", self.weight.columns, ranks)
        reason = int8_choice.keep_reason(
            self.name,
            Place(LANGUAGE, self.layer),
            site,
            share[0] * row_ranks,
            model_config,
            row_ranks,
        )
        return None if reason else int8_layout(*share)


def split_of(module: Module) -> Split:
    if not module.is_matrix or module.is_router or _REPLICATED.fullmatch(module.leaf):
        return "none"
    return "columns" if module.leaf in _SPLIT_BY_COLUMN else "rows"


def fused_with(checkpoint: Checkpoint, module: Module) -> tuple[str, list[Module]]:
    """The name of the layer that vLLM loads `module` into, and all its modules."""
    parent, best = module.name.rpartition(".")[0], (module.name, [module])
    for fused, spellings in support.FUSED.items():
        for leaves in (each for each in spellings if module.leaf in each):
            names = (f"{parent}.{leaf}" for leaf in leaves)
            found = [checkpoint.dense[name] for name in names if name in checkpoint.dense]
            # One may be absent, as where a layer uses k as v.
            if len(found) > len(best[1]) and len(found) >= len(leaves) - 1:
                best = f"{parent}.{fused}", found
    return best


def plain_layers(checkpoint: Checkpoint) -> dict[PlainLayer, list[Module]]:
    """Those that are stored unquantized, or that the load unpacks."""
    layers: dict[PlainLayer, list[Module]] = {}
    for name, module in checkpoint.dense.items():
        place = checkpoint.towers.place_of(name)
        if place.tower != LANGUAGE or module.is_embedding or is_host_table(name):
            continue
        if _UNASKED.search(name):
            continue
        fused, modules = fused_with(checkpoint, module)
        if not all(min(size_of(each)) for each in modules) or not _is_plain(checkpoint, modules):
            continue
        if module.is_head:
            layers[PlainLayer.head(name, *size_of(module))] = modules
        else:
            weight = _fused_weight(fused.rpartition(".")[2], modules, checkpoint.model_config)
            layers[PlainLayer(fused, weight, split_of(modules[0]), layer=place.layer)] = modules
    return layers


def size_of(module: Module) -> tuple[int, ...]:
    """Rows and columns. Zeros for what is no matrix, or is in a format that we do not read."""
    if module.spec:
        return module.spec.rows, module.spec.columns
    shape = module.shape(WEIGHT) if WEIGHT in module.tensors else ()
    return shape if len(shape) == 2 else (0, 0)


def head_counts(model_config: Mapping[str, Any]) -> tuple[int, ...]:
    """Of queries, keys and values, if the config gives them."""
    if heads := declared_size(model_config, "heads"):
        return heads, *[declared_size(model_config, "key_value_heads") or heads] * 2
    return ()


def _is_plain(checkpoint: Checkpoint, modules: Sequence[Module]) -> bool:
    schemes = [each.scheme for each in modules if each.scheme]
    if any(each.reordered for each in schemes):  # only their group indices could tell
        return False
    site = support.DenseSite("linear", size_of(modules[0])[1])
    try:
        return not schemes or support.unpack_reason(checkpoint, modules, site) is not None
    except CheckpointError:  # then nothing serves them
        return False


def _fused_weight(leaf: str, modules: Sequence[Module], config: Mapping[str, Any]) -> DenseWeight:
    parts, columns = tuple(size_of(each)[0] for each in modules), size_of(modules[0])[1]
    if leaf in FUSED_QKV and (heads := head_counts(config)):
        if len(parts) == 1:
            parts = tuple(parts[0] * count // sum(heads) for count in heads)
        return DenseWeight((*parts, parts[-1])[:3], columns, heads)
    if leaf == "in_proj":  # ranks share Mamba's groups as they do key-value heads
        groups, state = (
            declared_size(config, f"mamba_{what}") or 0 for what in ("groups", "state")
        )
        if 0 < (grouped := 2 * groups * state) < parts[0]:
            return DenseWeight((parts[0] - grouped, grouped), columns, (parts[0] - grouped, groups))
    return DenseWeight(parts, columns)
