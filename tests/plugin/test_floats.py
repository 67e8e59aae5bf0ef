"""NVFP4, MXFP4 and FP8 in real vLLM layers, with the other features on, against float64."""

import random
import re
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.model_executor.layers.linear import MergedColumnParallelLinear

from testing.oracle import clamped_swiglu
from tests.plugin.adapters import stand_in_for_a_gpu
from tests.plugin.checkpoints import GATED, PREFIX, Experts, Weight, group, section
from tests.plugin.dense import NAME, OURS, dense_layer, kernel_of, load_dense
from tests.plugin.floats import FORMS, FloatWeight, float_experts, float_group
from tests.plugin.ranks import Rank, assert_close, assert_serves, job, quant_config
from tests.plugin.test_decoders import EXPERT_PARALLEL, held_weights
from tests.plugin.test_lora import assert_adapts
from vllm_asym_moe.plugin.errors import AsymMoEError
from vllm_asym_moe.plugin.moe import method

each_form = pytest.mark.parametrize("form", FORMS, ids="-".join)
seeded = settings(max_examples=12, derandomize=True, database=None, deadline=None)
MODELOPT, NVFP4, MXFP4 = ("modelopt", "nvfp4"), ("ct", "nvfp4"), ("ct", "mxfp4")
FP8 = "modelopt", "fp8"


@each_form
@seeded
@given(data=st.data())
def test_experts_keep_every_value_under_any_sharding(form, data):
    hidden, intermediate = (32 * data.draw(st.integers(1, 5)) for _ in range(2))
    ranks, seed = data.draw(st.sampled_from([1, 2, 4, 8])), data.draw(st.integers(0, 999))
    options = data.draw(st.sampled_from([{}, {"across": ("_DP", "_EP")}, EXPERT_PARALLEL]))
    whole_experts, ranks = (True, 2) if options == EXPERT_PARALLEL else (False, ranks)
    experts = float_experts(form, 3, hidden, intermediate, seed=seed, bias=seed % 2)
    tensors = list(experts.tensors().items())
    random.Random(seed).shuffle(tensors)
    shards = assert_serves(experts, FORMS[form], ranks, dict(tensors), options=options)

    held = [list(held_weights(rank)) for rank in shards]
    own = [[each] for own in held for each in own] if whole_experts else zip(*held, strict=True)
    for expert, parts in enumerate(own):
        for axis, name, found in zip((0, 0, 1), GATED, zip(*parts, strict=True), strict=True):
            assert torch.cat(found, axis).equal(experts.weights[expert, name].values())


@each_form
@seeded
@given(data=st.data())
def test_dense_layers_under_any_sharding(form, data):
    ranks, by = (
        data.draw(st.sampled_from([1, 2, 4, 8])),
        data.draw(st.sampled_from(["row", "column"])),
    )
    shape = 8 * data.draw(st.integers(1, 12)), 32 * data.draw(st.integers(1, 7))
    torch.manual_seed(data.draw(st.integers(0, 999)))
    weight, x = FloatWeight(*shape, *form), torch.randn(3, shape[1])
    layers = [dense_layer(FORMS[form], weight.tensors(), shape, by, r, ranks) for r in range(ranks)]
    if by == "row":
        result = sum(layer(part) for layer, part in zip(layers, x.chunk(ranks, -1), strict=True))
    else:
        result = torch.cat([layer(x) for layer in layers], -1)
    assert_close(result, x.double() @ weight.values().T)
    assert kernel_of(layers[0]) == OURS


@each_form
def test_each_part_of_a_fused_dense_layer_keeps_its_tensors_scale(form):
    torch.manual_seed(0)
    parts, x = [FloatWeight(rows, 64, *form) for rows in (48, 80)], torch.randn(3, 64)
    config = quant_config(FORMS[form])
    with job(1, 2, quant_config=config):
        own = dict(bias=False, params_dtype=torch.float32, prefix=NAME, return_bias=False)
        layer = MergedColumnParallelLinear(64, [48, 80], quant_config=config, **own)
        load_dense(layer, *(part.tensors() for part in parts))
    assert_close(layer(x), x.double() @ torch.cat([p.values().chunk(2)[1] for p in parts]).T)


def fused(experts, expert):
    gate, up = (experts.weights[expert, name].tensors() for name in GATED[:2])
    return {s: torch.cat([torch.atleast_1d(gate[s]), torch.atleast_1d(up[s])]) for s in gate}


