"""Say what a checkpoint is when it is not in compressed-tensors format."""

from collections.abc import Mapping
from typing import Any

from vllm_asym_moe.checkpoint.config import (
    CheckpointError,
    find_quantization_config,
    is_compressed_tensors,
)

_METHOD_NAMES = {"awq": "AWQ", "gptq": "GPTQ", "fp8": "FP8", "mxfp4": "MXFP4"}


def compressed_tensors_section(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The quantization section of a config.json. Raises CheckpointError for any other kind."""
    section = find_quantization_config(config)
    if is_compressed_tensors(section):
        return section
    if section is None or section == {}:
        raise CheckpointError(
            "The checkpoint is not quantized: config.json has no quantization_config. "
            "Serve it without this plugin, or quantize it with llm-compressor."
        )
    if not isinstance(section, Mapping):
        raise CheckpointError(f"quantization_config must be an object, not {section!r}.")
    if not (method := section.get("quant_method")):
        raise CheckpointError(
            'quantization_config has no quant_method, where we need "compressed-tensors".'
        )
    name = _METHOD_NAMES.get(str(method).lower(), repr(method))
    raise CheckpointError(
        f"The checkpoint is in {name} format, not compressed-tensors. "
        "Serve it without this plugin: vLLM takes its method from config.json."
    )
