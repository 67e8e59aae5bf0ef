"""What `check` says that vLLM does with floats by itself, against vLLM's own choice."""

import copy
import json
import re
import shutil
from pathlib import Path

import pytest

from tests.tools.models import table
from vllm_asym_moe.checkpoint.description import read_checkpoint
from vllm_asym_moe.checkpoint.locations import Folder
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.tools.check import run as checking
from vllm_asym_moe.tools.check.layers import add_layers
from vllm_asym_moe.tools.check.report import Report
from vllm_asym_moe.tools.check.vllm_alone import add_vllm_alone
from vllm_asym_moe.tools.check.vllm_kernels import sites_of
from vllm_asym_moe.tools.machine import Card, Machine

pytestmark = [pytest.mark.interpreter, pytest.mark.usefixtures("platform")]

ROOT = Path(__file__).parents[2]
RELEASE = ".".join(map(str, compat.release()))
ON_CUDA = pytest.mark.parametrize("platform", ["cuda"], indirect=True)
# Each fixture, and its row in the manual. A16 is the same with 16-bit activations.
ROWS = {
    "nvfp4": "NVFP4, 4-bit activations",
    "modelopt-nvfp4": "NVFP4, 4-bit activations",
    "nvfp4 A16": "NVFP4, 16-bit activations",
    "modelopt-nvfp4 A16": "NVFP4, 16-bit activations",
    "mxfp4": "MXFP4 in compressed-tensors",
    "mxfp4 A16": "MXFP4 in compressed-tensors",
    "quark-mxfp4": "MXFP4 in Quark, 4-bit activations",
    "quark-mxfp4 A16": "MXFP4 in Quark, 16-bit activations",
}
COLUMNS = {
    **dict.fromkeys(("gfx1100", "gfx1201", "gfx90a", "gfx942"), "RDNA3, RDNA4, gfx90a, gfx942"),
    "gfx950": "gfx950, with AITER",
    "sm_80": "NVIDIA before Blackwell",
    **dict.fromkeys(("sm_100", "sm_120"), "Blackwell"),
}


def fixture(name, tmp_path):
    stem, _, is_a16 = name.partition(" ")
    folder = shutil.copytree(ROOT / f"tests/fixtures/tiny-{stem}", tmp_path / name)
    config = json.loads((folder / "config.json").read_text())
    section = config["quantization_config"]
    if is_a16 and stem.startswith("quark"):
        section["global_quant_config"]["input_tensors"] = None
    elif is_a16:
        section["config_groups"]["group_0"]["input_activations"] = None
        section |= {"quant_algo": "W4A16_NVFP4"} if "quant_algo" in section else {}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def machine_with(arch, vllm=RELEASE, nbytes=2**35):
    return Machine(vllm, "3.8.0", arch.startswith("gfx"), [Card("a card", arch, nbytes)])


def report_on(checkpoint, machine):
    add_layers(checkpoint, report := Report("model", 1, machine, {}))
    return report


def on(arch):
    from tests.tools.cards import card

    return card(arch)


def cards(*names):
    marks = {name: [] if name in names else [pytest.mark.release] for name in COLUMNS}
    platforms = {name: "rocm" if name.startswith("gfx") else "cuda" for name in COLUMNS}
    each = (pytest.param(platforms[name], name, marks=marks[name]) for name in COLUMNS)
    return pytest.mark.parametrize(("platform", "arch"), list(each), indirect=["platform"])


@cards("gfx1201", "gfx950", "sm_80")
def test_the_manual_and_the_answer_without_a_card_are_vllms_choice(arch, tmp_path):
    manual = (
        (ROOT / "docs/command-line.md").read_text().partition("### What vLLM would do alone")[2]
    )
    rows = {row["Weights"]: row for row in table(re.search(r"(\|.*\n)+", manual)[0])}
    for name, row in ROWS.items():
        checkpoint = read_checkpoint(Folder(fixture(name, tmp_path)))
        with on(arch):
            add_vllm_alone(checkpoint, asked := report_on(checkpoint, machine_with(arch)), arch)
        assert asked.expert_groups[0].without_plugin, asked.warnings
        unasked = report_on(checkpoint, Machine(RELEASE, None, arch.startswith("gfx"), []))
        add_vllm_alone(checkpoint, unasked, arch)
        seen = name, asked.expert_groups[0].without_plugin, asked.dense_without_plugin
        assert unasked.vllm_alone == asked.vllm_alone, seen
        if compat.release() == compat.NEWEST_VLLM:
            assert rows[row][COLUMNS[arch]].lower().startswith(asked.vllm_alone.outcome), seen


