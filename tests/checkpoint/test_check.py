"""What `check` says of a checkpoint's tensors and config."""

from pathlib import Path

import pytest
import torch

from tests.checkpoint.builder import (
    ATTENTION,
    EXPERT,
    EXPERTS,
    HIDDEN,
    INTERMEDIATE,
    check,
    group,
    moe_checkpoint,
    run,
)
from vllm_asym_moe import QuantizedWeight, pack_experts
from vllm_asym_moe.core.packing import pack_linear
from vllm_asym_moe.tools.check import run as checking
from vllm_asym_moe.tools.machine import Card, Machine

LAYER_0, LAYER_1 = "model.layers.0.mlp.experts", "model.layers.1.mlp.experts"


def only_problem(checkpoint, tmp_path, *options):
    status, report = check(checkpoint.save(tmp_path / "model"), *options)
    assert (status, report["ok"], report["serve_command"]) == (1, False, None)
    (problem,) = report["problems"]
    return problem


def passing_report(checkpoint, tmp_path, *options):
    status, report = check(checkpoint.save(tmp_path / "model", shards=3), *options)
    assert (status, report["problems"]) == (0, [])
    return report


def test_the_summary_tells_an_operator_what_was_found(tmp_path, monkeypatch):
    cards = [Card("Radeon AI PRO R9700", "gfx1201", 2**35)] * 2
    monkeypatch.setattr(checking, "this_machine", lambda: Machine("0.27.1", "3.7.1", True, cards))
    monkeypatch.setattr(checking, "add_vllm_alone", lambda *_: None)  # it would look for them
    checkpoint = moe_checkpoint(layers=4)
    checkpoint.experts(LAYER_1, checkpoint.plain)
    checkpoint.quantization["ignore"].append(r"re:model\.layers\.1\.mlp\.experts.*")
    folder = checkpoint.save(tmp_path / "my model [v2]")

    result = run("check", folder, "--tp", 2)

    assert result.exit_code == 0
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    for expected in (
        "Format compressed-tensors: int4 g32 asymmetric",
        "MoE layers model.layers.{0,2-3}.mlp.experts",
        "3 gated experts, hidden size 128, intermediate size 64, int4 g32 asymmetric",
        "kernel: asym_moe",
        "MoE layers model.layers.1.mlp.experts",
        "kernel: vLLM's own",
        "kernel: vLLM's own where it has one for this GPU, else asym_moe",
        "GPU 2 x Radeon AI PRO R9700 (gfx1201, 32 GiB)",
        "Not checked:",
        f"vllm serve '{folder}' --quantization asym_moe --tensor-parallel-size 2",
    ):
        assert expected in lines
    assert "Warnings:" not in lines


def test_a_checkpoint_written_by_llm_compressor_passes():
    status, report = check(Path(__file__).parents[1] / "fixtures" / "tiny-qwen3-moe")
    assert (status, report["problems"]) == (0, [])
    assert {each["served_by"] for each in report["expert_groups"]} == {"asym_moe"}


@pytest.mark.parametrize(
    "form", [{"bits": 8}, {"group_size": None}, {"symmetric": True}, {"int8": True}], ids=str
)
def test_other_forms_pass(tmp_path, form):
    passing_report(moe_checkpoint(**form), tmp_path)


def test_ragged_groups_and_odd_widths_pass_for_experts(tmp_path):
    checkpoint = moe_checkpoint(intermediate=96)
    checkpoint.experts(LAYER_1, checkpoint.quantize, 96, bits=3, group_size=64)
    odd = group(r"re:.*layers\.1\.mlp\.experts", bits=3, group_size=64)
    checkpoint.quantization["config_groups"]["odd"] = odd
    formats = [each["formats"] for each in passing_report(checkpoint, tmp_path)["expert_groups"]]
    assert formats == [["int4 g32 asymmetric"], ["int3 g64 asymmetric"]]


@pytest.mark.parametrize("separator", [".", "_"])
def test_stacked_experts_pass(tmp_path, separator):
    checkpoint = moe_checkpoint()
    checkpoint.stack(LAYER_0, separator)
    (alike,) = passing_report(checkpoint, tmp_path)["expert_groups"]
    assert alike["layers"] == [LAYER_0, LAYER_1]


