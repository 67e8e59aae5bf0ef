"""vLLM's kernels as baselines: its default, and each backend that can be named."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from vllm_asym_moe.plugin.config import AsymMoEConfig
from vllm_asym_moe.plugin.dense.method import AsymLinearMethod
from vllm_asym_moe.tools.bench.baselines import STOCK, Baseline, Offer
from vllm_asym_moe.tools.bench.batch import Layer, copies_needed
from vllm_asym_moe.tools.bench.workload import Workload
from vllm_asym_moe.tools.vllm_layers.importing import one_line
from vllm_asym_moe.tools.vllm_layers.kernels import AUTO, backend_names, configure, kernel_of
from vllm_asym_moe.tools.vllm_layers.loading import loaded_copies


class Backends:
    def __init__(self, config: Any) -> None:
        self._config = config
        self.names = tuple(dict.fromkeys(backend_names(True) + backend_names(False)))

    def offer(self, workload: Workload) -> Offer:
        """One baseline for each class of kernel, under the first name that gives it."""
        if workload.window:
            return Offer(notes=["No baseline: no kernel of vLLM's takes a shard cut like this."])
        if workload.shape.down:
            return Offer(notes=["No baseline: vLLM takes one scheme for all of a layer's experts."])
        offer, seen, site = Offer(), set(), workload.site
        for backend in (AUTO, *backend_names(site.of_experts)):
            name = STOCK if backend == AUTO else backend
            try:
                kernel = kernel_of(self._config, site, backend)
            except Exception as refusal:  # vLLM refuses with many types
                offer.refused[name] = one_line(refusal)
                continue
            if kernel not in seen:
                seen.add(kernel)
                copies = partial(self._copies, workload, backend)
                offer.baselines.append(Baseline(name, kernel.__name__, copies))
        if not site.of_experts:
            try:
                served = kernel_of(self._config, site, AUTO, AsymMoEConfig)
                offer.left_to = None if served is AsymLinearMethod else served.__name__
            except Exception as refusal:
                offer.notes.append(f"The plugin does not build this layer: {one_line(refusal)}")
        return offer

    @contextmanager
    def _copies(self, workload: Workload, backend: str) -> Iterator[list[Layer]]:
        site, count = workload.site, copies_needed(workload.packed.nbytes)
        configure(self._config, site, backend)
        with loaded_copies(self._config, site, workload.weights, workload.order, count) as layers:
            yield layers
