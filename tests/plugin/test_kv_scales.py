"""ModelOpt's and Quark's scales for the KV cache. tests/registry tries them in each family."""

import pytest
import torch
from vllm.platforms import current_platform

from tests.checkpoint.builder import check
from tests.plugin.floats import modelopt_section
from tests.plugin.models import Model, under
from tests.plugin.test_float_models import ATTENTION, KEPT, MODELS, Checkpoint
from vllm_asym_moe.plugin.errors import AsymMoEError

MODELOPT = "k_proj.k_scale", "v_proj.v_scale"
NAMES = {
    "mixed": MODELOPT,
    "unpacked": MODELOPT,
    "quark": ("k_proj.output_scale", "v_proj.output_scale"),
}


@pytest.fixture(params=NAMES)
def name(request, monkeypatch):
    undeclared = modelopt_section(ignore=[*KEPT, "*self_attn*"])
    monkeypatch.setitem(MODELS, "unpacked", ("modelopt", "nvfp4", "fp8 blocks inv", undeclared))
    return request.param


def kv_scales(name, *values):
    return under(ATTENTION, dict(zip(NAMES[name], map(torch.tensor, values), strict=True)))


def scales_of(model):
    attention = model.module.get_submodule(f"{ATTENTION}.attn")
    found = attention._k_scale.item(), attention._v_scale.item()
    assert found == (attention._k_scale_float, attention._v_scale_float)
    # Such values are half of e4m3's.
    is_fnuz = attention.kv_cache_dtype == "fp8" and current_platform.is_fp8_fnuz()
    return tuple(each / (1 + is_fnuz) for each in found)


@pytest.mark.parametrize(("cache", "wanted"), [("fp8", (0.25, 0.75)), ("auto", (1, 1))])
def test_they_reach_attention(tmp_path, name, cache, wanted):
    checkpoint = Checkpoint(name)
    others = {"o_proj.output_scale": torch.ones(())}
    others |= {"prob_output_scale": torch.ones(())} if name == "quark" else {}
    checkpoint.save(tmp_path, kv_scales(name, 0.25, 0.75) | under(ATTENTION, others))
    model = Model(tmp_path, "asym_moe", dtype="float16", cache_config__cache_dtype=cache)
    assert scales_of(model) == wanted
    model.assert_serves(checkpoint.experts)
    assert check(tmp_path)[1]["problems"] == []


def test_a_reload_replaces_them(tmp_path, name):
    checkpoint = Checkpoint(name)
    checkpoint.save(tmp_path, kv_scales(name, 0.25, 0.75))
    model = Model(tmp_path, "asym_moe", dtype="float16", cache_config__cache_dtype="fp8")
    model.reload(checkpoint.tensors | kv_scales(name, 0.5, 2.0))
    assert scales_of(model) == (0.5, 2.0)


def test_one_that_is_no_number_is_named(tmp_path, name):
    Checkpoint(name).save(tmp_path, kv_scales(name, 0.25, torch.nan))
    with pytest.raises(AsymMoEError, match=rf"{ATTENTION}\.{NAMES[name][1]} .*not finite"):
        Model(tmp_path, "asym_moe")
