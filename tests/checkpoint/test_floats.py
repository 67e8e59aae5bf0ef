"""`check` and `export-awq` on FP4, ModelOpt and Quark checkpoints that their libraries wrote."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoint.builder import ATTENTION, check, moe_checkpoint, run
from tests.checkpoint.published import FIXTURES

EXPERT = "model.layers.0.mlp.experts.3.down_proj"


def changed(tmp_path, name, change):
    folder = shutil.copytree(FIXTURES / f"tiny-{name}", tmp_path / "model")
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("name", "formats", "dense", "outcome"),
    [
        ("nvfp4", ["nvfp4"], "nvfp4", "emulation"),
        ("modelopt-mixed", ["nvfp4", "fp8"], "fp8", "emulation"),
        ("quark-mxfp4", ["mxfp4"], "mxfp4", "emulation"),
        ("quark-int4-sym", ["int4 g32 symmetric"], "int4 g32 symmetric", None),
    ],
)
def test_the_report(name, formats, dense, outcome):
    status, report = check(folder := FIXTURES / f"tiny-{name}", "--vram", 16)
    assert (status, report["formats"]) == (0, formats)
    assert report["dense_layers"] == {"unquantized": 3, dense: 4}
    assert (report["vllm_alone"] or {}).get("outcome") == outcome
    assert report["quantizes_activations"] == bool(outcome)
    assert "--quantization asym_moe" in report["serve_command"]
    text = run("check", folder).stdout
    assert ("Activations   stay in 16 bits" in text) == bool(outcome)
    assert (f"kernel for {dense}: asym_moe\n" in text) == bool(outcome)
    assert ("vLLM's own where it has one" in text) != bool(outcome)


@pytest.mark.parametrize(
    ("name", "tensor", "value"),
    [
        ("nvfp4", f"{EXPERT}.weight_global_scale", 0.0),  # which divides
        ("nvfp4", f"{ATTENTION}.weight_global_scale", torch.inf),
        ("modelopt-nvfp4", f"{EXPERT}.weight_scale_2", torch.nan),
        ("modelopt-mixed", f"{ATTENTION}.weight_scale", torch.nan),
    ],
)
def test_a_tensor_scale_that_is_no_number_is_named(tmp_path, name, tensor, value):
    status, report = check(changed(tmp_path, name, lambda tensors: tensors[tensor].fill_(value)))
    (problem,) = report["problems"]
    assert (status, problem.startswith(f"{tensor} holds")) == (1, True)


def test_an_nvfp4_cache_gets_a_warning(tmp_path):
    folder = changed(tmp_path, "modelopt-nvfp4", lambda tensors: None)
    assert not any("--kv-cache-dtype" in each for each in check(folder)[1]["warnings"])
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["kv_cache_scheme"]["num_bits"] = 4
    (folder / "config.json").write_text(json.dumps(config))
    assert any("--kv-cache-dtype fp8" in each for each in check(folder)[1]["warnings"])


def test_a_missing_tensor_scale_is_named(tmp_path):
    name = f"{EXPERT}.weight_scale_2"
    report = check(changed(tmp_path, "modelopt-nvfp4", lambda tensors: tensors.pop(name)))[1]
    assert report["problems"] == [f"{name} is missing: a weight in nvfp4 needs it."]


def test_scales_may_be_stored_as_e8m0(tmp_path):
    def retype(tensors):
        for name in filter(lambda name: name.endswith("weight_scale"), tensors):
            tensors[name] = tensors[name].view(torch.float8_e8m0fnu)

    assert check(changed(tmp_path, "quark-mxfp4", retype))[1]["problems"] == []


@pytest.mark.parametrize(
    ("config", "method", "family"),
    [
        ({"model_type": "gpt_oss"}, "mxfp4", "gpt-oss"),
        ({"model_type": "deepseek_v4", "expert_dtype": "fp4"}, "fp8", "DeepSeek-V4"),
        ({"model_type": "deepseek_v4", "expert_dtype": "fp8"}, "fp8", None),
    ],
)
def test_a_familys_own_fp4_files_stay_with_vllm(tmp_path, monkeypatch, config, method, family):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "my model").mkdir()
    section = {"quantization_config": {"quant_method": method}}
    (folder / "config.json").write_text(json.dumps(config | section))
    status, report = check("my model")
    (problem,) = report["problems"]
    assert status == 1
    assert problem.startswith(f"{family}'s own FP4 files stay with vLLM") == bool(family)
    assert problem.endswith(": vllm serve 'my model'" if family else "from config.json.")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nvfp4", "weights are nvfp4, and AutoAWQ holds only integers"),
        ("mxfp4", "weights are mxfp4, and"),
        ("modelopt-mixed", "weights are nvfp4 and fp8, and"),
        ("quark-mxfp4", "weights are mxfp4, and"),
        ("quark-int4", "is in Quark format, and export-awq reads compressed-tensors"),
    ],
)
def test_export_awq_refuses_by_the_config_alone(tmp_path, name, cause):
    (folder := tmp_path / "model").mkdir()
    shutil.copy(FIXTURES / f"tiny-{name}/config.json", folder)
    result = run("export-awq", folder, tmp_path / "awq")
    assert (result.exit_code, cause in result.stderr) == (1, True)
    assert list(tmp_path.iterdir()) == [folder]


def test_export_awq_refuses_one_float_among_integers(tmp_path):
    checkpoint, fixture = moe_checkpoint(layers=1), FIXTURES / "tiny-mxfp4"
    (group,) = json.loads((fixture / "config.json").read_text())["quantization_config"][
        "config_groups"
    ].values()
    checkpoint.quantization["config_groups"]["floats"] = group | {"targets": [ATTENTION]}
    checkpoint.remove(f"{ATTENTION}.")
    tensors = load_file(fixture / "model.safetensors")
    checkpoint.tensors |= {k: v for k, v in tensors.items() if k.startswith(ATTENTION)}
    folder = checkpoint.save(tmp_path / "model")
    assert check(folder)[0] == 0
    result = run("export-awq", folder, tmp_path / "awq")
    assert f"{ATTENTION}.weight_packed is mxfp4, and AutoAWQ holds only" in result.stderr
    assert list(tmp_path.iterdir()) == [folder]
