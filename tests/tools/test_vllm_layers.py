"""`bench` and `tune` beside the layers that vLLM and the plugin really build."""

import json
import os
import re

import pytest
import torch

from tests.plugin.checkpoints import Experts, Weight
from tests.plugin.dense import dense_layer
from tests.plugin.int8 import int8
from tests.plugin.models import Model, save, under
from tests.plugin.ranks import Rank
from tests.tools.models import CONFIG, SYMMETRIC, model_config
from vllm_asym_moe.core import selfcheck
from vllm_asym_moe.core.accuracy import TOLERANCE
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.tools.bench import vllm_backends
from vllm_asym_moe.tools.bench.baselines import installed_vllm
from vllm_asym_moe.tools.bench.dense_cases import DenseShard
from vllm_asym_moe.tools.bench.workload import shards, workload_of
from vllm_asym_moe.tools.layer_shape import LayerShape
from vllm_asym_moe.tools.vllm_layers.importing import VllmNotFoundError, import_vllm

pytestmark = [pytest.mark.interpreter, pytest.mark.usefixtures("platform")]

BENCH = "bench model --tokens 2 --routing uniform --json"
TUNE = "tune model --max-tokens 1 --candidates 1"
FP16 = TOLERANCE[torch.float16]
INT8 = model_config(num_bits=8)  # no kernel of vLLM's takes such a dense layer on ROCm
INT8_LAYER = DenseShard("o", LayerShape(1, 1, 64, 64, bits=8, dtype=torch.half))


def swigluoai_and_mul(out, x, alpha=1.702, limit=7.0):
    gate, up = x[:, 0::2].float().clamp(max=limit), x[:, 1::2].float().clamp(-limit, limit)
    out.copy_(gate * torch.sigmoid(alpha * gate) * (up + 1))


def test_it_names_and_times_vllms_kernels(run):
    report = json.loads(run(f"{BENCH} --backends triton,marlin", SYMMETRIC).stdout)
    assert report["kernels"] == {"stock": "TritonWNA16Experts"}  # which "triton" would repeat
    assert "MARLIN" in report["refused"]["marlin"]
    assert [(each["name"], each["kernels"]["stock"]) for each in report["dense"]] == [
        ("qkv", "TritonW4A16LinearKernel"),
        ("o", "TritonW4A16LinearKernel"),
    ]
    for layer in (report, *report["dense"]):
        (row,) = layer["rows"]
        assert 0 < row["errors"]["stock"] < FP16
        assert set(row["microseconds"]) == {"ours", "stock"}


def test_zero_points_are_served_or_refused_as_this_release_does(run):
    report = json.loads(run(f"{BENCH} --no-dense --backends stock").stdout)
    if compat.release() >= compat.EXPERT_ZERO_POINTS_ON_ROCM:
        assert report["rows"][0]["errors"]["stock"] < FP16
    else:
        assert report["refused"]["stock"]
        assert set(report["rows"][0]["microseconds"]) == {"ours"}


@pytest.mark.parametrize("platform", ["cuda"], indirect=True)
def test_a_default_that_cannot_run_leaves_the_other_back_ends(run):
    config = SYMMETRIC | {"hidden_size": 128}
    report = json.loads(run(f"{BENCH} --no-dense --backends triton", config).stdout)
    assert report["kernels"] == {"stock": "MarlinExperts", "triton": "TritonWNA16Experts"}
    assert any(note.startswith("stock failed") for note in report["notes"])
    assert set(report["rows"][0]["microseconds"]) == {"ours", "triton"}


@pytest.mark.parametrize(
    ("activation", "ranks"), [("relu2", 1), ("gelu_tanh", 1), ("swigluoai", 1), ("silu", 2)]
)
def test_vllms_experts_get_the_same_weights(activation, ranks, monkeypatch):
    monkeypatch.setattr(torch.ops._C, "swigluoai_and_mul", swigluoai_and_mul, raising=False)
    symmetric = compat.release() < compat.EXPERT_ZERO_POINTS_ON_ROCM
    shape = LayerShape(
        3, 2, 64, 32, activation != "relu2", activation, 4, 32, torch.half, symmetric
    )
    workload = workload_of(shards(shape, ranks, expert_parallel=ranks > 1)[0])
    workload.has_bias = False  # which only Marlin and Humming take
    with installed_vllm(None, 2) as vllm, vllm.offer(workload).baselines[0].copies() as copies:
        assert 0 < workload.batch(2, 0.0).error(copies[0]) < FP16