@each_form
@pytest.mark.parametrize("stacked", [False, True])
def test_gate_and_up_as_one_weight_with_a_scale_for_each(form, stacked):
    experts = float_experts(form, intermediate=256 if "blocks" in form[1] else 96)
    each = [
        {f"gate_up_proj.{suffix}": tensor for suffix, tensor in fused(experts, e).items()}
        | {f"down_proj.{s}": t for s, t in experts.weights[e, "down_proj"].tensors().items()}
        for e in range(experts.count)
    ]
    tensors = {f"{e}.{name}": t for e, own in enumerate(each) for name, t in own.items()}
    if stacked:
        tensors = {name: torch.stack([own[name] for own in each]) for name in each[0]}
    assert_serves(experts, FORMS[form], 2, tensors)


def test_gate_and_up_that_share_a_block_are_refused():
    form = "modelopt", "fp8 blocks inv"
    tensors = {f"0.gate_up_proj.{s}": t for s, t in FloatWeight(192, 128, *form).tensors().items()}
    with pytest.raises(AsymMoEError, match="gate and up share blocks"):
        Rank(float_experts(form, intermediate=96), FORMS[form]).load(tensors)


def test_one_scale_for_a_whole_stack():
    experts = float_experts(MODELOPT)
    for weight in experts.weights.values():
        weight.factor = torch.tensor(1e-4)
    tensors = {
        f"{name}.{suffix}": torch.stack(
            [experts.weights[e, name].tensors()[suffix] for e in range(3)]
        )
        for name in GATED
        for suffix in ("weight", "weight_scale")
    }
    tensors |= {f"{name}.weight_scale_2": torch.tensor(1e-4) for name in GATED}
    assert_serves(experts, FORMS[MODELOPT], tensors=tensors)


def mixed(forms):
    """Experts and their config, with an element for each pattern of `EXPERT.PROJECTION`."""

    def weight(rows, columns, element):
        return (
            Weight(rows, columns)
            if element == "int4"
            else FloatWeight(rows, columns, "ct", element)
        )

    def form_of(expert, name):
        return {"element": next(forms[p] for p in forms if re.match(p, f"{expert}.{name}"))}

    groups = [
        group(targets=targets) if element == "int4" else float_group(element, targets)
        for pattern, element in forms.items()
        for targets in [[rf"re:.*experts\.{pattern}"]]
    ]
    return Experts(weight=weight, form_of=form_of), section(*groups)


@pytest.mark.parametrize(
    ("first", "down"), [("nvfp4", "int4"), ("int4", "mxfp4"), ("mxfp4", "nvfp4")]
)
def test_down_in_another_element(first, down):
    assert_serves(*mixed({r"\d.(gate|up)": first, r"\d.down": down}), size=8)


def test_two_elements_in_one_matrix_are_refused():
    with pytest.raises(AsymMoEError, match="mxfp4 and nvfp4 cannot share a matrix"):
        Rank(*mixed({"0": "nvfp4", "[12]": "mxfp4"}))


def test_without_the_flag_float4_beside_integers_stays_vllms():
    _, config = mixed({"0": "nvfp4", "[12]": "int4"})
    nvfp4, int4 = quant_config(config, "asym_moe_auto").renamed.schemes
    assert (nvfp4.format, bool(nvfp4.unsupported), int4.unsupported) == (None, True, None)


def test_another_moe_backend_is_refused():
    with pytest.raises(AsymMoEError, match=r"--moe-backend triton.*nvfp4 to no other kernel"):
        Rank(float_experts(NVFP4), FORMS[NVFP4], options={"kernel_config__moe_backend": "triton"})


def test_load_balancing_moves_the_tensors_scales_too():
    experts = float_experts(MODELOPT, 4)
    options = EXPERT_PARALLEL | {"parallel_config__enable_eplb": True}
    ranks = [Rank(experts, FORMS[MODELOPT], r, 2, options, enable_eplb=True) for r in (0, 1)]
    held = (rank.load(experts.tensors()).layer.get_expert_weights() for rank in ranks)
    for first, second in zip(*held, strict=True):
        first[:], second[:] = torch.cat([second, first]).chunk(2)
    x, weights, ids = experts.inputs(8)
    assert_close(
        sum(rank(x, weights, (ids + 2) % 4) for rank in ranks), experts.answer(x, weights, ids)
    )


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("form", "tokens"),
    [(MODELOPT, 1), *(pytest.param(f, 24, marks=pytest.mark.release) for f in (MXFP4, NVFP4, FP8))],
)
def test_lora_on_the_kernels_with_a_split_group_and_a_bias(monkeypatch, form, tokens):
    stand_in_for_a_gpu(partial(monkeypatch.setattr, raising=False))
    monkeypatch.setattr(method, "check_experts", mock.Mock(return_value=None))  # slow, interpreted
    experts = float_experts(form, 2, 64, 96, bias=True)
    layer = dict(activation="swigluoai", formula=[clamped_swiglu])
    assert_adapts(experts, FORMS[form], 4 if tokens > 1 else 2, tokens, **layer)


