"""Our kernels as RDNA machine code, against float64."""

import functools
from dataclasses import replace

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from tests.core.oracle import GATED, Layer, quantized
from tests.emulator import execute
from tests.emulator.harness import among_empty_experts, emulate_moe, first_plan, plans
from tests.machine_code.absent_gpu import absent_gpu
from vllm_asym_moe import pack_experts
from vllm_asym_moe.core import launch
from vllm_asym_moe.core.linear import linear
from vllm_asym_moe.core.packing import pack_linear
from vllm_asym_moe.core.plan import Problem
from vllm_asym_moe.diagnostics.error import TOLERANCE, relative_error

FP16, BF16 = torch.float16, torch.bfloat16
each_dtype = pytest.mark.parametrize("dtype", [FP16, BF16], ids=["fp16", "bf16"])
each_width = pytest.mark.parametrize("bits", [4, 8], ids=["int4", "int8"])
each_kernel = pytest.mark.parametrize("kernel", ["decode", "grouped"])


def assert_right(y, expected):
    assert relative_error(y, expected) < TOLERANCE[y.dtype]


@functools.cache
def qwen3_experts(dtype, bits):
    layer = Layer(2, 2048, 768, bits=bits, dtype=dtype)
    return layer, pack_experts(**layer.weights)


@each_dtype
@each_width
def test_every_step_that_serves_qwen3_30b(arch, dtype, bits, tmp_path):
    layer, packed = qwen3_experts(dtype, bits)
    experts = among_empty_experts(packed, 128, tmp_path)
    for plan in plans(arch, Problem.of_experts(experts, dtype, 8)):
        tokens = getattr(plan.steps[0].tiles[0], "tokens", 4) // 4
        x, weights = torch.randn(tokens, 2048).to(dtype), torch.rand(tokens, 8)
        ids = torch.tensor([1, 0, 1, -1, 1, 0, 1, -1], dtype=torch.int32).expand(tokens, 8)
        y = emulate_moe(arch, plan, x, experts, weights, torch.where(ids < 0, -1, ids + 126))
        assert relative_error(y, layer(x, weights, ids)) < TOLERANCE[dtype], plan


