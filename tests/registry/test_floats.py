"""What ModelOpt and Quark say of a model by its modules' names, in each family."""

import json
import re

import pytest
import torch
from vllm.model_executor.layers.attention import MLAAttention

from tests.checkpoint.builder import check
from tests.plugin.checkpoints import section
from tests.registry.architectures import BUILT
from tests.registry.checkpoints import checkpoints_of
from tests.registry.recipes import RECIPES, save
from tests.registry.test_architectures import IS_NEWEST, REFUSALS, built, methods
from tests.registry.tiny import Draft
from vllm_asym_moe.plugin.claims import claim_of
from vllm_asym_moe.plugin.moe.method import AsymMoEMethod

ON_EACH_COMMIT = ["Lfm2MoeForCausalLM", "LongcatFlashForCausalLM"]
TAKE_NONE = ["Lfm2MoeForCausalLM", *["JambaForCausalLM"] * (not IS_NEWEST)]
MULTIMODAL = "Qwen3_5MoeForConditionalGeneration"
_KEYS = r"(.*(?:self_attn|mixer)[.\d]*)\.(k_proj|kv_a_proj_with_mqa)\.weight"


@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(name, marks=[] if name in ON_EACH_COMMIT else [pytest.mark.release])
        for name in built()
        if not (isinstance(BUILT[name], Draft) or name in REFUSALS)
    ],
)
def test_scales_for_the_kv_cache_reach_attention_unless_it_is_latent(tmp_path, log, architecture):
    checkpoints = checkpoints_of(architecture)
    config, tensors = checkpoints.weights.quantized(RECIPES["experts"], "modelopt")
    found = filter(None, (re.fullmatch(_KEYS, name) for name in tensors))
    parents = {each[1] for each in found if not re.search("vis|audio|mtp", each[1])}
    parents = {each for each in parents if f"{each}.A_log" not in tensors}  # linear attention
    if not parents:
        pytest.skip("its keys have no projection of their own")
    for parent in parents:
        tensors[f"{parent}.k_proj.k_scale"] = torch.tensor(0.25)
        tensors[f"{parent}.v_proj.v_scale"] = torch.tensor(0.75)
    save(tmp_path, config, tensors)
    model = checkpoints.load(
        tmp_path, "asym_moe", dtype="bfloat16", cache_config__cache_dtype="fp8"
    )
    layers = [each for each in model.module.modules() if hasattr(each, "_k_scale")]
    is_left_out = any("this attention takes none" in line for line in log())
    assert layers
    assert is_left_out == (architecture in TAKE_NONE)
    for layer in layers:  # the card's FP8 has half of e4m3's values
        is_one = is_left_out or isinstance(layer, MLAAttention) or layer.kv_cache_dtype == "auto"
        wanted = (1, 1) if is_one else (0.5, 1.5)
        assert (layer._k_scale.item(), layer._v_scale.item()) == wanted
    assert check(tmp_path)[1]["problems"] == []


@pytest.mark.parametrize("star", ["", "*"])
@pytest.mark.parametrize(("format", "key"), [("modelopt", "ignore"), ("quarkmx", "exclude")])
def test_without_headers_excluded_layers_are_found_under_vllms_names(tmp_path, format, key, star):
    checkpoints = checkpoints_of(MULTIMODAL)
    config, tensors = checkpoints.weights.quantized(RECIPES["experts"], format)
    names = config["quantization_config"][key]
    names[:] = [name + star * (not name.endswith("gate")) for name in names]
    save(tmp_path, config, tensors)
    model = checkpoints.load(tmp_path, "asym_moe", weights=False, load_config__load_format="dummy")
    layers = model.module.named_modules()
    assert [name for name, each in layers if getattr(claim_of(each), "scheme", None)] == []
    assert methods(model) == {AsymMoEMethod}


def test_modelopts_file_outranks_a_section_that_was_left_in_the_text_config(tmp_path):
    checkpoints = checkpoints_of(MULTIMODAL)
    config, tensors = checkpoints.weights.quantized(RECIPES["experts"], "modelopt")
    own = config.pop("quantization_config")
    config["text_config"] = config["text_config"] | {"quantization_config": section()}
    save(tmp_path, config, tensors)
    settings = {"quant_algo": "NVFP4", "exclude_modules": own["ignore"]}
    file = {"producer": own["producer"], "quantization": settings}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(file))
    assert check(tmp_path)[1]["problems"] == []
    assert methods(checkpoints.load(tmp_path, "asym_moe")) == {AsymMoEMethod}
