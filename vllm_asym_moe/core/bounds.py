"""How far rounding may move each element of a right kernel's result from the torch path's.

A sum's terms are rounded independently, so its error grows as the root of the sum of the squares of
their largest errors. We call that root the noise. It comes from each row's own weights, so a large
row gets a wide bound and hides nothing in the others.
"""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F

from vllm_asym_moe.core import reference
from vllm_asym_moe.core.accuracy import relative_error
from vllm_asym_moe.core.activation import Activation
from vllm_asym_moe.core.adapter import Adapted, Adapter
from vllm_asym_moe.core.layout import PackedExperts, PackedMatrix
from vllm_asym_moe.core.tiling.gpu import Gpu

# A rounding's standard deviation is at most 0.58 of its largest error, so this is seven or more.
_NOISES = 4


class Bounded(NamedTuple):
    exact: torch.Tensor  # float32
    bound: torch.Tensor  # on each element's error; infinite where the element is not specified
    biased: bool = False  # then errors add up, and come nearer to their bound

    @property
    def relative(self) -> float:
        """The relative error that rounding can reach. Most errors are a tenth of their bound."""
        return relative_error(self.exact + self.bound / (3 if self.biased else 6), self.exact)

    def excess(self, actual: torch.Tensor) -> float:
        """The largest error over its bound."""
        ratio = ((actual.float() - self.exact).abs() / self.bound).nan_to_num(torch.inf)
        return float(ratio.where(self.bound.isfinite(), 0).max())


@dataclass(frozen=True)
class Rounding:
    """What the kernels round, for inputs of `dtype` on `gpu`."""

    dtype: torch.dtype
    gpu: Gpu
    by_torch: bool = False  # the GEMM is torch's, on weights that were written out in `dtype`

    @property
    def truncates(self) -> bool:
        return self.gpu.family == "interpreter" and self.dtype == torch.bfloat16

    @property
    def of_weights(self) -> float:
        """Relative. A weight is rounded twice: its scale, and the product with that."""
        if self.by_torch:  # only once, but a vendor's GEMM may round its partial sums too
            return 2 * torch.finfo(self.dtype).eps
        gemm_dtype = self.dtype if self.gpu.variant == "hopper" else torch.float16
        return 2**0.5 * torch.finfo(gemm_dtype).eps / 2

    def of_stored(self, values: torch.Tensor) -> torch.Tensor:
        """The largest error of storing `values`, [rows, columns]."""
        limits = torch.finfo(self.dtype)
        unit = limits.eps if self.truncates else limits.eps / 2
        # For float32's own errors, and what rescaling drops: the far smaller values of a row.
        least = values.abs().mean(1, keepdim=True) / 16
        # bf16's subnormals are float32's, which some instructions flush.
        subnormal = limits.tiny * (unit if self.dtype == torch.float16 else 1)
        return (1.01 * values.abs() + least) * unit + subnormal


def linear_bound(
    x: torch.Tensor, matrix: PackedMatrix, exact: torch.Tensor, rounding: Rounding
) -> Bounded:
    noise = _gemm_noise(x, matrix, 0, rounding)
    return Bounded(exact, _NOISES * noise + rounding.of_stored(exact), rounding.truncates)


def moe_bounds(
    x: torch.Tensor,
    experts: PackedExperts,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    activation: Activation,
    expert_map: torch.Tensor | None,
    adapter: Adapter | None,
    exact: torch.Tensor,
    rounding: Rounding,
) -> tuple[Bounded, Bounded]:
    """The bounds on the layer's result `exact`, and on each slot's intermediate."""
    layout, ids = experts.layout, reference.local_ids(topk_ids, expert_map).flatten()
    inputs, weights = x.repeat_interleave(topk_ids.shape[1], 0), topk_weights.view(-1, 1)
    h = exact.new_zeros(len(ids), layout.down.padded_columns)
    h_bound, y_bound = torch.full_like(h, torch.inf), exact.new_zeros(len(ids), x.shape[1])
    adapted = Adapted(adapter, layout, slice(0, len(x))) if adapter else None
    deltas = adapted.gate_up(x, len(ids)).in_rows(layout.gate_up.rows) if adapted else None

    for expert in set(ids.tolist()) & set(range(experts.num_experts)):
        own = ids == expert
        delta = 0 if deltas is None else deltas[own]
        h[own], drift = _intermediate(inputs[own], experts, expert, activation, delta, rounding)
        stored = rounding.of_stored(h[own])
        h_bound[own] = drift + 2 * stored  # with room to spare: faults here are far larger
        noise = _gemm_noise(h[own], experts.down, expert, rounding, stored.hypot(drift / _NOISES))
        y = reference.project(h[own], experts.down, expert) * weights[own]
        y_bound[own] = _NOISES * noise * weights[own].abs() + rounding.of_stored(y)
    if adapted:  # a slot's result is stored once more, with the adapter's term
        y_bound = 2 * (y_bound + rounding.of_stored(adapted.down(h.to(x.dtype)).values.float()))
    # A token's slots may share an expert, and so their errors.
    bound = y_bound.view(*topk_ids.shape, -1).sum(1) + rounding.of_stored(exact)
    return Bounded(exact, bound, rounding.truncates), Bounded(h, h_bound)


def _intermediate(
    x: torch.Tensor,
    experts: PackedExperts,
    expert: int,
    activation: Activation,
    delta: torch.Tensor | float,
    rounding: Rounding,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The activation's result, and how far the errors of gate and up can move it."""
    gathered = reference.gather(x, experts, expert)
    y = reference.project(gathered, experts.gate_up, expert)
    error = _NOISES * _gemm_noise(gathered, experts.gate_up, expert, rounding)
    if len(y) > len(x):  # in two orders, y is stored before the activation
        y, error = map(reference.merge_orders, (y, error + rounding.of_stored(y)))
    y, gated = y + delta, experts.layout.gated
    h = reference.activate(y, activation, gated)
    signs = (
        y.new_tensor(each).repeat(y.shape[1] // len(each))
        for each in product((-1, 1), repeat=1 + gated)
    )
    moved = [reference.activate(y + sign * error, activation, gated) for sign in signs]
    return h, (torch.stack(moved) - h).abs().amax(0)


def _gemm_noise(
    x: torch.Tensor,
    matrix: PackedMatrix,
    expert: int,
    rounding: Rounding,
    x_error: torch.Tensor | None = None,
) -> torch.Tensor:
    """[M, rows], from the rounding of the weights, and from independent errors in `x`."""
    layout, x = matrix.layout, x.float()
    # A group's equal codes are rounded alike, so their errors add up where x has one sign.
    common = x.mean(1, keepdim=True) * layout.group_size**0.5
    errors = x.hypot(common) * rounding.of_weights
    errors = errors if x_error is None else errors.hypot(x_error)
    errors, x_size = _squares(F.pad(errors, (0, layout.padded_columns - x.shape[1])))
    pieces = []
    for piece in reference.pieces(matrix, expert):
        # A weight of zero counts as one step: decode adds a bias to the codes, which must cancel.
        step = piece.steps()[0].abs().repeat_interleave(layout.group_size, 1)
        weights, row_size = _squares(
            piece.dequantize()[0].abs().maximum(step[:, : errors.shape[1]])
        )
        pieces.append((errors @ weights.T).sqrt() * x_size * row_size.T)
    return torch.cat(pieces, 1)[:, : layout.rows]


def _squares(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The squares of each row over its largest value, and that value. Plain ones would overflow."""
    size = values.amax(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    return (values / size).square(), size
