"""Whether a checkpoint holds the tensors that its model needs, and no others."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.model_config import KEYS, declared_size, text_config
from vllm_asym_moe.checkpoint.modules import Module
from vllm_asym_moe.checkpoint.names import (
    DRAFT,
    LANGUAGE,
    SPEECH,
    is_host_table,
    within_layer,
)
from vllm_asym_moe.formats.base import WEIGHT, Shape
from vllm_asym_moe.tools.check.model_class import Pairing, transformers_class, transformers_config
from vllm_asym_moe.tools.quiet import quiet
from vllm_asym_moe.tools.vllm_layers.importing import one_line

_SIZES = ("holds {} experts", "has hidden size {}", "has intermediate size {}")
_COUNT_KEY = re.compile(r"(num|n)_\w*(layers|blocks|experts)|depth")
# For families that transformers lacks: parts that no layer leaves out of a block that it has.
_ESSENTIAL = re.compile(r"(\b([qkvo]|gate|up|down)_proj|\bw[qkvo123]\w*|\bgate|norm)\.weight$")
_OWN_NORM = re.compile(r"^\w*norm\.weight$")  # a layer's norms count as one block


@dataclass
class Comparison:
    missing: list[str] = field(default_factory=list)  # or misshapen
    surplus: list[str] = field(default_factory=list)
    config_error: str | None = None  # why transformers refuses the config
    unbuilt: str | None = None  # why it builds no model, so that layers were compared instead


@quiet()  # transformers' warnings quote the config's text as it is, controls included
def compare(checkpoint: Checkpoint) -> Comparison:
    found = Comparison(missing=list(_undeclared_sizes(checkpoint)))
    if found.missing:  # and a config that declares a billion layers is never built
        return found
    config, stored = checkpoint.model_config, dict(_as_unquantized(checkpoint))
    settings, found.unbuilt = None, f"architectures is {config.get('architectures')!r}"
    try:
        if model_class := transformers_class(config):
            settings = transformers_config(model_class, config)
            with torch.device("meta"):
                pairing = Pairing(checkpoint, stored, model_class(settings))
            return Comparison(pairing.missing, pairing.surplus)
    except ImportError as error:  # some families need a package that vLLM does without
        found.unbuilt = one_line(error)
    except Exception as error:  # Each family validates in its own way.
        found.config_error = " ".join(str(error).split()) if settings is None else None
        found.unbuilt = one_line(error)
    if declared_size(config, "experts") and not checkpoint.expert_layers:
        found.missing.append("The config declares experts, but the weights hold none.")
    found.missing += _lacking_beside_neighbours(checkpoint, stored)
    return found


def _undeclared_sizes(checkpoint: Checkpoint) -> Iterator[str]:
    config, place_of = checkpoint.model_config, checkpoint.towers.place_of
    places = {place_of(name) for name in (*checkpoint.dense, *checkpoint.expert_layers)}
    layers = {layer for tower, layer in places if tower == LANGUAGE and layer is not None}
    if layers and len(layers) < (declared := checkpoint.towers.layers or 0):
        first = next(layer for layer in range(declared) if layer not in layers)
        yield f"Layer {first} is missing: the config declares {declared} layers."
    most = len(checkpoint.shards.tensors) + sum(
        e.experts for e in checkpoint.expert_layers.values()
    )
    for key, count in _counts(config):
        if count > most + 1000:
            yield f"The config's {key} is {count}, and there are only {most:,} tensors."
    sizes = [declared_size(config, what) for what in ("experts", "hidden", "intermediate")]
    if any(isinstance(text_config(config).get(key), list) for key in KEYS["experts"]):
        sizes[0] = None  # ERNIE-VL's layers hold those for text and those for images
    for layer in checkpoint.expert_layers.values():
        stored = (layer.experts, layer.hidden, layer.intermediate)
        # Unquantized stacks may be transposed.
        known = sizes if layer.schemes or not layer.modules[0].stacked else sizes[:1]
        for what, held, size in zip(_SIZES, stored, known, strict=False):
            if place_of(layer.prefix).tower == LANGUAGE and size and held and held != size:
                yield f"{layer.prefix} {what.format(held)}, but the config declares {size}."


def _counts(config: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _counts(value)
        elif type(value) is int and _COUNT_KEY.fullmatch(key):
            yield key, value


def _as_unquantized(checkpoint: Checkpoint) -> Iterator[tuple[str, Shape]]:
    """The main model's dense tensors, by the names and shapes that they would then have."""
    of_attention = tuple(checkpoint.quant_config.renames)
    for name, module in checkpoint.dense.items():
        if checkpoint.towers.place_of(name).tower in (DRAFT, SPEECH) or is_host_table(name):
            continue
        if module.scheme:
            yield f"{name}.{WEIGHT}", _weight_shape(module)
        for suffix, entry in module.tensors.items():
            is_weights = module.spec is not None and module.spec.scheme.holds(suffix)
            is_weights |= bool(module.scheme) and suffix.startswith((WEIGHT, "input_", "output_"))
            if not (is_weights or entry.name.endswith(of_attention)):
                yield entry.name, entry.shape


def _weight_shape(module: Module) -> Shape:
    if module.spec:
        return module.spec.rows, module.spec.columns
    largest = max(module.tensors.values(), key=lambda entry: entry.nbytes)
    per_element = 2 if largest.dtype == "U8" else 1  # 4-bit floats
    return (*largest.shape[:-1], largest.shape[-1] * per_element) if largest.shape else ()


def _lacking_beside_neighbours(checkpoint: Checkpoint, stored: dict[str, Shape]) -> Iterator[str]:
    """Without a class: tensors that the same block of another layer shows to be missing."""
    blocks: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    outside = []
    for name in stored:
        tower, layer = checkpoint.towers.place_of(name)
        if tower == LANGUAGE and layer is None:
            outside.append(name)
        elif tower == LANGUAGE and layer is not None and _ESSENTIAL.search(name):
            part = within_layer(name)
            block = ".".join(part.split(".")[:-2]) or _OWN_NORM.sub("", part)
            blocks[block][layer].add(part)
    for layers in blocks.values():
        fullest = max(layers, key=lambda layer: len(layers[layer]))
        for layer, own in layers.items():
            for part in sorted(layers[fullest] - own) if own < layers[fullest] else ():
                yield f"{part} of layer {layer} is missing, though layer {fullest} has one."
    ends = {"embed_tokens": "emb|wte", "norm": "norm|ln_f", "lm_head": "head|output|embed_out"}
    unties = any(
        checkpoint.model_config.get(key) is False
        for key in ("tie_word_embeddings", "tied_embeddings")
    )
    for usual, pattern in list(ends.items())[: 3 if unties else 2]:
        if not any(re.search(pattern, name) for name in outside):
            yield f"{usual}.weight is missing: no tensor outside the layers has such a name."
