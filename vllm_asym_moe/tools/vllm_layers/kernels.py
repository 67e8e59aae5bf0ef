"""Ask vLLM which kernel it gives a layer: by default, or for a backend that is named."""

from typing import Any

from vllm.platforms import current_platform

from vllm_asym_moe.plugin import compat
from vllm_asym_moe.tools.layer_shape import Site
from vllm_asym_moe.tools.quiet import quiet
from vllm_asym_moe.tools.vllm_layers.building import build
from vllm_asym_moe.tools.vllm_layers.stored import section

AUTO = "auto"
_OPTIONS = {True: "moe_backend", False: "linear_backend"}  # by whether the layer is of experts

# Where FP8's and Quark's MXFP4 methods keep their kernel.
_KERNEL_HOLDERS = ("fp8_linear", "ocp_mx_linear")


class OwnRoutingError(ValueError):
    """vLLM has a kernel, which takes a router's logits and no choice of experts."""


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
    if site.shape.scheme.is_float and "Unquantized" in type(layer.quant_method).__name__:
        raise ValueError(
            "it does not know this form of the weights, and takes them for unquantized"
        )
    if not site.of_experts:
        method = getattr(layer, "scheme", layer.quant_method)
        held = (getattr(method, name, None) for name in _KERNEL_HOLDERS)
        return next((type(each) for each in held if each), None) or compat.dense_kernel(layer)
    kernel = compat.experts_kernel(layer.quant_method)
    if current_platform.is_rocm() and "Marlin" in kernel.__name__:  # 0.27's MXFP4 does not ask
        raise ValueError(f"it chooses {kernel.__name__}, which only NVIDIA's cards run")
    if layer.quant_method.is_monolithic and site.device.type != "meta":  # it is to be run
        raise OwnRoutingError(f"{kernel.__name__} does its own routing, so it cannot be compared")
    return kernel
