"""What our kernels do not serve goes to vLLM after one warning, or stops with our message."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from vllm.config import CUDAGraphMode, LoRAConfig

from tests.plugin.checkpoints import PREFIX, Experts, group, section
from tests.plugin.dense import assert_serves_dense, dense_layer
from tests.plugin.ranks import Rank, assert_serves, quant_config
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.errors import AsymMoEError

BY_NAME = {"kernel_config__moe_backend": "triton"}
SYMMETRIC = section(group(symmetric=True))
PER_TOKEN = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "token", "dynamic": True}


def build(config=None, options=None, experts=None, **layer):
    return Rank(experts or Experts(), config, options=options, params_dtype=torch.float16, **layer)


def stock_takes_zero_points():
    try:
        build(quant_config(name="compressed-tensors"))
    except AssertionError:
        return False
    return True


def is_vllms(rank):
    return any(kind.__name__.startswith("CompressedTensors") for kind in type(rank.method).mro())


@pytest.mark.parametrize("options", [{}, BY_NAME])
@pytest.mark.parametrize("symmetric", [False, True])
def test_lora_is_refused_since_no_kernel_would_apply_the_adapter(symmetric, options):
    with pytest.raises(AsymMoEError, match=f"--enable-lora covers {PREFIX}"):
        build(section(group(symmetric=symmetric)), options | {"lora_config": LoRAConfig()})


@pytest.mark.parametrize(("options", "reason"), [(BY_NAME, "--moe-backend triton")])
@pytest.mark.parametrize("symmetric", [False, True])
def test_options_that_need_vllms_kernels(log, symmetric, options, reason):
    config = quant_config(section(group(symmetric=symmetric)))
    if not symmetric and not stock_takes_zero_points():
        with pytest.raises(AsymMoEError, match=f"because {reason}.*only from 0.29"):
            build(config, options)
        return
    assert is_vllms(build(config, options))
    assert is_vllms(build(config, options, prefix=PREFIX.replace("0", "1")))
    (warning,) = log()
    assert f"leaves experts to vLLM's own kernels, because {reason}" in warning


def test_batch_invariance_is_not_promised_by_our_kernels(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(AsymMoEError, match="VLLM_BATCH_INVARIANT is set"):
        build(section(group(8)), experts=Experts(bits=8))


def test_quantized_activations_that_vllm_serves(log):
    weights = group(8, None, symmetric=True) | {"input_activations": PER_TOKEN}
    assert "W8A8Int8" in type(build(section(weights, format="int-quantized")).method).__name__
    assert "because the activations are quantized too" in log()[0]


def test_float_weights_that_vllm_serves(log):
    weights = group(8, None, True, type="float") | {
        "input_activations": PER_TOKEN | {"type": "float"}
    }
    assert "Fp8" in type(build(section(weights, format="float-quantized")).method).__name__
    assert "because the weights are 8-bit floats" in log()[0]


@pytest.mark.parametrize("spelling", ["group", "dynamic", True, "GROUP"])
@pytest.mark.parametrize("symmetric", [False, True])
def test_scattered_groups(symmetric, spelling):
    with pytest.raises(AsymMoEError, match=r"actorder.* scatters the columns of each group"):
        build(section(group(symmetric=symmetric, actorder=spelling)))


@pytest.mark.parametrize(
    ("config", "layer", "cause"),
    [
        (section(group() | {"input_activations": PER_TOKEN}), {}, "activations are quantized"),
        (section(group(size=24)), {}, "group size 24 is not a multiple of 16"),
        (section(group(8, None, strategy="tensor")), {}, "strategy is 'tensor'"),
        (section(group(8), format="int-quantized"), {}, "stored as 'int-quantized'"),
        (section(group(8)), {"options": BY_NAME}, "zero points only to int4"),
        (SYMMETRIC, {"options": BY_NAME, "experts": Experts(bias=True)}, "bias"),
        (
            section(group(symmetric=True), group(size=64, targets=[r"re:.*experts\.1\."])),
            {"options": BY_NAME},
            "gives every expert the first one's scheme",
        ),
        (section(group(size=128)), {"options": BY_NAME, "size": 2}, "--moe-backend"),
    ],
)
def test_what_vllm_would_get_wrong_or_refuse(config, layer, cause):
    with pytest.raises(AsymMoEError, match=cause):
        build(config, **layer)


@pytest.mark.parametrize("load_format", ["sharded_state", "runai_streamer_sharded"])
def test_presharded_weights(load_format):
    with pytest.raises(AsymMoEError, match=f"--load-format {load_format}"):
        build(options={"load_config__load_format": load_format})


def test_aiters_fused_shared_experts():
    rank = build(SYMMETRIC)
    # vLLM sets this only where AITER is installed.
    rank.layer.expert_map_manager.num_fused_shared_experts = 1
    with rank.running(), pytest.raises(AsymMoEError, match=r"FUSION_SHARED_EXPERTS.*Serve without"):
        rank.layer.quant_config.get_quant_method(rank.layer, PREFIX)


def test_an_all_to_all_back_end_that_batches_by_expert():
    options = {
        "across": ("_DP", "_EP"),
        "parallel_config__enable_expert_parallel": True,
        "parallel_config__all2all_backend": "deepep_low_latency",
    }
    with pytest.raises(AsymMoEError, match="--all2all-backend deepep_low_latency"):
        build(section(group(8)), options, size=2)


def test_a_layer_that_vllm_serves_is_still_checked():
    experts, name = Experts(symmetric=True), "1.up_proj.weight_scale"
    tensors = experts.tensors()
    build(SYMMETRIC, BY_NAME).load(tensors)
    with pytest.raises(AsymMoEError, match=f"{PREFIX}.{name} is float16"):
        build(SYMMETRIC, BY_NAME).load(tensors | {name: tensors[name][:64]})


def test_dense_layers_of_odd_widths_with_zero_points():
    if compat.release() >= (0, 31):
        assert_serves_dense(section(group(2)), "cpu", bits=2)
    else:
        with pytest.raises(AsymMoEError, match="num_bits = 2"):
            dense_layer(section(group(2)), None)


@pytest.mark.interpreter
def test_a_layer_that_we_hand_over_is_computed_rightly():
    """In a process of its own, since vLLM decides on import whether it has Triton."""
    command = [sys.executable, "-m", "tests.plugin.survey", "--moe-backend"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    rows = [json.loads(line) for line in run.stdout.splitlines() if line.startswith("{")]
    assert any(row["asym_moe"] == "right" for row in rows)
    for row in rows:
        served_by_stock = row["compressed-tensors"] == "right"
        assert row["asym_moe"].startswith("right" if served_by_stock else "AsymMoEError"), row


def test_float32_is_refused_where_graphs_would_capture_it():
    gpu, mode = {"device_config__device_type": "cuda"}, "compilation_config__cudagraph_mode"
    graphs = gpu | {mode: CUDAGraphMode.FULL_AND_PIECEWISE}
    assert_serves(Experts(), options=gpu | {mode: CUDAGraphMode.NONE})
    assert_serves(Experts(), options=graphs, params_dtype=torch.float16)
    with pytest.raises(AsymMoEError, match="--enforce-eager"):
        Rank(Experts(), options=graphs)
