"""Where a checkpoint has headers, `bench` and `tune` take its layers from them."""

import pytest
import torch

from tests.checkpoint.builder import EXPERTS, HIDDEN, INTERMEDIATE, group, moe_checkpoint
from tests.tools.models import CONFIG
from vllm_asym_moe.checkpoint.locations import Folder
from vllm_asym_moe.formats.base import CheckpointError
from vllm_asym_moe.tools.bench import workload
from vllm_asym_moe.tools.bench.dense_cases import dense_shards
from vllm_asym_moe.tools.bench.models import read_model
from vllm_asym_moe.tools.layer_shape import LayerShape

LAYER = "model.layers.0"


@pytest.fixture
def read(tmp_path):
    return lambda checkpoint: read_model(Folder(checkpoint.save(tmp_path / "saved")))[0]


def dense(model, tp=1):
    """Rows, columns and group size, by layer."""
    shapes = {each.name: each.shape for each in dense_shards(model, tp)[0]}
    return {name: (s.intermediate, s.hidden, s.group_size) for name, s in shapes.items()}


def test_the_tensors_decide_where_the_config_would_mislead(read):
    checkpoint = moe_checkpoint(layers=1, stem="transformer")  # no family that the config tries
    checkpoint.quantization["config_groups"]["e"] = group(r"re:transformer.*experts", bits=8)
    checkpoint.experts("transformer.layers.0.mlp.experts", checkpoint.quantize, 96, bits=8)
    for name, rows in (("q", HIDDEN), ("k", 64), ("v", 64)):  # and `ignore` does not say so
        checkpoint.plain(f"transformer.layers.0.self_attn.{name}_proj", rows, HIDDEN)
    model = read(checkpoint)
    assert model.experts == LayerShape(EXPERTS, 2, HIDDEN, 96, bits=8)
    assert dense(model) == {"o": (HIDDEN, HIDDEN, 32)}


def test_the_commonest_layer_is_taken(read):
    checkpoint = moe_checkpoint(layers=3, bits=8)
    checkpoint.quantization["config_groups"]["first"] = group(r"re:model\.layers\.0\.")
    checkpoint.experts(f"{LAYER}.mlp.experts", checkpoint.quantize)
    checkpoint.quantize(f"{LAYER}.self_attn.o_proj", HIDDEN, HIDDEN)
    model = read(checkpoint)
    assert (model.experts.bits, model.schemes["o"].bits) == (8, 8)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("tp", "qkv_rows"), [(1, 256), (2, 128), (4, 96)])
def test_a_ranks_dense_layers(read, fused, tp, qkv_rows):
    """There are four heads and two key-value heads, of 32 rows each."""
    checkpoint, shared = moe_checkpoint(layers=1), f"{LAYER}.mlp.shared_experts"
    if fused:
        for name in "qkv":
            checkpoint.remove(f"{LAYER}.self_attn.{name}_proj")
        checkpoint.quantize(f"{LAYER}.self_attn.qkv_proj", 256, HIDDEN)
    for name in ["gate_up_proj"] if fused else ["w1", "w3"]:
        checkpoint.quantize(f"{shared}.{name}", 384 * (1 + fused), HIDDEN)
    checkpoint.quantize(f"{shared}.down_proj", HIDDEN, 384)
    assert dense(read(checkpoint), tp) == {
        "qkv": (qkv_rows, HIDDEN, 32),
        "o": (HIDDEN, HIDDEN // tp, 32),
        "shared gate_up": (768 // tp, HIDDEN, 32),
        "shared down": (HIDDEN, 384 // tp, 32),
    }


def test_down_keeps_a_scheme_of_its_own(read, monkeypatch):
    checkpoint = moe_checkpoint(layers=1)
    checkpoint.quantization["config_groups"]["down"] = group("re:.*down", bits=8, group_size=64)
    for expert in range(EXPERTS):
        name = f"{LAYER}.mlp.experts.{expert}.down_proj"
        checkpoint.quantize(name, HIDDEN, INTERMEDIATE, bits=8, group_size=64)
    monkeypatch.setattr(workload, "measuring_device", lambda: torch.device("cpu"))
    (shard,) = workload.shards(read(checkpoint).experts, 1)
    key = workload.workload_of(shard).problem.key
    assert key == "E3of3-top2_128x128-int4-g32_128x64-int8-g64_bfloat16"


def test_unquantized_experts_are_no_layer_to_measure(read):
    checkpoint = moe_checkpoint(layers=1)
    checkpoint.experts(f"{LAYER}.mlp.experts", checkpoint.plain)
    with pytest.raises(CheckpointError, match="no quantized experts"):
        read(checkpoint)


def test_an_unfinished_download_goes_by_its_config_and_says_so(tmp_path):
    folder = moe_checkpoint().save(tmp_path / "model", shards=2)
    whole, notes = read_model(Folder(folder))
    (folder / "part-1.safetensors").unlink()
    inferred, (note,) = read_model(Folder(folder))
    assert (notes, inferred.experts, dense(inferred)) == ([], whole.experts, dense(whole))
    assert "inferred from config.json" in note
    assert "part-1.safetensors is missing" in note


@pytest.mark.parametrize("key", ["num_experts", "hidden_size", "moe_intermediate_size", "head_dim"])
def test_a_huge_size_is_refused(run, key):
    result = run("bench model", CONFIG | {key: 2**70})
    assert result.exit_code == 1
    assert "past the limit" in result.stderr
