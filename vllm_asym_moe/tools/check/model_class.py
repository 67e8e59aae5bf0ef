"""Hold a checkpoint's tensors against those of its model, as transformers builds it."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.model_config import text_config
from vllm_asym_moe.checkpoint.names import (
    DRAFT,
    LANGUAGE,
    SPEECH,
    expert_name,
    is_host_table,
    split_name,
    within_layer,
)
from vllm_asym_moe.formats.base import BIAS, WEIGHT, Shape
from vllm_asym_moe.formats.gptq import Gptq

# vLLM passes over these where the model has no use for them.
_IGNORED = r"\.(bias|inv_freq|(cos|sin)_cached|([qkv]|kv|prob)_(scale|zero_point))$"


def transformers_class(config: Mapping[str, Any]) -> Any:
    """None if transformers has no such architecture."""
    names = config.get("architectures")
    found: Any = (
        getattr(transformers, str(names[0]), None) if isinstance(names, list) and names else None
    )
    if not hasattr(found, "config_class"):
        return None
    # A checkpoint's own code may have a flat config, where transformers would take its defaults.
    is_flat = "auto_map" in config and text_config(config) is config
    return None if is_flat and "text_config" in found.config_class.sub_configs else found


def transformers_config(model_class: Any, config: Mapping[str, Any]) -> Any:
    def special_float(value: dict[str, Any]) -> Any:  # as transformers saves infinity
        return float(value["__float__"]) if value.keys() == {"__float__"} else value

    settings = json.loads(json.dumps(config), object_hook=special_float)
    return model_class.config_class.from_dict(settings)


class Pairing:
    """Takes a needed and a stored tensor away for each pair, and so leaves what is wrong."""

    def __init__(self, checkpoint: Checkpoint, stored: Mapping[str, Shape], model: Any) -> None:
        """`stored` are the dense tensors as if they were unquantized. `model` may be on meta."""
        self._checkpoint, self._model, self._kind = checkpoint, model, type(model).__name__
        self._place_of = checkpoint.towers.place_of
        self._stored = dict(stored)
        self._tied = set(getattr(model, "all_tied_weights_keys", ()))
        self.missing: list[str] = []  # or misshapen
        self.surplus: list[str] = []

        dense = self._without_experts(model.state_dict())
        self._needed = {name: tuple(tensor.shape) for name, tensor in dense.items()}
        self._pair_by_name()
        if "auto_map" not in checkpoint.model_config:  # code of its own may have any names
            self._require_fixed_names(map(self._in_layer, revert_weight_conversion(model, dense)))
        self._pair_by_size()

    def _without_experts(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        have_experts = {self._place_of(prefix) for prefix in self._checkpoint.expert_layers}
        dense = {}
        for name, tensor in tensors.items():
            if (place := self._place_of(name)).tower in (DRAFT, SPEECH) or is_host_table(name):
                continue
            if (expert := expert_name(split_name(name)[0], tensor.ndim == 3)) is None:
                dense[name] = tensor
            elif place not in have_experts and name not in self._tied:
                have_experts.add(place)
                self.missing.append(f"{expert.prefix} is missing: {self._kind} has experts there.")
        return dense

    def _pair_by_name(self) -> None:
        for key in (lambda name, _: name, lambda name, _: self._in_layer(name)):
            for wanted, name, shape in self._pairs(key):
                self.missing += self._shape_problems(name, wanted, shape)
        self._discard(self._needed, self._model._keys_to_ignore_on_load_missing or ())

    def _require_fixed_names(self, as_saved: Iterable[Hashable]) -> None:
        """A layer's tensor that transformers saves under its own name has no other."""
        fixed = set(as_saved) - set(map(self._in_layer, self._tied))
        for name in list(self._needed):
            if self._layer(name) is not None and self._in_layer(name) in fixed:
                self._lacks(name)

    def _pair_by_size(self) -> None:
        """transformers renames, splits and fuses the rest as it loads."""

        def ending(name: str, shape: Shape) -> Hashable:
            words = (-(-n // 16) for n in shape[1:])  # headers give packed columns only so closely
            return self._layer(name), *name.split(".")[-2:], shape[:1], *words

        def size(name: str, shape: Shape) -> Hashable:
            return name if name in self._tied else (self._layer(name), math.prod(shape))

        for key in (ending, size):
            list(self._pairs(key))
        self._discard(
            self._stored, [_IGNORED, *(self._model._keys_to_ignore_on_load_unexpected or ())]
        )
        self._discard_spare_biases()
        needed = {name: shape for name, shape in self._needed.items() if name not in self._tied}
        excess = Counter[int | None]()
        for sign, tensors in ((1, self._stored), (-1, needed)):
            for name, shape in tensors.items():
                excess[self._layer(name)] += sign * math.prod(shape)
        for name in needed:
            if excess[self._layer(name)]:
                self._lacks(name)
        self.surplus = [
            f"{name} is not a tensor of {self._kind}. Was it saved with another config?"
            for name in self._stored
            if excess[self._layer(name)] > 0 and self._place_of(name).tower == LANGUAGE
        ]

    def _discard_spare_biases(self) -> None:
        """AutoGPTQ gives every weight a bias of zeros."""
        wanting = {self._layer(name) for name in self._needed if name.endswith(BIAS)}
        for name in [name for name in self._stored if name.endswith(BIAS)]:
            spec = self._checkpoint.dense[split_name(name)[0]].spec
            if spec and isinstance(spec.format, Gptq) and self._layer(name) not in wanting:
                del self._stored[name]

    def _pairs(self, key: Callable[[str, Shape], Hashable]) -> Iterator[tuple[Shape, str, Shape]]:
        """The needed shape, and the stored name and shape, of the tensors whose keys agree."""
        waiting = defaultdict(list)
        for name, shape in self._stored.items():
            waiting[key(name, shape)].append(name)
        for name, shape in list(self._needed.items()):
            if names := waiting.get(key(name, shape)):
                yield self._needed.pop(name), names[-1], self._stored.pop(names.pop())

    def _shape_problems(self, name: str, wanted: Shape, shape: Shape) -> list[str]:
        module = self._checkpoint.dense[split_name(name)[0]]
        if module.spec and name.endswith(WEIGHT) and len(wanted) == 2:
            spec = replace(module.spec, rows=wanted[0], columns=wanted[1])
            entries = {suffix: module.tensors[suffix] for suffix in spec.required}
            faults = (
                (e.name, spec.form_problem(s, e.torch_dtype, e.shape)) for s, e in entries.items()
            )
            return [f"{tensor} {fault}." for tensor, fault in faults if fault][:1]
        if [size for size in shape if size != 1] == [size for size in wanted if size != 1]:
            return []
        return [
            f"{name} has shape {list(shape)}, but the config gives {self._kind} {list(wanted)}."
        ]

    def _lacks(self, name: str) -> None:
        del self._needed[name]
        self.missing.append(f"{name} is missing: {self._kind} needs it.")

    def _layer(self, name: str) -> int | None:
        return place.layer if (place := self._place_of(name)).tower == LANGUAGE else None

    def _in_layer(self, name: str) -> Hashable:
        return name if (layer := self._layer(name)) is None else (layer, within_layer(name))

    @staticmethod
    def _discard(tensors: dict[str, Shape], patterns: Iterable[str]) -> None:
        for pattern in map(re.compile, patterns):
            for name in list(filter(pattern.search, tensors)):
                del tensors[name]
