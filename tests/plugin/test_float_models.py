"""Whole models in NVFP4, MXFP4 and FP8: their configs, memory and reloads."""

import json
import re
from contextlib import nullcontext
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoint.builder import check
from tests.plugin.checkpoints import PREFIX, section
from tests.plugin.floats import (
    FORMS,
    QUARK_WEIGHTS,
    FloatWeight,
    float_experts,
    float_group,
    modelopt_section,
    quark_section,
)
from tests.plugin.models import Model, completed, config_of, model_config, save, under
from tests.plugin.platforms import pretend
from tests.plugin.ranks import Rank, assert_close, quant_config, run_layer
from vllm_asym_moe.plugin.errors import AsymMoEError

ATTENTION = "model.layers.0.self_attn"
DENSE = [f"{ATTENTION}.{name}_proj" for name in "qkvo"]
KEPT = ["lm_head", "model.layers.0.mlp.gate"]
MIXED = modelopt_section({PREFIX: "NVFP4"} | dict.fromkeys(DENSE, "FP8"), KEPT)
# The library, the experts' element, the dense layers', and the config.
MODELS = {
    "nvfp4": ("ct", "nvfp4", "nvfp4", FORMS["ct", "nvfp4"] | {"ignore": KEPT}),
    "mxfp4": ("ct", "mxfp4", "mxfp4", FORMS["ct", "mxfp4"] | {"ignore": KEPT}),
    "modelopt": ("modelopt", "nvfp4", "nvfp4", modelopt_section(ignore=KEPT)),
    "mixed": ("modelopt", "nvfp4", "fp8", MIXED),
    "quark": ("quark", "mxfp4", "fp8", quark_section(layers={"*self_attn*": QUARK_WEIGHTS["fp8"]})),
}
each_model = pytest.mark.parametrize("name", MODELS)


class Checkpoint:
    def __init__(self, name, seed=0):
        library, element, dense, self.section = MODELS[name]
        self.experts = float_experts((library, element), seed=seed)
        self.dense = [FloatWeight(128, 128, library, dense) for _ in DENSE]
        tensors = under(PREFIX, self.experts.tensors())
        for module, weight in zip(DENSE, self.dense, strict=True):
            tensors |= under(module, weight.tensors())
        self.tensors = completed(config_of(), tensors)

    def save(self, folder, tensors=(), **config):
        folder.mkdir(exist_ok=True)
        save(folder, **{"quantization_config": self.section} | config)
        save_file(self.tensors | dict(tensors), folder / "model.safetensors")
        return folder

    def assert_served(self, model):
        model.assert_serves(self.experts)
        x, attention = (
            torch.randn(3, 128).to(model.config.dtype),
            model.module.get_submodule(ATTENTION),
        )
        found = torch.cat([attention.qkv_proj(x)[0], attention.o_proj(x)[0]], 1)
        assert_close(found, x.double() @ torch.cat([each.values() for each in self.dense]).T)


def addresses(model):
    return {name: tensor.data_ptr() for name, tensor in model.module.named_parameters()}


@each_model
@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_reloads_after_dummy_weights_and_after_a_failure(tmp_path, monkeypatch, name, mode):
    """Without headers, since dummy weights read no file."""
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    real = torch.empty
    with monkeypatch.context() as patch:  # new memory may hold any byte
        fill = lambda t: t.fill_(-1) if t.dtype in (torch.int32, torch.uint8) else t  # noqa: E731
        patch.setattr(torch, "empty", lambda *a, **k: fill(real(*a, **k)))
        model = Model(Checkpoint(name).save(tmp_path), "asym_moe", "dummy", "float16")
    inputs = Checkpoint(name).experts.inputs(dtype=torch.float16)
    assert run_layer(model.layers[0], model.vllm_config, *inputs).isfinite().all()

    before, first, second = addresses(model), Checkpoint(name, 1), Checkpoint(name, 2)
    model.reload(first.tensors)
    first.assert_served(model)
    lost = f"{PREFIX}.2.down_proj.weight_scale"
    with pytest.raises(AsymMoEError, match=f"lacks {lost}"):
        model.reload({each: tensor for each, tensor in second.tensors.items() if each != lost})
    model.reload(second.tensors)
    second.assert_served(model)
    assert addresses(model) == before


