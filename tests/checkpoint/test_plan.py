"""The memory that `check` plans, and the command that it prints for that."""

import random
import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.checkpoint.builder import check, moe_checkpoint, run
from tests.checkpoint.published import save_published
from vllm_asym_moe.checkpoint.description import read_checkpoint
from vllm_asym_moe.checkpoint.locations import locate
from vllm_asym_moe.plugin.offload_plan import offload_to_fit
from vllm_asym_moe.tools import machine
from vllm_asym_moe.tools.check import memory
from vllm_asym_moe.tools.check import run as checking
from vllm_asym_moe.tools.check.placement import Model
from vllm_asym_moe.tools.check.planner import Planner
from vllm_asym_moe.tools.machine import GIB, Card, Machine

# The sizes that the cards report.
R9700 = Card("Radeon AI PRO R9700", "gfx1201", 32624 * 2**20, used_bytes=GIB // 4)
RX_9070 = Card("Radeon RX 9070 XT", "gfx1201", 16304 * 2**20, used_bytes=GIB // 4)
RX_7900 = Card("Radeon RX 7900 XTX", "gfx1100", 24560 * 2**20, used_bytes=GIB // 4)
IGPU = Card("Radeon Graphics", "gfx1036", 64 * GIB, is_integrated=True)
STRIX_HALO = Card("Radeon 8060S", "gfx1151", 120 * GIB, is_integrated=True)
QWEN3_TOKEN_BYTES = 48 * 2 * 4 * 128 * 2  # layers, keys and values, heads, their size, bfloat16
TABLE = {"model.layers.1.ple.ple_embedding.ngram_embedding.shard_0.weight": (320_000_000, 160)}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folders = {}

    def published(name, **changes):
        if (key := (name, str(changes))) not in folders:
            folders[key] = save_published(tmp_path_factory.mktemp("model"), name, **changes)
        return folders[key]

    return published


@pytest.fixture(autouse=True)
def on(monkeypatch):
    """Pretends a machine, at first without a card."""

    def on(*cards, host=128, vllm="0.36.0"):
        monkeypatch.setattr(
            checking, "this_machine", lambda: Machine(vllm, "3.8.0", True, [*cards])
        )
        monkeypatch.setattr(checking, "with_memory_in_use", lambda machine: machine)
        monkeypatch.setattr(checking, "add_vllm_alone", lambda *_: None)
        monkeypatch.setattr(memory, "available_bytes", lambda: host * GIB)

    on()
    return on


def options_of(command):
    """What a command has besides the model and the plugin's flag, with its variables."""
    words = shlex.split(command)
    start = words.index("vllm")
    assert words[start + 3 : start + 5] == ["--quantization", "asym_moe"]
    rest = words[start + 5 :]
    return dict(word.split("=") for word in words[:start]) | dict(
        zip(*[iter(rest)] * 2, strict=True)
    )


def planned(folder, *options):
    status, report = check(folder, *options)
    assert (status, report["problems"]) == (0, [])
    return SimpleNamespace(**report["plan"]), options_of(report["serve_command"]), report


def refused(folder, *options):
    status, report = check(folder, *options)
    assert (status, report["ok"], report["plan"], report["serve_command"]) == (1, False, None, None)
    return "\n".join(report["problems"])


def test_75_gib_on_a_32_gb_card_takes_an_offload_and_a_host_that_holds_it(published, on):
    on(R9700, host=30)
    problems = refused(folder := published("Qwen3.5-122B"))
    assert "74.2 GiB there for weights" in problems
    assert "of host memory, and 30.0 GiB is available" in problems
    assert "on 4 GPUs of 32 GiB or on one GPU of 96 GiB" in problems

    enough = problems.split("It would fit with ")[1].split()[0]
    plan, options, _ = planned(folder, "--ram", enough)
    assert 74.2 - 32 < float(options["--cpu-offload-gb"]) < int(enough)
    # vLLM captures graphs only for as many requests as the cache has recurrent states.
    assert int(options["--max-num-seqs"]) * 12 * 4 * 2**20 <= plan.kv_cache_bytes
    for vram in ("32,32,32,32", "96"):
        assert "--cpu-offload-gb" not in planned(folder, "--vram", vram)[1]


@pytest.mark.parametrize(
    ("name", "vram"),
    [
        *(("Qwen3-30B", gib) for gib in (8, 12, 16)),
        *(("Qwen3.5-122B", gib) for gib in (24, 32, 72)),
    ],
)
def test_the_value_that_a_server_names_is_enough_for_a_short_context(published, name, vram):
    plan, *_ = planned(published(name), "--vram", vram, "--max-model-len", 2048)
    named = offload_to_fit(plan.weight_bytes + plan.offloaded_bytes, plan.usable_bytes)
    assert plan.cpu_offload_gb <= named < plan.cpu_offload_gb + 4


def test_qwen3_coder_on_an_r9700_gets_the_context_that_fits(published, on):
    on(R9700)
    plan, options, _ = planned(published("Qwen3-Coder-30B"))
    assert options == {"--max-model-len": str(plan.max_model_len)}
    assert plan.default_max_model_len == 262144
    room = 0.92 * R9700.memory_bytes - 18.6 * GIB
    assert room - 3 * GIB < plan.max_model_len * QWEN3_TOKEN_BYTES < room - 2 * GIB
    assert plan.kv_cache_tokens == pytest.approx(plan.kv_cache_bytes / QWEN3_TOKEN_BYTES, rel=0.01)


def test_qwen3_30b_on_16_gb_offloads_into_a_cache(published, on):
    on(RX_9070, host=30)
    plan, options, report = planned(folder := published("Qwen3-30B"))
    assert options == {"--max-model-len": "16384", "--cpu-offload-gb": "9"}
    assert plan.host_expert_bytes == report["memory_per_rank"]["our_experts_bytes"]
    assert options_of(report["int8_command"])["--cpu-offload-gb"] == "7.9"
    assert report["warnings"] == []
    assert plan.usable_bytes == RX_9070.free_bytes - 2 * GIB
    assert "for the full cache; 30.00 GiB is available" in run("check", folder).stdout


def test_the_manual_quotes_what_check_prints(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/large-models.md").read_text()
    command, *quoted = page.split("```console\n")[1].split("\n```")[0].splitlines()
    _, _, *arguments = command.split()
    save_published(tmp_path / arguments[1], "Qwen3-30B")
    monkeypatch.chdir(tmp_path)
    assert set(quoted) - set(run(*arguments).stdout.splitlines()) == {"..."}


def test_a_smaller_host_gets_a_smaller_cache_and_then_none(published):
    folder = published("Qwen3-30B")
    full = planned(folder, "--vram", 16)[0]
    assert full.host["available_bytes"] is None
    enough = full.host["full_cache_bytes"] / GIB
    plans = [planned(folder, "--vram", 16, "--ram", gib) for gib in (enough, enough - 0.1, 13)]
    pools = [plan.expert_cache_bytes for plan, *_ in plans]
    assert full.expert_cache_bytes == pools[0] > pools[1] > pools[2] == 0
    assert "no room in host memory for a cache" in plans[2][2]["warnings"][0]


@pytest.mark.parametrize(
    ("name", "cards", "arguments", "expected"),
    [
        ("Qwen3-30B", [R9700, R9700], [], {}),
        ("Qwen3-30B", [R9700, R9700], ["-tp", 2], {"--tensor-parallel-size": "2"}),
        ("Qwen3-Coder-30B", [R9700] * 4, [], {"--tensor-parallel-size": "2"}),
        ("Qwen3-Coder-30B", [R9700] * 4, ["--max-model-len", 9000], {"--max-model-len": "9000"}),
        ("Qwen3-30B", [IGPU, R9700], [], {"HIP_VISIBLE_DEVICES": "1"}),
        ("Qwen3-30B", [R9700, IGPU], [], {}),
        ("Qwen3-30B", [RX_9070, R9700], [], {"HIP_VISIBLE_DEVICES": "1"}),
        (
            "Qwen3-30B",
            [replace(R9700, used_bytes=20 * GIB), R9700],
            [],
            {"HIP_VISIBLE_DEVICES": "1"},
        ),
        (
            "Qwen3-30B",
            [replace(R9700, used_bytes=3 * GIB)],
            [],
            {"--gpu-memory-utilization": "0.89"},
        ),
        (
            "Qwen3-30B",
            [RX_9070, RX_7900, RX_9070],
            ["--max-model-len", 24576],
            {
                "HIP_VISIBLE_DEVICES": "0,2",
                "--tensor-parallel-size": "2",
                "--max-model-len": "24576",
            },
        ),
    ],
)
def test_the_command_has_only_what_the_plan_needs(published, on, name, cards, arguments, expected):
    on(*cards)
    _, options, report = planned(published(name), *arguments)
    assert options == expected
    assert report["tp"] == int(expected.get("--tensor-parallel-size", 1))


def test_ranks_come_before_offloading_unless_the_user_has_chosen(published, on):
    on(RX_9070, RX_9070)
    _, options, report = planned(folder := published("Qwen3-30B"))
    assert options.keys() == {"--tensor-parallel-size", "--max-model-len"}
    assert report["memory_per_rank"] == planned(folder, "-tp", 2)[2]["memory_per_rank"]
    assert planned(folder, "-tp", 1)[1].keys() == {"--max-model-len", "--cpu-offload-gb"}


def test_three_or_unequal_cards_form_a_pipeline(published):
    options = planned(published("Qwen3-30B"), "--vram", "13,13,13")[1]
    assert options.keys() == {"--pipeline-parallel-size", "--max-model-len"}
    options = planned(published("Qwen3.5-122B"), "--vram", "32,64")[1]
    small, large = map(int, options["VLLM_PP_LAYER_PARTITION"].split(","))
    assert (small + large, options["--pipeline-parallel-size"]) == (48, "2")
    assert large > 2 * small
    assert "--cpu-offload-gb" not in options


def test_cards_are_named_as_the_users_own_variable_names_them(published, on, monkeypatch):
    on(RX_9070, R9700)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert planned(published("Qwen3-30B"))[1] == {"CUDA_VISIBLE_DEVICES": "5"}


def test_the_older_vllm_keeps_no_margin(published, on):
    on(RX_9070, vllm="0.27.1")
    assert planned(published("Qwen3-30B"))[0].usable_bytes == int(0.92 * RX_9070.memory_bytes)


def test_a_card_that_is_in_use_is_named_as_the_cause(published, on):
    on(replace(R9700, used_bytes=29 * GIB))
    assert "29.0 GiB of a GPU is in use" in refused(published("Qwen3-30B"))
    assert planned(published("Qwen3-30B"), "--vram", 32)[1] == {}


def test_on_strix_halo_one_memory_serves_both(published, on):
    on(STRIX_HALO, host=110)
    plan, options, _ = planned(folder := published("Qwen3.5-122B"))
    assert "--cpu-offload-gb" not in options
    assert float(options["--gpu-memory-utilization"]) * 120 < 110 - 10
    assert 74.2 * GIB < plan.host["least_bytes"] < 110 * GIB
    assert "one memory serves both" in run("check", folder).stdout

    on(STRIX_HALO, host=60)
    assert "offloading gains nothing" in refused(folder)
    on(replace(STRIX_HALO, memory_bytes=96 * GIB, dedicated_bytes=96 * GIB), host=28)
    plan = planned(folder)[0]
    assert (plan.usable_bytes, plan.host["least_bytes"]) == (int(0.92 * 96 * GIB), 3 * GIB)


def test_the_n_gram_table_needs_host_memory(published, on):
    pytest.importorskip("transformers.models.qwen4_exp")
    plain, folder = published("Flash-Next"), published("Flash-Next", extra=TABLE)
    without, plan = (planned(each, "--vram", 32)[0] for each in (plain, folder))
    assert plan.cpu_offload_gb == without.cpu_offload_gb
    for key in ("least_bytes", "full_cache_bytes", "table_bytes"):
        assert plan.host[key] - without.host[key] == 320_000_000 * 160 * 2
    assert "95.37 GiB of that is the n-gram table" in run("check", folder, "--vram", 32).stdout
    assert "It would fit with 99 GiB of host" in refused(folder, "--vram", 192, "--ram", 64)
    for dedicated, host in ((0, 120), (96 * GIB, 28)):
        on(replace(STRIX_HALO, dedicated_bytes=dedicated), host=host)
        assert "The n-gram table takes 95.4 GiB" in refused(folder)


def test_an_encoder_needs_room_for_its_largest_image(tmp_path):
    checkpoint = moe_checkpoint()
    del checkpoint.config["architectures"]
    text_only = planned(checkpoint.save(tmp_path / "text"), "--vram", 16)[0]
    checkpoint.plain("visual.blocks.0.attn.k_proj", 256, 256)
    plan = planned(checkpoint.save(tmp_path / "images"), "--vram", 16)[0]
    assert plan.weight_bytes - text_only.weight_bytes == 2 * 256 * 256
    assert plan.overhead_bytes - text_only.overhead_bytes > 1.9 * GIB


@pytest.mark.parametrize("bits", [2, 3])
def test_widening_costs_what_the_files_are_smaller_by(published, bits):
    narrow, wide = published("Qwen3-30B", bits=bits), published("Qwen3-30B")
    _, options, report = planned(narrow, "--vram", 16)
    assert options == planned(wide, "--vram", 16)[1]
    smaller = sum(
        n * (f / "model.safetensors").stat().st_size for n, f in ((1, wide), (-1, narrow))
    )
    assert report["widened_bytes"] == pytest.approx(smaller * 32 / 33)  # less the zero points
    assert f"adds {report['widened_bytes'] / GIB:.2f} GiB" in run("check", narrow).stdout


def test_what_else_would_fit_is_named(published):
    folder = published("Qwen3-Coder-30B")
    problems = refused(folder, "--vram", 16, "--max-model-len", 200_000)
    assert "Even with all its layers offloaded" in problems
    assert "It would fit with --max-model-len 16384." in problems
    problems = refused(folder, "--vram", 23, "--ram", 2)
    options = options_of(problems.partition("With int8 dense layers it fits: ")[2])
    assert options.keys() == {"--max-model-len", "--additional-config"}
    assert "exceeds the model's 262144" in refused(folder, "--max-model-len", 262145)


def test_without_a_card_nothing_is_planned(published):
    status, report = check(published("Qwen3.5-122B"))
    assert (status, report["plan"], options_of(report["serve_command"])) == (0, None, {})
    assert "--vram" in report["warnings"][0]


@pytest.mark.parametrize("length", [None, "long", -1, [1], 10**30])
def test_a_context_that_the_config_does_not_settle_is_left_to_vllm(tmp_path, length):
    checkpoint = moe_checkpoint(layers=1)
    checkpoint.config |= {"max_position_embeddings": length, "auto_map": {}}
    assert planned(checkpoint.save(tmp_path / "m"), "--vram", 16)[1] == {"--max-model-len": "auto"}


@pytest.mark.parametrize("option", ["--vram", "--ram", "--max-model-len"])
@pytest.mark.parametrize("value", ["0", "-16", "nan", "inf", "1e30", "16GB", "", "16,"])
def test_a_bad_size_is_a_wrong_call(option, value):
    result = run("check", "./never-read", f"{option}={value}")
    assert result.exit_code == 2
    assert option in result.stderr


def test_cards_are_read_from_torch(tmp_path, monkeypatch):
    def properties(index):
        arch = ("gfx1201", "gfx1151:xnack-")[index]
        address = dict(pci_domain_id=0, pci_bus_id=0xC5, pci_device_id=0)
        return SimpleNamespace(name="card", gcnArchName=arch, total_memory=9 * GIB, **address)

    def free_and_total(index):
        if index:
            raise RuntimeError("HIP error: out of memory")
        return 7 * GIB, 9 * GIB

    (tmp_path / "0000:c5:00.0").mkdir()
    (tmp_path / "0000:c5:00.0/mem_info_vram_total").write_text("536870912\n")
    monkeypatch.setattr(machine, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", free_and_total)
    cards = machine.with_memory_in_use(machine.this_machine()).gpus
    found = [(card.free_bytes, card.is_integrated, card.dedicated_bytes) for card in cards]
    assert found == [(7 * GIB, False, 0), (0, True, GIB // 2)]


@pytest.mark.parametrize("name", ["Qwen3-Coder-30B", "Qwen3.5-122B", "Gemma-4", "GLM-4.7-Flash"])
def test_any_plan_fits_and_needs_all_that_it_asks_for(published, name):
    checkpoint, draw = read_checkpoint(locate(str(published(name)), None)), random.Random(name)
    model, kinds = Model(checkpoint, set(checkpoint.expert_layers), (0, 36)), set()
    stored = sum(entry.nbytes for entry in checkpoint.shards.tensors.values())
    for _ in range(60):
        sizes = draw.choices(draw.sample([6, 8, 12, 16, 24, 32, 48, 96], 2), k=draw.randint(1, 4))
        cards = [
            Card("", "", gib * GIB, int(draw.choice([0.3, 0.3, 1.5, 5]) * GIB), index=index)
            for index, gib in enumerate(sizes)
        ]
        host, context = draw.choice([4, 16, 32, 64, 256]) * GIB, draw.choice([None, None, 100_000])
        planner = Planner(model, cards, host, context=context)
        if (plan := planner.plan()) is None:
            kinds.add("none")
            assert next(memory.why_nothing_fits(planner)).startswith("No plan fits")
            assert replace(planner, cards=cards[:1]).plan() is None
            continue
        used = [cards[index] for index in plan.gpus]
        share = plan.gpu_memory_utilization or 0.92
        assert len(used) == plan.tensor_parallel_size * plan.pipeline_parallel_size
        assert all(share * card.memory_bytes <= card.free_bytes for card in used)  # vLLM's check
        assert plan.weight_bytes + plan.overhead_bytes + plan.kv_cache_bytes == plan.usable_bytes
        assert plan.usable_bytes <= max(card.free_bytes for card in used) - 2 * GIB
        assert stored - plan.offloaded_bytes < sum(card.free_bytes - 4 * GIB for card in used)
        assert plan.kv_cache_tokens >= plan.max_model_len >= 4096
        assert plan.max_model_len == context or not context
        assert plan.max_model_len <= plan.default_max_model_len
        assert replace(planner, int8=True).plan().offloaded_bytes <= plan.offloaded_bytes + GIB
        kinds.add("offloaded" if plan.cpu_offload_gb else "resident")
        if plan.cpu_offload_gb:
            assert plan.offloaded_bytes < plan.host.least_bytes <= host
            assert planner.resident_plan() is None
            more = GIB * plan.cpu_offload_gb - 0.1 * GIB
            assert all(each.worst_excess(plan.max_model_len) > 0 for each in planner.placements())
            assert any(
                more < each.worst_excess(plan.max_model_len) <= GIB * plan.cpu_offload_gb
                for each in planner.placements()
            )
    assert kinds == {"none", "offloaded", "resident"}
