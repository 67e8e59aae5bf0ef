"""Where a model's weights come from: the description of its files, if there are any to read."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from vllm_asym_moe.checkpoint.description import Checkpoint, describe
from vllm_asym_moe.checkpoint.files import CONFIG_FILE, INDEX_FILE, read_shards
from vllm_asym_moe.checkpoint.json_files import CONFIG_LIMITS, read_object
from vllm_asym_moe.checkpoint.locations import Folder
from vllm_asym_moe.checkpoint.model_config import declared_size, model_type
from vllm_asym_moe.checkpoint.names import DRAFT, Towers
from vllm_asym_moe.formats.base import WeightScheme
from vllm_asym_moe.formats.config import QuantConfig
from vllm_asym_moe.formats.detect import parse_section, stored_section
from vllm_asym_moe.formats.gptq import Gptq
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.settings import Settings, read_settings

_FROM_SAFETENSORS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral")
_WITH_HEADERS = (*_FROM_SAFETENSORS, "runai_streamer")
# These give the model all of a checkpoint's tensors in one call.
_FROM_FILES = (*_WITH_HEADERS, "pt", "npcache", "tensorizer")
PRESHARDED = ("sharded_state", "runai_streamer_sharded")


@dataclass(frozen=True)
class Origin:
    """What vLLM tells a quantization config of its model."""

    model: str
    hf_config: Any
    revision: str | None


@dataclass(frozen=True)
class Source:
    checkpoint: Checkpoint | None  # None: there are no headers, so the config decides
    quant_config: QuantConfig  # in the files' names
    towers: Towers
    config: Mapping[str, Any]  # config.json
    settings: Settings
    dtype: torch.dtype
    load_format: str
    lora: bool
    is_asked_for: bool  # by the flag
    model: str | None  # as the server was started
    draft_model: str | None  # where speculative decoding takes its weights from
    model_config: Any  # vLLM's, for these files. A reload points it at the new ones
    is_separate_draft: bool = False  # in files of its own

    @property
    def model_type(self) -> str:
        return model_type(self.config)

    @property
    def path(self) -> str | None:
        return self.model_config and self.model_config.model

    @property
    def loads_whole(self) -> bool:
        return self.model is not None and self.load_format in _FROM_FILES

    def check_layer(self, prefix: str) -> None:
        """A draft layer's faults count once vLLM builds one."""
        tower, layer = self.towers.place_of(prefix)
        own_draft = self.draft_model in (None, self.model)
        if self.checkpoint is None or tower != DRAFT or layer is None or not own_draft:
            return
        if self.checkpoint.draft_problems:
            raise AsymMoEError(*self.checkpoint.draft_problems)
        if self.draft_model and not self.checkpoint.has_draft_layers:
            raise AsymMoEError(
                "the checkpoint has no draft (MTP) layers. Serve it without --speculative-config"
            )

    def check_replacement(self) -> None:
        """Tensors of the same shapes mean other weights under another config."""
        config = self.model_config
        if "quantization_config" in str(config.hf_overrides):
            return
        read = partial(read_json, config.model, config.revision)
        with reported(about=f"cannot reload from {config.model}"):
            section = stored_section(read(CONFIG_FILE) or {}, read)
            new = parse_section(section, self.is_asked_for) if section else self.quant_config
        running = set(map(_meaning, self.quant_config.schemes))
        others = [f"as {each}" for each in new.schemes if _meaning(each) not in running]
        others += ["under transforms"] * (_rotated(new) != _rotated(self.quant_config))
        if others:
            raise AsymMoEError(
                f"the config of {config.model} stores weights {others[0]}, in a way that the "
                "running model's does not. Start the server on the new checkpoint"
            )


def open_source(
    origin: Origin | None, quant_config: QuantConfig, is_asked_for: bool, vllm_config: Any
) -> Source:
    """Raises AsymMoEError for whatever the headers show to be wrong."""
    load_format, served = vllm_config.load_config.load_format, vllm_config.model_config
    if load_format in PRESHARDED:
        raise AsymMoEError(
            f"--load-format {load_format} holds weights in another kernel's layout. "
            "Load the original checkpoint instead"
        )
    settings = read_settings(vllm_config.additional_config)
    if not is_asked_for:
        settings.refuse_without_the_flag(getattr(served, "quantization", None))
    draft = getattr(vllm_config.speculative_config, "draft_model_config", None)
    target = getattr(vllm_config.speculative_config, "target_model_config", None) or served
    config, checkpoint, own = {}, None, None
    with reported():
        if origin is not None:
            # vLLM edits the config of a draft model that lies in its target's files.
            is_served = served is not None and served.model == origin.model
            own = served if is_served else draft
            config = (served.hf_config if is_served else origin.hf_config).to_dict()
            in_object_store = is_served and served.model_weights
            if folder := None if in_object_store else _folder(origin, vllm_config.load_config):
                shards = read_shards(folder, load_format)
                checkpoint = describe(folder, config, quant_config, shards)
        if checkpoint and checkpoint.problems:
            raise AsymMoEError(*checkpoint.problems)
        towers = checkpoint.towers if checkpoint else Towers(declared_size(config, "layers"))
    return Source(
        checkpoint,
        quant_config,
        towers,
        config,
        settings,
        dtype=served.dtype if served else torch.get_default_dtype(),
        load_format=load_format,
        lora=vllm_config.lora_config is not None,
        is_asked_for=is_asked_for,
        model=origin.model if origin else None,
        draft_model=draft.model if draft else None,
        model_config=own,
        is_separate_draft=bool(origin and draft and draft.model == origin.model != target.model),
    )


def read_json(model: str, revision: str | None, file: str) -> Mapping[str, Any] | None:
    """One of a model's files, if it exists."""
    if not os.path.isdir(model):
        return get_hf_file_to_dict(file, model, revision)
    folder = Folder(Path(model))
    return read_object(folder, file, CONFIG_LIMITS) if folder.size(file) else None


def _meaning(scheme: WeightScheme) -> object:
    """Symmetric weights read the same by every version of GPTQ's zero points."""
    is_alike = scheme.symmetric and isinstance(scheme.format, Gptq)
    return (replace(scheme, format=None), Gptq) if is_alike else scheme


def _rotated(config: QuantConfig) -> set[object]:
    return {(names.entries, skipped.entries) for names, skipped in config.transforms}


def _folder(origin: Origin, load_config: Any) -> Folder | None:
    if load_config.load_format not in _WITH_HEADERS or "://" in (path := origin.model):
        return None
    if not os.path.isdir(path):
        path = compat.download(path, origin.revision, load_config)
    folder = Folder(Path(path))
    return folder if folder.size(INDEX_FILE) or folder.has_anywhere("*.safetensors") else None
