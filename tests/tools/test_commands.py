"""`vllm-asym-moe bench` and `tune`, as a user calls them, beside baselines that we control."""

import json
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch

from testing.machine_code.vllm_source import installed_folder
from tests.tools.models import CONFIG, model_config, table
from vllm_asym_moe import fused_moe
from vllm_asym_moe.tools.bench import baselines, batch, workload
from vllm_asym_moe.tools.bench import run as benchmark
from vllm_asym_moe.tools.bench.baselines import Baseline, Offer, Supplier
from vllm_asym_moe.tools.layer_shape import LayerShape

ONE_ROW = "bench model --tp 2 --tokens 1 --routing uniform --no-dense"


@pytest.fixture
def supply(monkeypatch):
    """In vLLM's place, baselines that give the right answer times a factor, or raise."""

    def layer(load, factor, x, *routing):
        if isinstance(factor, Exception):
            raise factor
        return fused_moe(x, load.packed, *routing, backend="torch") * factor

    def supply(**factors):
        def offer(load):
            def baseline(name):
                copies = [partial(layer, load, factors[name])]
                return Baseline(name, f"{name.title()}Experts", partial(nullcontext, copies))

            return Offer(list(map(baseline, factors)))

        @contextmanager
        def supplier(*_):
            yield Supplier([], offer, tuple(factors))

        monkeypatch.setattr(baselines, "installed_vllm", supplier)

    return supply


@pytest.mark.interpreter
def test_bench_prints_both_times_their_ratio_and_the_share_of_bandwidth(run, supply, monkeypatch):
    supply(stock=1)
    monkeypatch.setattr(benchmark, "copy_bandwidth", lambda device: 1e9)
    times = iter([10e-6, 20e-6, 30e-6, 30e-6])
    monkeypatch.setattr(batch, "seconds_per_call", lambda calls: next(times))
    result = run("bench model --tp 2 --max-tokens 1 --no-dense")
    assert result.exit_code == 0
    assert "E2of2-top1_64x64-int4-g32_64x32-int4-g32_float16" in result.stdout
    assert "stock is StockExperts, vLLM's default" in result.stdout
    columns = ("routing", "asym_moe µs", "stock µs", "speedup vs stock", "% of copy bandwidth")
    # An expert is 3072 bytes of codes, 384 of scales, 96 of zero points and 128 of exponents.
    assert [[row[name] for name in columns] for row in table(result.stdout)] == [
        ["uniform", "10.0", "30.0", "3.00", "37%"],
        ["skewed", "20.0", "30.0", "1.50", "18%"],
    ]


@pytest.mark.interpreter
def test_each_baseline_is_judged_by_itself(run, supply):
    supply(stock=RuntimeError("no image"), wrong=1.1, rounding=1.02, right=1)
    result = run(ONE_ROW)
    (row,) = table(result.stdout)
    assert result.exit_code == 0
    assert "stock failed: no image" in result.stdout
    assert (row["wrong µs"], row["speedup vs wrong"]) == ("WRONG", "-")
    assert (row["rounding µs"][0], row["right µs"][0].isdigit()) == ("~", True)
    assert "from --moe-backend rounding; error up to 2.0e-02" in result.stdout


@pytest.mark.interpreter
def test_a_wrong_result_of_ours_gets_no_time(run, supply, monkeypatch):
    supply(stock=torch.nan)

    def broken(x, *inputs, backend, **options):
        return x * torch.nan if backend == "triton" else fused_moe(x, *inputs, backend=backend)

    monkeypatch.setattr(workload, "fused_moe", broken)
    result = run(f"{ONE_ROW} --json")
    (row,) = (report := json.loads(result.stdout))["rows"]
    assert (result.exit_code, report["right"]) == (1, False)
    assert (row["error"], row["errors"], row["microseconds"]) == (None, {"stock": None}, {})


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("option", "timed"),
    [("", ""), ("--backends stock", ""), ("--backends two", "two"), ("--backends all", "one two")],
)
def test_past_the_time_limit_only_the_chosen_back_ends_run(run, supply, monkeypatch, option, timed):
    supply(stock=1, one=1, two=1)
    monkeypatch.setattr(benchmark, "TIME_LIMIT", 0)
    report = json.loads(run(f"{ONE_ROW} --json {option}").stdout)
    assert list(report["rows"][0]["microseconds"]) == ["ours", "stock", *timed.split()]
    assert sum("skipped to save time" in note for note in report["notes"]) == (0 if option else 2)


def test_an_unknown_back_end_is_a_wrong_call(run, supply, monkeypatch):
    supply(marlin=1)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    result = run("bench model --backends merlin")
    assert result.exit_code == 2
    assert "marlin; not 'merlin'" in result.stderr


