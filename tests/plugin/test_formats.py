"""Every stored form of the weights gives the float64 answer through a real vLLM layer."""

from functools import partial
from inspect import signature

import pytest
import torch
from torch.profiler import profile
from vllm.model_executor.layers.fused_moe import RoutedExperts

from tests.plugin.checkpoints import PREFIX, Experts, group, pack_by_hand, section
from tests.plugin.ranks import (
    Rank,
    assert_close,
    assert_serves,
    quant_config,
)
from vllm_asym_moe.core import packing


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("size", [16, 32, 48, 64, 128, 256, None])
def test_group_sizes_with_a_ragged_last_group(bits, size):
    experts = Experts(hidden=160, intermediate=224, bits=bits, size=size)
    assert_serves(experts, section(group(bits, size)))


def test_704_columns_store_six_groups_of_128():
    experts = Experts(2, intermediate=704, size=128)
    assert experts.tensors()["0.down_proj.weight_scale"].shape == (128, 6)
    assert_serves(experts, section(group(size=128)))


@pytest.mark.parametrize("padded_words", [False, True])
@pytest.mark.parametrize("bits", [2, 3, 5, 6, 7])
def test_odd_widths_in_both_packings_on_two_ranks(bits, padded_words):
    experts = Experts(2, hidden=64, intermediate=96, bits=bits)
    tensors = experts.tensors(pack=partial(pack_by_hand, padded_words=padded_words))
    assert_serves(experts, section(group(bits)), size=2, tensors=tensors)


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_unpacked_zero_points(bits):
    experts = Experts(bits=bits)
    assert_serves(experts, section(group(bits)), 2, experts.tensors(packed_zeros=False))


@pytest.mark.parametrize("bits", [2, 4, 6, 8])
def test_symmetric_weights(bits):
    assert_serves(Experts(bits=bits, symmetric=True), section(group(bits, symmetric=True)), 2)


def test_symmetric_weights_stored_with_idle_zero_points():
    experts = Experts(symmetric=True)
    for weight in experts.weights.values():
        weight.symmetric = False
    tensors = experts.tensors(packed_zeros=False)
    assert_serves(experts, section(group(symmetric=True)), tensors=tensors)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_scales_keep_the_checkpoints_dtype(dtype, scale_dtype):
    (rank,) = assert_serves(Experts(dtype=scale_dtype), params_dtype=dtype)
    assert rank.layer.w2_weight_scale.dtype == scale_dtype


def test_scales_of_mixed_dtypes_are_not_rounded():
    dtypes = [torch.bfloat16, torch.float16, torch.bfloat16]
    assert_serves(Experts(form_of=lambda expert, name: {"dtype": dtypes[expert]}))


def test_schemes_that_differ_by_projection():
    forms = {"gate_proj": (4, 64), "up_proj": (3, None), "down_proj": (8, 32)}
    config = section(*(group(*form, targets=[f"re:.*{name}$"]) for name, form in forms.items()))
    experts = Experts(form_of=lambda _, name: dict(zip(("bits", "size"), forms[name], strict=True)))
    assert_serves(experts, config, size=4)


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_schemes_that_differ_by_expert(expert_parallel):
    forms = [{}, {"symmetric": True}, {"bits": 8, "size": 128}, {"size": 48}, {}]
    groups = (group(**form, targets=[rf"re:.*experts\.{e}\."]) for e, form in enumerate(forms))
    experts = Experts(len(forms), form_of=lambda expert, _: forms[expert])
    options = {"parallel_config__enable_expert_parallel": expert_parallel}
    assert_serves(experts, section(*groups), size=2, options=options)


def test_int4_in_early_layers_and_int8_in_late_ones():
    config = quant_config(section(group(), group(8, targets=[r"re:model\.layers\.1\..*"])))
    assert_serves(Experts(), config)
    assert_serves(Experts(bits=8), config, prefix=PREFIX.replace(".0.", ".1."))


# With 64 channels, gate and up together are as tall as the hidden size, like granite's. vLLM 0.27
# then takes the stack for transposed.
@pytest.mark.parametrize("intermediate", [64, 96])
@pytest.mark.parametrize("separator", [".weight_", "_"])
def test_stacked_tensors(separator, intermediate):
    experts = Experts(intermediate=intermediate)
    config = quant_config(section(group(targets=[r"re:.*experts\.(gate_up|down)_proj$"])))
    tensors = experts.stacked(separator)
    assert_serves(experts, config, size=2, tensors=tensors)


def test_stacked_zero_points_that_vllm_cuts_inside_a_word():
    experts, config = Experts(intermediate=96, bits=3), quant_config(section(group(3)))
    tensors = experts.stacked("_", pack=partial(pack_by_hand, padded_words=True))
    assert_serves(experts, config, size=2, tensors=tensors)


def test_a_model_that_passes_its_own_share_of_a_stack():
    experts = Experts(4)
    tensors, inputs, total = experts.tensors(), experts.inputs(), 0
    for index in range(2):
        rank = Rank(experts, None, index, 2, {"parallel_config__enable_expert_parallel": True})
        rank.feed({})
        for shard, name in zip(("w1", "w3", "w2"), experts.names, strict=True):
            for suffix in ("weight_packed", "weight_scale", "weight_zero_point"):
                param = getattr(rank.layer, f"{'w2' if shard == 'w2' else 'w13'}_{suffix}")
                share = torch.stack([tensors[f"{2 * index + e}.{name}.{suffix}"] for e in (0, 1)])
                param.weight_loader(param, share, suffix, shard, 2 * index)
        total += rank.process()(*inputs)
    assert_close(total, experts.answer(*inputs))


def test_transformers_names_for_a_model_that_wants_w1():
    experts, config = Experts(names=("w1", "w3", "w2")), quant_config()
    rank = Rank(experts, config)
    tensors = {
        name.replace("w1", "gate_proj").replace("w3", "up_proj").replace("w2", "down_proj"): tensor
        for name, tensor in experts.tensors().items()
    }
    inputs = experts.inputs()
    rank.load(tensors)
    assert_close(rank(*inputs), experts.answer(*inputs))


def test_stacks_of_a_model_whose_unquantized_stacks_are_transposed():
    if "is_fused_checkpoint_transposed" not in signature(RoutedExperts).parameters:
        pytest.skip("this release goes by the shapes instead")
    experts, config = Experts(intermediate=512), quant_config()  # down's zero points are square
    tensors = experts.stacked("_")
    assert_serves(experts, config, tensors=tensors, is_fused_checkpoint_transposed=True)


def test_a_layer_is_never_repacked_all_at_once(monkeypatch):
    monkeypatch.setattr(packing, "WEIGHTS_AT_ONCE", 2 * 256 * 128)  # two experts' gate and up

    def largest_allocation(count):
        experts = Experts(count)
        rank, tensors, inputs = Rank(experts), experts.tensors(), experts.inputs()
        with profile(profile_memory=True) as recorded:
            rank.load(tensors)
        assert_close(rank(*inputs), experts.answer(*inputs))
        return max(event.self_cpu_memory_usage for event in recorded.events())

    assert largest_allocation(8) == largest_allocation(2)
