"""Folders that hold more than a model's safetensors, or something else."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoint.builder import ATTENTION, check, moe_checkpoint, run
from vllm_asym_moe.checkpoint.files import read_config, read_shards
from vllm_asym_moe.checkpoint.locations import Folder

FACTORS = {f"base_model.model.{ATTENTION}.lora_{side}.weight": torch.ones(4, 4) for side in "AB"}
SAVED_WHOLE = {"base_model.model.lm_head.weight": torch.ones(4, 4)}  # PEFT's modules_to_save


@pytest.fixture
def folder(tmp_path):
    return moe_checkpoint(layers=1).save(tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "tensors"),
    [("adapter_model.safetensors", FACTORS | SAVED_WHOLE), ("style.safetensors", FACTORS)],
)
def test_an_adapter_beside_the_model_is_no_part_of_it(folder, name, tensors):
    alone = check(folder)[1]
    save_file(tensors, folder / name)

    assert read_shards(Folder(folder)).adapter_tensors.keys() == tensors.keys()
    report = check(folder)[1]
    assert "--lora-modules" in report["warnings"].pop(0)
    assert report == alone
    assert run("export-awq", folder, awq := folder.with_name("awq")).exit_code == 0
    assert (awq / name).read_bytes() == (folder / name).read_bytes()


def test_an_adapter_that_would_replace_a_weight_is_refused(folder):
    save_file(FACTORS | {"lm_head.weight": torch.ones(4, 4)}, folder / "adapter_model.safetensors")
    assert "lm_head.weight is in both" in check(folder)[1]["problems"][0]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ("config.json pytorch_model.bin", "in pytorch_model.bin, and this command reads only"),
        ("config.json model.pt model.gguf", "in model.pt, and this command reads only"),
        ("config.json training_args.bin", "Download the weights"),
        ("config.json adapter_model.safetensors", "but a LoRA adapter's"),
        ("config.json model.bin adapter_model.safetensors", "adapter in place of model.bin"),
        ("adapter_config.json adapter_model.safetensors", "a LoRA adapter, not a model"),
        ("model-Q4_K_M.gguf", "GGUF format"),
        ("config.json Q4_K_M/model-00001-of-00002.gguf", "GGUF format"),
    ],
)
def test_a_folder_without_the_models_safetensors_is_told_what_it_holds(folder, files, cause):
    other = folder.with_name("other")
    for name in files.split():
        (path := other / name).parent.mkdir(exist_ok=True)
        path.write_bytes((folder / "config.json").read_bytes())
        if path.suffix == ".safetensors":
            save_file(FACTORS, path)
    for result in (run("check", other), run("export-awq", other, other.with_name("awq"))):
        assert result.exit_code == 1
        assert cause in result.output


def test_a_gguf_file_beside_the_safetensors_changes_nothing(folder):
    before = check(folder)
    (folder / "model.gguf").write_bytes(b"GGUF")
    assert check(folder) == before


@pytest.mark.parametrize(
    "line",
    ["check m.gguf", "check org/m-GGUF:Q4_K_M", "bench m.gguf", "export-awq m.gguf awq"],
)
def test_a_gguf_file_is_named_as_one(tmp_path, monkeypatch, line):
    (tmp_path / "m.gguf").write_bytes(b"GGUF")
    monkeypatch.chdir(tmp_path)
    result = run(*line.split())
    assert result.exit_code == 2
    assert "is in GGUF format" in result.stderr


def test_an_empty_quantization_config_is_named(tmp_path):
    checkpoint = moe_checkpoint(layers=1)
    del checkpoint.config["quantization_config"]
    (checkpoint.save(tmp_path / "model") / "quantize_config.json").touch()
    (problem,) = check(tmp_path / "model")[1]["problems"]
    assert problem.startswith("quantize_config.json is not valid JSON")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "method"), [("quantize_config.json", "gptq"), ("quant_config.json", "awq")]
)
def test_a_quantization_config_in_its_own_file_is_read_as_saved(tmp_path, name, method, encoding):
    (tmp_path / name).write_text(json.dumps({"bits": 4}), encoding=encoding)
    (tmp_path / "config.json").write_text("{}")
    section = read_config(Folder(tmp_path))["quantization_config"]
    assert section == {"quant_method": method, "bits": 4}
