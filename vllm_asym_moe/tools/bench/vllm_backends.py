"""vLLM's kernels as baselines: its default, and each backend that can be named."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from vllm_asym_moe.plugin.config import AsymMoEConfig
from vllm_asym_moe.plugin.dense.method import AsymLinearMethod
from vllm_asym_moe.tools.bench.baselines import STOCK, Baseline, Offer
from vllm_asym_moe.tools.bench.batch import Layer, copies_needed
from vllm_asym_moe.tools.bench.workload import RoundedWorkload, Workload
from vllm_asym_moe.tools.layer_shape import Site
from vllm_asym_moe.tools.vllm_layers.building import build_unquantized
from vllm_asym_moe.tools.vllm_layers.importing import one_line
from vllm_asym_moe.tools.vllm_layers.kernels import (
    AUTO,
    OwnRoutingError,
    backend_names,
    configure,
    kernel_of,
)
from vllm_asym_moe.tools.vllm_layers.loading import loaded_copies, unquantized_copies


class Backends:
    def __init__(self, config: Any) -> None:
        self._config = config
        self.names = tuple(dict.fromkeys(backend_names(True) + backend_names(False)))

    def offer(self, workload: Workload) -> Offer:
        """One baseline for each class of kernel, under the first name that gives it."""
        if isinstance(workload, RoundedWorkload):
            return self._unquantized(workload)
        if workload.window or workload.site.splits_a_group:
            return Offer(notes=["No baseline: no kernel of vLLM's takes a shard cut like this."])
        if workload.shape.down:
            return Offer(notes=["No baseline: vLLM takes one scheme for all of a layer's experts."])
        offer, seen, site = Offer(), set(), workload.site
        for backend in (AUTO, *backend_names(site.of_experts)):
            name = STOCK if backend == AUTO else backend
            try:
                kernel = kernel_of(self._config, site, backend)
            except OwnRoutingError as error:
                offer.notes.append(f"No baseline from {name}: {error}.")
                continue
            except Exception as refusal:  # vLLM refuses with many types
                offer.refused[name] = one_line(refusal)
                continue
            if kernel not in seen:
                seen.add(kernel)
                copies = partial(self._copies, workload, backend)
                offer.baselines.append(Baseline(name, kernel.__name__, copies))
        if not (site.of_experts or site.shape.scheme.is_ours_alone):
            try:
                served = kernel_of(self._config, site, AUTO, AsymMoEConfig)
                offer.left_to = None if served is AsymLinearMethod else served.__name__
            except Exception as refusal:
                offer.notes.append(f"The plugin does not build this layer: {one_line(refusal)}")
        return offer

    def _unquantized(self, workload: RoundedWorkload) -> Offer:
        def build(site: Site) -> Any:
            self._config.kernel_config.linear_backend = AUTO
            return build_unquantized(site, workload.is_head)

        site, matrix = workload.site, workload.packed
        try:
            method = build(replace(site, device=torch.device("meta"))).quant_method
        except Exception as refusal:
            return Offer(refused={STOCK: one_line(refusal)})
        count = copies_needed(2 * matrix.layout.rows * matrix.layout.columns)

        def copies() -> AbstractContextManager[list[Layer]]:
            return unquantized_copies(self._config, build(site), matrix, count)

        return Offer([Baseline(STOCK, type(method).__name__, copies)])

    @contextmanager
    def _copies(self, workload: Workload, backend: str) -> Iterator[list[Layer]]:
        site, count = workload.site, copies_needed(workload.packed.nbytes)
        configure(self._config, site, backend)
        with loaded_copies(self._config, site, workload.weights, workload.order, count) as layers:
            yield layers
