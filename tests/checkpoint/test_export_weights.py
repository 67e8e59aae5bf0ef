"""The export keeps every weight, as compressed-tensors' own AWQ reader sees it, or refuses."""

import json
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from safetensors.torch import load_file

from tests.checkpoint.builder import (
    ATTENTION,
    EXPERT,
    HIDDEN,
    INDEX,
    INTERMEDIATE,
    check,
    group,
    moe_checkpoint,
    run,
)
from vllm_asym_moe.core.bitpack import pack_codes
from vllm_asym_moe.formats import awq as awq_format

LAYER_0 = "model.layers.0.mlp.experts"


def load(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def convert_back(folder):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    converter = AutoAWQConverter.from_autoawq_config(config)
    if config.get("lm_head"):
        converter.ignore.remove("lm_head")
    return converter.process(load(folder)), config


def weights_read_back(folder):
    tensors, config = convert_back(folder)
    weights = {}
    for module in {k.removesuffix(".weight_packed") for k in tensors if "weight_packed" in k}:
        shape, scale = tensors[f"{module}.weight_shape"].tolist(), tensors[f"{module}.weight_scale"]
        codes = unpack_from_int32(tensors[f"{module}.weight_packed"], 4, torch.Size(shape))
        zero = unpack_from_int32(tensors[f"{module}.weight_zero_point"], 4, scale.shape, 0)
        assert scale.dtype == torch.float16
        zero, scale = (t.double().repeat_interleave(config["group_size"], 1) for t in (zero, scale))
        weights[module] = (codes - zero) * scale
    return weights


def assert_exported_exactly(checkpoint, tmp_path, shards=3):
    destination = tmp_path / "awq"
    result = run("export-awq", checkpoint.save(tmp_path / "model", shards), destination)
    assert result.exit_code == 0, result.output
    torch.testing.assert_close(weights_read_back(destination), checkpoint.weights, rtol=0, atol=0)
    return result.output, json.loads((destination / "config.json").read_text())


def refusal(checkpoint, tmp_path, *options):
    result = run("export-awq", checkpoint.save(tmp_path / "model"), tmp_path / "awq", *options)
    assert result.exit_code == 1
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    return result.stderr


def test_llm_compressors_checkpoint_comes_back_tensor_for_tensor(tmp_path):
    source = Path(__file__).parents[1] / "fixtures" / "tiny-qwen3-moe"
    assert run("export-awq", source, tmp_path / "awq").exit_code == 0
    tensors, _ = convert_back(tmp_path / "awq")
    torch.testing.assert_close(tensors, load(source), rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("shards", [1, 7])
@pytest.mark.parametrize(
    ("form", "group_size"),
    [
        ({}, 32),
        ({"symmetric": True}, 32),
        ({"int8": True}, 32),
        ({"group_size": 128, "intermediate": 256}, 128),
        ({"group_size": 128, "intermediate": 192}, 64),  # a ragged last group
        ({"group_size": None}, 64),
    ],
    ids=str,
)
def test_every_weight_survives(tmp_path, form, group_size, shards):
    output, config = assert_exported_exactly(moe_checkpoint(**form), tmp_path, shards)
    awq = config["quantization_config"]
    del awq["modules_to_not_convert"]
    assert awq == {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group_size,
        "zero_point": True,
        "version": "gemm",
    }
    assert ("were split" in output) == (form.get("group_size", 32) != group_size)
    assert "Converting: 100%" in output


@pytest.mark.parametrize("size", [256, 65536])
def test_a_group_far_wider_than_a_row_costs_nothing(tmp_path, size):
    checkpoint = moe_checkpoint(layers=1, group_size=None)
    checkpoint.quantization["config_groups"]["group_0"] = group("Linear", group_size=size)
    assert run("export-awq", checkpoint.save(tmp_path / "model"), tmp_path / "awq").exit_code == 0
    torch.testing.assert_close(
        weights_read_back(tmp_path / "awq"), checkpoint.weights, rtol=0, atol=0
    )


def test_a_dense_model_keeps_its_other_tensors_and_gets_a_true_index(tmp_path):
    checkpoint = moe_checkpoint()
    checkpoint.config |= {"num_experts": 0}
    for mlp in ("model.layers.0.mlp", "model.layers.1.mlp"):
        checkpoint.remove(f"{mlp}.")
        for name, shape in {
            "gate": (256, HIDDEN),
            "up": (256, HIDDEN),
            "down": (HIDDEN, 256),
        }.items():
            checkpoint.quantize(f"{mlp}.{name}_proj", *shape)
    checkpoint.tensors |= {
        f"{ATTENTION}.bias": torch.randn(HIDDEN),
        "odd.length": torch.arange(3, dtype=torch.uint8),
        "scalar": torch.tensor(1.5, dtype=torch.float64),
        "nothing": torch.empty(0, 4),
    }
    assert_exported_exactly(checkpoint, tmp_path)

    written = load(tmp_path / "awq")
    kept = {name: tensor for name, tensor in checkpoint.tensors.items() if ".weight_" not in name}
    torch.testing.assert_close({name: written[name] for name in kept}, kept, rtol=0, atol=0)
    assert len(written) == len(kept) + 3 * len(checkpoint.weights)
    index = json.loads((tmp_path / "awq" / INDEX).read_text())
    files = (tmp_path / "awq").glob("*.safetensors")
    assert index["weight_map"] == {name: file.name for file in files for name in load_file(file)}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in written.values())


def test_several_groups_become_one(tmp_path):
    checkpoint = moe_checkpoint()
    checkpoint.experts(LAYER_0, checkpoint.quantize, group_size=64, symmetric=True)
    coarse = group(r"re:.*layers\.0\.mlp\.experts", group_size=64, symmetric=True)
    checkpoint.quantization["config_groups"]["coarse"] = coarse | {"format": "pack-quantized"}
    checkpoint.quantization["format"] = "mixed-precision"
    assert_exported_exactly(checkpoint, tmp_path)


@pytest.mark.parametrize("actorder", ["weight", "static", False])
def test_an_actorder_that_changes_nothing_is_accepted(tmp_path, actorder):
    checkpoint = moe_checkpoint()
    checkpoint.quantization["config_groups"]["group_0"]["weights"]["actorder"] = actorder
    assert_exported_exactly(checkpoint, tmp_path)


@pytest.mark.parametrize("place", ["text_config", "compression_config"])
def test_no_old_config_is_left_behind(tmp_path, place):
    checkpoint = moe_checkpoint()
    section = checkpoint.config.pop("quantization_config")
    checkpoint.config[place] = {"quantization_config": section} if "text" in place else section
    _, config = assert_exported_exactly(checkpoint, tmp_path)
    assert "compressed-tensors" not in json.dumps(config)
    assert config["hidden_size"] == HIDDEN


@pytest.mark.parametrize("separator", [".", "_"])
def test_stacked_experts_are_taken_apart(tmp_path, separator):
    checkpoint = moe_checkpoint()
    checkpoint.stack(LAYER_0, separator)
    assert_exported_exactly(checkpoint, tmp_path)


def test_interleaved_stacked_experts_are_refused(tmp_path):
    checkpoint = moe_checkpoint()
    checkpoint.stack(LAYER_0)
    checkpoint.config["model_type"] = "gpt_oss"
    assert f"{LAYER_0}.gate_up_proj.weight_packed" in refusal(checkpoint, tmp_path)


def test_a_quantized_head_is_declared(tmp_path):
    checkpoint = moe_checkpoint()
    checkpoint.quantize("lm_head", 48, HIDDEN)
    checkpoint.quantization["ignore"].remove("lm_head")
    assert assert_exported_exactly(checkpoint, tmp_path)[1]["quantization_config"]["lm_head"]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1e5, torch.bfloat16),
        (0.1, torch.float32),
        (float("inf"), torch.float16),
        (float("nan"), torch.bfloat16),
    ],
)
def test_a_scale_that_float16_cannot_hold_is_refused(tmp_path, value, dtype):
    checkpoint, name = moe_checkpoint(), f"{EXPERT}.weight_scale"
    checkpoint.tensors[name] = checkpoint.tensors[name].to(dtype)
    checkpoint.tensors[name][5, 1] = value
    message = refusal(checkpoint, tmp_path)
    assert f"{name} holds" in message
    assert "row 5" in message
    assert "--round-tiny-scales" not in message


