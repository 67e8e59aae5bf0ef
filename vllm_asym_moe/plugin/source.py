"""Where a model's weights come from: the description of its files, if there are any to read."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from vllm_asym_moe.checkpoint.description import Checkpoint, describe, first_of
from vllm_asym_moe.checkpoint.files import INDEX_FILE, read_shards
from vllm_asym_moe.checkpoint.locations import Folder
from vllm_asym_moe.checkpoint.model_config import declared_size, model_type
from vllm_asym_moe.checkpoint.names import DRAFT, Towers
from vllm_asym_moe.formats.config import QuantConfig
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.errors import AsymMoEError, reported

_FROM_SAFETENSORS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral")
# These give the model all of a checkpoint's tensors in one call.
_FROM_FILES = (*_FROM_SAFETENSORS, "runai_streamer", "pt", "npcache", "tensorizer")
_PRESHARDED = ("sharded_state", "runai_streamer_sharded")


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
    model_type: str
    dtype: torch.dtype
    loads_whole: bool  # the first load must fill every parameter
    draft_model: str | None  # where speculative decoding takes its weights from
    model: str | None

    def check_layer(self, prefix: str) -> None:
        """A draft layer's faults count once vLLM builds one."""
        tower, layer = self.towers.place_of(prefix)
        own_draft = self.draft_model in (None, self.model)
        if self.checkpoint is None or tower != DRAFT or layer is None or not own_draft:
            return
        if self.checkpoint.draft_problems:
            raise AsymMoEError(first_of(self.checkpoint.draft_problems))
        if self.draft_model and not self.checkpoint.has_draft_layers:
            raise AsymMoEError(
                "the checkpoint has no draft (MTP) layers. Serve it without --speculative-config"
            )


def open_source(origin: Origin | None, quant_config: QuantConfig, vllm_config: Any) -> Source:
    """Raises AsymMoEError for whatever the headers show to be wrong."""
    load_format, served = vllm_config.load_config.load_format, vllm_config.model_config
    if load_format in _PRESHARDED:
        raise AsymMoEError(
            f"--load-format {load_format} holds weights in another kernel's layout. "
            "Load the original checkpoint instead"
        )
    config, checkpoint = {}, None
    with reported():
        if origin is not None:
            # vLLM edits the config of a draft model that lies in its target's files.
            is_served = served is not None and served.model == origin.model
            config = (served.hf_config if is_served else origin.hf_config).to_dict()
            in_object_store = is_served and served.model_weights
            if folder := None if in_object_store else _folder(origin, vllm_config.load_config):
                shards = read_shards(folder, load_format)
                checkpoint = describe(folder, config, quant_config, shards)
        if checkpoint and checkpoint.problems:
            raise AsymMoEError(first_of(checkpoint.problems))
        towers = checkpoint.towers if checkpoint else Towers(declared_size(config, "layers"))
    extra = vllm_config.load_config.model_loader_extra_config
    tracks = extra.get("enable_weights_track") if isinstance(extra, dict) else None  # vLLM's switch
    draft = getattr(vllm_config.speculative_config, "draft_model_config", None)
    return Source(
        checkpoint,
        quant_config,
        towers,
        model_type(config),
        served.dtype if served else torch.get_default_dtype(),
        loads_whole=load_format in _FROM_FILES and tracks is not False,
        draft_model=draft.model if draft else None,
        model=origin.model if origin else None,
    )


def _folder(origin: Origin, load_config: Any) -> Folder | None:
    path = origin.model
    if load_config.load_format in _FROM_SAFETENSORS and not os.path.isdir(path):
        path = compat.download(path, origin.revision, load_config)
    elif load_config.load_format not in (*_FROM_SAFETENSORS, "runai_streamer"):
        return None
    folder = Folder(Path(path))
    has_headers = os.path.isdir(path) and (
        folder.size(INDEX_FILE) or folder.has_anywhere("*.safetensors")
    )
    return folder if has_headers else None
