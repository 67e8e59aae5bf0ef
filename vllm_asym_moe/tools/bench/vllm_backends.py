"""Ask vLLM which kernel it gives a layer: by default, and for each back end that can be named."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)

from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.config import AsymMoEConfig
from vllm_asym_moe.tools.bench.baselines import STOCK, Baseline, Offer, one_line
from vllm_asym_moe.tools.bench.batch import Layer
from vllm_asym_moe.tools.bench.cases import LayerShape
from vllm_asym_moe.tools.bench.vllm_layers import build, loaded_copies
from vllm_asym_moe.tools.bench.workload import ExpertsWorkload, Workload

_OPTIONS = ("moe_backend", "linear_backend")


class Backends:
    def __init__(self, config: Any) -> None:
        self._config = config
        self.names = tuple(dict.fromkeys(name for each in _OPTIONS for name in _names(each)))

    def offer(self, workload: Workload) -> Offer:
        """One baseline for each class of kernel, under the first name that gives it."""
        offer, seen = Offer(), set()
        for name in (STOCK, *_names(_option(workload))):
            try:
                kernel = self._kernel(workload, name)
                if _is_ours(kernel):  # which vLLM is given last, once the plugin has built a layer
                    raise ValueError("none of its own kernels takes this layer")
            except Exception as refusal:  # vLLM refuses with many types
                offer.refused[name] = one_line(refusal)
                continue
            if kernel not in seen:
                seen.add(kernel)
                copies = partial(self._copies, workload, name)
                offer.baselines.append(Baseline(name, kernel.__name__, copies))
        if not isinstance(workload, ExpertsWorkload):
            try:
                served = self._kernel(workload, STOCK, AsymMoEConfig)
                offer.left_to = None if _is_ours(served) else served.__name__
            except Exception as refusal:
                offer.notes.append(f"The plugin does not build this layer: {one_line(refusal)}")
        return offer

    def _kernel(self, workload: Workload, name: str, quantization: Any = None) -> type:
        self._choose(workload, name, quantization or CompressedTensorsConfig)
        with _quiet():
            layer = build(self._config, workload)
        if not isinstance(workload, ExpertsWorkload):
            return type(layer.scheme.kernel)
        kernel = compat.experts_kernel(layer.quant_method)
        if layer.quant_method.is_monolithic:
            raise ValueError(f"{kernel.__name__} routes by itself, so it cannot take our routing")
        return kernel

    @contextmanager
    def _copies(self, workload: Workload, name: str) -> Iterator[list[Layer]]:
        self._choose(workload, name, CompressedTensorsConfig)
        with loaded_copies(self._config, workload) as layers:
            yield layers

    def _choose(self, workload: Workload, name: str, quantization: Any) -> None:
        self._config.quant_config = quantization.from_config(_section(workload.shape))
        for option in _OPTIONS:
            named = option == _option(workload) and name != STOCK
            setattr(self._config.kernel_config, option, name if named else "auto")


def _option(workload: Workload) -> str:
    return _OPTIONS[0] if isinstance(workload, ExpertsWorkload) else _OPTIONS[1]


def _names(option: str) -> list[str]:
    return [name for name in compat.backend_names(option) if name != "auto"]


def _is_ours(kernel: type) -> bool:
    return kernel.__module__.startswith("vllm_asym_moe.")


def _section(shape: LayerShape) -> dict[str, Any]:
    """The quantization_config of a checkpoint in this scheme."""
    weights = {
        "num_bits": shape.bits,
        "type": "int",
        "symmetric": shape.symmetric,
        "strategy": "group" if shape.group_size else "channel",
        "group_size": shape.group_size,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }


@contextmanager
def _quiet() -> Iterator[None]:
    """vLLM warns of each back end that has no kernel for such layers."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
