"""`bench` and `tune` on FP4, FP8 and Quark, beside vLLM's own layers and the plugin's."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.engine.float4 import float4
from tests.plugin.models import Model
from tests.tools.test_vllm_layers import looked_up, swigluoai_and_mul  # noqa: F401
from vllm_asym_moe.checkpoint.locations import Folder
from vllm_asym_moe.core.accuracy import TOLERANCE
from vllm_asym_moe.formats.floats import Float8
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.tools.bench import cases
from vllm_asym_moe.tools.bench.baselines import installed_vllm
from vllm_asym_moe.tools.bench.config_dense import configured_model
from vllm_asym_moe.tools.bench.dense_cases import DenseShard, dense_shards
from vllm_asym_moe.tools.bench.models import read_model
from vllm_asym_moe.tools.bench.run import FP4_INPUTS_BOUND
from vllm_asym_moe.tools.bench.workload import shards, workload_of
from vllm_asym_moe.tools.layer_shape import LayerShape

pytestmark = [pytest.mark.interpreter, pytest.mark.usefixtures("platform")]

FIXTURES = Path(__file__).parents[1] / "fixtures"
BENCH = "--tokens 2 --routing uniform --backends stock --dtype float16 --json"
FP16 = TOLERANCE[torch.float16]
FP8_SCHEME = Float8().scheme
release = pytest.mark.release


@pytest.mark.parametrize(
    "name", ["nvfp4", "mxfp4", "modelopt-nvfp4", "modelopt-mixed", "quark-mxfp4", "quark-int4"]
)
def test_the_config_alone_gives_the_layers_that_the_headers_do(name):
    stored, notes = read_model(Folder(FIXTURES / f"tiny-{name}"))
    configured = configured_model(stored.config)
    assert (notes, configured.experts) == ([], stored.experts)
    assert dense_shards(configured, 1) == dense_shards(stored, 1)
    bits = {"modelopt-mixed": [4, 8, 8], "quark-int4": [16] * 3}.get(name, [4] * 3)
    shapes = [stored.experts, *(each.shape for each in dense_shards(stored, 1)[0])]
    assert [shape.input_bits for shape in shapes] == bits


@release
@pytest.mark.parametrize("name", ["modelopt-nvfp4", "nvfp4"])
def test_the_baseline_is_vllms_emulation_which_rounds_the_activations(run, name):
    report = json.loads(run(["bench", str(FIXTURES / f"tiny-{name}"), *BENCH.split()]).stdout)
    assert len(report["dense"]) == 2
    for layer in (report, *report["dense"]):
        (row,) = layer["rows"]
        assert "Emulation" in layer["kernels"]["stock"]
        assert 0 < row["error"] < FP16 < row["errors"]["stock"] < FP4_INPUTS_BOUND, layer["notes"]
        assert (row["inexact"], set(row["microseconds"])) == (["stock"], {"ours", "stock"})


def test_a_baseline_with_another_scale_is_past_the_bound():
    shape = cases.in_format(LayerShape(1, 1, 128, 64, dtype=torch.half), "nvfp4")
    workload = workload_of(DenseShard("o", shape))
    workload.weight = replace(workload.weight, tensor_scale=workload.weight.tensor_scale / 2)
    with installed_vllm(None, 4) as vllm, vllm.offer(workload).baselines[0].copies() as copies:
        assert workload.batch(4, 0.0).error(copies[0]) > FP4_INPUTS_BOUND


@release
@pytest.mark.parametrize("name", ["quark-int4", "quark-int4-sym", "quark-int4-order"])
def test_vllm_gets_the_same_weights_in_quarks_int4(run, name):
    report = json.loads(run(["bench", str(FIXTURES / f"tiny-{name}"), *BENCH.split()]).stdout)
    for layer in (report, *report["dense"]):
        (row,) = layer["rows"]
        assert 0 < row["error"] < FP16
        if compat.release() == (0, 27):
            assert layer["refused"]["stock"]
        else:
            assert 0 < row["errors"]["stock"] < FP16, layer["notes"]


@release
@pytest.mark.parametrize("name", ["mxfp4", "quark-mxfp4"])
@pytest.mark.parametrize("activation", ["silu", "swigluoai"])
def test_vllm_gets_the_same_weights_in_mxfp4(name, activation, monkeypatch):
    """Its emulation calls amd-quark, whose decoder the tests' own replaces."""
    from vllm.model_executor.kernels.linear.mxfp4 import emulation
    from vllm.model_executor.layers.fused_moe.experts import ocp_mx_emulation_moe

    from tests.tools.cards import card

    def decoded(codes, scales, dtype):
        values = float4(codes.flatten(0, -2), 2.0 ** (scales.flatten(0, -2).float() - 127))
        return values.unflatten(0, codes.shape[:-1]).to(dtype)

    for module in (emulation, ocp_mx_emulation_moe):
        monkeypatch.setattr(module, "dequant_mxfp4", decoded)
    unrounded = dict.fromkeys(emulation._ACTIVATION_QUANT_DEQUANT_FUNCS, torch.clone)
    monkeypatch.setattr(emulation, "_ACTIVATION_QUANT_DEQUANT_FUNCS", unrounded)
    monkeypatch.setattr(torch.ops._C, "swigluoai_and_mul", swigluoai_and_mul, raising=False)
    shape = cases.in_format(LayerShape(3, 2, 128, 64, True, activation, dtype=torch.half), name)
    shape = replace(shape, input_bits=16)
    parts = [DenseShard("o", replace(shape, experts=1, top_k=1)), *shards(shape, 1)]
    with card("gfx942"), installed_vllm(None, 2) as vllm:
        for workload in map(workload_of, parts):
            offer = vllm.offer(workload)
            if "Marlin" in offer.refused.get("stock", ""):
                continue
            (baseline,) = (each for each in offer.baselines if "Emulation" in each.kernel)
            with baseline.copies() as copies:
                assert 0 < workload.batch(2, 0.0).error(copies[0]) < FP16


