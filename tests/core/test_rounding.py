"""Rounding to int8, against the weight itself in float64."""

import random
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from testing.oracle import assert_right, dequantize
from tests.kernels.cards import at_release, on_cards
from vllm_asym_moe.core import rounding
from vllm_asym_moe.core.layout import PackedMatrix
from vllm_asym_moe.core.linear import linear
from vllm_asym_moe.core.panels import from_panels
from vllm_asym_moe.core.rounding import GROUP_SIZE, int8_layout, pack_rounded
from vllm_asym_moe.core.tiling.plan import Problem

DTYPES = [torch.float16, torch.bfloat16]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def pack(weight):
    return pack_rounded(weight, int8_layout(*weight.shape))


def values_and_steps(matrix):
    """Of each weight, padding included."""
    held = from_panels(matrix, 0)
    groups = torch.arange(held.codes.shape[-1], device=held.codes.device) // held.group_size
    values = dequantize(held.codes, held.zero, held.scale, groups)
    return values[0], held.scale[0].double()[:, groups]


def hard_weight(seed, dtype, exponents):
    """Ragged. Each row has a size of its own, between 2 to these powers, and its own kind."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    rows, columns = draw.randint(189, 192), draw.randint(730, 800)
    weight = torch.rand(rows, columns, generator=generator, dtype=torch.float64) * 2 - 1
    kinds = [
        lambda row: row,
        torch.zeros_like,
        torch.abs,
        torch.sign,  # both ends of a group then lie halfway between two codes
        lambda row: row[:1].expand_as(row),
        lambda row: -row.abs() / 100 - 0.99,
        lambda row: row * (row > 0.9),
        lambda row: row * torch.where(row.abs() > 0.99, 1, 1e-4),
        lambda row: row * torch.logspace(0, -30, columns, dtype=torch.float64),
    ]
    sizes = [*exponents, *(draw.uniform(*exponents) for _ in range(rows))]
    for index, row in enumerate(weight):
        row.copy_(kinds[index % len(kinds)](row) * 2.0 ** sizes[index // len(kinds)])
    return weight.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [(torch.float16, (-25, 16)), (torch.bfloat16, (-134, 128)), (torch.float32, (-30, 30))],
    ids=str,
)
def test_each_weight_moves_by_at_most_half_of_a_fine_step(dtype, exponents, seed):
    weight = hard_weight(seed, dtype, exponents)
    given, (rows, columns) = weight.clone(), weight.shape
    values, steps = values_and_steps(pack(weight))
    exact = F.pad(weight.double(), (0, values.shape[1] - columns, 0, len(values) - rows))
    assert torch.equal(weight, given)
    assert ((values - exact).abs() <= steps * (0.5 + 2**-16)).all()  # float32 divides
    assert (values[exact == 0] == 0).all()

    groups = F.pad(exact, (0, -exact.shape[1] % GROUP_SIZE)).unflatten(1, (-1, GROUP_SIZE))
    finest = (groups.amax(-1).clamp(min=0) - groups.amin(-1).clamp(max=0)) / 255
    # The kernels hold a ratio of 2**20 among a row's scales.
    finest, steps = finest.maximum(finest.amax(1, keepdim=True) / 2**19), steps[:, ::GROUP_SIZE]
    assert (steps <= 1.01 * finest + (2**-23 if dtype == torch.float16 else 2**-125)).all()
    assert (steps.amax(1) <= steps.amin(1) * 2**20).all()


@each_dtype
def test_no_range_is_too_wide_for_the_codes(dtype):
    """Every value of the dtype, beside its negative, where both round away from each other."""
    every = torch.arange(2**15, dtype=torch.int16).view(dtype)
    weight = every[every.isfinite()][:, None] * torch.tensor([1, -1], dtype=dtype).repeat(64)
    values, steps = values_and_steps(pack(weight))
    assert ((values - weight.double()).abs() <= steps * (0.5 + 2**-16)).all()


@on_cards(at_release, dtype=DTYPES)
def test_the_kernels_multiply_by_the_rounded_weight(card, dtype):
    """Rows of each size are judged apart. In fp16 the smallest have subnormal scales."""
    weight = hard_weight(0, dtype, (-13, 6) if dtype == torch.float16 else (-60, 60))
    matrix, (rows, columns) = pack(weight.to(card.device)), weight.shape
    x = torch.randn(5, columns, generator=torch.Generator().manual_seed(0)).to(card.device, dtype)
    exact = x.double() @ values_and_steps(matrix)[0][:rows, :columns].T
    for plan in card.steps(Problem.of_linear(matrix, dtype)):
        pieces = card.linear(plan, matrix, x).split(9, 1), exact.split(9, 1)
        for y, expected in zip(*pieces, strict=True):
            assert_right(y, expected, plan, by_token=False)


@each_dtype
def test_a_layer_is_as_close_as_eight_bits_allow(dtype):
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.randn(n, 1000, generator=generator).to(dtype) for n in (250, 8))
    exact = x.double() @ weight.double().T
    # A group spans about 5 standard deviations, and an even error's is a step over the root of 12.
    assert (linear(x.float(), pack(weight)) - exact).norm() < 5.5 / 255 / 12**0.5 * exact.norm()


@each_dtype
def test_pieces_and_strides_change_nothing(dtype, monkeypatch):
    weight = hard_weight(0, dtype, (-8, 0))
    whole = pack(weight)
    monkeypatch.setattr(rounding, "_CACHED_WEIGHTS", 1)
    pieces = pack(torch.nn.Parameter(weight.T.contiguous().T))
    assert all(torch.equal(tensor, getattr(pieces, name)) for name, tensor in whole.tensors())


@each_dtype
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("place", [(0, 0), (100, 77), (-1, -1)])
def test_a_value_that_is_not_finite_is_refused(dtype, value, place):
    weight = hard_weight(0, dtype, (-8, 0))
    weight[place] = value
    with pytest.raises(ValueError, match="not finite"):
        pack(weight)


def test_another_weights_layout_is_refused():
    with pytest.raises(ValueError, match=r"must be \[128, 256\], got \[256, 128\]"):
        pack_rounded(torch.ones(256, 128), int8_layout(128, 256))


def test_real_layers_and_their_shards_take_at_most_56_percent():
    hiddens = (1024, 2048, 2560, 2688, 2816, 2880, 3072, 4096, 7168)
    others = (1024, 1408, 2112, 2880, 3712, 5120, 10304, 12288, 49216, 151936, 248320)
    for hidden, other, ranks in product(hiddens, others, (1, 2, 4, 8)):
        for shape in (hidden, other // ranks), (other // ranks, hidden):
            weight = torch.empty(shape, dtype=torch.bfloat16, device="meta")
            if layout := int8_layout(*shape):
                held = PackedMatrix.empty(layout, 1, weight.dtype, "meta")
                assert held.nbytes <= 0.56 * weight.nbytes
            else:  # padding to whole panels outweighs the saving only in a thin shard
                assert min(shape) < 1024, shape
                assert min(shape) % 64, shape


@pytest.mark.parametrize("shape", [(0, 64), (64, 0), (1, 4096), (65, 4096), (4096, 16)])
def test_a_weight_that_is_mostly_padding_has_no_layout(shape):
    assert int8_layout(*shape) is None


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_temporary_tensors_do_not_grow_with_the_weight(device, monkeypatch):
    """Meta tensors are cut into pieces as a GPU's are."""
    monkeypatch.setattr(rounding, "_CACHED_WEIGHTS", 2**14)
    monkeypatch.setattr(rounding, "WEIGHTS_AT_ONCE", 2**19)

    def largest_temporary(rows):
        weight, storages = torch.ones(rows, 256, dtype=torch.bfloat16, device=device), []

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                result = function(*args, **kwargs or {})
                storages.extend(
                    t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)
                )
                return result

        with Watch():
            matrix = pack(weight)
        kept = [weight.untyped_storage(), *(t.untyped_storage() for _, t in matrix.tensors())]
        return max(each.nbytes() for each in storages if not any(each is own for own in kept))

    assert largest_temporary(2**13) == largest_temporary(2**11)
