"""`check` exits 0 exactly when vLLM's loader serves the checkpoint, and then rightly."""

import json
import re
import traceback
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file

from tests.checkpoint.builder import (
    ATTENTION,
    EXPERT,
    EXPERTS,
    HIDDEN,
    INDEX,
    INTERMEDIATE,
    check,
    group,
    moe_checkpoint,
    run,
)
from tests.plugin.models import Model
from tests.plugin.ranks import assert_close, run_layer
from vllm_asym_moe.plugin.errors import AsymMoEError

LAYER = "model.layers.1"
KEYS, VALUES = (f"{LAYER}.self_attn.{name}_proj" for name in "kv")
SERVED, REFUSED = {}, {}


def served(edit=None, **form):
    """Registers an edit of a checkpoint that is made with `form`."""
    return (
        SERVED.update({edit.__name__: (edit, form)}) if edit else lambda each: served(each, **form)
    )


def refused(cause, **form):
    return lambda edit: REFUSED.update({edit.__name__: (edit, form, cause)})


def groups(checkpoint, *each):
    checkpoint.quantization["config_groups"] = {f"g{i}": one for i, one in enumerate(each)}


def weights_of(checkpoint):
    return checkpoint.quantization["config_groups"]["group_0"]["weights"]


def leftovers(checkpoint, suffix, make):
    for module, weight in checkpoint.weights.items():
        checkpoint.tensors[f"{module}.{suffix}"] = make(*weight.shape)


