"""Data that contradicts its config stops the load, with the tensor's name and what to do."""

import re

import pytest
import torch

from tests.plugin.checkpoints import GATED, PREFIX, Experts, group, section
from tests.plugin.ranks import Rank, assert_serves
from vllm_asym_moe.plugin.errors import AsymMoEError

REQUIRED = ("weight_packed", "weight_scale", "weight_zero_point")


def refusal(experts, tensors, config=None, **layer):
    with pytest.raises(AsymMoEError) as caught:
        Rank(experts, config, **layer).load(tensors)
    return str(caught.value)


def with_one(value):
    def damage(tensor):
        damaged = tensor.float()
        damaged[-1, -1] = value
        return damaged

    return damage


@pytest.mark.parametrize("suffix", [*REQUIRED, "bias"])
@pytest.mark.parametrize("projection", GATED)
def test_a_missing_tensor(projection, suffix):
    experts, name = Experts(bias=True), f"1.{projection}.{suffix}"
    tensors = experts.tensors()
    del tensors[name]
    assert f"lacks {PREFIX}.{name}. Download" in refusal(experts, tensors)


def test_a_symmetric_checkpoint_under_an_asymmetric_config():
    experts = Experts(symmetric=True)
    assert "0.gate_proj.weight_zero_point and 8 more" in refusal(experts, experts.tensors())


@pytest.mark.parametrize(
    ("suffix", "damage", "said"),
    [
        ("weight_packed", lambda t: t[:-8], r"is int32 \[120, 16\].* needs int32 \[128, 16\]"),
        ("weight_packed", lambda t: t.repeat(2, 1), r"needs int32 \[128, 16\]"),
        ("weight_packed", lambda t: t.long(), "is int64 .* needs int32"),
        ("weight_packed", lambda t: t.flatten(), r"is int32 \[2048\]"),
        ("weight_scale", lambda t: t[:, :1], "group size disagrees with its 1 groups"),
        ("weight_scale", lambda t: t[0, 0], r"is float16 \[\]"),
        ("weight_scale", lambda t: t.int(), "needs float16/bfloat16/float32"),
        ("weight_scale", with_one(float("nan")), "not finite"),
        ("weight_scale", with_one(float("-inf")), "not finite"),
        ("weight_zero_point", lambda t: t.T.contiguous(), r"is int32 \[4, 16\].*int32 \[16, 4\]"),
        ("weight_zero_point", lambda t: t.half(), "is float16"),
        ("weight_zero_point", lambda _: torch.full((128, 4), 8).char(), "between -8 and 7"),
        ("weight_shape", lambda t: t * 2, r"says \[256, 256\]"),
        ("weight_g_idx", lambda _: torch.arange(128).flip(0) // 32, "reorders the columns"),
        ("weight_g_idx", lambda _: (torch.arange(128) + 16) // 48, "reorders the columns"),
        ("weight_global_scale", lambda _: torch.ones(1), "is no tensor of an expert"),
        ("weight", lambda _: torch.zeros(128, 128), "stored unquantized.*ignore list"),
        ("bias", lambda _: torch.ones(128), "without a bias"),
    ],
)
@pytest.mark.parametrize("projection", ["up_proj", "down_proj"])
def test_a_damaged_tensor(projection, suffix, damage, said):
    experts, name = Experts(), f"2.{projection}.{suffix}"
    tensors = experts.tensors()
    tensors[name] = damage(tensors.get(name)).clone()
    assert re.search(f"{PREFIX}.{name} .*{said}", refusal(experts, tensors, size=2))


def test_a_scale_beyond_fp16_is_refused_only_in_fp16():
    experts = Experts(dtype=torch.bfloat16)
    experts.weights[0, "down_proj"].scale[0, 0] = 1e5
    message = refusal(experts, experts.tensors(), params_dtype=torch.float16)
    assert re.search(r"0\.down_proj\.weight_scale holds 99840.*--dtype bfloat16", message)
    assert_serves(experts, params_dtype=torch.bfloat16)


def test_scales_that_span_more_than_the_kernels_hold():
    experts = Experts(dtype=torch.bfloat16)
    experts.weights[1, "up_proj"].scale[5, 0] *= 2.0**32
    assert re.search(
        f"{PREFIX}: up: in expert 1, row 5 has scales", refusal(experts, experts.tensors())
    )


def test_no_default_replaces_the_checkpoints_group_size():
    experts = Experts(size=128)
    assert "group size disagrees" in refusal(experts, experts.tensors(), section(group(size=32)))


@pytest.mark.parametrize("packed", [True, False])
def test_zero_points_under_a_symmetric_config(packed):
    experts = Experts()
    message = refusal(experts, experts.tensors(packed_zeros=packed), section(group(symmetric=True)))
    assert "weight_zero_point is not zero, but the config says symmetric" in message


def test_a_stack_with_more_experts_than_the_config():
    tensors = {name: t for name, t in Experts(4).stacked("_").items() if "shape" not in name}
    assert "holds an expert 3" in refusal(Experts(), tensors)


def test_idle_tensors_change_nothing():
    experts = Experts()
    idle = {
        "0.up_proj.weight_g_idx": torch.arange(128) // 32,
        "1.up_proj.weight_g_idx": torch.full((128,), -1),
        "0.up_proj.bias": torch.zeros(128),
        "0.down_proj.input_scale": torch.ones(1),
    }
    assert_serves(experts, tensors=experts.tensors() | idle)
