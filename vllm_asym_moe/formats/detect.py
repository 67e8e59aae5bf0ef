"""Find a model config's quantization section, and hand it to its format."""

from collections.abc import Callable, Mapping
from typing import Any

from vllm_asym_moe.formats import autoround, awq, gptq, modelopt, quark
from vllm_asym_moe.formats.base import CheckpointError
from vllm_asym_moe.formats.compressed_tensors import config as compressed_tensors
from vllm_asym_moe.formats.config import SECTION, QuantConfig

# Published configs also have vLLM's names, which say nothing of the packing.
_PARSERS = {
    **dict.fromkeys(("awq", "auto-awq", "awq-marlin"), awq.parse),
    **dict.fromkeys(("gptq", "auto-gptq", "gptq-marlin"), gptq.parse),
    "auto-round": autoround.parse,
    "quark": quark.parse,
}
_METHOD_NAMES = {"fp8": "FP8", "mxfp4": "MXFP4"}
_READ = "compressed-tensors, AWQ, GPTQ, AutoRound, ModelOpt or Quark"
# Where older checkpoints keep the section, and the method that it may then leave unsaid.
SECTION_FILES = {
    modelopt.FILE: "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}

Read = Callable[[str], Mapping[str, Any] | None]  # a file, if it exists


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


def stored_section(model_config: Mapping[str, Any], read: Read) -> Any:
    """For vLLM, ModelOpt's file outranks every place in config.json but the first."""
    is_apart = model_config.get(SECTION) is None and read(modelopt.FILE) is not None
    return whole_section(None if is_apart else find_section(model_config), read)


def whole_section(section: Any, read: Read) -> Any:
    """config.json's, unless that has none or half of one."""
    if section is None or modelopt.lacks_layers(section):
        for file, method in SECTION_FILES.items():
            if (apart := read(file)) is not None:
                return {"quant_method": "awq" if "zero_point" in apart else method, **apart}
    return section


def parse_section(section: Any, is_asked_for: bool = True) -> QuantConfig:
    """Raises CheckpointError for a malformed section, and for a format that we do not read.

    Without the flag, FP4 is vLLM's.
    """
    if compressed_tensors.matches(section):
        return compressed_tensors.parse(section, takes_float4=is_asked_for)
    if modelopt.matches(section):
        return modelopt.parse(section)
    if section is None or section == {}:
        raise CheckpointError(
            "The checkpoint is not quantized: config.json has no quantization_config. "
            "Serve it without this plugin, or quantize it with llm-compressor."
        )
    if not isinstance(section, Mapping):
        raise CheckpointError(f"quantization_config must be an object, not {section!r}.")
    if not (method := section.get("quant_method")):
        raise CheckpointError(f"quantization_config has no quant_method, where we need {_READ}.")
    if parse := _PARSERS.get(str(method).lower().removeprefix("intel/").replace("_", "-")):
        return parse(section)
    name = _METHOD_NAMES.get(str(method).lower(), repr(method))
    raise CheckpointError(
        f"The checkpoint is in {name} format, not {_READ}. "
        "Serve it without this plugin: vLLM takes its method from config.json."
    )