def plain_zeros(rows, columns):
    return torch.zeros(rows, columns // 32, dtype=torch.int8)


@served(symmetric=True)
def plain_neutral_zero_points(checkpoint):
    leftovers(checkpoint, "weight_zero_point", plain_zeros)


@served(symmetric=True)
def packed_neutral_zero_points(checkpoint):
    leftovers(
        checkpoint, "weight_zero_point", lambda *size: pack_to_int32(plain_zeros(*size), 4, 0)
    )


@served
def group_indices_in_order(checkpoint):
    leftovers(checkpoint, "weight_g_idx", lambda _, columns: (torch.arange(columns) // 32).int())


@served
def stray_input_scales(checkpoint):
    leftovers(checkpoint, "input_scale", lambda *_: torch.ones(1))


@served
def an_embedding_that_is_only_targeted(checkpoint):
    groups(checkpoint, group("Linear", "Embedding"))


@served
def nothing_in_ignore(checkpoint):
    checkpoint.plain(ATTENTION, HIDDEN, HIDDEN)
    checkpoint.quantization["ignore"] = []


@served
def quantized_weights_in_ignore(checkpoint):
    checkpoint.quantization["ignore"] += [ATTENTION, "re:.*experts.*"]


@served
def targets_that_match_nothing(checkpoint):
    groups(checkpoint, group(r"re:^language_model\..*"))


@served
def overlapping_targets(checkpoint):
    checkpoint.quantize(ATTENTION, HIDDEN, HIDDEN, bits=8)
    groups(checkpoint, group("re:.*_proj$"), group(r"re:.*0\.self_attn\.o_proj$", bits=8))


@served(symmetric=True)
def schemes_of_the_same_shapes_go_by_their_targets(checkpoint):
    checkpoint.quantize(ATTENTION, HIDDEN, HIDDEN, bits=8, group_size=16, symmetric=True)
    other = group(ATTENTION, bits=8, group_size=16, symmetric=True)
    groups(checkpoint, group("Linear", symmetric=True), other)


@served
def zero_points_that_only_an_overlapping_group_has(checkpoint):
    groups(checkpoint, group("re:.*", symmetric=True), group("Linear"))


@served
def a_fused_layer_of_unlike_parts(checkpoint):
    checkpoint.plain(VALUES, 64, HIDDEN)
    checkpoint.quantize(KEYS, 64, HIDDEN, bits=8)
    groups(checkpoint, group("Linear"), group(KEYS, bits=8))


@served(group_size=48)
def ragged_groups_in_dense_layers(checkpoint):
    pass


@served(bits=3)
def three_bits(checkpoint):
    pass


@served
def a_quantized_router_and_head(checkpoint):
    checkpoint.quantize(f"{LAYER}.mlp.gate", EXPERTS, HIDDEN)
    checkpoint.quantize("lm_head", 48, HIDDEN)


@served
def a_quantized_embedding_with_a_tied_head(checkpoint):
    checkpoint.quantize("model.embed_tokens", 48, HIDDEN)
    checkpoint.remove("lm_head.")
    checkpoint.config["tie_word_embeddings"] = True


@served
def draft_layers_in_a_family_that_has_none(checkpoint):
    checkpoint.experts("mtp.layers.0.mlp.experts", checkpoint.plain)


@served
def stacked_experts(checkpoint):
    checkpoint.stack(f"{LAYER}.mlp.experts")


@refused(r"layers\.1\..* lies after the 1 layers")
def more_layers_than_declared(checkpoint):
    checkpoint.config["num_hidden_layers"] = 1


@refused(f"{LAYER}.self_attn.stray")
def a_tensor_that_the_model_lacks(checkpoint):
    checkpoint.plain(f"{LAYER}.self_attn.stray", 8, 8)


@refused(f"{LAYER}.self_attn.q_(layer)?norm")
def a_tensor_under_another_name(checkpoint):
    checkpoint.remove(f"{LAYER}.self_attn.q_norm.")
    checkpoint.plain(f"{LAYER}.self_attn.q_layernorm", 32)


@refused(f"{ATTENTION}.weight_global_scale")
def a_tensor_that_the_scheme_lacks(checkpoint):
    checkpoint.tensors[f"{ATTENTION}.weight_global_scale"] = torch.ones(1)


@refused("lm_head|embed_tokens")
def another_vocabulary(checkpoint):
    checkpoint.config["vocab_size"] = 64


@refused(f"{LAYER}.mlp.gate")
def a_router_for_other_experts(checkpoint):
    checkpoint.plain(f"{LAYER}.mlp.gate", EXPERTS + 1, HIDDEN)


@refused(f"{LAYER}.self_attn.(k|qkv)_proj")
def keys_of_too_many_heads(checkpoint):
    checkpoint.quantize(KEYS, 96, HIDDEN)


@refused(f"{LAYER}.self_attn.k_proj")
def unquantized_keys_of_too_many_heads(checkpoint):
    checkpoint.plain(KEYS, 96, HIDDEN)


@refused(ATTENTION)
def an_unquantized_weight_with_too_many_inputs(checkpoint):
    checkpoint.plain(ATTENTION, HIDDEN, 2 * HIDDEN)


@refused("intermediate size|needs int32")
def experts_of_another_width(checkpoint):
    checkpoint.config["moe_intermediate_size"] = 32


@refused("group size disagrees")
def a_wrong_group_size(checkpoint):
    weights_of(checkpoint)["group_size"] = 64


@refused("group size,? 7", group_size=7)
def a_group_size_of_seven(checkpoint):
    pass


@refused("group size,? 1099511627776", group_size=None)
def a_group_size_past_the_limit(checkpoint):
    weights_of(checkpoint).update(strategy="group", group_size=2**40)


@served(group_size=None)
def the_largest_group_size(checkpoint):
    weights_of(checkpoint).update(strategy="group", group_size=65536)


@refused("weight_zero_point is not zero, but the config says symmetric")
def zero_points_called_symmetric(checkpoint):
    weights_of(checkpoint)["symmetric"] = True


@refused(f"{EXPERT}.weight_zero_point is missing")
def lost_zero_points_beside_a_symmetric_group(checkpoint):
    groups(checkpoint, group("Linear", symmetric=True), group("re:.*experts"))
    del checkpoint.tensors[f"{EXPERT}.weight_zero_point"]


@refused(f"{EXPERT}.weight_zero_point is missing")
def lost_zero_points_that_no_target_names(checkpoint):
    groups(checkpoint, group("Linear", symmetric=True), group("re:other_names"))
    del checkpoint.tensors[f"{EXPERT}.weight_zero_point"]


@refused(f"{EXPERT}.weight_g_idx reorders the columns")
def ascending_group_indices_of_other_groups(checkpoint):
    checkpoint.tensors[f"{EXPERT}.weight_g_idx"] = torch.tensor([0] * 16 + [1] * 48).int()


@refused(f"{ATTENTION}.weight_g_idx reorders the columns")
def scattered_groups_in_a_dense_layer(checkpoint):
    checkpoint.tensors[f"{ATTENTION}.weight_g_idx"] = (torch.arange(HIDDEN) % 4).int()


@refused("weight_g_idx is missing")
def actorder_group(checkpoint):
    weights_of(checkpoint)["actorder"] = "dynamic"


@refused("only some experts")
def one_unquantized_expert(checkpoint):
    checkpoint.plain(EXPERT, HIDDEN, INTERMEDIATE)


@refused(rf"{LAYER}\.mlp\.experts(\.2\.| holds 2)")
def no_last_expert(checkpoint):
    checkpoint.remove(f"{LAYER}.mlp.experts.2.")


@refused("bitmask")
def sparse_storage(checkpoint):
    checkpoint.quantization["sparsity_config"] = {"format": "bitmask"}


@served
def a_router_in_fp8(checkpoint):
    in_fp8(checkpoint, f"{LAYER}.mlp.gate", EXPERTS)


@served
def attention_in_fp8_for_which_an_old_release_has_no_kernel(checkpoint):
    in_fp8(checkpoint, ATTENTION, HIDDEN)


def in_fp8(checkpoint, name, rows):
    checkpoint.remove(f"{name}.")
    codes, scale = torch.randn(rows, HIDDEN).to(torch.float8_e4m3fn), torch.rand(rows, 1)
    checkpoint.tensors |= {f"{name}.weight": codes, f"{name}.weight_scale": scale}
    checkpoint.weights[name] = codes.double() * scale
    fp8 = group(name, bits=8, group_size=None, symmetric=True, type="float")
    groups(checkpoint, group("Linear"), fp8 | {"format": "float-quantized"})


@refused(f"{KEYS}.weight")
def no_keys_and_values(checkpoint):
    checkpoint.remove(f"{KEYS}.")
    checkpoint.remove(f"{VALUES}.")


@refused("post_attention_layernorm")
def a_norm_that_every_layer_lacks(checkpoint):
    for layer in range(2):
        checkpoint.remove(f"model.layers.{layer}.post_attention_layernorm")


@refused(rf"{LAYER}\.mlp\.experts(\.2\.| holds 2)")
def no_last_expert_in_an_unquantized_layer(checkpoint):
    checkpoint.experts(f"{LAYER}.mlp.experts", checkpoint.plain)
    checkpoint.remove(f"{LAYER}.mlp.experts.2.")


def assert_right(model, weights):
    x, (routing, ids) = torch.randn(6, HIDDEN), torch.rand(6, EXPERTS).topk(2)
    expected = 0
    for expert in range(EXPERTS):
        gate, up, down = (
            weights[f"{LAYER}.mlp.experts.{expert}.{name}_proj"] for name in ("gate", "up", "down")
        )
        share = torch.where(ids == expert, routing, 0).sum(1, keepdim=True)
        expected += share * ((F.silu(x.double() @ gate.T) * (x.double() @ up.T)) @ down.T)
    assert_close(run_layer(model.layers[1], model.vllm_config, x, routing, ids.int()), expected)

    modules = dict(model.module.named_modules())
    for name in weights.keys() & modules.keys():
        y = modules[name].quant_method.apply(modules[name], x)
        assert_close(y[:, : len(weights[name])], x.double() @ weights[name].T)
    keys = modules[f"{LAYER}.self_attn.qkv_proj"](x)[0][:, HIDDEN : HIDDEN + 64]
    assert_close(keys, x.double() @ weights[KEYS].T)


def assert_both_serve(folder, weights):
    assert check(folder)[1]["problems"] == []
    assert_right(Model(folder, "asym_moe"), weights)


def assert_both_refuse(folder, cause):
    status, report = check(folder)
    assert status == 1
    assert re.search(cause, report["problems"][0])
    with pytest.raises(ValueError, match=f"(?s)asym_moe: .*({cause})"):
        Model(folder, "asym_moe")


@pytest.mark.parametrize("case", SERVED)
def test_both_serve(tmp_path, case):
    edit, form = SERVED[case]
    edit(checkpoint := moe_checkpoint(**form))
    assert_both_serve(checkpoint.save(tmp_path / "model", shards=2), checkpoint.weights)


@pytest.mark.parametrize("case", REFUSED)
def test_both_refuse(tmp_path, case):
    edit, form, cause = REFUSED[case]
    edit(checkpoint := moe_checkpoint(**form))
    assert_both_refuse(checkpoint.save(tmp_path / "model", shards=2), cause)


@pytest.mark.parametrize("target", ["re:.*experts.*", ATTENTION])
def test_int8_words_are_not_read_as_padded_7_bit_ones(tmp_path, target):
    checkpoint = moe_checkpoint(bits=8)
    groups(checkpoint, group("Linear", bits=8), group(target, bits=7))
    with pytest.raises(AsymMoEError, match="uses bits that words of 7-bit codes leave empty"):
        Model(checkpoint.save(tmp_path / "model"))


def with_copies(tmp_path, name, change):
    checkpoint = moe_checkpoint()
    folder, tensor = checkpoint.save(tmp_path / "model", shards=2), checkpoint.tensors[name]
    for file, copy in zip(sorted(folder.glob("part-*")), (tensor, change(tensor)), strict=True):
        save_file(load_file(file) | {name: copy.contiguous()}, file)
    return folder, checkpoint.weights


@pytest.mark.parametrize("name", [f"{EXPERT}.weight_packed", "model.embed_tokens.weight"])
def test_an_identical_copy_in_another_shard_changes_nothing(tmp_path, name):
    assert_both_serve(*with_copies(tmp_path, name, torch.clone))
    assert run("export-awq", tmp_path / "model", tmp_path / "awq").exit_code == 0


@pytest.mark.parametrize("name", [f"{EXPERT}.weight_packed", "model.norm.weight"])
def test_two_different_tensors_of_one_name(tmp_path, name):
    folder, _ = with_copies(tmp_path, name, lambda tensor: tensor.flip(0))
    assert_both_refuse(folder, f"{name} is in both part-0.safetensors and part-1.safetensors")
    assert run("export-awq", folder, tmp_path / "awq").exit_code == 1


def test_an_index_entry_that_nothing_needs(tmp_path):
    checkpoint = moe_checkpoint()
    folder = checkpoint.save(tmp_path / "model", shards=2)
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"]["mtp.fc.weight"] = "part-0.safetensors"
    (folder / INDEX).write_text(json.dumps(index))
    assert_both_serve(folder, checkpoint.weights)
    assert run("export-awq", folder, tmp_path / "awq").exit_code == 0


def test_an_adapter_that_was_saved_beside_the_model(tmp_path):
    checkpoint = moe_checkpoint()
    folder = checkpoint.save(tmp_path / "model")
    factor = {f"base_model.model.{KEYS}.lora_A.weight": torch.ones(4, HIDDEN)}
    save_file(factor, folder / "adapter_model.safetensors")
    assert not (folder / INDEX).exists()
    assert_both_serve(folder, checkpoint.weights)


def test_a_consolidated_file_is_what_is_loaded_and_checked(tmp_path):
    folder, other = moe_checkpoint().save(tmp_path / "model", shards=2), moe_checkpoint()
    other.experts(f"{LAYER}.mlp.experts", other.quantize)
    consolidated = folder / "consolidated.safetensors"
    save_file({name: tensor.contiguous() for name, tensor in other.tensors.items()}, consolidated)
    assert_both_serve(folder, other.weights)
    assert consolidated.name in check(folder)[1]["warnings"][0]

    save_file(
        {k: t for k, t in load_file(consolidated).items() if k != f"{EXPERT}.weight_scale"},
        folder / "new",
    )
    (folder / "new").replace(consolidated)
    assert_both_refuse(folder, f"{EXPERT}.weight_scale is missing")
    assert_right(Model(folder, load_format="safetensors"), moe_checkpoint().weights)


def cached_model(tmp_path, monkeypatch):
    checkpoint, repository = moe_checkpoint(), tmp_path / "models--org--cached"
    checkpoint.quantization["ignore"] = []  # the config alone would quantize the head
    checkpoint.save(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    return checkpoint.weights


def test_a_hub_id_is_described_from_its_download(tmp_path, monkeypatch):
    weights = cached_model(tmp_path, monkeypatch)
    assert_right(Model("org/cached"), weights)


def test_a_hub_id_is_described_for_runais_streamer_too(tmp_path, monkeypatch):
    from vllm.model_executor.model_loader import runai_streamer_loader as runai

    def read(files, *_, **__):
        return (item for file in files for item in load_file(file).items())

    def list_files(path):
        return [str(each) for each in Path(path).glob("*.safetensors")]

    # The streamer itself is an optional package.
    monkeypatch.setattr(runai, "runai_safetensors_weights_iterator", read)
    monkeypatch.setattr(runai, "list_safetensors", list_files)
    weights = cached_model(tmp_path, monkeypatch)
    assert_right(Model("org/cached", load_format="runai_streamer"), weights)


def test_a_name_cannot_put_controls_into_the_servers_error(tmp_path):
    checkpoint = moe_checkpoint()
    checkpoint.quantize(name := f"{LAYER}.x\x1b]0;title\x07\nforged", 8, HIDDEN)
    del checkpoint.tensors[f"{name}.weight_scale"]
    with pytest.raises(AsymMoEError, match=r"x\\x1b\]0;title\\x07\\nforged") as caught:
        Model(checkpoint.save(tmp_path / "model"), "asym_moe")
    assert "\x1b" not in "".join(traceback.format_exception(caught.value))
