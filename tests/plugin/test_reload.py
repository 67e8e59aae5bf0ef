"""New weights through vLLM's own reload, at the addresses that captured graphs hold."""

from types import SimpleNamespace

import pytest
import torch

from tests.plugin.checkpoints import PREFIX, Experts, Weight, group, section
from tests.plugin.models import Model, completed, config_of, save, under
from tests.plugin.ranks import Rank, assert_close
from vllm_asym_moe.plugin.errors import AsymMoEError

DENSE = "model.layers.0.self_attn.o_proj"
INT8 = {"bits": 8}


@pytest.fixture(autouse=True, params=["direct", "layerwise"])
def mode(request, monkeypatch):
    """Releases without a direct reload ignore this."""
    monkeypatch.setenv("VLLM_RELOAD_MODE", request.param)
    return request.param


def checkpoint(seed, dense_form=INT8, **form):
    experts, dense = Experts(intermediate=96, seed=seed, **form), Weight(128, 128, **dense_form)
    tensors = under(PREFIX, experts.tensors()) | under(DENSE, dense.tensors())
    return experts, dense, completed(config_of(moe_intermediate_size=96), tensors)


def start(folder, load_format="auto", dtype=torch.float16, dense_form=INT8, **form):
    groups = group(**form, targets=[r"re:.*\.experts\."]), group(**dense_form, targets=[DENSE])
    tensors = checkpoint(0, dense_form, dtype=dtype, **form)[2]
    save(folder, tensors, moe_intermediate_size=96, quantization_config=section(*groups))
    return Model(folder, load_format=load_format, dtype="float16")


def addresses(model):
    return {name: tensor.data_ptr() for name, tensor in model.module.named_parameters()}


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"symmetric": True},
        {"bits": 3, "size": 64},
        {"dtype": torch.bfloat16},
        {"dtype": torch.float32},
        {"dense_form": {"bits": 4}},
        {"dense_form": {"bits": 4, "symmetric": True}},
        {"dense_form": {"bits": 8, "symmetric": True, "size": None}},
    ],
    ids=str,
)
def test_two_reloads(tmp_path, form):
    model = start(tmp_path, **form)
    before = addresses(model)
    for seed in (1, 2):
        experts, dense, tensors = checkpoint(seed, **form)
        model.reload(tensors)
        model.assert_serves(experts)
        x = torch.randn(3, 128).half()
        assert_close(model.module.get_submodule(DENSE)(x)[0], x.double() @ dense.values().T)
        assert addresses(model) == before


def test_a_reload_does_not_change_a_dense_layers_kernel(tmp_path):
    """vLLM's kernel would take these scales, but a captured graph would go on calling ours."""
    model, tensors = start(tmp_path, dense_form={}), checkpoint(1, {})[2]
    tensors[f"{DENSE}.weight_scale"][0, :2] = torch.tensor([2.0**-22, 2.0**4])
    with pytest.raises(AsymMoEError, match=f"{DENSE}.*has scales from"):
        model.reload(tensors)


def test_a_planned_transfer_still_goes_through_our_loader(tmp_path, mode):
    """vLLM traces the loaders once, and from then on repeats their plain copies without them."""
    planning = pytest.importorskip("vllm.model_executor.model_loader.reload.plan")
    if mode != "direct":
        pytest.skip("only a direct reload is planned")
    model = start(tmp_path)
    experts, _, tensors = checkpoint(1)
    declared = [SimpleNamespace(name=n, dtype=t.dtype, shape=t.shape) for n, t in tensors.items()]

    def transfer(weights):
        planning.load_planned(model.module, planning.plan_loads(model.module, declared), weights)

    model.reload(tensors, transfer)
    model.assert_serves(experts)


def test_real_weights_after_dummy_ones(tmp_path):
    model = start(tmp_path, "dummy")
    experts, _, tensors = checkpoint(1)
    model.reload(tensors)
    model.assert_serves(experts)


@pytest.mark.parametrize("suffix", ["weight_packed", "weight_scale", "weight_zero_point"])
@pytest.mark.parametrize("module", [f"{PREFIX}.1.up_proj", DENSE])
def test_a_reload_that_lacks_a_tensor_names_it(tmp_path, module, suffix):
    model, tensors = start(tmp_path), checkpoint(1)[2]
    del tensors[name := f"{module}.{suffix}"]
    # A direct reload is vLLM's to stop, where a whole parameter is absent.
    with pytest.raises((AsymMoEError, RuntimeError), match=f"(lacks |did not load.*){name}"):
        model.reload(tensors)


@pytest.mark.parametrize(
    ("first", "second", "factor"),
    [
        (torch.bfloat16, torch.float32, 1),
        (torch.bfloat16, torch.float16, 1),
        (torch.float16, torch.bfloat16, 1e-5),
    ],
)
def test_scales_that_the_held_dtype_would_round_stop_a_reload(tmp_path, first, second, factor):
    model, tensors = start(tmp_path, dtype=first), checkpoint(1, dtype=first)[2]
    name = f"{PREFIX}.1.up_proj.weight_scale"
    tensors[name] = checkpoint(1, dtype=second)[2][name] * factor
    with pytest.raises(AsymMoEError, match=f"{name} is {second}.*would round them"):
        model.reload(tensors)


def test_scales_of_another_dtype_reload_where_none_is_rounded(tmp_path):
    model, (experts, _, tensors) = start(tmp_path), checkpoint(1, dtype=torch.bfloat16)
    model.reload(tensors)
    model.assert_serves(experts)


def test_weights_that_were_never_repacked_are_not_served():
    experts = Experts()
    rank = Rank(experts).load(experts.tensors())
    rank.feed(experts.tensors())
    with pytest.raises(AsymMoEError, match="never repacked"):
        rank(*experts.inputs())


def test_no_empty_parameter_is_left_for_offloading_to_pin(tmp_path):
    model = start(tmp_path)
    model.reload(checkpoint(1)[2])
    assert [name for name, each in model.layers[0].named_parameters() if not each.numel()] == []
