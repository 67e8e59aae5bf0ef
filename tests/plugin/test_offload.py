"""Loading under vLLM's offloaders, on a pretended card. tests/engine serves with them."""

import pytest
import torch
from vllm.model_executor import offloader as offloading

from tests.plugin.card import CARD, Card, card_services, resident
from tests.plugin.checkpoints import PREFIX, Experts, Weight, group, section
from tests.plugin.models import Model, completed, config_of, save, under
from tests.plugin.ranks import assert_close, run_layer
from vllm_asym_moe.plugin.errors import AsymMoEError

DENSE = "model.layers.0.self_attn.o_proj"


@pytest.fixture
def start(tmp_path):
    def load(make_offloader, offload="vllm", **form):
        groups = group(targets=[r"re:.*\.experts\."]), group(8, targets=[DENSE])
        save(tmp_path, checkpoint(0, **form)[2], quantization_config=section(*groups))
        offloading.set_offloader(make_offloader())
        with Card():
            options = dict(additional_config={"asym_moe": {"offload": offload}})
            model = Model(
                tmp_path, "asym_moe", dtype="float16", load_config__device=CARD, **options
            )
            offloading.get_offloader().post_init()
        return model

    with card_services():
        yield load
    offloading.set_offloader(offloading.NoopOffloader())


def checkpoint(seed, **form):
    experts, dense = Experts(seed=seed, **form), Weight(128, 128, bits=8)
    tensors = under(PREFIX, experts.tensors()) | under(DENSE, dense.tensors())
    return experts, dense, completed(config_of(), tensors)


def assert_serves(model, experts, dense):
    x, *routing = inputs = experts.inputs(dtype=torch.float16)
    with Card():
        on_card = [each.to(CARD) for each in inputs]
        routed = run_layer(model.layers[0], model.vllm_config, *on_card).cpu()
        projected = model.module.get_submodule(DENSE)(on_card[0])[0].cpu()
    assert_close(routed, experts.answer(x, *routing))
    assert_close(projected, x.double() @ dense.values().T)


def uva():
    return offloading.UVAOffloader(2**30)


def prefetch():
    return offloading.PrefetchOffloader(group_size=1, num_in_group=1, prefetch_step=1)


def on_the_card(model):
    """Of the quantized layers' parameters."""
    return {name.rpartition(".")[2] for name in resident(model.module) if "weight_" in name}


@pytest.mark.parametrize("scales", [torch.float16, torch.float32], ids=str)
def test_what_was_offloaded_does_not_return_to_the_card(start, scales):
    """A repacked dense weight, and scales wider than the model's dtype, get new memory."""
    model = start(uva, dtype=scales)
    assert on_the_card(model) == {"weight_exponent", "w13_weight_exponent", "w2_weight_exponent"}
    assert_serves(model, *checkpoint(0, dtype=scales)[:2])


def test_without_an_offloader_the_weights_are_on_the_card(start):
    model = start(offloading.NoopOffloader)
    assert on_the_card(model) > {"weight_packed", "w13_weight_packed", "w2_weight_scale"}
    with Card(), pytest.raises(RuntimeError, match="on both"):
        model.module.get_submodule(DENSE)(torch.ones(1, 128).half())


def test_a_reload_reaches_weights_in_the_hosts_memory(start, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")  # as vLLM chooses with an offloader
    model, (*weights, tensors) = start(uva), checkpoint(1)
    with Card():
        model.reload(tensors)
    assert_serves(model, *weights)


def test_a_reload_under_the_prefetch_offloader_is_refused(start):
    """It would seem to succeed, and the next prefetch would undo it."""
    model = start(prefetch)
    assert_serves(model, *checkpoint(0)[:2])
    with Card(), pytest.raises(AsymMoEError, match=r"cannot reload.*--offload-group-size"):
        model.reload(checkpoint(1)[2])
