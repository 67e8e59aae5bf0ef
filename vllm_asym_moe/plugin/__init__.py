"""The vLLM plugin. This package is the only importer of vLLM."""

from functools import cache

NAME = "asym_moe"
BY_DEFAULT = "asym_moe_auto"  # what vLLM calls the method where no flag has asked for it


@cache  # vLLM may load its plugins more than once in a process
def register() -> None:
    """The `vllm.general_plugins` entry point. An exception here would stop every model."""
    from vllm_asym_moe.core.log import logger

    try:
        from vllm import __version__

        from vllm_asym_moe.plugin import compat

        if reason := compat.too_old(__version__):
            logger.warning("%s, so the plugin is off", reason)
            return
        if warning := compat.untested(__version__):
            logger.warning("%s", warning)
        from vllm.model_executor.layers.quantization import register_quantization_config

        from vllm_asym_moe.plugin.config import AsymMoEConfig, AutoConfig

        register_quantization_config(NAME)(AsymMoEConfig)
        register_quantization_config(BY_DEFAULT)(AutoConfig)
    except Exception:
        logger.exception("%s is off: it cannot be loaded into this vLLM", NAME)
