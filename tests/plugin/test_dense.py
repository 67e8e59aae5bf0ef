"""Dense layers on our kernel, with our checks."""

import pytest
import torch
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsWNA16,
)

from tests.plugin.checkpoints import PREFIX, Experts, Weight, group, section
from tests.plugin.dense import NAME, OURS, assert_serves_dense, dense_layer, kernel_of
from tests.plugin.models import Model, save, under
from tests.plugin.ranks import assert_close, quant_config
from vllm_asym_moe.plugin.errors import AsymMoEError

INT8 = section(group(8))
ATTENTION = "model.layers.0.self_attn"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("platform", ["rocm", "cuda", "cpu"])
def test_int8_with_zero_points_on_each_platform(platform, dtype):
    layer = assert_serves_dense(INT8, platform, dtype=dtype, bits=8)
    assert kernel_of(layer) == OURS


@pytest.mark.parametrize("by", ["row", "column"])
@pytest.mark.parametrize(("bits", "size"), [(8, 32), (8, None), (4, 16)])
def test_tensor_parallel(bits, size, by):
    assert_serves_dense(section(group(bits, size)), "cpu", by, ranks=2, bits=bits, size=size)


@pytest.mark.parametrize("value", [-(2.0**-13), 0.0, 2.0**-13])
def test_no_scale_or_code_is_taken_for_one_that_was_never_loaded(value):
    weight = Weight(64, 128, 8, size=None)
    weight.scale[5] = value
    weight.codes[6] = (torch.tensor([0x2C, 0x4D, 0x7B, 0x1E]) - 128).repeat(32)
    layer = dense_layer(section(group(8, None)), weight.tensors())
    assert torch.equal(layer(torch.eye(128)).T.double(), weight.values())


def test_unpacked_zero_points():
    assert_serves_dense(INT8, by="column", ranks=2, packed_zeros=False, bits=8)


@pytest.mark.parametrize(("rows", "size"), [(32, 32), (8, 128), (8, None), (64, 32)])
def test_square_zero_points_reach_the_kernel_upright(rows, size):
    weight, x = Weight(rows, 128, size=size), torch.randn(3, 128).half()
    options = dict(dtype=x.dtype, kernel_config__linear_backend="triton")
    layer = dense_layer(section(group(size=size)), weight.tensors(), (rows, 128), **options)
    if kernel_of(layer) == OURS:
        assert_close(layer(x), x.double() @ weight.values().T)
    else:  # it needs a GPU, and reads them as [groups, rows / 8]
        assert kernel_of(layer) == "TritonW4A16"
        assert torch.equal(layer.weight_zero_point, weight.tensors()["weight_zero_point"].T)


def test_a_kernel_may_delete_the_checkpoints_parameters(monkeypatch, log):
    """As Humming does before vLLM 0.34."""

    def delete(_, layer):
        del layer.weight_packed

    monkeypatch.setattr(CompressedTensorsWNA16, "process_weights_after_loading", delete)
    options = dict(dtype=torch.float16, kernel_config__linear_backend="triton")
    dense_layer(section(), Weight(64, 128).tensors(), **options)
    assert log() == ["asym_moe is on: no MoE layer is ours; architecture cpu"]


def test_with_the_plugin_off_our_kernel_takes_nothing():
    dense_layer(INT8, None)
    with pytest.raises(ValueError, match="Failed to find a kernel"):
        dense_layer(quant_config(INT8, "compressed-tensors"), None)


def test_torch_compile_traces_it_in_one_graph_for_any_token_count():
    weight, graphs = Weight(64, 128, 8), []
    layer = dense_layer(INT8, weight.tensors())

    def record(graph, _):
        graphs.append([node.target for node in graph.graph.nodes])
        return graph.forward

    compiled = torch.compile(layer, backend=record, fullgraph=True, dynamic=True)
    for tokens in (3, 70):
        x = torch.randn(tokens, 128)
        assert_close(compiled(x), x.double() @ weight.values().T)
    assert len(graphs) == 1
    assert torch.ops.asym_moe.linear in graphs[0]


def test_the_ops_fake_agrees_with_the_op():
    layer = dense_layer(INT8, Weight(64, 128, 8).tensors())
    tensors = [
        getattr(layer, f"weight_{n}").data for n in ("packed", "scale", "zero_point", "exponent")
    ]
    checks = ("test_schema", "test_faketensor")
    arguments = (torch.randn(3, 128), *tensors, None, 64, "int8", 32, "auto")
    results = torch.library.opcheck(torch.ops.asym_moe.linear, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


def attention_checkpoint(folder, without=None):
    weights = {f"{part}_proj": Weight(128, 128, 8) for part in "qkvo"}
    tensors = under(PREFIX, Experts(bits=8).tensors())
    for name, weight in weights.items():
        tensors |= under(f"{ATTENTION}.{name}", weight.tensors())
    tensors.pop(without, None)
    config = section(group(8), ignore=["lm_head", "re:.*gate$"])
    return save(folder, tensors, quantization_config=config), weights


def test_a_fused_layer_in_a_model(tmp_path):
    folder, weights = attention_checkpoint(tmp_path)
    x, fused = torch.randn(3, 128), torch.cat([weights[f"{p}_proj"].values() for p in "qkv"])
    qkv = Model(folder).module.get_submodule(ATTENTION).qkv_proj
    assert_close(qkv(x)[0], x.double() @ fused.T)


@pytest.mark.parametrize("suffix", ["weight_packed", "weight_scale", "weight_zero_point"])
@pytest.mark.parametrize("module", ["k_proj", "o_proj"])
def test_a_missing_tensor_is_named(tmp_path, module, suffix):
    name = f"{ATTENTION}.{module}.{suffix}"
    with pytest.raises(AsymMoEError, match=f"{name} is missing"):
        Model(attention_checkpoint(tmp_path, without=name)[0])


@pytest.mark.parametrize(
    ("suffix", "damage", "cause"),
    [
        ("weight_scale", lambda t: t.repeat(1, 2), "group size disagrees"),
        ("weight_scale", lambda t: t / 0, "not finite"),
        ("weight_packed", lambda t: t.long(), "needs int32"),
        ("weight_packed", lambda t: t[:32], r"needs int32 \[64, 32"),
        ("weight_zero_point", lambda t: t.T, "needs int32"),
    ],
)
@pytest.mark.parametrize("by", ["row", "column"])
def test_a_damaged_tensor_is_named(by, suffix, damage, cause):
    tensors = Weight(64, 128, 8).tensors()
    with pytest.raises(AsymMoEError, match=f"{NAME}.{suffix}.*{cause}"):
        dense_layer(INT8, tensors | {suffix: damage(tensors[suffix])}, by=by)


@pytest.mark.parametrize("by", ["row", "column"])
def test_a_weight_with_too_many_rows(by):
    with pytest.raises(AsymMoEError, match=rf"{NAME}.weight_\w+ has shape \[128, "):
        dense_layer(INT8, Weight(128, 128, 8).tensors(), by=by)
