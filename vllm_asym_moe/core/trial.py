"""Inputs on which a wrong kernel shows, and the torch path's answer to them.

Plain noise is not enough. Where it overflows or underflows the dtype, every kernel gives the same
infinities or zeros. So inputs and routing weights are scaled by powers of two to suit the weights.
In fp16 the first token is then made so small that a card which flushes subnormals gets it wrong.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from vllm_asym_moe.core import reference
from vllm_asym_moe.core.accuracy import TOLERANCE, relative_error
from vllm_asym_moe.core.activation import Activation
from vllm_asym_moe.core.adapter import Adapter
from vllm_asym_moe.core.bounds import Bounded, Rounding, linear_bound, moe_bounds
from vllm_asym_moe.core.layout import PackedExperts, PackedMatrix

# Powers of two that may scale a value of up to 8, and leave float32 room for sums.
_POWERS = {torch.float16: range(-24, 14), torch.bfloat16: range(-100, 101)}
# Less than this share of the answer from the weights, and the biases would hide a fault.
_LEAST_SIGNAL = 0.1
# Of noise that reaches no higher, most values are subnormal in fp16.
_SMALL = 2.0**-12


@dataclass(frozen=True)
class Trial:
    x: torch.Tensor
    routing: tuple[torch.Tensor, ...]  # topk_weights and topk_ids; none for a dense layer
    exact: torch.Tensor  # float32
    rounding: float  # the error of the torch path when it rounds where the kernels store
    signal: float  # the share of `exact` that depends on `x`
    adapter: Adapter | None = None
    result: Bounded | None = None
    intermediate: Bounded | None = None  # of each slot

    @property
    def bound(self) -> float:
        """On the relative error. Values that are subnormal at any scale must lose precision."""
        return max(TOLERANCE[self.x.dtype], 2 * self.rounding)

    @property
    def conclusive(self) -> bool:
        """Whether a kernel that passes has been shown right, for other weights too."""
        return self.bound == TOLERANCE[self.x.dtype] and self.signal >= _LEAST_SIGNAL


@dataclass(frozen=True)
class NoiseAdapter:
    """Its terms are large enough to be missed, and leave most of the answer to the weights."""

    top_k: int
    gate_up_power: int  # of two, about the size of that GEMM's result

    def add_gate_up(self, y: torch.Tensor, tokens: slice) -> None:
        y += self._terms(y) * 2.0 ** (self.gate_up_power - 2)

    def add_down(self, y: torch.Tensor, h: torch.Tensor, tokens: slice) -> None:
        y += self._terms(y) / 16

    def _terms(self, y: torch.Tensor) -> torch.Tensor:
        """They repeat after 8 tokens, of which every chunk's start is a multiple."""
        noise = _noise(8 * self.top_k, y.shape[1], y.device)
        return noise[torch.arange(len(y), device=y.device) % len(noise)]


def linear_trial(matrix: PackedMatrix, rounding: Rounding, tokens: int) -> Trial:
    x, _ = _scaled_noise(matrix, [0], None, rounding.dtype, tokens)
    exact, blind = reference.project(torch.cat([x, torch.zeros_like(x)]), matrix, 0).chunk(2)
    trial = _trial(x, (), exact, exact, blind)
    return replace(trial, result=linear_bound(x, matrix, exact, rounding))


