"""Hold a checkpoint's tensors against those that its model needs, as transformers builds it."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.model_config import declared_size
from vllm_asym_moe.checkpoint.modules import Module
from vllm_asym_moe.checkpoint.names import (
    DRAFT,
    LANGUAGE,
    SPEECH,
    expert_name,
    is_host_table,
    split_name,
    within_layer,
)
from vllm_asym_moe.formats.base import WEIGHT, Shape

_COUNT_KEY = re.compile(r"(num|n)_\w*(layers|blocks|experts)|depth")
# vLLM passes over these where the model has no use for them.
_IGNORED = re.compile(r"\.(bias|inv_freq|(cos|sin)_cached|([qkv]|kv|prob)_(scale|zero_point))$")
# For families that transformers lacks: parts that no layer leaves out of a block that it has.
_ESSENTIAL = re.compile(r"(\b([qkvo]|gate|up|down)_proj|\bw[qkvo123]\w*|\bgate|norm)\.weight$")
_OWN_NORM = re.compile(r"^\w*norm\.weight$")  # a layer's norms count as one block


@dataclass
class Comparison:
    missing: list[str] = field(default_factory=list)  # or misshapen
    surplus: list[str] = field(default_factory=list)
    config_error: Exception | None = None  # why transformers cannot build the model
    has_class: bool = False


def compare(checkpoint: Checkpoint) -> Comparison:
    found = Comparison(missing=list(_undeclared_sizes(checkpoint)))
    stored = dict(_as_unquantized(checkpoint))
    if found.missing:  # and a config that declares a billion layers is never built
        return found
    try:
        model = _build(checkpoint.model_config)
    except Exception as error:  # Each family validates in its own way.
        model, found.config_error = None, error
    if model is None:
        found.missing += _lacking_beside_neighbours(checkpoint, stored)
    else:
        found.has_class = True
        _pair_off(checkpoint, model, stored, found)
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
    if sizes[0] and not checkpoint.expert_layers:
        yield "The config declares experts, but no tensor is an expert's."
    for layer in checkpoint.expert_layers.values():
        stored = (layer.experts, layer.hidden, layer.intermediate)
        # Unquantized stacks may be transposed.
        known = sizes if layer.schemes or not layer.modules[0].stacked else sizes[:1]
        for what, held, size in zip(("experts", "inputs", "channels"), stored, known, strict=False):
            if place_of(layer.prefix).tower == LANGUAGE and size and held and held != size:
                yield f"{layer.prefix} holds {held} {what}, but the config declares {size}."


def _counts(config: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _counts(value)
        elif type(value) is int and _COUNT_KEY.fullmatch(key):
            yield key, value


def _build(config: Mapping[str, Any]) -> Any:
    """The model without memory for its weights, or None if transformers has no such class."""
    names = config.get("architectures")
    model_class = getattr(transformers, str(names[0]), None) if isinstance(names, list) else None
    if not hasattr(model_class, "config_class"):
        return None

    def special_float(value: dict[str, Any]) -> Any:  # as transformers saves infinity
        return float(value["__float__"]) if value.keys() == {"__float__"} else value

    settings = json.loads(json.dumps(config), object_hook=special_float)
    with torch.device("meta"):
        return model_class(model_class.config_class.from_dict(settings))  # type: ignore[union-attr,misc]


def _as_unquantized(checkpoint: Checkpoint) -> Iterator[tuple[str, Shape]]:
    """The main model's dense tensors, by the names and shapes that they would then have."""
    for name, module in checkpoint.dense.items():
        if checkpoint.towers.place_of(name).tower in (DRAFT, SPEECH) or is_host_table(name):
            continue
        if module.scheme:
            yield f"{name}.{WEIGHT}", _weight_shape(module)
        for suffix, entry in module.tensors.items():
            if not (module.scheme and suffix.startswith((WEIGHT, "input_", "output_"))):
                yield entry.name, entry.shape


def _weight_shape(module: Module) -> Shape:
    if module.spec:
        return module.spec.rows, module.spec.columns
    largest = max(module.tensors.values(), key=lambda entry: entry.nbytes)
    per_element = 2 if largest.dtype == "U8" else 1  # 4-bit floats
    return (*largest.shape[:-1], largest.shape[-1] * per_element) if largest.shape else ()


