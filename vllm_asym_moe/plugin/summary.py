"""What the plugin has taken of one model, and the one log line that says so."""

import logging
from dataclasses import dataclass, field

import torch

from vllm_asym_moe.core.log import logger
from vllm_asym_moe.core.tiling.gpu import current_gpu
from vllm_asym_moe.core.tiling.plan import Plan
from vllm_asym_moe.formats.base import WeightScheme


@dataclass
class Summary:
    """Filled in as the layers are built, which is before any of them is repacked."""

    schemes: list[WeightScheme] = field(default_factory=list)
    moe_layers: int = 0
    held_bytes: int = 0
    widening_bytes: int = 0
    _said: set[str] = field(default_factory=set)

    def announce(self, device: torch.device, plan: Plan | None) -> None:
        """Speaks again only for a layer whose check at load chose other kernels."""
        kernels = f"{plan.variant} Triton variant" if plan else "torch path"
        if kernels in self._said:
            return
        on_gpu = plan is not None or device.type == "cuda"
        architecture = current_gpu().arch if on_gpu else device.type
        schemes = ", ".join(dict.fromkeys(map(str, self.schemes)))
        line = f"{self.moe_layers} MoE layers of {schemes}" if schemes else "no MoE layer is ours"
        line += f"; architecture {architecture}"
        line += f"; kernels: {kernels}" if schemes else ""
        if self.widening_bytes:
            share = self.widening_bytes / (self.held_bytes - self.widening_bytes)
            line += (
                f"; widening the codes to 4 or 8 bits costs {self.widening_bytes / 2**20:.1f} MiB "
                f"on this rank (+{share:.0%})"
            )
        self.log_once(logging.INFO, f"asym_moe is on: {line}", key=kernels)

    def log_once(self, level: int, message: str, key: str | None = None) -> None:
        if (key := key or message) not in self._said:
            self._said.add(key)
            logger.log(level, "%s", message)