@dataclass(frozen=True)
class ExpertTrials:
    """Call it with a token count."""

    experts: PackedExperts
    rounding: Rounding
    top_k: int
    activation: Activation
    expert_map: torch.Tensor | None
    lora: bool = False

    def __call__(self, tokens: int) -> Trial:
        trial = self._on(self._ends, tokens)
        # Two experts of very different size may have no scale in common.
        if not trial.conclusive and len(self._ends) > 1:
            trial = self._on(self._ends[:1], tokens)
        weights, ids = trial.routing
        layer = (self.experts, weights, ids, self.activation, self.expert_map, trial.adapter)
        result, intermediate = moe_bounds(trial.x, *layer, trial.exact, self.rounding)
        return replace(trial, result=result, intermediate=intermediate)

    @cached_property
    def _local(self) -> dict[int, int]:
        """By global id."""
        count = self.experts.num_experts
        ids = range(count) if self.expert_map is None else self.expert_map.tolist()
        return {name: local for name, local in enumerate(ids) if 0 <= local < count} or {0: 0}

    @cached_property
    def _ends(self) -> list[int]:
        """The live experts that lie farthest apart in memory."""

        def is_live(name: int) -> bool:
            return self._on([name], tokens=4).conclusive

        names = sorted(self._local, key=self._local.__getitem__)
        if (first := next(filter(is_live, names), None)) is None:
            return names[:1]
        return [first, next(filter(is_live, reversed(names)))]

    def _on(self, names: Sequence[int], tokens: int) -> Trial:
        """The slots take turns among the experts `names`, and the last slot is skipped."""
        experts, device, dtype = self.experts, self.experts.device, self.rounding.dtype
        local = [self._local[name] for name in names]

        def activate(y: torch.Tensor) -> torch.Tensor:
            return reference.activate(y, self.activation, experts.layout.gated)

        x, intermediates = _scaled_noise(experts.gate_up, local, activate, dtype, tokens)
        outputs = map(reference.project, intermediates, [experts.down] * len(local), local)
        # Routing weights are float32, and apply before an output is rounded.
        powers = (_clamp(_power_to_one(y), _POWERS[torch.bfloat16]) for y in outputs)
        gains = torch.tensor([2.0**power for power in powers], dtype=torch.float32, device=device)
        turn = torch.arange(tokens * self.top_k, device=device).view(tokens, -1) % len(names)
        weights = _noise(tokens, self.top_k, device).softmax(-1) * gains[turn]
        ids = torch.tensor(names, dtype=torch.int32, device=device)[turn]
        ids[-1, -1] = -1

        adapter = None
        if self.lora:
            power = -_power_to_one(reference.project(x, experts.gate_up, local[0]))
            adapter = NoiseAdapter(self.top_k, _clamp(power, _POWERS[dtype]))
        rest = (experts, weights, ids, self.activation, self.expert_map, adapter)
        exact, rounded = reference.moe(x, *rest), reference.moe(x, *rest, stored_as=dtype)
        biased = adapter or experts.gate_up.bias is not None or experts.down.bias is not None
        blind = reference.moe(torch.zeros_like(x), *rest) if biased else torch.zeros_like(exact)
        return replace(_trial(x, (weights, ids), exact, rounded, blind), adapter=adapter)


def _trial(
    x: torch.Tensor,
    routing: tuple[torch.Tensor, ...],
    exact: torch.Tensor,
    rounded: torch.Tensor,
    blind: torch.Tensor,  # the answer to an input of zeros
) -> Trial:
    rounding = relative_error(rounded.to(x.dtype), exact)
    return Trial(x, routing, exact, rounding, relative_error(blind, exact))


def _scaled_noise(
    matrix: PackedMatrix,
    experts: Sequence[int],
    activate: Callable[[torch.Tensor], torch.Tensor] | None,  # None for a dense layer
    dtype: torch.dtype,
    tokens: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """An input, and about what the kernels store for it: float32 [experts, tokens, outputs].

    The GEMM's result is brought near 1, where no activation saturates, and moved from there only
    as far as it takes to put the stored values in the middle half of the dtype's exponents.
    """
    noise = _noise(tokens, matrix.layout.columns, matrix.codes.device)
    noise += noise.sign()  # none near zero, where a weight would go untried
    unbiased = replace(matrix, bias=None)
    signal = torch.stack([reference.project(noise, unbiased, expert) for expert in experts])
    bias = torch.zeros_like(signal[:, :1])
    if matrix.bias is not None:
        bias = matrix.bias[list(experts), None, : matrix.layout.rows]
    limits = torch.finfo(dtype)

    def stored(power: int) -> torch.Tensor:
        y = signal * 2.0**power + bias
        return activate(y) if activate else y

    def excess(power: int) -> float:
        largest = float(stored(power).abs().max())
        if not 0 < largest < math.inf:
            return math.inf
        return max(1, limits.tiny**0.5 / largest, largest / limits.max**0.5)

    ideal = _power_to_one(signal) - min(0, _power_to_one(bias)) if signal.any() else 0
    ideal = max(ideal, int(math.log2(limits.tiny)))
    powers = sorted(_POWERS[dtype], key=lambda power: abs(power - ideal))
    power = powers[0]
    if signal.any() and excess(power) > 1:
        power = min(powers, key=excess)
    x = noise * 2.0**power

    def is_small(power: int) -> bool:
        """Whether the first token's input to the last GEMM is."""
        values = stored(power)[:, 0] if activate else noise[0] * 2.0**power
        return bool(values.abs().max() < _SMALL)

    if dtype == torch.float16:
        lower = range(power, _POWERS[dtype].start - 1, -1)
        x[0] = noise[0] * 2.0 ** next(filter(is_small, lower), power)
    return x.to(dtype), stored(power)


def _power_to_one(values: torch.Tensor) -> int:
    """The power of two that brings the root mean square of `values` near 1, or else 0."""
    size = float(values.cpu().double().square().mean().sqrt())
    return -round(math.log2(size)) if 0 < size < math.inf else 0


def _clamp(power: int, powers: range) -> int:
    return min(max(power, powers[0]), powers[-1])


def _noise(rows: int, columns: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)  # leaves the server's own seed alone
    noise = torch.randn(rows, columns, generator=generator, dtype=torch.float32, device="cpu")
    return noise.to(device)
