"""Mistakes in a config.json that stop vLLM before the plugin has a say."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from compressed_tensors.config import CompressionFormat
from transformers import CONFIG_MAPPING

_FORMATS = [each.value for each in CompressionFormat]


def config_problems(config: Mapping[str, Any], section: Mapping[str, Any]) -> Iterator[str]:
    """`section` is the config's quantization section, which has been parsed."""
    if not isinstance(model_type := config.get("model_type"), str) and "auto_map" not in config:
        yield f"model_type in config.json must name the model's family, and it is {model_type!r}."
    for name, group in (section.get("config_groups") or {}).items():
        stored_as = group.get("format") or section.get("format")
        if group.get("weights") is not None and stored_as not in _FORMATS:
            yield (
                f"The format of config_groups.{name} is {stored_as!r}, which compressed-tensors "
                "does not know. Packed integers are 'pack-quantized'."
            )


def config_warnings(config: Mapping[str, Any]) -> Iterator[str]:
    """Only warnings, since vLLM reads some families' configs with classes of its own."""
    if (model_type := str(config.get("model_type"))) in CONFIG_MAPPING:
        try:
            CONFIG_MAPPING[model_type](**copy.deepcopy(config))
        except Exception as error:  # Each family validates in its own way.
            cause = " ".join(str(error).split())
            yield f"transformers refuses config.json, so vLLM probably will too: {cause}"