def test_a_reload_from_another_element_is_refused(tmp_path):
    model = Model(Checkpoint("nvfp4").save(tmp_path / "old"), "asym_moe")
    with pytest.raises(AsymMoEError, match="stores weights as mxfp4"):
        model.reload_from(Checkpoint("mxfp4").save(tmp_path / "new"))


@pytest.mark.parametrize("form", FORMS, ids="-".join)
def test_a_layer_of_qwen3s_size_takes_at_most_3_percent_more_than_its_file(form):
    experts = float_experts(form, 2, 2048, 768)
    layer = Rank(experts, FORMS[form], params_dtype=torch.bfloat16).load(experts.tensors()).layer
    held, stored = (
        sum(t.nbytes for t in each) for each in (layer.parameters(), experts.tensors().values())
    )
    has_wider_scales = form[1] != "fp8" and "fp8" in form[1]  # by 1 byte in 32
    assert stored * 0.99 < held < stored * (1.03 + has_wider_scales / 32)


@each_model
@pytest.mark.parametrize("platform", ["rocm", "cuda"])
def test_without_the_flag_the_method_is_vllms(tmp_path, log, name, platform):
    with pretend(platform):
        chosen = model_config(save(tmp_path, quantization_config=MODELS[name][3])).quantization
    assert chosen in ("compressed-tensors", "modelopt_fp4", "modelopt_mixed", "quark")
    assert log() == []


def quark_with_inputs(inputs):
    settings = {"weight": QUARK_WEIGHTS["mxfp4"], "input_tensors": inputs}
    return quark_section(global_quant_config=settings)


@pytest.mark.parametrize(
    ("form", "config", "said"),
    [
        (("ct", "nvfp4"), FORMS["ct", "nvfp4"], 1),
        (("ct", "nvfp4"), section(float_group("nvfp4", activations=False)), 0),
        (("modelopt", "nvfp4"), modelopt_section(), 1),
        (("modelopt", "nvfp4"), modelopt_section("W4A16_NVFP4"), 0),
        (("quark", "mxfp4"), quark_section(), 0),
        (("quark", "mxfp4"), quark_with_inputs({"dtype": "bfloat16"}), 0),
        (("quark", "mxfp4"), quark_with_inputs(QUARK_WEIGHTS["mxfp4"]), 1),
    ],
)
def test_the_log_says_once_that_activations_stay_in_16_bits(log, form, config, said):
    config, experts = quant_config(config), float_experts(form)
    for layer in range(2):
        Rank(experts, config, prefix=PREFIX.replace("0", str(layer))).load(experts.tensors())
    assert sum("keeps activations in 16 bits" in line for line in log()) == said
    assert any(f"MoE layers of {form[1]};" in line for line in log())


def with_own_file(folder, checkpoint, in_config=None, **settings):
    checkpoint.save(folder, quantization_config=in_config)
    settings |= {"exclude_modules": KEPT}
    own = {"producer": MIXED["producer"], "quantization": settings}
    (folder / "hf_quant_config.json").write_text(json.dumps(own))
    return settings


@pytest.mark.parametrize("algorithm", ["NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"])
def test_modelopts_own_file_alone_serves_or_check_names_the_remedy(tmp_path, algorithm):
    is_mixed = algorithm == MIXED["quant_algo"]
    checkpoint = Checkpoint("mixed" if is_mixed else "modelopt")
    layers = {"quantized_layers": MIXED["quantized_layers"]} if is_mixed else {}
    settings = with_own_file(tmp_path, checkpoint, quant_algo=algorithm, **layers)
    if problems := check(tmp_path)[1]["problems"]:
        assert f"cannot read {algorithm}" in problems[0]
        with pytest.raises(ValueError, match="Unknown ModelOpt quant algo"):
            Model(tmp_path, "asym_moe")
        checkpoint.save(tmp_path, quantization_config=settings | {"quant_method": "modelopt"})
        assert check(tmp_path)[1]["problems"] == []
    model = Model(tmp_path, "asym_moe")
    model.reload_from(tmp_path)
    checkpoint.assert_served(model)


