"""A vLLM that has changed under us stops the load, and the message does not blame the files."""

from functools import partial

import pytest
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

from tests.plugin.checkpoints import PREFIX, Experts, Weight, group, section
from tests.plugin.models import Model, save, under
from tests.plugin.test_handover import BY_NAME, hands_over
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.errors import AsymMoEError

ATTENTION = "model.layers.0.self_attn"


@pytest.fixture
def folder(tmp_path):
    tensors = under(PREFIX, Experts().tensors())
    tensors |= under(f"{ATTENTION}.o_proj", Weight(128, 128).tensors())
    return save(tmp_path, tensors, quantization_config=section())


def test_a_model_that_the_hook_misses(folder, monkeypatch):
    monkeypatch.setattr(compat, "is_model", lambda _: False)
    with pytest.raises(AsymMoEError, match="did not pass the plugin's checks"):
        Model(folder)


@hands_over
def test_a_missed_model_whose_layers_are_all_vllms(tmp_path, monkeypatch):
    tensors = under(PREFIX, Experts(symmetric=True).tensors())
    config = section(group(symmetric=True, targets=[r"re:.*\.experts\."]))
    save(tmp_path, tensors, quantization_config=config)
    load = partial(Model, tmp_path, "asym_moe", dtype="float16", **BY_NAME)
    load()
    monkeypatch.setattr(compat, "is_model", lambda _: False)
    load(load_format="dummy")
    with pytest.raises(AsymMoEError, match="did not pass the plugin's checks"):
        load()


def test_a_private_name_that_has_gone(monkeypatch):
    assert compat.missing_private_name() is None
    for kind in DefaultModelLoader.mro()[:-1]:
        monkeypatch.delattr(kind, "get_all_weights", raising=False)
    assert compat.missing_private_name() == "get_all_weights"


@pytest.mark.parametrize(
    "dropped",
    [
        f"{ATTENTION}.k_proj.weight",
        f"{ATTENTION}.k_norm.weight",
        f"{ATTENTION}.o_proj.weight_scale",
        f"{PREFIX}.1.up_proj.weight_zero_point",
        "model.layers.0.mlp.gate.weight",
        "lm_head.weight",
    ],
)
def test_a_tensor_that_the_models_loader_drops(folder, monkeypatch, dropped):
    real = Qwen3MoeForCausalLM.load_weights

    def load_weights(self, weights):
        return real(self, (each for each in weights if each[0] != dropped))

    monkeypatch.setattr(Qwen3MoeForCausalLM, "load_weights", load_weights)
    with pytest.raises(AsymMoEError, match=f"passes over the checkpoint's {dropped}") as caught:
        Model(folder)
    assert "Download" not in str(caught.value)
