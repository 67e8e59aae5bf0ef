"""An adapter in PEFT's format: its files, the options that decide its merge, and its factors."""

import json
import math
import pickle
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from vllm_asym_moe.formats.base import CheckpointError
from vllm_asym_moe.formats.patterns import Patterns

CLASSIFIERS = ("score", "classifier", "pre_classifier")  # PEFT lists them for any classifier
_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_DAMAGED = (ValueError, TypeError, RuntimeError, EOFError, SafetensorError, pickle.PickleError)
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
# PEFT names each variant of LoRA use_* or *_config. Only these leave the merge a sum with B A.
_VARIANT = re.compile(
    r"use_(?!rslora$).*|(?!(eva|loftq|corda|astra|lora_ga|megatron|runtime)_config$).*_config"
    r"|lora_bias|alora_invocation_tokens|layer_replication|trainable_token_indices"
)
# The others, such as PiSSA, OLoRA and LoftQ, also change the base model's weights.
_PLAIN_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


class Factors(NamedTuple):
    """They add B A to a weight."""

    a: torch.Tensor  # [..., rank, inputs]
    b: torch.Tensor  # [..., outputs, rank]

    def __str__(self) -> str:
        return f"A is {list(self.a.shape)} and B is {list(self.b.shape)}"


class PeftAdapter:
    def __init__(
        self, config: dict[str, Any], tensors: dict[str, torch.Tensor], dtype: torch.dtype
    ) -> None:
        _check_options(config)
        self.config, self._dtype = config, dtype
        self._ranks = _Setting(config, "r", "rank_pattern")
        self._alphas = _Setting(config, "lora_alpha", "alpha_pattern")
        self.others: dict[str, torch.Tensor] = {}  # the tensors that are no factors
        sides: dict[str, dict[str, torch.Tensor]] = {}
        for name, tensor in tensors.items():
            name = name.removeprefix("base_model.model.")
            if not (factor := _FACTOR.fullmatch(name)):
                self.others[name] = tensor
            elif tensor.numel():  # Tinker saves empty ones for a projection that experts lack
                sides.setdefault(factor[1], {})[factor[2] or factor[3]] = tensor
        for module, pair in sides.items():
            if len(pair) < 2 or not all(t.is_floating_point() for t in pair.values()):
                raise CheckpointError(f"{module!r} needs both lora_A and lora_B, as floats")
        if not sides:
            raise CheckpointError("it holds no LoRA factors")
        self.modules = {module: Factors(pair["A"], pair["B"]) for module, pair in sides.items()}

    def targets_parameter(self, name: str) -> bool:
        targets = self.config.get("target_parameters") or ()
        return any(f".{name}".endswith(f".{target}") for target in targets)

    def scaled(self, name: str, factors: Factors) -> Factors:
        """In the server's dtype, with the scale that PEFT gives this module or parameter in B."""
        rank, alpha = self._ranks.of(name), self._alphas.of(name)
        if not factors.a.shape[-2] == factors.b.shape[-1] == rank > 0:
            raise CheckpointError(f"its config gives {name!r} the rank {rank}, but {factors}")
        scale = alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        scaled = Factors(factors.a.to(self._dtype), (factors.b.float() * scale).to(self._dtype))
        if not all(each.isfinite().all() for each in scaled):
            raise CheckpointError(f"{name!r} has values that are not finite in {self._dtype}")
        return scaled


def read_adapter(folder: Path) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The config and the tensors."""
    text = (folder / "adapter_config.json").read_bytes()
    if not (path := next(filter(Path.exists, map(folder.joinpath, _FILES)), None)):
        raise CheckpointError(f"it has no {_FILES[0]}")
    try:
        if path.suffix == ".safetensors":
            return dict(json.loads(text)), load_file(path)
        return dict(json.loads(text)), torch.load(path, map_location="cpu", weights_only=True)
    except _DAMAGED as error:
        raise CheckpointError(f"its config or {path.name} is damaged: {error!r:.200}") from error


def _check_options(config: dict[str, Any]) -> None:
    if (kind := config.get("peft_type") or "LORA") != "LORA":
        raise CheckpointError(f"its peft_type is {kind!r}, and vLLM serves only LoRA")
    for key in ("target_parameters", "modules_to_save"):
        if not isinstance(names := config.get(key) or [], list | set | tuple) or not all(
            isinstance(each, str) for each in names
        ):
            raise CheckpointError(f"its {key} is no list of names")
    if str(init := config.get("init_lora_weights")).lower() not in _PLAIN_INITS:
        raise CheckpointError(
            f"init_lora_weights={init!r} changed the base model's weights. Save the adapter with "
            "PEFT's path_initial_model_for_weight_conversion"
        )
    options = [key for key, value in config.items() if value and _VARIANT.fullmatch(key)]
    options += ["bias"] * (config.get("bias") not in (None, "none"))
    options += ["modules_to_save"] * bool({*(config.get("modules_to_save") or ())} - {*CLASSIFIERS})
    if options:
        raise CheckpointError(
            f"with {options[0]!r} it does more than add B A to each weight, which is all that vLLM "
            "can do. Merge it into the model before you quantize that"
        )


class _Setting:
    """A number, and others for the names whose last parts match patterns. The first match wins."""

    def __init__(self, config: dict[str, Any], default: str, patterns: str) -> None:
        if not isinstance(own := config.get(patterns) or {}, dict):
            raise CheckpointError(f"its {patterns} is no mapping")
        self._values = {rf"re:(.*\.)?({key})$": value for key, value in own.items()}
        self._default: Any = config.get(default)
        if not all(isinstance(n, int | float) for n in (self._default, *self._values.values())):
            raise CheckpointError(f"its config needs numbers for {default} and in {patterns}")
        self._patterns = Patterns(self._values, f"its {patterns}", in_order=True)

    def of(self, name: str) -> float:
        return self._values.get(self._patterns.match(name) or "", self._default)
