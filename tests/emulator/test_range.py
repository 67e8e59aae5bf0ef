"""The range that docs/python-api.md states, on gfx1201 machine code. `-s` prints the errors."""

from functools import partial

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from tests.core.compressed import Layer
from tests.kernels.cards import GFX1201
from vllm_asym_moe import QuantizedWeight, pack_experts
from vllm_asym_moe.core.accuracy import TOLERANCE, relative_error
from vllm_asym_moe.core.element import INT4, INT8
from vllm_asym_moe.core.panels import scale_span
from vllm_asym_moe.core.tiling.plan import DecodeTiles, GroupedTiles, Plan, Step

TILES = {"decode": DecodeTiles(64, 4), "grouped": GroupedTiles(16, 2, 32)}
FP16, BF16 = torch.float16, torch.bfloat16


class Case:
    """A small layer and three tokens. Edit the tensors, then ask for the errors."""

    def __init__(self, dtype: torch.dtype, bits: int = 4) -> None:
        self.layer, self.dtype, self.bits = Layer(experts=2), dtype, bits
        self.codes, self.zero, self.scale = {}, {}, {}
        half = 2 ** (bits - 1)
        for name, values in self.layer.values.items():
            groups = (*values.shape[:2], values.shape[2] // 32)
            self.codes[name] = torch.randint(-half, half, values.shape, dtype=torch.int8)
            self.zero[name] = torch.randint(-2, 2, groups, dtype=torch.int8)
            self.scale[name] = (torch.rand(groups) + 1) / (2 * half * values.shape[2] ** 0.5)
        self.x, *self.routing = self.layer.inputs(3, dtype=dtype)

    def values(self, name: str) -> torch.Tensor:
        steps = self.codes[name].double() - self.zero[name].repeat_interleave(32, -1)
        return steps * self.scale[name].to(self.dtype).double().repeat_interleave(32, -1)

    def errors(self) -> dict[str, float]:
        layer = self.layer
        for name, codes in self.codes.items():
            packed, scale = pack_to_int32(codes, self.bits), self.scale[name].to(self.dtype)
            layer.weights[name] = QuantizedWeight(packed, scale, self.zero[name], self.bits, 32)
            layer.values[name] = self.values(name)
        experts, inputs = pack_experts(**layer.weights), (self.x, *self.routing)
        plans = {name: Plan("amd", (Step(1, (tiles, tiles)),)) for name, tiles in TILES.items()}
        return {
            name: relative_error(GFX1201.moe(plan, experts, *inputs), layer(*inputs))
            for name, plan in plans.items()
        }


def outlier(dtype: torch.dtype, size: float, bits: int = 4) -> Case:
    """One input of `size`, among others near 1, on weights that equal their zero points."""
    case = Case(dtype, bits)
    for name in ("gate", "up"):
        case.codes[name][..., 5] = case.zero[name][..., 0]
    case.x[:, 5] = size
    return case


def span(bits: int, power: int) -> Case:
    """One group's scales are 2**power times the others', and its inputs as much smaller."""
    case = Case(BF16, bits)
    for name in ("gate", "up"):
        case.scale[name][..., 0] *= 2.0**power
    case.x[:, :32] *= 2.0**-power
    return case


def intermediate(dtype: torch.dtype, largest: float) -> Case:
    """The activation's largest output is about `largest`, and down makes up for it."""
    case = Case(dtype)
    gate, up = (case.x.double() @ case.values(name).mT for name in ("gate", "up"))
    factor = largest / float((torch.nn.functional.silu(gate) * up).abs().max())
    case.scale["up"] *= factor
    case.scale["down"] /= factor**0.5
    return case


release = partial(pytest.param, marks=pytest.mark.release)


def worst_error(make, arguments):
    """As a multiple of the tolerance."""
    case = make(*arguments)
    errors = case.errors()
    print(f"\n{make.__name__}{arguments}:", ", ".join(f"{k} {e:.1e}" for k, e in errors.items()))
    return max(errors.values()) / TOLERANCE[case.dtype]


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (span, (4, scale_span(INT4) - 1)),  # a case's scales differ by up to 2 to begin with
        release(span, (8, scale_span(INT8) - 1)),
        release(outlier, (FP16, 1e4)),
        (outlier, (BF16, 1e5)),
        release(outlier, (FP16, 1e4, 8)),
        (outlier, (BF16, 1e5, 8)),
        release(intermediate, (FP16, 1e-3)),
        release(intermediate, (FP16, 6e4)),
        release(intermediate, (BF16, 1e12)),
    ],
)
def test_both_kernels_are_right_at_the_edge(make, arguments):
    assert worst_error(make, arguments) < 1


@pytest.mark.release
@pytest.mark.parametrize(
    ("make", "arguments"),
    [(outlier, (FP16, 6e4)), (outlier, (BF16, 1e6)), (intermediate, (FP16, 7e4))],
)
def test_the_manual_does_not_understate_the_range(make, arguments):
    assert worst_error(make, arguments) > 1


@pytest.mark.parametrize(("bits", "power"), [(4, 32), (8, 28)])
def test_a_wider_span_is_refused(bits, power):
    with pytest.raises(ValueError, match="scale"):
        span(bits, power).errors()