@release
@pytest.mark.parametrize(("method", "by_row"), [("ModelOpt", 0), ("Quark", 0), ("Quark", 1)])
def test_vllm_gets_the_same_weight_in_fp8(method, by_row, monkeypatch):
    from tests.tools.cards import card

    def rounded(out, x, scale, *_):
        out.copy_(x.float() / scale)

    monkeypatch.setattr(torch.ops._C, "static_scaled_fp8_quant", rounded, raising=False)
    shape = LayerShape(1, 1, 128, 64, dtype=torch.half, method=method, fp8_by_row=by_row)
    workload = workload_of(DenseShard("o", shape.in_scheme(FP8_SCHEME, {FP8_SCHEME: 8})))
    with (
        card("gfx950"),
        installed_vllm(None, 2) as vllm,
        vllm.offer(workload).baselines[0].copies() as copies,
    ):
        (layer,) = copies[0].args
    weight = workload.weight
    held = layer.weight.T.float() * layer.weight_scale.reshape(-1, 1)
    assert held.equal(weight.packed[0].float() * weight.scale[0])
    assert by_row or layer.input_scale * 448 > workload.batch(2, 0).x.max()


def test_a_preset_takes_a_format_and_a_refusal_is_stated(run, monkeypatch):
    monkeypatch.setitem(cases.PRESETS, "tiny", LayerShape(2, 1, 64, 64))
    text = run(f"bench tiny --format MXFP4 {BENCH.removesuffix('--json')}").stdout
    assert "128x64-mxfp4-g32_64x64-mxfp4-g32_float16, mxfp4\n" in text
    assert "vLLM alone cannot run this layer: " in text  # for want of amd-quark, or of Marlin
    assert "WRONG" not in text


@pytest.mark.parametrize(
    ("line", "cause"),
    [("bench --format fp4", "takes int4, nvfp4"), ("tune model --format nvfp4", "is for presets")],
)
def test_a_wrong_format_is_a_wrong_call(run, line, cause):
    result = run(line)
    assert (result.exit_code, cause in result.stderr) == (2, True)


def test_a_split_group_has_no_baseline():
    shape = cases.in_format(LayerShape(2, 1, 64, 96), "mxfp4")
    with installed_vllm(None, 1) as vllm:
        offer = vllm.offer(workload_of(shards(shape, 2)[0]))
    assert (offer.baselines, offer.refused) == ([], {})
    assert "a shard cut like this" in offer.notes[0]


@pytest.mark.parametrize(
    ("name", "tp"),
    [
        ("nvfp4", 1),
        pytest.param("quark-mxfp4", 4, marks=release),  # which splits the experts' groups
        pytest.param("modelopt-mixed", 2, marks=release),
    ],
)
def test_tune_saves_what_the_served_model_looks_up(run, cache_folder, looked_up, name, tp):  # noqa: F811
    folder, options = FIXTURES / f"tiny-{name}", "--max-tokens 1 --candidates 1 --dtype float16"
    assert run(["tune", str(folder), *options.split(), "--tp", str(tp)]).exit_code == 0
    for rank in range(min(tp, 2)):
        ranks = {"rank": rank, "size": tp, "parallel_config__tensor_parallel_size": tp}
        Model(folder, "asym_moe", dtype="float16", **ranks)
    assert len(set(looked_up)) >= 3
    assert {path.stem for path in cache_folder.glob("*/*")} == set(looked_up)
