"""The torch path, and the portable kernels in Triton's interpreter, against float64."""

from functools import partial

import pytest
import torch

from testing.oracle import GATED, UNGATED, assert_right, clamped_swiglu, situ
from tests.core.compressed import Layer, quantized
from vllm_asym_moe import Activation, fused_moe, pack_experts
from vllm_asym_moe.core import reference
from vllm_asym_moe.core.linear import linear
from vllm_asym_moe.core.packing import pack_linear
from vllm_asym_moe.core.panels import from_panels
from vllm_asym_moe.core.pipeline import chunks
from vllm_asym_moe.core.tiling.plan import DecodeTiles, GroupedTiles, Plan, Step
from vllm_asym_moe.tools.bench.cases import PRESETS

pytestmark = [
    pytest.mark.usefixtures("poisoned_memory"),
    # The interpreter's numpy warns of infinities in places that the kernels never store.
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

TILES = {"decode": DecodeTiles(64, 16), "grouped": GroupedTiles(16, 4, 32)}
kernels = [pytest.param(name, marks=pytest.mark.interpreter) for name in TILES]
paths = pytest.mark.parametrize("path", ["torch", *kernels])
dtypes = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])


def options(path, matrices=2):
    if path == "torch":
        return {"backend": "torch"}
    return {"backend": "triton", "plan": Plan("portable", (Step(1, (TILES[path],) * matrices),))}


def assert_serves(path, layer, inputs, formula=None, **keywords):
    y = fused_moe(
        inputs[0], pack_experts(**layer.weights), *inputs[1:], **options(path), **keywords
    )
    assert y.dtype == inputs[0].dtype
    # The interpreter truncates to bf16, so there a single token can exceed the tolerance.
    by_token = path == "torch" or y.dtype != torch.bfloat16
    assert_right(y, layer(*inputs, formula), by_token=by_token)


@paths
@dtypes
@pytest.mark.parametrize("group", [32, 64, 128])
def test_int4(path, dtype, group):
    layer = Layer(3, 128, 128, group=group, dtype=dtype)
    assert_serves(path, layer, layer.inputs(1 if path == "decode" else 30, 2, dtype))


def test_torch_path_in_float32():
    layer = Layer(dtype=torch.float32)
    assert_serves("torch", layer, layer.inputs(9, 2, torch.float32))


def test_torch_path_unpacks_only_the_experts_in_use(monkeypatch):
    unpacked = []

    def recording(matrix, expert, panels):
        unpacked.append(expert)
        return from_panels(matrix, expert, panels)

    monkeypatch.setattr(reference, "from_panels", recording)
    layer = Layer(8)
    x, weights, _ = layer.inputs(2)
    assert_serves("torch", layer, (x, weights, torch.tensor([[6, 1], [1, -1]])))
    assert unpacked == [1, 1, 6, 6]


@paths
@dtypes
def test_one_wrong_zero_point_exceeds_the_bound(path, dtype):
    layer = Layer(1, 128, 64, dtype=dtype)
    inputs = layer.inputs(2, 1, dtype)
    layer.weights["down"].zero_point[0, 0, 0] ^= 8
    with pytest.raises(AssertionError, match="token"):
        assert_serves(path, layer, inputs)


@paths
@pytest.mark.parametrize(
    "form",
    [
        {"bits": 8, "group": 32},
        {"bits": 8, "group": None, "zeros": "none"},
        {"bits": 6, "group": 16, "zeros": "plain", "hidden": 80},
        {"group": 16, "bias": True},
        {"group": 48, "hidden": 100, "intermediate": 88},
        {"group": None, "intermediate": 24, "gated": False, "bias": True},
        {"group": 128, "intermediate": 160, "dtype": torch.float32},
    ],
    ids=str,
)
def test_forms(path, form):
    layer = Layer(3, **{"hidden": 64} | form)
    assert_serves(path, layer, layer.inputs(1, 3))


@paths
@pytest.mark.parametrize("name", ["glm-4.5-air", "gemma-4", "nemotron-3-nano", "gpt-oss"])
def test_published_sizes_that_end_inside_a_group(path, name):
    shape = PRESETS[name]
    hidden, intermediate = 128 + shape.hidden % 128, shape.intermediate // 8
    layer = Layer(2, hidden, intermediate, shape.gated, group=128)
    assert_serves(path, layer, layer.inputs(1, 1))


@paths
@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        *GATED.items(),
        *((f"{name}_no_mul", formula) for name, formula in UNGATED.items()),
        (Activation("silu", limit=2), partial(clamped_swiglu, limit=2, alpha=1, beta=0)),
        (
            Activation("silu", limit=1, alpha=1.5, beta=0.5),
            partial(clamped_swiglu, limit=1, alpha=1.5, beta=0.5),
        ),
        (Activation("situ", gate_cap=2), partial(situ, gate_cap=2)),
        (Activation("situ", gate_cap=4, up_cap=25), partial(situ, gate_cap=4, up_cap=25)),
    ],
    ids=lambda value: "" if callable(value) and not isinstance(value, Activation) else str(value),
)
def test_activations(path, activation, formula):
    layer = Layer(1, 64, 32, gated="no_mul" not in str(activation))
    x, weights, ids = layer.inputs(1, 1)
    inputs = (x * 8, weights, ids)  # large enough to reach the clamps
    assert_serves(path, layer, inputs, formula, activation=activation)