def test_ungated_experts_pass(tmp_path):
    checkpoint = moe_checkpoint()
    checkpoint.config["mlp_hidden_act"] = "relu2"
    checkpoint.tensors = {k: v for k, v in checkpoint.tensors.items() if "gate_proj" not in k}
    assert not passing_report(checkpoint, tmp_path)["expert_groups"][0]["gated"]


def test_a_nested_config_and_a_vision_tower_pass(tmp_path):
    checkpoint = moe_checkpoint(stem="model.language_model")
    for layer in range(30):
        checkpoint.plain(f"model.vision_tower.layers.{layer}.self_attn.q_proj", 16, 16)
    checkpoint.quantization["ignore"].append("re:.*vision_tower")
    checkpoint.config = {"model_type": "new", "text_config": checkpoint.config}
    assert len(passing_report(checkpoint, tmp_path)["expert_groups"][0]["layers"]) == 2


def test_a_fault_in_a_draft_layer_is_only_a_warning(tmp_path):
    checkpoint = moe_checkpoint()
    checkpoint.experts("mtp.layers.0.mlp.experts", checkpoint.quantize)
    del checkpoint.tensors["mtp.layers.0.mlp.experts.1.up_proj.weight_scale"]
    warnings = passing_report(checkpoint, tmp_path)["warnings"]
    assert any("speculative" in warning and "mtp.layers.0" in warning for warning in warnings)


