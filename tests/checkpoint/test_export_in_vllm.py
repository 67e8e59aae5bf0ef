"""vLLM loads the export, and its AWQ config skips exactly the layers left unquantized."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint.builder import HIDDEN, group, moe_checkpoint, run

auto_awq = pytest.importorskip("vllm.model_executor.layers.quantization.auto_awq")
UNFILLED = 99


@pytest.fixture
def skipped_by_vllm(tmp_path, monkeypatch):
    """Export a checkpoint, and give those of vLLM's layer names that it leaves unquantized."""
    # The methods themselves need a GPU; which one vLLM picks is all that matters here.
    for method in ("AutoAWQLinearMethod", "AutoAWQMarlinLinearMethod", "AutoAWQMoEMethod"):
        monkeypatch.setattr(auto_awq, method, lambda *_: "awq")
    for method in ("UnquantizedLinearMethod", "UnquantizedFusedMoEMethod"):
        monkeypatch.setattr(auto_awq, method, lambda *_: "plain")
    monkeypatch.setattr(auto_awq, "check_marlin_supported", lambda *_: False)
    monkeypatch.setattr(auto_awq, "check_moe_marlin_supports_layer", lambda *_, **__: True)

    def layer(name):
        kind = auto_awq.RoutedExperts if name.endswith(".experts") else auto_awq.LinearBase
        made = object.__new__(kind)
        vars(made)["moe_config"] = None
        return made

    def skipped(checkpoint, names, prefixes=None):
        from vllm.model_executor.models.utils import WeightsMapper

        result = run("export-awq", checkpoint.save(tmp_path / "model"), tmp_path / "awq")
        assert result.exit_code == 0, result.output
        section = json.loads((tmp_path / "awq" / "config.json").read_text())["quantization_config"]
        config = auto_awq.AutoAWQConfig.from_config(section)
        config.packed_modules_mapping = {
            "qkv_proj": ["q_proj", "k_proj", "v_proj"],
            "gate_up_proj": ["gate_proj", "up_proj"],
        }
        config.apply_vllm_mapper(WeightsMapper(orig_to_new_prefix=prefixes or {}))
        return {name for name in names if config.get_quant_method(layer(name), name) == "plain"}

    return skipped


def vllm_names(stem, layers):
    parts = ("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate", "mlp.experts")
    return {f"{stem}.layers.{layer}.{part}" for layer in range(layers) for part in parts}


def test_patterns_targets_and_ignored_experts(skipped_by_vllm):
    checkpoint = moe_checkpoint(layers=12)
    # All of layer 1 is ignored, which must not spread to layers 10 and 11.
    checkpoint.experts("model.layers.1.mlp.experts", checkpoint.plain)
    for name, rows in (("q", HIDDEN), ("k", 64), ("v", 64), ("o", HIDDEN)):
        checkpoint.plain(f"model.layers.1.self_attn.{name}_proj", rows, HIDDEN)
    checkpoint.experts("model.layers.2.mlp.experts", checkpoint.plain)
    checkpoint.stack("model.layers.2.mlp.experts")
    checkpoint.quantization["ignore"] += [r"re:model\.layers\.1\.", r"re:.*\.2\.mlp\.experts"]
    # The shared expert is not ignored: it is merely no target.
    for name in ("gate", "up", "down"):
        checkpoint.plain(f"model.layers.3.mlp.shared_expert.{name}_proj", HIDDEN, HIDDEN)
    checkpoint.quantization["config_groups"] = {"g": group(r"re:.*\.experts\.", "re:.*self_attn")}
    shared = {f"model.layers.3.mlp.shared_expert.{name}_proj" for name in ("gate_up", "down")}
    names = vllm_names("model", 12) | shared

    plain = {name for name in names if name.endswith(".gate") or ".layers.1." in name}
    assert skipped_by_vllm(checkpoint, names) == plain | shared | {"model.layers.2.mlp.experts"}


def test_layers_that_vllm_renames(skipped_by_vllm):
    checkpoint = moe_checkpoint(stem="model.language_model")
    checkpoint.plain("model.visual.blocks.0.attn.qkv", 48, 16)
    checkpoint.plain("model.visual.blocks.0.attn.proj", 16, 16)
    checkpoint.plain("model.language_model.layers.2.self_attn.o_proj", HIDDEN, HIDDEN)
    checkpoint.plain("model.language_model.layers.2.eh_proj", HIDDEN, HIDDEN)
    prefixes = {"model.visual.": "visual.", "model.language_model.": "language_model.model."}
    renamed = {
        "visual.blocks.0.attn.out_proj",
        "language_model.model.layers.2.mtp_block.self_attn.o_proj",
    }
    names = vllm_names("language_model.model", 2) | renamed

    routers = {name for name in names if name.endswith(".gate")}
    assert skipped_by_vllm(checkpoint, names, prefixes) == routers | renamed


def test_names_that_a_substring_cannot_tell_apart_are_refused(tmp_path):
    checkpoint = moe_checkpoint()
    checkpoint.quantize("model.layers.0.mlp.gate_proj", HIDDEN, HIDDEN)
    result = run("export-awq", checkpoint.save(tmp_path / "model"), tmp_path / "awq")
    assert result.exit_code == 1
    assert "mlp.gate is unquantized and model.layers.0.mlp.gate_proj is quantized" in result.stderr


def load_in_vllm(folder):
    """vLLM's own model as it would be on ROCm, and the parameters that no tensor filled."""
    from vllm.distributed import get_tp_group
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    from tests.plugin.models import model_config
    from tests.plugin.platforms import pretend
    from tests.plugin.ranks import job

    with (
        pretend("rocm"),
        set_default_torch_dtype(torch.float16),
        job(parts={"model_config": model_config(folder, dtype="float16")}) as vllm_config,
    ):
        get_tp_group().device = "cpu"
        model = initialize_model(vllm_config)
        for parameter in model.parameters():
            parameter.data.fill_(UNFILLED)
        model.load_weights(load_file(folder / "model.safetensors").items())
    parameters = model.named_parameters()
    return model, {name for name, each in parameters if each.numel() and (each == UNFILLED).all()}


def down_projection(layer, expert):
    """vLLM holds two codes to a byte along the inputs, and two zero points along the outputs."""
    codes, zero = (
        torch.stack([octets & 15, octets >> 4], axis + 1).flatten(axis, axis + 1).double()
        for octets, axis in ((layer.w2_qweight[expert], 1), (layer.w2_qzeros[expert], 0))
    )
    steps = codes.unflatten(1, (zero.shape[1], -1)) - zero[..., None]
    return (steps * layer.w2_scales[expert, ..., None]).flatten(1)


def test_vllms_own_model_loads_every_tensor_and_holds_the_same_experts(tmp_path):
    checkpoint = moe_checkpoint()
    checkpoint.plain("model.layers.0.self_attn.o_proj", HIDDEN, HIDDEN)
    assert run("export-awq", checkpoint.save(tmp_path / "model"), tmp_path / "awq").exit_code == 0

    model, unfilled = load_in_vllm(tmp_path / "awq")

    assert unfilled == set()
    experts = model.model.layers[1].mlp.experts.routed_experts
    expected = checkpoint.weights["model.layers.1.mlp.experts.2.down_proj"]
    assert torch.equal(down_projection(experts, 2), expected)