def test_a_dense_layers_copies_hold_the_same_weights_in_other_memory(monkeypatch):
    monkeypatch.setattr(vllm_backends, "copies_needed", lambda nbytes: 2)
    workload = workload_of(DenseShard("o", LayerShape(1, 1, 96, 64, dtype=torch.half)))
    batch = workload.batch(1, 0.0)
    with installed_vllm(None, 1) as vllm, vllm.offer(workload).baselines[0].copies() as copies:
        for parameter in copies[0].args[0].parameters():
            parameter.data.zero_()
        assert batch.error(copies[0]) == 1
        assert batch.error(copies[1]) < FP16


def test_our_dense_kernel_is_never_a_baseline():
    dense_layer(INT8["quantization_config"], None)  # which must leave vLLM's own choice alone
    with installed_vllm(None, 1) as vllm:
        offer = vllm.offer(workload_of(INT8_LAYER))
    assert (offer.baselines, offer.left_to, offer.notes) == ([], None, [])
    assert "Failed to find a kernel" in offer.refused["stock"]
    assert torch.get_default_dtype() == torch.float32


@pytest.fixture
def looked_up(monkeypatch):
    """The keys under which serving asks for a plan."""
    keys, choose_plan = [], selfcheck.choose_plan

    def note(gpu, problem):
        keys.append(problem.key)
        return choose_plan(gpu, problem)

    monkeypatch.setattr(selfcheck, "choose_plan", note)
    monkeypatch.setattr(selfcheck, "_checked", {})
    return keys


def test_tune_saves_what_expert_parallel_ranks_look_up(run, cache_folder, looked_up):
    config = CONFIG | {"num_experts": 3, "moe_intermediate_size": 32}
    assert run(f"{TUNE} --tp 2 --enable-expert-parallel --no-dense", config).exit_code == 0
    experts, options = Experts(3, 64, 32), {"parallel_config__enable_expert_parallel": True}
    for rank in range(2):
        layer = Rank(experts, None, rank, 2, options, top_k=1, params_dtype=torch.half)
        layer.load(experts.tensors())
    assert len(looked_up) == 2
    assert {path.stem for path in cache_folder.glob("*/*")} == set(looked_up)


def test_tune_saves_what_our_dense_layers_look_up(run, cache_folder, looked_up):
    assert run(f"{TUNE} --tp 2", INT8).exit_code == 0
    for by, shape in (("column", (192, 64)), ("row", (64, 64))):
        tensors = Weight(*shape, bits=8).tensors()
        dense_layer(INT8["quantization_config"], tensors, shape, by, size=2, dtype=torch.half)
    assert len(looked_up) == 2
    assert {path.stem for path in cache_folder.glob("*/E1of1*")} == set(looked_up)


def test_tune_saves_what_rounded_layers_look_up(run, cache_folder, looked_up, tmp_path):
    """With a head that vLLM pads, and one key-value head that both ranks hold."""
    sizes = {"vocab_size": 200, "num_key_value_heads": 1, "num_experts_per_tok": 1}
    experts = under("model.layers.0.mlp.experts", Experts().tensors())
    save(tmp_path, experts, tie_word_embeddings=False, dtype="float16", **sizes)
    assert run(f"{TUNE} --tp 2 --int8-dense".replace("model", str(tmp_path))).exit_code == 0
    ranks = {"rank": 1, "size": 2, "parallel_config__tensor_parallel_size": 2}
    Model(tmp_path, "asym_moe", dtype="float16", **ranks, **int8())
    assert sum("int8" in key for key in looked_up) == 3
    assert {path.stem for path in cache_folder.glob("*/*")} == set(looked_up)


@pytest.mark.parametrize("platform", ["cuda"], indirect=True)
def test_tune_leaves_out_the_dense_layers_that_vllm_serves(run, cache_folder):
    result = run(TUNE, CONFIG | {"hidden_size": 128, "moe_intermediate_size": 32})
    assert "Skipped the qkv projection: vLLM's MarlinLinearKernel runs it." in result.stdout
    assert [path.stem[:5] for path in cache_folder.glob("*/*")] == ["E2of2"]


def test_a_folder_that_is_not_vllms(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with pytest.raises(VllmNotFoundError, match=re.escape(str(tmp_path))):
        import_vllm(tmp_path)
