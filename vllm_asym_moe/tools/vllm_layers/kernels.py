"""Ask vLLM which kernel it gives a layer: by default, or for a backend that is named."""

from typing import Any

from vllm_asym_moe.plugin import compat
from vllm_asym_moe.tools.layer_shape import Site
from vllm_asym_moe.tools.quiet import quiet
from vllm_asym_moe.tools.vllm_layers.building import build
from vllm_asym_moe.tools.vllm_layers.stored import section

AUTO = "auto"
_OPTIONS = {True: "moe_backend", False: "linear_backend"}  # by whether the layer is of experts


def backend_names(of_experts: bool) -> list[str]:
    return [name for name in compat.backend_names(_OPTIONS[of_experts]) if name != AUTO]


def configure(config: Any, site: Site, backend: str = AUTO, quantization: Any = None) -> None:
    """For the next layers. `quantization` is a config's class, by default vLLM's for the format."""
    stored = section(site.shape)
    quantization = quantization or compat.own_quant_config(stored["quant_method"])
    config.quant_config = quantization.from_config(stored)
    for of_experts, option in _OPTIONS.items():
        setattr(config.kernel_config, option, backend if of_experts == site.of_experts else AUTO)


def kernel_of(config: Any, site: Site, backend: str = AUTO, quantization: Any = None) -> type:
    """Raises whatever vLLM refuses the layer with."""
    configure(config, site, backend, quantization)
    with quiet():  # vLLM warns of each backend that has no kernel for such layers
        layer = build(config, site)
    if not site.of_experts:
        return compat.dense_kernel(layer)
    kernel = compat.experts_kernel(layer.quant_method)
    if layer.quant_method.is_monolithic and site.device.type != "meta":  # it is to be run
        raise ValueError(f"{kernel.__name__} does its own routing, so it cannot be compared")
    return kernel
