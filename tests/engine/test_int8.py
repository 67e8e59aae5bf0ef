"""`"dense": "int8"` in real engines, against transformers. test_draft.py has a draft."""

import copy
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.adapters import save_and_merge
from tests.engine.engine import FIXTURE, call, completion, converse, run_on_cpu_host
from tests.engine.options import INT8, KERNELS, PROMPTS, assert_right, on_int8_grid, rounded_layers
from tests.engine.reference import load_reference
from tests.engine.test_compile import assert_serves_compiled
from tests.engine.test_lora import assert_answers, batch
from tests.engine.test_offload import OFFLOADERS
from tests.engine.test_sleep import poisoned, post
from tests.engine.tiny_models import EXPERTS, quantize_in_place, save_model, scheme
from vllm_asym_moe.plugin import compat

pytest.importorskip("vllm_cpu_host")
release = pytest.mark.release

ASK = [completion(prompt) for prompt in PROMPTS]
TWO_RANKS = ["--tensor-parallel-size", "2"]


def edited(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


@pytest.fixture
def model(tmp_path):
    """Each of its two layers has four to round. Two ranks pad its vocabulary."""
    sizes = dict(moe_intermediate_size=64, shared_expert_intermediate_size=128, vocab_size=120)
    counts = dict(num_hidden_layers=2, num_experts=4, num_experts_per_tok=2)
    folder = edited(save_model(tmp_path / "model", "qwen2_moe", **sizes, **counts), on_int8_grid)
    return quantize_in_place(folder, scheme(EXPERTS, bits=4, group_size=32))


def upside_down(model, folder):
    shutil.copytree(model, folder)

    def flip(tensors):
        dense = filter(re.compile(r"(_proj|head)\.weight$").search, tensors)
        return tensors | {name: tensors[name].flip(0) for name in dense}

    return edited(folder, flip)


def test_a_reload_on_two_ranks(model, tmp_path):
    rounds = [[call("reload_weights", weights_path=str(model))], ASK]
    flags = [*INT8, *TWO_RANKS, "--enforce-eager", "--dtype", "float32"]
    (_, answers), log = converse(upside_down(model, tmp_path / "other"), flags, rounds)
    assert rounded_layers(log) == [9, 9]
    assert_right(model, answers)


@release
def test_two_pipeline_stages(model):
    flags = [*INT8, "--pipeline-parallel-size", "2", "--enforce-eager", "--dtype", "float32"]
    (answers,), log = converse(model, flags, [ASK])
    assert sorted(rounded_layers(log)) in ([4, 5], [5, 5])  # older releases build a head on each
    assert_right(model, answers)


@release
def test_sleep_through_the_kernels(model):
    flags = [*INT8, "--enforce-eager", "--enable-sleep-mode", "--dtype", "float16"]
    flags += ["--worker-cls", "tests.engine.workers.SleepWorker"]
    rounds = [post("/sleep?level=1"), post("/wake_up"), ASK]
    rounds += [post("/sleep?level=2"), post("/wake_up?tags=weights"), [call("poisoned")]]
    rounds += [[call("reload_weights")], post("/wake_up"), ASK]
    responses, log = converse(model, flags, rounds, KERNELS)
    assert rounded_layers(log) == [9]
    assert re.search("asym_moe is on: .*Triton", log)
    assert poisoned(responses[5]) == {True}
    assert_right(model, responses[2] + responses[-1], "float16")


@release
def test_adapters_on_rounded_layers_and_the_head_through_a_reload(tmp_path, capsys):
    sizes = dict(
        num_hidden_layers=1, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64
    )
    model = edited(
        save_model(tmp_path / "model", "qwen3_moe", **sizes, vocab_size=120), on_int8_grid
    )
    quantize_in_place(model, scheme(EXPERTS, bits=4, group_size=32))
    base = load_reference(model)
    adapted = {"layers": r"self_attn\.\w_proj|experts?\..*_proj", "head": "lm_head"}
    references = {"base": base} | {
        name: save_and_merge(tmp_path / name, copy.deepcopy(base), modules, 4, 8)
        for name, modules in adapted.items()
    }
    reloads = compat.release() > (0, 27)  # which loses the names of tensors under adapters
    rounds = [[call("reload_weights", weights_path=str(model))] * reloads, batch("base", *adapted)]
    for request in rounds[1]:  # with an adapter for the head, vLLM 0.36 cannot echo
        request["body"]["echo"] = False
    flags = [*INT8, *TWO_RANKS, "--lora-modules", *(f"{n}={tmp_path / n}" for n in adapted)]
    flags += ["--enable-lora-embedding-modules"] * (compat.release() >= (0, 36))
    start_on = upside_down(model, tmp_path / "other") if reloads else model
    assert_answers(start_on, references, rounds, *flags)
    assert rounded_layers(capsys.readouterr().out) == [3, 3]


@release
@pytest.mark.parametrize("offloader", OFFLOADERS)
def test_offloaded_layers(model, offloader):
    flags, environment = OFFLOADERS[offloader]
    flags = [*INT8, *flags, "--enforce-eager", "--dtype", "float32"]
    flags += ["--worker-cls", "tests.engine.workers.CardWorker"]
    ((resident,), answers), log = converse(model, flags, [[call("resident")], ASK], environment)
    assert rounded_layers(log) == [9]
    assert [name for name in resident["results"][0]["names"] if "_proj.weight" in name] == []
    assert_right(model, answers)


@release
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_a_graph_that_was_compiled_without_the_option_is_not_taken(model, tmp_path):
    assert_serves_compiled(model, tmp_path / "cache", "float32", dense_layers=0)
    for graph in tmp_path.rglob("computation_graph.py"):  # which is only there to be read
        graph.unlink()
    # The shared expert's run inside vLLM's operator for the MoE layer, and the head outside.
    log = assert_serves_compiled(model, tmp_path / "cache", "float32", 4, *INT8)
    assert "Compiling a graph" in log


@release
@pytest.mark.parametrize("method", ["draft_model", "eagle"])
def test_an_unquantized_draft(model, tmp_path, method):
    if method == "draft_model" and compat.release() < (0, 36):
        pytest.skip("vLLM's own kernels for it do not run in Triton's interpreter")
    sizes = dict(num_hidden_layers=1, intermediate_size=128, vocab_size=120)
    folder = save_model(tmp_path / "draft", "llama", **sizes)
    if method == "eagle":
        lacking = re.compile(r"embed_tokens|input_layernorm|model\.norm|lm_head")
        tensors = load_file(folder / "model.safetensors")
        own = {n.removeprefix("model."): t for n, t in tensors.items() if not lacking.search(n)}
        save_file(own | {"fc.weight": torch.randn(128, 256) / 16}, folder / "model.safetensors")
    draft = {"model": str(folder), "method": method}
    flags = [*INT8, "--enforce-eager", "--dtype", "float32", "--max-num-seqs", "4"]
    flags += ["--speculative-config", json.dumps(draft | {"num_speculative_tokens": 1})]
    environment = KERNELS | {"ASYM_MOE_CPU_HOST_RUNNER": "gpu"}
    (answers,), log = converse(model, flags, [ASK], environment)
    compares_heads = method == "eagle" and compat.release() < (0, 36)
    assert rounded_layers(log) == [9 - compares_heads]
    assert_right(model, answers)


@release
def test_without_the_flag_the_server_does_not_start():
    command = ["-m", "vllm.entrypoints.cli.main", "serve", FIXTURE, "--host", "127.0.0.1", *INT8]
    with pytest.raises(RuntimeError, match='"int8" needs --quantization asym_moe'):
        run_on_cpu_host(command, environment={"VLLM_NO_USAGE_STATS": "1"})