def test_negligible_scales_are_rounded_and_counted(tmp_path):
    checkpoint, name = moe_checkpoint(), f"{EXPERT}.weight_scale"
    scale = checkpoint.tensors[name]
    before = scale[5].double()
    scale[5] = torch.tensor([1e-7, 1e-30])
    checkpoint.weights[EXPERT][5] *= (scale[5].double() / before).repeat_interleave(32)
    source = checkpoint.save(tmp_path / "model")
    result = run("export-awq", source, tmp_path / "awq")
    assert "2 tiny scales were rounded" in result.stdout
    written = weights_read_back(tmp_path / "awq")
    torch.testing.assert_close(written, checkpoint.weights, rtol=0, atol=4.5e-7)

    checkpoint.tensors[name] = scale.float().index_fill(0, torch.tensor(6), 0.1)
    (other := tmp_path / "other").mkdir()
    assert "row 6" in refusal(checkpoint, other, "--round-tiny-scales")


def test_a_matrix_of_tiny_scales_is_rounded_only_on_request(tmp_path):
    checkpoint, name = moe_checkpoint(), f"{EXPERT}.weight_scale"
    checkpoint.tensors[name] *= 2.0**-14
    checkpoint.weights[EXPERT] *= 2.0**-14
    message = refusal(checkpoint, tmp_path)
    assert f"{name} holds" in message
    assert "--round-tiny-scales" in message
    assert (
        run("export-awq", tmp_path / "model", tmp_path / "awq", "--round-tiny-scales").exit_code
        == 0
    )
    written = weights_read_back(tmp_path / "awq")
    torch.testing.assert_close(written, checkpoint.weights, rtol=0, atol=4.5e-7)