@each_dtype
@each_width
@each_kernel
class TestHardInputs:
    """One shape, so that these share their compiled kernels."""

    @pytest.fixture
    def layer(self, dtype, bits):
        return Layer(4, 256, 128, bits=bits, dtype=dtype)

    @pytest.fixture
    def run(self, arch, kernel, layer):
        return lambda x, *routing: emulate_moe(
            arch, kernel, x, pack_experts(**layer.weights), *routing
        )

    def test_skipped_slots_hold_nan(self, layer, run, dtype):
        x, weights, ids = layer.inputs(9, dtype=dtype)
        ids[0], ids[3, 0], ids[8, 1], ids[5, 1] = -1, -1, -1, layer.experts
        x[0], weights[(ids < 0) | (ids >= layer.experts)] = torch.nan, torch.nan
        y = run(x, weights, ids)
        assert_right(y, layer(x, weights, ids))
        assert not y[0].any()

    def test_every_slot_skipped(self, layer, run, dtype):
        x, weights, ids = layer.inputs(2, dtype=dtype)
        assert not run(x, weights, ids.fill_(-1)).any()

    def test_all_tokens_on_one_expert(self, layer, run, dtype):
        x, weights, ids = layer.inputs(21, dtype=dtype)
        ids.fill_(2)
        assert_right(run(x, weights, ids), layer(x, weights, ids))

    def test_outliers_on_weights_equal_to_their_zero_point(self, layer, run, dtype, bits):
        columns = torch.tensor([5, 6, 77, 200])
        for name in ("gate", "up"):
            weight = layer.weights[name].unpack()
            weight.codes[..., columns] = weight.zero[..., columns // 32]
            packed = pack_to_int32((weight.codes.short() - 2 ** (bits - 1)).char(), bits)
            layer.weights[name] = replace(layer.weights[name], packed=packed)
            layer.values[name][..., columns] = 0
        x, weights, ids = layer.inputs(5, dtype=dtype)
        x[:, columns] = 1e4
        assert_right(run(x, weights, ids), layer(x, weights, ids))

    def test_tokens_in_several_chunks(self, layer, run, dtype, monkeypatch):
        monkeypatch.setattr(launch, "MAX_CHUNK_TOKENS", 16)
        inputs = layer.inputs(27, dtype=dtype)
        assert_right(run(*inputs), layer(*inputs))

    def test_one_wrong_zero_point_is_seen(self, layer, run, dtype, bits):
        x, weights, ids = layer.inputs(2, dtype=dtype)
        expected = layer(x, weights, ids.fill_(1))
        layer.weights["down"].zero_point[1, 0, 0] ^= 2 ** (bits - 1)
        assert relative_error(run(x, weights, ids), expected) > TOLERANCE[dtype]


RAGGED = {
    "int4-g16-fp16": ("gelu", {"bits": 4, "group": 16, "dtype": FP16}),
    "int4-g128-bf16": ("gelu_tanh", {"bits": 4, "group": 128, "dtype": BF16}),
    "int8-channel-fp16-ungated": ("relu2", {"bits": 8, "group": None, "gated": False}),
    "int8-g64-bf16": ("silu", {"bits": 8, "group": 64, "dtype": BF16}),
}


@each_kernel
@pytest.mark.parametrize("form", RAGGED)
def test_ragged_sizes_with_bias_and_an_expert_map(arch, kernel, form):
    activation, options = RAGGED[form]
    layer = Layer(3, 200, 88, bias=True, **options)
    x, weights, _ = layer.inputs(19, 3, options.get("dtype", FP16))
    expert_map = torch.tensor([-1, 2, 0, -1, 1], dtype=torch.int32)
    ids = torch.rand(19, 5).topk(3).indices
    ids[4, 1] = -1
    experts = pack_experts(**layer.weights)
    y = emulate_moe(
        arch, kernel, x, experts, weights, ids, activation=activation, expert_map=expert_map
    )
    local = torch.where(ids < 0, -1, expert_map[ids])
    assert_right(y, layer(x, weights, local, GATED[activation]))


@each_kernel
@pytest.mark.parametrize(("dtype", "bits"), [(BF16, 4), (FP16, 8)], ids=["int4", "int8"])
def test_offsets_past_2_to_the_31(arch, kernel, dtype, bits, tmp_path):
    layer, packed = qwen3_experts(dtype, bits)
    first = 2**31 // packed.down.codes[0].numel() + 1
    experts = among_empty_experts(packed, first + 2, tmp_path)
    x, weights, ids = layer.inputs(2, dtype=dtype)
    assert_right(
        emulate_moe(arch, kernel, x, experts, weights, ids + first), layer(x, weights, ids)
    )


@each_kernel
@pytest.mark.parametrize(("dtype", "bits"), [(BF16, 4), (FP16, 8)], ids=["int4", "int8"])
def test_the_portable_variant(arch, kernel, dtype, bits):
    layer = Layer(4, 256, 128, bits=bits, dtype=dtype)
    x, weights, ids = layer.inputs(9, dtype=dtype)
    y = emulate_moe(arch, kernel, x, pack_experts(**layer.weights), weights, ids, "portable")
    assert_right(y, layer(x, weights, ids))


@each_dtype
@each_width
@each_kernel
def test_linear(arch, kernel, dtype, bits):
    torch.manual_seed(0)
    weight, values = quantized(1, 136, 320, bits, dtype=dtype, bias=True)
    matrix, x = pack_linear(weight), torch.randn(19, 320).to(dtype)
    plan = first_plan(arch, Problem.of_linear(matrix, dtype), kernel)
    with absent_gpu(arch, execute):
        y = linear(x, matrix, backend="triton", plan=plan)
    assert_right(y, x.double() @ values[0].T + weight.bias[0])