@paths
@dtypes
def test_skipped_slots_add_nothing(path, dtype):
    layer = Layer(2, 64, 32, dtype=dtype, bias=True)
    x = torch.randn(3, 64).to(dtype)
    x[2] = torch.nan
    ids = torch.tensor([[3, -1, 1], [0, 9, 1], [-1, 2, -1]])
    expert_map = torch.tensor([-1, 1, -1, 0], dtype=torch.int32)
    local = torch.tensor([[0, -1, 1], [-1, -1, 1], [-1, -1, -1]])
    weights = torch.where(local < 0, torch.nan, torch.rand(3, 3))
    experts = pack_experts(**layer.weights)
    y = fused_moe(x, experts, weights, ids, expert_map=expert_map, **options(path))
    assert_right(y, layer(x, weights, local))


@paths
def test_bf16_outside_the_range_of_fp16(path):
    layer = Layer(1, 64, 32, dtype=torch.bfloat16)
    layer.weights["up"].scale.mul_(2.0**-40), layer.values["up"].mul_(2.0**-40)
    layer.weights["down"].scale[:, 0].mul_(2.0**30), layer.values["down"][:, 0].mul_(2.0**30)
    x, weights, ids = layer.inputs(2, 1, torch.bfloat16)
    x *= torch.tensor([[2.0**25], [2.0**-25]])
    y = fused_moe(x, pack_experts(**layer.weights), weights, ids, **options(path))
    want = layer(x, weights, ids)
    assert_right(y[:, 1:], want[:, 1:])
    assert y.isfinite().all()


@pytest.mark.interpreter
def test_more_slots_than_the_sort_reads_at_once_mostly_on_one_expert():
    layer = Layer(3, 64, 32)
    x, weights, _ = layer.inputs(70)
    weights, ids = torch.rand(70, 16), torch.ones(70, 16, dtype=torch.int32)
    ids[::9, 0], ids[::7, 5] = 0, -1
    plan = Plan("portable", (Step(1, (GroupedTiles(128, 1, 32),) * 2),))
    y = fused_moe(x, pack_experts(**layer.weights), weights, ids, plan=plan)
    assert_right(y, layer(x, weights, ids))


@pytest.mark.interpreter
def test_chunks_of_a_strided_input_into_out(monkeypatch):
    monkeypatch.setattr(chunks, "MAX_SCRATCH_BYTES", 1)
    layer = Layer(2, 64, 32)
    x, weights, ids = layer.inputs(17)
    out = torch.empty_like(x)
    strided = [tensor.T.contiguous().T for tensor in (x, weights, ids)]
    assert fused_moe(strided[0], pack_experts(**layer.weights), *strided[1:], out=out) is out
    assert_right(out, layer(x, weights, ids))


@paths
@dtypes
@pytest.mark.parametrize("bits", [4, 8])
def test_linear(path, dtype, bits):
    torch.manual_seed(0)
    weight, values = quantized(1, 136, 96, bits, dtype=dtype, bias=True)
    x = torch.randn(2 if path == "decode" else 20, 96).to(dtype)
    y = linear(x, pack_linear(weight), **options(path, matrices=1))
    assert_right(y, x.double() @ values[0].T + weight.bias)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_zero_tokens(backend):
    layer = Layer()
    x, weights, ids = layer.inputs(0)
    assert (
        fused_moe(x, pack_experts(**layer.weights), weights, ids, backend=backend).shape == x.shape
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", torch.zeros(3, 64).half()),
        ("x", torch.zeros(128).half()),
        ("x", torch.zeros(3, 128).int()),
        ("x", torch.zeros(3, 128).half().to("meta")),
        ("experts", None),
        ("topk_ids", torch.zeros(2, 2).int()),
        ("topk_ids", torch.zeros(3, 2)),
        ("topk_weights", torch.zeros(3, 1)),
        ("topk_weights", [1.0]),
        ("expert_map", torch.zeros(4)),
        ("expert_map", torch.zeros(4).int().to("meta")),
        ("activation", "tanh"),
        ("activation", "relu2_no_mul"),
        ("activation", None),
        ("backend", "hip"),
        ("plan", "decode"),
        ("out", torch.zeros(3, 128)),
        ("out", torch.zeros(128, 3).half().T),
    ],
)
def test_a_wrong_argument_is_named(name, value):
    layer = Layer()
    arguments = dict(zip(("x", "topk_weights", "topk_ids"), layer.inputs(3), strict=True))
    arguments["experts"] = pack_experts(**layer.weights)
    with pytest.raises((ValueError, TypeError), match=f"^{name} "):
        fused_moe(**arguments | {name: value})


@pytest.mark.parametrize("value", ["high", [7.0]])
def test_a_wrong_parameter_of_an_activation_is_named(value):
    with pytest.raises(TypeError, match=r"^limit must be a number"):
        Activation("silu", limit=value)