def test_that_file_completes_half_a_section(tmp_path):
    checkpoint, half = Checkpoint("mixed"), {k: v for k, v in MIXED.items() if "layers" not in k}
    settings = {key: MIXED[key] for key in ("quant_algo", "quantized_layers")}
    with_own_file(tmp_path, checkpoint, half, **settings)
    model = Model(tmp_path, "asym_moe")
    model.reload_from(tmp_path)
    checkpoint.assert_served(model)
    assert check(tmp_path)[1]["problems"] == []


@pytest.mark.parametrize(
    ("scales", "cause"),
    [(0.01, None), ([0.01] * 3, None), (torch.nan, "finitely"), ([0.01] * 2, "2 experts|lacks")],
)
def test_check_and_the_load_agree_on_a_stacks_tensor_scales(tmp_path, scales, cause):
    experts = (checkpoint := Checkpoint("modelopt")).experts
    checkpoint.tensors = {n: t for n, t in checkpoint.tensors.items() if "experts" not in n}
    for name, suffix in product(("gate_proj", "up_proj", "down_proj"), ("weight", "weight_scale")):
        each = [experts.weights[expert, name].tensors()[suffix] for expert in range(3)]
        stack = {suffix: torch.stack(each), "weight_scale_2": torch.tensor(scales)}
        checkpoint.tensors |= under(f"{PREFIX}.{name}", stack)
    problems = check(checkpoint.save(tmp_path))[1]["problems"]
    assert re.search(cause, problems[0]) if cause else not problems
    with pytest.raises(AsymMoEError, match=cause) if cause else nullcontext():
        Model(tmp_path, "asym_moe")


def test_a_weight_that_overflows_when_it_is_unpacked_is_named(tmp_path):
    checkpoint, table = Checkpoint("mxfp4"), FloatWeight(64, 128, "ct", "mxfp4").tensors()
    table["weight_scale"][0, 0] = 150
    del checkpoint.tensors["model.embed_tokens.weight"]
    checkpoint.save(tmp_path, under("model.embed_tokens", table))
    with pytest.raises(AsymMoEError, match=r"embed_tokens\.weight .*not finite in torch.float16"):
        Model(tmp_path, "asym_moe", dtype="float16")


@pytest.mark.parametrize(
    ("algorithm", "stored"),
    [
        *product(["FP8_PB_WO", "FP8_BLOCK_SCALES"], ["fp8 blocks", "fp8 blocks inv"]),
        ("MXFP8", "mxfp8 inv"),
    ],
)
def test_blocks_of_fp8_under_either_name(tmp_path, monkeypatch, algorithm, stored):
    config = modelopt_section({PREFIX: "NVFP4"} | dict.fromkeys(DENSE, algorithm), KEPT)
    monkeypatch.setitem(MODELS, "blocks", ("modelopt", "nvfp4", stored, config))
    checkpoint = Checkpoint("blocks")
    checkpoint.assert_served(model := Model(checkpoint.save(tmp_path), "asym_moe"))
    assert model.module.get_submodule(DENSE[3]).quant_method.layout.element.name == "fp8"


@pytest.mark.parametrize("suffix", ["pre_quant_scale", "input_rotation"])
@pytest.mark.parametrize("module", [DENSE[3], f"{PREFIX}.1.up_proj"])
def test_a_tensor_that_the_config_does_not_announce_is_named(tmp_path, module, suffix):
    Checkpoint("modelopt").save(tmp_path, {f"{module}.{suffix}": torch.ones(128)})
    with pytest.raises(AsymMoEError, match=f"{module}.{suffix} "):
        Model(tmp_path, "asym_moe")