def with_byte(byte):
    def damaged(tensor):
        tensor.view(torch.uint8)[-1, -1] = byte
        return tensor

    return damaged


DAMAGE = [
    (MODELOPT, "weight_scale", with_byte(0x7F), "holds nan"),
    (NVFP4, "weight_scale", with_byte(0xFF), "holds nan"),
    (MXFP4, "weight_scale", with_byte(0xFF), "holds nan"),
    (("quark", "mxfp4"), "weight_scale", with_byte(0xFF), "holds nan"),
    (MODELOPT, "weight_scale_2", lambda t: t * torch.nan, "holds nan"),
    (MODELOPT, "weight_scale_2", lambda t: t / 0, "holds inf"),
    (NVFP4, "weight_global_scale", lambda t: t * 0, r"holds \[0.0\]"),
    (NVFP4, "weight_global_scale", lambda t: t / 0, r"holds \[inf\]"),
    (("modelopt", "mxfp8"), "weight_scale", with_byte(0xFF), "holds nan"),
    (FP8, "weight", with_byte(0x7F), "holds nan"),
    (FP8, "weight", with_byte(0xFF), "holds nan"),
    (FP8, "weight_scale", lambda t: t * torch.nan, "holds nan"),
    (MODELOPT, "weight_scale_2", None, ""),
    (MODELOPT, "weight_scale_2", lambda t: t.expand(2), r"is float32 \[2\]"),
    (MODELOPT, "weight_scale", lambda t: t[:, :4], "disagrees with its 4 groups"),
    (MODELOPT, "weight_scale", lambda t: t.view(torch.uint8), "needs float8_e4m3fn"),
    (MXFP4, "weight_scale", lambda t: t.float(), "needs uint8"),
]


@pytest.mark.parametrize(("form", "suffix", "damage", "cause"), DAMAGE)
def test_a_wrong_tensor_of_an_expert_is_named(form, suffix, damage, cause):
    experts, key = float_experts(form), f"1.down_proj.{suffix}"
    tensors = experts.tensors()
    stored = tensors.pop(key)
    with pytest.raises(AsymMoEError, match=f"{re.escape(f'{PREFIX}.{key}')}.*{cause}"):
        Rank(experts, FORMS[form]).load(tensors | ({key: damage(stored)} if damage else {}))


@pytest.mark.parametrize(("form", "suffix", "damage", "cause"), DAMAGE)
def test_a_wrong_tensor_of_a_dense_layer_is_named(form, suffix, damage, cause):
    tensors = FloatWeight(64, 128, *form).tensors()
    stored = tensors.pop(suffix)
    with pytest.raises(AsymMoEError, match=f"{re.escape(f'{NAME}.{suffix}')}.*{cause}"):
        dense_layer(FORMS[form], tensors | ({suffix: damage(stored)} if damage else {}))


def test_the_scales_of_activations_play_no_part():
    experts = float_experts(MODELOPT)
    tensors = {n: t * torch.nan if "input" in n else t for n, t in experts.tensors().items()}
    assert_serves(experts, FORMS[MODELOPT], tensors=tensors)


@pytest.mark.parametrize("columns", [96, 160])
def test_a_dense_weight_of_another_width_is_refused(columns):
    with pytest.raises(AsymMoEError, match=f"{NAME}.*128"):
        dense_layer(FORMS[MODELOPT], FloatWeight(64, columns, *MODELOPT).tensors())


def test_codes_and_plain_weights_are_told_apart_though_both_are_called_weight():
    experts, quantized = float_experts(MODELOPT), FORMS[MODELOPT]
    plain = quantized | {"ignore": ["model.layers.0*"]}
    with pytest.raises(AsymMoEError, match=r"0\.gate_proj\.weight is stored unquantized"):
        Rank(experts, quantized).load({"0.gate_proj.weight": torch.ones(128, 128)})
    with pytest.raises(AsymMoEError, match=r"0\.gate_proj\.weight is quantized"):
        Rank(experts, plain).load(experts.tensors())
    with pytest.raises(AsymMoEError, match=r"o_proj\.weight is quantized"):
        dense_layer(plain, FloatWeight(64, 128, *MODELOPT).tensors())
