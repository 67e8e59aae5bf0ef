"""`bench`, `tune` and `check` on AWQ, GPTQ and AutoRound, beside vLLM's own layers for them."""

import json
from types import SimpleNamespace

import pytest
import torch
from vllm.platforms import current_platform

from tests.plugin.checkpoints import PREFIX, Experts
from tests.plugin.models import save, under
from tests.plugin.platforms import rocm_card
from tests.plugin.writers import WRITERS, fit
from tests.tools.models import CONFIG
from vllm_asym_moe.core.accuracy import TOLERANCE
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.tools.check import run as checking
from vllm_asym_moe.tools.machine import Card, Machine

pytestmark = [pytest.mark.interpreter, pytest.mark.usefixtures("platform")]

BENCH = "bench model --tokens 2 --routing uniform --backends stock --json"
FP16 = TOLERANCE[torch.float16]


def config_in(name, **scheme):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128}
    return CONFIG | sizes | {"quantization_config": WRITERS[name].section(**scheme)}


@pytest.mark.parametrize(
    ("name", "symmetric"),
    [("AWQ", False), ("GPTQModel", True), ("AutoRound as GPTQ", True), ("AutoRound as AWQ", False)],
)
def test_the_baseline_is_vllms_own_layer_for_the_format(run, name, symmetric, monkeypatch):
    where = "vllm.model_executor.layers.quantization.moe_wna16.get_tp_group"
    monkeypatch.setattr(where, lambda: SimpleNamespace(device="cpu"))
    report = json.loads(run(BENCH, config_in(name, symmetric=symmetric)).stdout)
    if name.startswith("AutoRound") and "inc" not in current_platform.supported_quantization:
        assert "not supported in rocm" in report["refused"]["stock"]
        return
    assert report["kernels"] == {"stock": "TritonWNA16Experts"}
    assert len(report["dense"]) == 2
    for layer in (report, *report["dense"]):
        (row,) = layer["rows"]
        assert 0 < row["error"] < FP16
        assert 0 < row["errors"].get("stock", 0) < FP16, (layer["notes"], layer["refused"])


@pytest.mark.parametrize("name", ["GPTQModel", "compressed-tensors"])
def test_reordered_layers_are_timed_where_vllm_refuses_them(run, name):
    report = json.loads(run(BENCH, config_in(name, reordered=True)).stdout)
    assert report["scheme"] == "int4 g32 asymmetric reordered"
    assert report["refused"]["stock"]
    assert all(0 < each["rows"][0]["error"] < FP16 for each in (report, *report["dense"]))


@pytest.mark.release
def test_a_split_group_is_timed_as_ours_where_a_hip_kernel_takes_whole_ones(run):
    config = config_in("compressed-tensors", size=128, symmetric=True)
    with rocm_card("gfx1100"):
        qkv, o = json.loads(run(f"{BENCH} --tp 2", config).stdout)["dense"]
    assert (qkv["left_to"], o["left_to"]) == ("RDNA3W4A16LinearKernel", None)
    assert 0 < o["rows"][0]["error"] < FP16


@pytest.mark.parametrize("name", ["AWQ", "GPTQModel", "AutoRound"])
def test_tune(run, cache_folder, name):
    config = config_in(name, reordered=WRITERS[name].reorders)
    assert run("tune model --max-tokens 1 --candidates 1 --no-dense", config).exit_code == 0
    (saved,) = cache_folder.glob("*/*")
    assert saved.stem == "E2of2-top1_256x128-int4-g32_128x128-int4-g32_float16"


@pytest.fixture
def checked(run, tmp_path, monkeypatch):
    def checked(name, arch, options="", **scheme):
        machine = Machine("0.36.0", "3.8.0", True, [Card("a card", arch, 2**35)])
        monkeypatch.setattr(checking, "this_machine", lambda: machine)
        writer, experts = WRITERS[name], Experts(**scheme)
        fit(writer, *experts.weights.values())
        (folder := tmp_path / "my model").mkdir(exist_ok=True)
        tensors = under(PREFIX, experts.tensors(writer=writer))
        save(folder, tensors, quantization_config=writer.section(**scheme), dtype="float16")
        with rocm_card(arch):
            return run(["check", "my model", *options.split()]).stdout

    return checked


def test_check_names_vllms_generic_kernel_and_recommends_the_flag(checked):
    text = checked("AWQ", "gfx1201")
    assert "Format        AWQ: int4 g32 asymmetric" in text
    assert "without the plugin: TritonWNA16Experts\n" in text
    assert text.endswith("vllm serve 'my model' --quantization asym_moe\n")


def test_check_passes_on_vllms_refusal(checked):
    (group,) = json.loads(checked("GPTQModel", "gfx942", "--json", bits=3))["expert_groups"]
    assert group["without_plugin"]["name"] is None
    assert "bits=3" in group["without_plugin"]["refusal"]


@pytest.mark.skipif(compat.release() == (0, 27), reason="this vLLM cannot build its own HIP method")
def test_check_recommends_bench_beside_a_hip_kernel(checked, monkeypatch):
    monkeypatch.setattr(torch.ops._rocm_C, "moe_gptq_gemm_rdna3", None, raising=False)
    text = checked("compressed-tensors", "gfx1100", symmetric=True)
    assert ", one of vLLM's HIP kernels\n" in text, text
    assert text.endswith("vllm-asym-moe bench 'my model'\n")
    offered = [line for line in text.splitlines() if "--quantization" in line]
    assert all("int8" in line for line in offered)  # which no kernel of vLLM's can give
