"""Ask vLLM which kernel it gives a layer: by default, and for each back end that can be named."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.config import AsymMoEConfig
from vllm_asym_moe.tools.bench.baselines import STOCK, Baseline, Offer, one_line
from vllm_asym_moe.tools.bench.batch import Layer
from vllm_asym_moe.tools.bench.stored import section
from vllm_asym_moe.tools.bench.vllm_layers import build, loaded_copies
from vllm_asym_moe.tools.bench.workload import Site, Workload

_OPTIONS = ("moe_backend", "linear_backend")


class Backends:
    def __init__(self, config: Any) -> None:
        self._config = config
        self.names = tuple(dict.fromkeys(name for each in _OPTIONS for name in _names(each)))

    def offer(self, workload: Workload) -> Offer:
        """One baseline for each class of kernel, under the first name that gives it."""
        if workload.window:
            return Offer(notes=["No baseline: only our kernel takes this share of a weight."])
        offer, seen, site = Offer(), set(), workload.site
        for name in (STOCK, *_names(_option(site))):
            try:
                kernel = self.kernel(site, name)
                if _is_ours(kernel):  # which vLLM is given last, once the plugin has built a layer
                    raise ValueError("none of its own kernels takes this layer")
            except Exception as refusal:  # vLLM refuses with many types
                offer.refused[name] = one_line(refusal)
                continue
            if kernel not in seen:
                seen.add(kernel)
                copies = partial(self._copies, workload, name)
                offer.baselines.append(Baseline(name, kernel.__name__, copies))
        if not site.of_experts:
            try:
                served = self.kernel(site, STOCK, AsymMoEConfig)
                offer.left_to = None if _is_ours(served) else served.__name__
            except Exception as refusal:
                offer.notes.append(f"The plugin does not build this layer: {one_line(refusal)}")
        return offer

    def kernel(self, site: Site, name: str = STOCK, quantization: Any = None) -> type:
        """Raises whatever vLLM refuses the layer with."""
        self._choose(site, name, quantization)
        with _quiet():
            layer = build(self._config, site)
        if not site.of_experts:
            return compat.dense_kernel(layer)
        kernel = compat.experts_kernel(layer.quant_method)
        if layer.quant_method.is_monolithic and site.device.type != "meta":  # it is to be run
            raise ValueError(f"{kernel.__name__} routes by itself, so it cannot take our routing")
        return kernel

    @contextmanager
    def _copies(self, workload: Workload, name: str) -> Iterator[list[Layer]]:
        self._choose(workload.site, name)
        with loaded_copies(self._config, workload) as layers:
            yield layers

    def _choose(self, site: Site, name: str, quantization: Any = None) -> None:
        stored = section(site.shape)
        quantization = quantization or compat.own_quant_config(stored["quant_method"])
        self._config.quant_config = quantization.from_config(stored)
        for option in _OPTIONS:
            named = option == _option(site) and name != STOCK
            setattr(self._config.kernel_config, option, name if named else "auto")


def _option(site: Site) -> str:
    return _OPTIONS[0] if site.of_experts else _OPTIONS[1]


def _names(option: str) -> list[str]:
    return [name for name in compat.backend_names(option) if name != "auto"]


def _is_ours(kernel: type) -> bool:
    return kernel.__module__.startswith("vllm_asym_moe.")


@contextmanager
def _quiet() -> Iterator[None]:
    """vLLM warns of each back end that has no kernel for such layers."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