@pytest.mark.parametrize(
    "removed", [f"{LAYER_0}.2.", f"{LAYER_0}.", "model.norm.", f"{ATTENTION}."]
)
def test_what_check_finds_incomplete_is_refused(tmp_path, removed):
    checkpoint = moe_checkpoint()
    checkpoint.remove(removed)
    message = refusal(checkpoint, tmp_path)
    assert check(tmp_path / "model")[1]["problems"][0] in message


def test_a_tiny_scale_on_a_group_of_zeros_is_exact(tmp_path):
    checkpoint = moe_checkpoint(symmetric=True)
    checkpoint.tensors[f"{EXPERT}.weight_packed"][5, :4] = 0x88888888 - 2**32
    checkpoint.tensors[f"{EXPERT}.weight_scale"][5, 0] = 1e-30
    checkpoint.weights[EXPERT][5, :32] = 0
    assert_exported_exactly(checkpoint, tmp_path)


@pytest.mark.parametrize(
    ("shape", "scheme", "extra", "cause"),
    [
        ((HIDDEN, HIDDEN), {"bits": 8}, {}, "8 bits"),
        ((HIDDEN, HIDDEN), {"bits": 3}, {}, "3 bits"),
        ((12, HIDDEN), {}, {}, "multiple of 8"),
        ((HIDDEN, 36), {}, {}, "36 inputs"),
        ((HIDDEN, HIDDEN), {}, {"actorder": "dynamic"}, "actorder"),
        ((HIDDEN, HIDDEN), {}, {"type": "float"}, "floats"),
    ],
)
def test_a_weight_that_autoawq_cannot_hold_is_refused(tmp_path, shape, scheme, extra, cause):
    checkpoint, name = moe_checkpoint(), "visual.merger"
    checkpoint.quantize(name, *shape, **scheme)
    checkpoint.quantization["config_groups"]["other"] = group(name, **scheme, **extra)
    if "actorder" in extra:
        checkpoint.tensors[f"{name}.weight_g_idx"] = torch.arange(HIDDEN) % (HIDDEN // 32)
    message = refusal(checkpoint, tmp_path)
    assert f"{name}.weight_packed" in message
    assert cause in message


@pytest.mark.parametrize(
    ("form", "suffix", "tensor"),
    [
        ({}, "weight_zero_point", None),
        ({}, "weight_packed", None),
        ({}, "weight_shape", torch.tensor([7])),
        ({}, "weight_g_idx", torch.arange(INTERMEDIATE) % 2),
        ({"symmetric": True}, "weight_zero_point", torch.ones(HIDDEN, 2, dtype=torch.int8)),
        ({"int8": True}, "weight_zero_point", torch.full((HIDDEN, 2), 9, dtype=torch.int8)),
    ],
)
def test_a_tensor_that_contradicts_the_config_is_refused(tmp_path, form, suffix, tensor):
    checkpoint, name = moe_checkpoint(**form), f"{EXPERT}.{suffix}"
    checkpoint.remove(name)
    if tensor is not None:
        checkpoint.tensors[name] = tensor
    assert name in refusal(checkpoint, tmp_path)


def rotation(location):
    applied = [{"targets": ["Linear"], "location": location}]
    return {"config_groups": {"R1": {"type": "hadamard", "apply": applied}}}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("kv_cache_scheme", {"num_bits": 8, "type": "float"}),
        ("transform_config", rotation("input")),
        ("transform_config", rotation("k_cache")),
        ("sparsity_config", {"format": "sparse-24-bitmask"}),
    ],
)
def test_a_setting_that_would_be_lost_is_refused(tmp_path, key, value):
    checkpoint = moe_checkpoint()
    checkpoint.quantization[key] = value
    assert key in refusal(checkpoint, tmp_path)


def test_rotations_that_are_already_in_the_weights_are_mentioned(tmp_path):
    checkpoint = moe_checkpoint()
    checkpoint.quantization["transform_config"] = rotation("weight_input")
    assert "transform_config is left out" in assert_exported_exactly(checkpoint, tmp_path)[0]


def test_a_partly_quantized_layer_is_refused(tmp_path):
    checkpoint = moe_checkpoint()
    checkpoint.plain(EXPERT, HIDDEN, INTERMEDIATE)
    assert EXPERT in refusal(checkpoint, tmp_path)


def test_verification_catches_a_wrong_packing(tmp_path, monkeypatch):
    monkeypatch.setattr(awq_format, "_pack", lambda codes, _: pack_codes(codes.T, 4))
    assert "differs from the source" in refusal(moe_checkpoint(), tmp_path)