@pytest.mark.parametrize("tp", [1, 2])
def test_expert_memory_is_what_packing_takes(tmp_path, tp):
    def weight(rows, columns):
        packed = torch.zeros(EXPERTS, rows, columns // 8, dtype=torch.int32)
        scale = torch.ones(EXPERTS, rows, columns // 32, dtype=torch.bfloat16)
        return QuantizedWeight(packed, scale, None, 4, 32)

    up, down = weight(INTERMEDIATE // tp, HIDDEN), weight(HIDDEN, INTERMEDIATE // tp)
    memory = passing_report(moe_checkpoint(), tmp_path, "--tp", tp)["memory_per_rank"]
    assert memory["our_experts_bytes"] == 2 * pack_experts(gate=up, up=up, down=down).nbytes


def test_too_few_gpus_are_warned_of(tmp_path, monkeypatch):
    machine = Machine("0.36.0", "3.8.0", False, [Card("H100", "sm_90", 80 * 2**30)])
    monkeypatch.setattr(checking, "this_machine", lambda: machine)
    monkeypatch.setattr(checking, "add_vllm_alone", lambda *_: None)
    (few,) = passing_report(moe_checkpoint(), tmp_path, "--tp", 2)["warnings"]
    assert "shows 1" in few


@pytest.mark.parametrize("module", [EXPERT, ATTENTION])
@pytest.mark.parametrize("suffix", ["weight_packed", "weight_scale", "weight_zero_point"])
class TestOneBadTensorIsNamed:
    def test_missing(self, tmp_path, module, suffix):
        checkpoint = moe_checkpoint()
        del checkpoint.tensors[f"{module}.{suffix}"]
        assert only_problem(checkpoint, tmp_path).startswith(f"{module}.{suffix} is missing")

    @pytest.mark.parametrize("damage", [lambda t: t.T[:5], lambda t: t[1:], torch.Tensor.double])
    def test_misshapen(self, tmp_path, module, suffix, damage):
        checkpoint, name = moe_checkpoint(), f"{module}.{suffix}"
        checkpoint.tensors[name] = damage(checkpoint.tensors[name])
        status, report = check(checkpoint.save(tmp_path / "model"))
        assert status == 1
        assert report["problems"][0].startswith(f"{name} is ")


@pytest.mark.parametrize(
    ("removed", "named"),
    [
        (f"{LAYER_1}.1.", f"{LAYER_1}.1.gate_proj.weight_packed is missing"),
        (f"{LAYER_1}.2.", f"{LAYER_1} holds 2 experts, but the config declares 3"),
        (f"{LAYER_1}.", f"{LAYER_1} is missing"),
        (f"{ATTENTION}.", f"{ATTENTION}.weight is missing"),
        ("model.layers.0.mlp.gate.", "model.layers.0.mlp.gate.weight is missing"),
        ("model.layers.1.", "Layer 1 is missing"),
        ("model.layers.1.input_layernorm.", "model.layers.1.input_layernorm.weight is missing"),
        ("model.embed_tokens.", "model.embed_tokens.weight is missing"),
        ("model.norm.", "model.norm.weight is missing"),
        ("lm_head.", "lm_head.weight is missing"),
    ],
)
def test_a_whole_missing_part_is_named(tmp_path, removed, named):
    checkpoint = moe_checkpoint()
    checkpoint.remove(removed)
    status, report = check(checkpoint.save(tmp_path / "model"))
    assert status == 1
    assert report["problems"][0].startswith(named)


def test_a_layer_that_lacks_every_gate_is_not_taken_for_ungated(tmp_path):
    checkpoint = moe_checkpoint()
    for expert in range(EXPERTS):
        checkpoint.remove(f"{LAYER_1}.{expert}.gate_proj")
    status, report = check(checkpoint.save(tmp_path / "model"))
    assert status == 1
    assert f"{LAYER_1}.0.gate_proj" in report["problems"][0]


def test_a_group_size_that_disagrees_with_the_scales_is_named(tmp_path):
    checkpoint = moe_checkpoint()
    checkpoint.quantization["config_groups"]["group_0"] = group("Linear", group_size=64)
    result = run("check", checkpoint.save(tmp_path / "model"))
    assert result.exit_code == 1
    assert "group size disagrees" in result.stdout
    assert "more, which --json lists" in result.stdout


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ({"quant_method": "fp8"}, "FP8 format"),
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' format"),
        (None, "not quantized"),
        ({"bits": 4}, "no quant_method"),
        ("int4", "must be an object"),
    ],
)
def test_another_format_is_named(tmp_path, section, cause):
    checkpoint = moe_checkpoint()
    checkpoint.config["quantization_config"] = section
    assert cause in only_problem(checkpoint, tmp_path)


def test_a_partly_quantized_layer_is_refused_in_the_plugins_words(tmp_path):
    checkpoint = moe_checkpoint()
    checkpoint.plain(EXPERT, HIDDEN, INTERMEDIATE)
    checkpoint.quantization["ignore"].append(EXPERT)
    assert f"only some experts of {LAYER_1}" in only_problem(checkpoint, tmp_path)


def test_more_experts_than_declared_are_refused(tmp_path):
    checkpoint = moe_checkpoint(layers=1)
    checkpoint.config["num_experts"] = 2
    assert "holds 3 experts" in only_problem(checkpoint, tmp_path)


def test_a_parallel_size_that_does_not_divide_is_refused(tmp_path):
    status, report = check(moe_checkpoint().save(tmp_path / "model"), "--tp", 3)
    assert status == 1
    assert "--tp 3 does not divide the experts' intermediate size, 64." in report["problems"]
    assert "--tp 3 does not divide the number of attention heads, 4." in report["problems"]


def test_a_tied_head_needs_no_tensor(tmp_path):
    checkpoint = moe_checkpoint()
    checkpoint.remove("lm_head.")
    checkpoint.config["tie_word_embeddings"] = True
    passing_report(checkpoint, tmp_path)


def test_a_misshapen_unquantized_weight_is_named(tmp_path):
    checkpoint = moe_checkpoint()
    checkpoint.plain(ATTENTION, HIDDEN - 1, HIDDEN)
    checkpoint.quantization["ignore"].append(ATTENTION)
    assert f"{ATTENTION}.weight has shape [127, 128]" in only_problem(checkpoint, tmp_path)


def test_a_weight_stored_twice_is_named(tmp_path):
    checkpoint = moe_checkpoint()
    checkpoint.tensors[f"{EXPERT}.weight"] = torch.zeros(HIDDEN, INTERMEDIATE)
    assert only_problem(checkpoint, tmp_path).startswith(f"{EXPERT}.weight is stored beside")


def test_a_split_dense_group_takes_what_finer_groups_do(tmp_path):
    def other_bytes(folder):
        return passing_report(checkpoint, folder, "--tp", 2)["memory_per_rank"]["other_bytes"]

    checkpoint, share = moe_checkpoint(layers=1, group_size=128), HIDDEN // 2
    quantized = other_bytes(tmp_path / "quantized")
    checkpoint.plain(ATTENTION, HIDDEN, HIDDEN)
    rest = other_bytes(tmp_path / "plain") - 2 * HIDDEN * share
    packed = torch.zeros(1, HIDDEN, share // 8, dtype=torch.int32)
    finer = QuantizedWeight(packed, torch.ones(1, HIDDEN, 1).half(), None, 4, share)
    assert quantized - rest == pack_linear(finer).nbytes


def test_ranks_must_divide_a_dense_mlp(tmp_path):
    checkpoint = moe_checkpoint(layers=1)
    checkpoint.quantize("model.layers.0.mlp.shared_expert.down_proj", HIDDEN, 160)
    problems = check(checkpoint.save(tmp_path / "model"), "--tp", 64)[1]["problems"]
    assert "--tp 64 does not divide a dense MLP's intermediate size, 160." in problems


@pytest.mark.parametrize(("version", "words"), [("0.37.0", "is 0.37.0"), (None, "not installed")])
def test_an_untested_or_absent_vllm_is_warned_of(tmp_path, monkeypatch, version, words):
    monkeypatch.setattr(checking, "this_machine", lambda: Machine(version, None, False, []))
    assert words in passing_report(moe_checkpoint(), tmp_path)["warnings"][0]


def test_a_vllm_in_which_the_plugin_stays_off_is_a_problem(tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "this_machine", lambda: Machine("0.24.0", None, False, []))
    assert "needs vLLM 0.25 or later" in only_problem(moe_checkpoint(), tmp_path)


def test_a_dense_layer_of_2_bits_counts_widened(tmp_path):
    def dense_bytes(bits):
        report = passing_report(moe_checkpoint(layers=1, bits=bits), tmp_path / str(bits))
        return report["memory_per_rank"]["other_bytes"]

    assert dense_bytes(2) == dense_bytes(3) >= dense_bytes(4)


def test_tables_that_stay_on_the_host_take_no_gpu_memory(tmp_path):
    checkpoint = moe_checkpoint()
    before = passing_report(checkpoint, tmp_path / "without")["memory_per_rank"]
    checkpoint.plain("model.layers.0.ple.ngram_embedding.shard_0", 1000, HIDDEN)
    assert passing_report(checkpoint, tmp_path / "with")["memory_per_rank"] == before


def test_a_config_without_a_family_is_refused(tmp_path):
    checkpoint = moe_checkpoint()
    del checkpoint.config["model_type"]
    assert "model_type" in only_problem(checkpoint, tmp_path)


@pytest.mark.parametrize(("own_code", "key"), [({}, "problems"), ({"auto_map": {}}, "warnings")])
def test_a_value_that_transformers_refuses_is_named(tmp_path, own_code, key):
    checkpoint = moe_checkpoint()
    checkpoint.config |= {"num_experts_per_tok": "2"} | own_code
    assert "num_experts_per_tok" in check(checkpoint.save(tmp_path / "model"))[1][key][0]


@pytest.mark.parametrize("change", [{"hidden_act": "SiLU."}, {"architectures": ["SiLU."]}])
def test_the_value_that_keeps_transformers_from_building_the_model_is_named(tmp_path, change):
    checkpoint = moe_checkpoint()
    checkpoint.config |= change
    assert "SiLU." in passing_report(checkpoint, tmp_path)["warnings"][0]


def test_infinity_as_transformers_saves_it_is_no_fault(tmp_path):
    checkpoint = moe_checkpoint()
    checkpoint.config["router_aux_loss_coef"] = {"__float__": "Infinity"}
    assert "transformers" not in str(passing_report(checkpoint, tmp_path)["warnings"])


def test_an_unknown_key_of_a_scheme_is_named_with_a_remedy(tmp_path):
    checkpoint = moe_checkpoint()
    checkpoint.quantization["config_groups"]["group_0"]["weights"]["symetric"] = False
    assert "group_0.weights.symetric is unknown" in only_problem(checkpoint, tmp_path)
