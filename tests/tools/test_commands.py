"""`vllm-asym-moe bench` and `tune`, as a user calls them."""

import json
import subprocess
import sys
from functools import partial

import pytest
import torch
from typer.testing import CliRunner

from benchmarks.vllm_source import installed_folder, read_vllm
from vllm_asym_moe.cli import app
from vllm_asym_moe.tools.bench import workload
from vllm_asym_moe.tools.bench.run import bench
from vllm_asym_moe.tools.bench.vllm_layer import VllmLayer

WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 32}
CONFIG = {
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "hidden_size": 64,
    "moe_intermediate_size": 64,
    "dtype": "float16",
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": WEIGHTS}},
    },
}


@pytest.fixture
def run(tmp_path, monkeypatch, cache_folder):
    """Runs a command beside the folders `model` and `dense`. A traceback is raised."""
    for name, config in {"model": CONFIG, "dense": CONFIG | {"num_experts": None}}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    # In this process, other tests may have imported vLLM with Triton disabled.
    monkeypatch.setattr("vllm_asym_moe.tools.bench.run.bench", partial(bench, load_vllm=read_vllm))
    return lambda line: CliRunner().invoke(app, line.split(), catch_exceptions=False)


def table(markdown):
    lines = [line.split("|")[1:-1] for line in markdown.splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in line] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.interpreter
def test_bench_prints_both_times_their_ratio_and_the_share_of_bandwidth(run, monkeypatch):
    monkeypatch.setattr("vllm_asym_moe.tools.bench.run.copy_bandwidth", lambda device: 1e9)
    times = iter([10e-6, 20e-6, 30e-6, 30e-6])
    monkeypatch.setattr(workload, "seconds_per_call", lambda calls: next(times))
    result = run("bench model --tp 2 --max-tokens 1")
    assert result.exit_code == 0
    assert "E2of2-top1_64x64-int4-g32_64x32-int4-g32_float16" in result.stdout
    columns = ("routing", "ours µs", "stock µs", "stock/ours", "of copy")
    # An expert is 3072 bytes of codes, 384 of scales, 96 of zero points and 128 of exponents.
    assert [[row[name] for name in columns] for row in table(result.stdout)] == [
        ["uniform", "10.0", "30.0", "3.00", "37%"],
        ["skewed", "20.0", "30.0", "1.50", "18%"],
    ]


@pytest.mark.interpreter
@pytest.mark.usefixtures("run")
@pytest.mark.parametrize("given", [False, pytest.param(True, marks=pytest.mark.release)])
def test_bench_imports_vllm_and_keeps_its_log_out_of_the_report(given, tmp_path):
    line, version = "-m vllm_asym_moe.cli bench model --tp 2 --max-tokens 1 --json", "0."
    if given:
        line, version, copy = f"{line} --vllm-folder other", "99.0", tmp_path / "other"
        copy.mkdir()
        for path in installed_folder().iterdir():
            if path.name not in ("_version.py", "__pycache__"):
                (copy / path.name).symlink_to(path)
        (copy / "_version.py").write_text('__version__ = "99.0"; __version_tuple__ = (99, 0)')
    result = subprocess.run([sys.executable, *line.split()], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["notes"][0].startswith(f"Baselines from vLLM {version}")
    assert [set(row["microseconds"]) for row in report["rows"]] == [{"ours", "stock"}] * 2, report


@pytest.mark.interpreter
def test_a_wrong_result_gets_no_time(run, monkeypatch):
    monkeypatch.setattr(workload.Workload, "_ours", lambda self, batch, *rest: batch.x * torch.nan)
    monkeypatch.setattr(VllmLayer, "moe", lambda self, x, *rest: x)
    result = run("bench model --tp 2 --max-tokens 1 --json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["right"]) == (1, False)
    assert [(row["error"], row["microseconds"]) for row in report["rows"]] == [(None, {})] * 2
    assert any(note.startswith("stock stopped: its result is off") for note in report["notes"])


@pytest.mark.interpreter
def test_tune_shows_progress_and_saves_a_file(run, cache_folder):
    result = run("tune model --tp 2 --max-tokens 1 --candidates 1")
    (path,) = cache_folder.glob("interpreter/*")
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, f"Saved in {path}")
    assert result.stderr.splitlines()[-1] == "finding the crossovers: 100%"
    assert json.loads(path.read_text())["version"] == 1


@pytest.mark.parametrize("command", ["bench", "tune"])
@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("model", 2, "needs a GPU"),
        ("qwen3-30b", 2, "qwen3-30b-a3b"),
        ("./gone", 2, "gone"),
        ("model --tp 3", 2, "--tp 3 does not divide"),
        ("model --max-tokens 0", 2, "--max-tokens"),
        ("dense", 1, "mixture-of-experts"),
    ],
)
def test_a_wrong_call_names_its_cause(run, monkeypatch, command, arguments, status, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    result = run(f"{command} {arguments}")
    assert result.exit_code == status
    assert cause in result.stderr


@pytest.mark.parametrize("tokens", [1, 2, 64])
@pytest.mark.parametrize("skew", [0.0, 1.0])
def test_timed_calls_read_other_weights_until_the_cache_is_outgrown(tokens, skew, monkeypatch):
    cache_bytes, read = 2**19, []
    monkeypatch.setattr(workload, "measuring_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(workload, "interpreting", lambda: False)
    monkeypatch.setattr(workload, "UNCACHED_BYTES", 2 * cache_bytes)
    monkeypatch.setattr(workload, "seconds_per_call", lambda calls: [call() for call in calls])
    shape = workload.LayerShape(32, 3, 64, 32)
    load = workload.Workload(workload.shards(shape, 1)[0])

    def note_experts(batch, plan, experts, ids):
        read.extend(experts.down.codes[index].data_ptr() for index in ids.unique())

    load._ours = note_experts
    load.our_seconds(load.batch(tokens, skew), None)
    assert len(set(read)) == len(read)
    assert len(read) * load.experts.layout.nbytes() > cache_bytes
