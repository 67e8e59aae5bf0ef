"""The activations between an expert's two matrices. kernels/activation.py is the Triton twin."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

NAMES = ("silu", "gelu", "gelu_tanh", "relu2", "swigluoai", "swiglustep", "situ")

# The parameters that each activation reads, with their defaults.
_PARAMETERS: dict[str, dict[str, float | None]] = {
    "silu": {"limit": None, "alpha": 1.0, "beta": 0.0},
    "swigluoai": {"limit": 7.0, "alpha": 1.702, "beta": 1.0},
    "swiglustep": {"limit": 7.0},
    "situ": {"gate_cap": 1.0, "up_cap": None},
}
_UNGATED_SUFFIX = "_no_mul"


@dataclass(frozen=True)
class Activation:
    """`f(gate) * g(up)` for gated experts, `f(up)` for ungated ones. None takes the default.

    name             f(x)                                         g(x)
    silu, swigluoai  y * sigmoid(alpha * y), y = min(x, limit)    clamp(x, limit) + beta
    swiglustep       min(silu(x), limit)                          clamp(x, limit)
    situ             gate_cap * tanh(x / gate_cap) * sigmoid(x)   up_cap * tanh(x / up_cap)
    gelu, gelu_tanh  GELU, exact or by tanh                       x
    relu2            max(x, 0) ** 2                               x
    """

    name: str = "silu"
    limit: float | None = None
    alpha: float | None = None
    beta: float | None = None
    gate_cap: float | None = None
    up_cap: float | None = None

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            raise ValueError(f"activation must be one of {', '.join(NAMES)}; got {self.name!r}")
        defaults = _PARAMETERS.get(self.name, {})
        for parameter in ("limit", "alpha", "beta", "gate_cap", "up_cap"):
            value = getattr(self, parameter)
            if value is not None and parameter not in defaults:
                raise ValueError(f"activation {self.name!r} takes no {parameter}")
            try:
                value = defaults.get(parameter) if value is None else float(value)
            except (TypeError, ValueError):
                raise TypeError(f"{parameter} must be a number, got {value!r}") from None
            object.__setattr__(self, parameter, value)

    def __call__(self, gate: torch.Tensor, up: torch.Tensor | None = None) -> torch.Tensor:
        activated = self._nonlinear(gate)
        return activated if up is None else activated * self._linear(up)

    def _nonlinear(self, x: torch.Tensor) -> torch.Tensor:
        if self.name == "relu2":
            return x.relu().square()
        if self.name in ("gelu", "gelu_tanh"):
            return F.gelu(x, approximate="tanh" if self.name == "gelu_tanh" else "none")
        if self.name == "swiglustep":
            return F.silu(x).clamp(max=self.limit)
        if self.gate_cap is not None:
            return self.gate_cap * torch.tanh(x / self.gate_cap) * torch.sigmoid(x)
        if self.limit is not None:
            x = x.clamp(max=self.limit)
        return x * torch.sigmoid(x if self.alpha is None else self.alpha * x)

    def _linear(self, x: torch.Tensor) -> torch.Tensor:
        if self.up_cap is not None:
            return self.up_cap * torch.tanh(x / self.up_cap)
        if self.limit is not None:
            x = x.clamp(-self.limit, self.limit)
        return x + self.beta if self.beta else x


def as_activation(activation: Activation | str, gated: bool) -> Activation:
    """Also takes vLLM's names for ungated activations, such as "relu2_no_mul"."""
    if isinstance(activation, Activation):
        return activation
    if not isinstance(activation, str):
        raise TypeError(f"activation must be a name or an Activation, got {activation!r}")
    if gated and activation.endswith(_UNGATED_SUFFIX):
        raise ValueError(f"activation {activation!r} is for ungated experts, and these have a gate")
    return Activation(activation.removesuffix(_UNGATED_SUFFIX))