def test_transposed_stacks_are_refused(tmp_path):
    experts = (checkpoint := Checkpoint("modelopt")).experts
    checkpoint.tensors = {n: t for n, t in checkpoint.tensors.items() if "experts" not in n}
    down = [experts.weights[expert, "down_proj"].tensors() for expert in range(3)]
    stacks = {
        f"{PREFIX}.{name}_proj{ending}": torch.stack([each[suffix].T for each in down])
        for name in ("gate_up", "down")
        for suffix, ending in (("weight", ""), ("weight_scale", "_weight_scale"))
    }
    with pytest.raises(AsymMoEError, match="stacks its experts transposed"):
        Model(checkpoint.save(tmp_path, stacks), "asym_moe")


@pytest.mark.parametrize(("algorithm", "dtype"), [("FP8", "float8_e4m3fn"), ("NVFP4", "nvfp4")])
def test_qwen4_is_told_the_form_of_its_n_gram_table(algorithm, dtype):
    text, table = SimpleNamespace(), "model.layers.1.ple.ple_embedding.ngram_embedding"
    config = quant_config(modelopt_section({PREFIX: "NVFP4", table: algorithm}))
    config.maybe_update_config("model", SimpleNamespace(get_text_config=lambda: text))
    assert text.ple_embedding_dtype == dtype


def quark(**changes):
    return quark_section(QUARK_WEIGHTS["mxfp4"] | changes)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        *(
            (modelopt_section(name), f"in {name}, which")
            for name in ("NVFP4_AWQ", "W4A8_AWQ", "MXFP4")
        ),
        (modelopt_section({PREFIX: "NVFP4", "a": "INT8_PB_WO"}), "in INT8_PB_WO"),
        (modelopt_section("FP8"), "all in FP8"),
        (modelopt_section({}), "has no quantized_layers"),
        (modelopt_section(group_size=32), "groups of 32"),
        (modelopt_section(weight_scale_encoding="csf"), "weight_scale_encoding"),
        (modelopt_section(pre_quant_scale=True), "pre_quant_scale"),
        (modelopt_section() | {"ignore": "lm_head"}, "ignore must be a list"),
        (quark(dtype="fp6_e2m3"), "fp6_e2m3"),
        (quark(group_size=16), "groups of 16"),
        (quark(scale_format="e5m3"), "e5m3"),
        (quark(ch_axis=0), "axis 0"),
        (quark(is_dynamic=True), "at run time"),
        (quark(dtype="int4", qscheme="per_channel"), "per_channel"),
        (quark(dtype="uint4", zero_point_type="float32"), "zero points in float32"),
        (quark_section([QUARK_WEIGHTS["mxfp4"], QUARK_WEIGHTS["fp8"]]), "several stages"),
        (quark_section(QUARK_WEIGHTS["fp8"]), "all in FP8"),
        (quark_section(None), "quantizes no weight"),
        (quark_section(export={"weight_format": "fake_quantized"}), "fake_quantized"),
        (quark_section(export={"pack_method": "other"}), "method other"),
        (quark_section(algo_config=[{"name": "rotation", "r4": True}]), "rotates.*r4"),
        (quark_section(algo_config={"name": "quarot", "online_had": True}), "online_had"),
        (quark_section(algo_config={"name": "svdquant"}), "svdquant"),
        ({"quant_method": "mxfp4"}, "MXFP4 format.*without this plugin"),
    ],
)
def test_a_variant_that_we_do_not_decode_is_named(config, cause):
    with pytest.raises(AsymMoEError, match=cause):
        quant_config(config)


@pytest.mark.parametrize(
    ("pattern", "excluded", "quantized"),
    [
        ("model.layers.1.self_attn*", "model.layers.1.self_attn.q_proj", "model.layers.10.mlp.up"),
        ("*.mlp.up", "model.layers.1.mlp.up", "model.layers.1.mlp.up_proj"),
        ("*layers.[!0-2].?p", "model.layers.3.up", "model.layers.2.up"),
        ("shared_expert", "model.mlp.shared_expert.up", "model.mlp.shared_experts.up"),
    ],
)
def test_modelopts_wildcards(pattern, excluded, quantized):
    config = quant_config(modelopt_section(ignore=[pattern])).renamed
    assert (config.scheme_of(excluded), str(config.scheme_of(quantized))) == (None, "nvfp4")