def _pair_off(
    checkpoint: Checkpoint, model: Any, stored: dict[str, Shape], found: Comparison
) -> None:
    """transformers renames and fuses as it loads, so what no name pairs is paired by its size."""
    place_of, kind = checkpoint.towers.place_of, type(model).__name__
    have_experts = {place_of(prefix) for prefix in checkpoint.expert_layers}
    needed: dict[str, Shape] = {}
    for name, tensor in model.state_dict().items():
        if place_of(name).tower in (DRAFT, SPEECH) or is_host_table(name):
            continue
        if (expert := expert_name(split_name(name)[0], tensor.ndim == 3)) is None:
            needed[name] = tuple(tensor.shape)
        elif place_of(name) not in have_experts:
            have_experts.add(place_of(name))
            found.missing.append(f"{expert.prefix} is missing: {kind} has experts there.")

    def layer(name: str) -> int | None:
        return place.layer if (place := place_of(name)).tower == LANGUAGE else None

    tied = set(getattr(model, "all_tied_weights_keys", ()))
    by_name: list[Callable[[str, Shape], Hashable]] = [
        lambda name, _: name,
        lambda name, _: name if layer(name) is None else (layer(name), within_layer(name)),
    ]
    for key in by_name:
        for wanted, own, shape in _pairs(needed, stored, key):
            found.missing += _shape_problems(checkpoint, own, wanted, shape, kind)
    by_size: list[Callable[[str, Shape], Hashable]] = [
        lambda name, shape: (layer(name), *name.split(".")[-2:], math.prod(shape)),
        lambda name, shape: name if name in tied else (layer(name), math.prod(shape)),
        # Headers give a packed weight's columns only to the word.
        lambda name, shape: (
            layer(name),
            *name.split(".")[-2:],
            shape[:1],
            *(-(-n // 16) for n in shape[1:]),
        ),
    ]
    for key in by_size:
        list(_pairs(needed, stored, key))

    may_lack = _matcher(model._keys_to_ignore_on_load_missing)
    may_have = _matcher(model._keys_to_ignore_on_load_unexpected)
    needed = {n: shape for n, shape in needed.items() if n not in tied and not may_lack(n)}
    stored = {n: s for n, s in stored.items() if not (may_have(n) or _IGNORED.search(n))}
    balance: dict[int | None, int] = defaultdict(int)
    for sign, tensors in ((1, stored), (-1, needed)):
        for name, shape in tensors.items():
            balance[layer(name)] += sign * math.prod(shape)
    found.missing += [f"{n} is missing: {kind} needs it." for n in needed if balance[layer(n)]]
    found.surplus += [
        f"{name} is no tensor of {kind}. Was it saved with another config?"
        for name in stored
        if balance[layer(name)] > 0 and place_of(name).tower == LANGUAGE
    ]


def _pairs(
    needed: dict[str, Shape], stored: dict[str, Shape], key: Callable[[str, Shape], Hashable]
) -> Iterator[tuple[Shape, str, Shape]]:
    """Remove the tensors whose keys agree. Yields the needed shape, the stored name and shape."""
    waiting = defaultdict(list)
    for name, shape in stored.items():
        waiting[key(name, shape)].append(name)
    for name, shape in list(needed.items()):
        if names := waiting.get(key(name, shape)):
            yield needed.pop(name), names[-1], stored.pop(names.pop())


def _shape_problems(
    checkpoint: Checkpoint, name: str, wanted: Shape, shape: Shape, kind: str
) -> Iterator[str]:
    module = checkpoint.dense[split_name(name)[0]]
    if module.spec and name.endswith(WEIGHT) and len(wanted) == 2:
        spec = replace(module.spec, rows=wanted[0], columns=wanted[1])
        for suffix, entry in module.tensors.items():
            if suffix in spec.required and (
                fault := spec.form_problem(suffix, entry.torch_dtype, entry.shape)
            ):
                yield f"{entry.name} {fault}."
                return
    elif [size for size in shape if size != 1] != [size for size in wanted if size != 1]:
        yield f"{name} has shape {list(shape)}, but the config gives {kind} {list(wanted)}."


def _matcher(patterns: Any) -> Callable[[str], bool]:
    return lambda name: any(re.search(pattern, name) for pattern in patterns or ())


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
            blocks[_OWN_NORM.sub("", part).partition(".")[0]][layer].add(part)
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
