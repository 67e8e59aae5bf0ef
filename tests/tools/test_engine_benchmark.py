"""benchmarks/engine.py, on the CPU host with a tiny model."""

import json
import subprocess
import sys

import pytest

from benchmarks import engine
from benchmarks.random_checkpoint import write_checkpoint
from tests.checkpoint.builder import check
from tests.engine.engine import ROOT
from tests.tools.models import table
from vllm_asym_moe.tools.bench.cases import FORMATS

TINY = {"vocab_size": 128, "hidden_size": 128, "moe_intermediate_size": 64, "head_dim": 32}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 8}


@pytest.mark.release
def test_an_engine_that_fails_leaves_the_others_figures(tmp_path):
    write_checkpoint(tmp_path, layers=1, **TINY)
    sizes = "--requests 1,2 --prompt-lengths 8 --new-tokens 8 --repeats 1 --side-by-side"
    command = [sys.executable, "-m", "vllm_cpu_host", sys.executable, "-m", "benchmarks.engine"]
    command += [tmp_path, *sizes.split(), "--json", tmp_path / "out/results.json"]
    command += ["--options", '{"enforce_eager": true}']
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    plugin, stock = json.loads((tmp_path / "out/results.json").read_text()).values()
    assert plugin["start_s"] > plugin["load_s"] > plugin["read_s"] + plugin["check_s"]
    assert "check_again_s" in plugin
    assert (list(plugin["tokens_per_s"]), list(plugin["first_token_ms"])) == (["1", "2"], ["8"])
    assert len(set(plugin["logprobs"])) > 20
    assert table(result.stdout)[0] == {"": "Experts", "plugin": "AsymMoEMethod"}
    # Without the plugin, the CPU host has no kernel for these weights.
    assert "Failed to find a kernel" in stock["error"]
    assert f"stock failed: {stock['error']}" in result.stdout


@pytest.mark.release
def test_the_cache_beside_vllms_offload(tmp_path):
    write_checkpoint(tmp_path, layers=3, **TINY)
    sizes = "--requests 1 --prompt-lengths 8 --new-tokens 8 --repeats 1 --engines plugin,uncached"
    command = [sys.executable, "-m", "vllm_cpu_host", sys.executable, "-m", "benchmarks.engine"]
    command += [tmp_path, *sizes.split(), "--logs", tmp_path]
    command += ["--options", '{"enforce_eager": true, "cpu_offload_gb": 0.0001}']
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    logs = [(tmp_path / f"{name}.log").read_text() for name in ("plugin", "uncached")]
    assert ["asym_moe caches" in log for log in logs] == [True, False]
    rows = {row.pop(""): row for row in table(result.stdout)}
    assert rows["Experts"]["uncached"] == "AsymMoEMethod"
    assert rows["Mean and largest gap to plugin, of 31"]["uncached"] == "0.000, 0.000"


@pytest.mark.parametrize("format", FORMATS)
def test_a_random_checkpoint_passes_the_check(tmp_path, format):
    write_checkpoint(tmp_path, 1, format, **TINY)
    status, report = check(tmp_path)
    assert (status, report["problems"]) == (0, [])
    assert report["formats"][0].startswith(format.rpartition("-")[2])
    assert report["method"].lower() == (format.rpartition("-")[0] or "compressed-tensors")


def test_the_table_shows_how_far_the_engines_agree():
    facts = {"start_s": 9.0, "experts": ["Kernel"], "dense": []}
    results = {
        "refused": {"error": "ValueError: no"},
        "plugin": facts | {"check_s": 1.5, "logprobs": [-1.0, -2.0]},
        "stock": facts | {"logprobs": [-1.5, -1.9]},
    }
    rows = {row.pop(""): row for row in table(engine.as_markdown(results, side_by_side=False))}
    assert rows["Mean and largest gap to plugin, of 2"]["stock"] == "0.300, 0.500"
    assert rows["of that, the plugin's check, s"] == {"plugin": "1.5", "stock": "-"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "MODEL is no folder"),
        ("gone", "gone is no folder"),
        (". --options [1]", "--options"),
        (". --requests 0", "--requests"),
        (". --new-tokens 1", "at least 2"),
        (". --engines plugin,uncached", "cpu_offload_gb"),
    ],
)
def test_a_wrong_call_names_its_cause(line, cause, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["engine.py", *line.split()])
    with pytest.raises(SystemExit):
        engine.main()
    assert cause in capsys.readouterr().err.splitlines()[-1]