@cards("gfx1201")
def test_the_config_that_we_make_up_gets_the_kernels_of_the_librarys_own(arch, tmp_path):
    from vllm_asym_moe.tools.vllm_layers import building, kernels

    def choice(site, quantization=None):
        try:
            return kernels.kernel_of(config, site, quantization=quantization)
        except (ValueError, RuntimeError, NotImplementedError) as refusal:
            return type(refusal)

    methods = {"modelopt-nvfp4": "modelopt_fp4", "modelopt-mixed": "modelopt_mixed"}
    with on(arch), building.worker(64) as config:
        for name in (*ROWS, "modelopt-mixed", "quark-mixed", "quark-int4", "quark-int4-sym"):
            checkpoint = read_checkpoint(Folder(fixture(name, tmp_path)))
            own = checkpoint.model_config["quantization_config"]
            kind = compat.own_quant_config(methods.get(name.split()[0], own["quant_method"]))
            parsed = kind.from_config(copy.deepcopy(own))
            as_saved = type("Saved", (), {"from_config": lambda _, parsed=parsed: parsed})
            for site in sites_of(checkpoint, report_on(checkpoint, machine_with(arch))):
                assert choice(site) == choice(site, as_saved), (name, site)


@pytest.fixture
def checked(run, tmp_path, monkeypatch):
    def checked(name, arch, *options, nbytes=2**35):
        monkeypatch.setattr(checking, "this_machine", lambda: machine_with(arch, nbytes=nbytes))
        if not (tmp_path / name).exists():
            fixture(name, tmp_path)
        with on(arch):
            return run(["check", name, *options]).stdout

    return checked


def test_an_emulation_gets_the_flag_and_gfx950_has_no_nvfp4(checked):
    text = checked("modelopt-nvfp4", "gfx950")
    assert "without the plugin: Nvfp4QuantizationEmulationTritonExperts\n" in text
    assert "nvfp4 without the plugin: EmulationNvFp4LinearKernel\n" in text
    assert text.endswith("\n  vllm serve modelopt-nvfp4 --quantization asym_moe\n")


def test_native_mxfp4_stays_with_vllm_and_turns_aiter_on(checked):
    from vllm._aiter_ops import rocm_aiter_ops

    report = json.loads(checked("quark-mxfp4", "gfx950", "--json"))
    assert report["serve_command"] == "VLLM_ROCM_USE_AITER=1 vllm serve quark-mxfp4"
    assert report["plugin_command"] == "vllm serve quark-mxfp4 --quantization asym_moe"
    assert report["bench_command"] is None
    with on("gfx950"):
        assert not rocm_aiter_ops.is_enabled()


@ON_CUDA
def test_marlin_needs_no_flag_unless_the_plan_is_for_other_cards(checked):
    text = checked("nvfp4 A16", "sm_80", "--max-model-len", "32")
    assert text.endswith("kernels with:\n  vllm serve 'nvfp4 A16' --max-model-len 32\n")
    assert "the flag is needed only for a cache of experts" in text
    text = checked("nvfp4 A16", "sm_80", "--vram", "32")
    assert "vLLM alone    cannot load these weights on ROCm\n" in text
    assert text.endswith("\n  vllm serve 'nvfp4 A16' --quantization asym_moe\n")


@ON_CUDA
def test_where_vllm_cannot_be_asked_the_table_decides(checked, monkeypatch):
    monkeypatch.setattr("vllm_asym_moe.tools.vllm_layers.kernels.build", lambda *_: None)
    report = json.loads(checked("nvfp4", "sm_80", "--json"))
    assert any("could not be asked" in warning for warning in report["warnings"])
    assert report["serve_command"] == "vllm serve nvfp4"


@ON_CUDA
def test_a_group_that_ranks_split_needs_the_flag(checked):
    report = json.loads(checked("mxfp4", "sm_80", "--json", "--tp", "4"))
    assert report["vllm_alone"]["outcome"] == "refusal"
    assert "--quantization asym_moe" in report["serve_command"]


@ON_CUDA
def test_a_model_that_does_not_fit_stays_with_vllm_and_is_offered_the_cache(checked, tmp_path):
    from tests.checkpoint.published import save_published

    save_published(tmp_path / "large", "Qwen3-30B", format="nvfp4")
    text = checked("large", "sm_80", nbytes=16 * 2**30)
    assert "without the plugin: MarlinExperts\n" in text
    assert "has no cache of experts" in text
    offload = r"--max-model-len \d+ --cpu-offload-gb \S+\n"
    assert re.search(rf"plugin:\n  vllm serve large --quantization asym_moe {offload}", text)
    assert re.search(rf"kernels with:\n  vllm serve large {offload}$", text)


def test_quarks_int4_is_an_integer_like_the_others(checked):
    report = json.loads(checked("quark-int4", "gfx1201", "--json"))
    generic = "TritonWNA16Experts" if compat.release() > (0, 27) else None
    assert report["expert_groups"][0]["without_plugin"]["name"] == generic
    assert report["serve_command"] == "vllm serve quark-int4 --quantization asym_moe"
