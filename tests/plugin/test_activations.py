"""Everything that vLLM's MoE layer can ask for between the two matrices, against float64."""

from functools import partial

import pytest
import torch
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from testing.oracle import UNGATED, clamped_swiglu, gated, situ, swiglu_step
from tests.plugin.checkpoints import Experts
from tests.plugin.ranks import Rank, assert_close, assert_serves
from vllm_asym_moe.plugin.errors import AsymMoEError

# vLLM's name, the layer's parameters, and the formula.
CASES = [
    *((name, {}, gated(function)) for name, function in UNGATED.items()),
    *((f"{name}_no_mul", {}, function) for name, function in UNGATED.items()),
    ("silu", dict(swiglu_limit=2.0), partial(clamped_swiglu, limit=2, alpha=1, beta=0)),
    ("swigluoai", {}, clamped_swiglu),
    (
        "swigluoai_uninterleave",
        dict(swiglu_limit=3.0, swiglu_alpha=1.5, swiglu_beta=0.5),
        partial(clamped_swiglu, limit=3, alpha=1.5, beta=0.5),
    ),
    (
        "swigluoai_uninterleave",
        dict(swiglu_limit=3.0),
        partial(clamped_swiglu, limit=3, alpha=1, beta=0),
    ),
    ("swiglustep", {}, partial(swiglu_step, limit=7)),
    ("swiglustep", dict(swiglu_limit=2.0), partial(swiglu_step, limit=2)),
    ("situ", dict(activation_situ_beta=2.0), partial(situ, gate_cap=2)),
    (
        "situ",
        dict(activation_situ_beta=2.0, activation_situ_linear_beta=-1.0),
        partial(situ, gate_cap=2),
    ),
    (
        "situ",
        dict(activation_situ_beta=4.0, activation_situ_linear_beta=3.0),
        partial(situ, gate_cap=4, up_cap=3),
    ),
]


def loud(activation, **sizes):
    """Experts whose gate and up reach past every clamp."""
    ungated = {"names": ("up_proj", "down_proj")} if activation.endswith("_no_mul") else {}
    experts = Experts(**ungated, **sizes)
    for weight in experts.weights.values():
        weight.scale *= 8
    return experts


def test_the_cases_cover_this_release():
    assert {each.value for each in MoEActivation} <= {name for name, _, _ in CASES}


@pytest.mark.parametrize(("name", "parameters", "formula"), CASES)
def test_each_activation_with_bias_on_two_ranks(name, parameters, formula):
    if name not in [each.value for each in MoEActivation]:
        pytest.skip("this release has no such activation")
    assert_serves(loud(name, bias=True), size=2, formula=formula, activation=name, **parameters)


def test_a_parameter_that_the_activation_has_no_use_for_is_not_dropped():
    with pytest.raises(AsymMoEError, match="'gelu' takes no limit"):
        Rank(Experts(), activation="gelu", swiglu_limit=7.0)


def test_gate_and_up_stored_as_one_interleaved_weight():
    experts = loud("swigluoai", bias=True)
    if "experts.0.gate_up_proj." not in str(
        Rank(experts).layer.get_expert_mapping(include_fused=True)
    ):
        pytest.skip("this release maps no such name")
    tensors = {name: t for name, t in experts.tensors().items() if "down_proj" in name}
    for e in range(experts.count):
        tensors |= {f"{e}.gate_up_proj.{name}": t for name, t in experts.gate_up(e, True).items()}
    assert_serves(experts, size=2, tensors=tensors, formula=clamped_swiglu, activation="swigluoai")


def test_router_weight_on_the_input():
    experts = Experts(bias=True)
    x, weights, ids = experts.inputs(top_k=1)
    rank = Rank(experts, top_k=1, apply_router_weight_on_input=True).load(experts.tensors())
    expected = experts.answer(x.double() * weights, torch.ones_like(weights), ids)
    assert_close(rank(x, weights, ids), expected)
