"""What the plugin has taken of one model, and the one log line that says so."""

from dataclasses import dataclass, field

import torch

from vllm_asym_moe.core.log import logger
from vllm_asym_moe.core.tiling.gpu import current_gpu
from vllm_asym_moe.core.tiling.plan import Plan
from vllm_asym_moe.formats.base import WeightScheme


@dataclass
class Summary:
    """Filled in as the layers are built, which is before any of them is processed."""

    schemes: list[WeightScheme] = field(default_factory=list)
    layouts: list[object] = field(default_factory=list)  # one for each of our layers
    held_bytes: int = 0
    widening_bytes: int = 0
    said: set[str] = field(default_factory=set)

    def announce(self, device: torch.device, plan: Plan | None) -> None:
        """Speaks again only for a layer whose check at load chose other kernels."""
        kernels = f"{plan.variant} Triton variant" if plan else "torch path"
        if not self._first_time(kernels):
            return
        on_gpu = plan is not None or device.type == "cuda"
        architecture = current_gpu().arch if on_gpu else device.type
        schemes = ", ".join(dict.fromkeys(map(str, self.schemes)))
        line = f"{len(self.layouts)} MoE layers of {schemes}" if schemes else "no MoE layer is ours"
        line += f"; architecture {architecture}"
        line += f"; kernels: {kernels}" if schemes else ""
        if self.widening_bytes:
            share = self.widening_bytes / (self.held_bytes - self.widening_bytes)
            line += (
                f"; widening the codes to 4 or 8 bits costs {self.widening_bytes / 2**20:.1f} MiB "
                f"on this rank (+{share:.0%})"
            )
        logger.info("asym_moe is on: %s", line)

    def say_once(self, message: str) -> None:
        if self._first_time(message):
            logger.info("%s", message)

    def warn_once(self, message: str, key: str | None = None) -> None:
        if self._first_time(key or message):
            logger.warning("%s", message)

    def _first_time(self, key: str) -> bool:
        first = key not in self.said
        self.said.add(key)
        return first
