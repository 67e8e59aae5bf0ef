"""Find a model config's quantization section, and hand it to its format."""

from collections.abc import Mapping
from typing import Any

from vllm_asym_moe.formats.base import CheckpointError
from vllm_asym_moe.formats.compressed_tensors import config as compressed_tensors
from vllm_asym_moe.formats.config import QuantConfig

_METHOD_NAMES = {"awq": "AWQ", "gptq": "GPTQ", "fp8": "FP8", "mxfp4": "MXFP4"}


def find_section(model_config: Mapping[str, Any]) -> Any:
    """Looked for in vLLM's order. The last place is that of Mistral's params.json."""
    text_config = model_config.get("text_config")
    places = (
        model_config.get("quantization_config"),
        text_config.get("quantization_config") if isinstance(text_config, Mapping) else None,
        model_config.get("compression_config"),
        model_config.get("quantization"),
    )
    return next((section for section in places if section is not None), None)


def parse_section(section: Any) -> QuantConfig:
    """Raises CheckpointError for a malformed section, and for a format that we do not read."""
    if compressed_tensors.matches(section):
        return compressed_tensors.parse(section)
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