@pytest.mark.interpreter
@pytest.mark.parametrize("given", [False, pytest.param(True, marks=pytest.mark.release)])
def test_bench_imports_vllm_and_keeps_its_log_out_of_the_report(run, given, tmp_path):
    run("--help", model_config(["re:.*self_attn"]))
    line, version = "bench model --tp 2 --tokens 1 --routing uniform --json", "0."
    if given:
        line, version, copy = f"{line} --vllm-folder other", "99.0", tmp_path / "other"
        copy.mkdir()
        for path in installed_folder().iterdir():
            if path.name not in ("_version.py", "__pycache__"):
                (copy / path.name).symlink_to(path)
        (copy / "_version.py").write_text('__version__ = "99.0"; __version_tuple__ = (99, 0)')
    command = ["-m", "vllm_cpu_host", sys.executable, "-m", "vllm_asym_moe.cli", *line.split()]
    result = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["notes"][0].startswith(f"Baselines from vLLM {version}")
    assert report["versions"]["vLLM"].startswith(version)
    assert "The checkpoint does not quantize these projections: qkv, o." in report["notes"]
    assert "stock" in report["kernels"] | report["refused"]


@pytest.mark.interpreter
def test_tune_shows_progress_and_saves_a_file(run, cache_folder):
    result = run("tune model --tp 2 --max-tokens 1 --candidates 1 --no-dense")
    (path,) = cache_folder.glob("interpreter/*")
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, f"Saved in {path}")
    assert result.stderr.splitlines()[-1] == "choosing the batch sizes at which to switch: 100%"
    assert json.loads(path.read_text())["version"] == 3


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        *(
            (f"{command} {arguments}", status, cause)
            for command in ("bench", "tune")
            for arguments, status, cause in [
                ("model", 2, "needs a GPU"),
                ("qwen3-30b", 2, "qwen3-30b-a3b"),
                ("./gone", 2, "gone"),
                ("model --tp 3", 2, "size 3 does not divide"),
                ("model --enable-expert-parallel", 2, "-size from 2 to 2"),
                ("model --tp 4 --enable-expert-parallel", 2, "-size from 2 to 2"),
                ("model --max-tokens 0", 2, "--max-tokens"),
                ("model", 1, "mixture-of-experts"),
            ]
        ),
        ("bench model --tokens 1,0", 2, "--tokens takes numbers"),
        ("bench model --tokens many", 2, "--tokens takes numbers"),
        ("bench model --routing even", 2, "uniform, skewed; not 'even'"),
    ],
)
def test_a_wrong_call_names_its_cause(run, monkeypatch, line, status, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    result = run(line, CONFIG | {"num_experts": None} if status == 1 else CONFIG)
    assert result.exit_code == status
    assert cause in result.stderr


@pytest.mark.parametrize("tokens", [1, 2, 64])
@pytest.mark.parametrize(("skew", "ranks"), [(0.0, 1), (1.0, 1), (0.0, 3)])
def test_timed_calls_read_other_weights_until_the_cache_is_outgrown(
    tokens, skew, ranks, monkeypatch
):
    cache_bytes, read = 2**19, []
    monkeypatch.setattr(workload, "measuring_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(batch, "interpreting", lambda: False)
    monkeypatch.setattr(batch, "UNCACHED_BYTES", 2 * cache_bytes)
    monkeypatch.setattr(batch, "seconds_per_call", lambda calls: [call() for call in calls])
    shard = workload.shards(LayerShape(32, 3, 64, 32), ranks, ranks > 1)[0]
    load = workload.workload_of(shard)
    inputs = load.batch(tokens, skew)

    def note_experts(experts, x, weights, ids, **options):
        assert all(len(set(chosen)) == 3 and max(chosen) < 32 for chosen in ids.tolist())
        local = [index for index in ids.unique().tolist() if index < shard.local_experts]
        assert (
            len(local) == inputs.experts_read == -(-len(ids.unique()) * shard.local_experts // 32)
        )
        read.extend((id(experts), index) for index in local)

    load._ours = note_experts
    load.our_seconds(inputs, None)
    assert len(set(read)) == len(read)
    assert len(read) * load.packed.layout.nbytes() > cache_bytes


def test_a_token_outside_the_sample_must_still_be_written():
    x, sample = torch.ones(9, 4), batch.sample_of(9, 2, torch.device("cpu"))
    inputs = batch.Batch(x, [()], sample, x[sample])

    def writing(rows):
        return lambda x: torch.empty_like(x).index_fill_(0, torch.tensor(rows), 1)

    assert inputs.error(writing(range(9))) == 0
    assert inputs.error(writing([0, 8])) == torch.inf
