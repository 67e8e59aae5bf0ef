"""Each rank of each kind of parallelism, built alone from the whole checkpoint."""

import pytest
import torch
from vllm.distributed.eplb.eplb_state import EplbState

from testing.oracle import UNGATED, clamped_swiglu, gated
from tests.plugin.checkpoints import GATED, PREFIX, Experts, group, section
from tests.plugin.ranks import Rank, assert_close, assert_serves, quant_config
from vllm_asym_moe.plugin.errors import AsymMoEError

EXPERT_PARALLEL = {"parallel_config__enable_expert_parallel": True}
BALANCED = EXPERT_PARALLEL | {"parallel_config__enable_eplb": True}

RELU2 = dict(activation="relu2_no_mul", formula=UNGATED["relu2"])
# Hidden size, intermediate size, and what else sets the family apart.
FAMILIES = {
    "Qwen3-30B-A3B": (2048, 768, {}),
    "Qwen3-235B": (4096, 1536, {}),
    "Qwen3.5-35B, Qwen3.6-35B, Qwen3-Next": (2048, 512, {}),
    "Qwen3.5-122B": (3072, 1024, {}),
    "GLM-4.5-Air": (4096, 1408, {}),
    "MiniMax-M2.5": (3072, 1536, {}),
    "Kimi-K2": (7168, 2048, {}),
    "Gemma-4": (2816, 704, dict(activation="gelu_tanh", formula=gated(UNGATED["gelu_tanh"]))),
    "Nemotron-3 Nano": (2688, 1856, RELU2),
    "Nemotron-3 Super": (1024, 2688, RELU2),
    "gpt-oss": (2880, 2880, dict(activation="swigluoai", formula=clamped_swiglu)),
    "Mixtral-8x7B": (4096, 14336, {}),
    "granite-3.1-1b-a400m": (1024, 512, {}),
}


@pytest.mark.parametrize("size", [32, 128])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_channels_at_each_tensor_parallel_size(family, size):
    hidden, intermediate, layer = FAMILIES[family]
    # No rank cuts the hidden size, so only what it leaves of a group of 128 matters.
    hidden = hidden % 128 or 128
    names = GATED[1:] if layer is RELU2 else GATED
    experts = Experts(2, hidden, intermediate, names, bias=family == "gpt-oss", size=size)
    tensors = experts.tensors()
    for ranks in (1, 2, 4, 8):
        assert_serves(experts, section(group(size=size)), ranks, tensors, **layer)


def held_bytes(rank):
    return sum(parameter.nbytes for parameter in rank.layer.parameters())


@pytest.mark.parametrize("size", [32, 128])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_rank_allocates_only_its_share_of_the_real_shape(family, size):
    hidden, intermediate, _ = FAMILIES[family]
    shape = Experts(0, hidden, intermediate)
    shape.count, config = 2, quant_config(section(group(size=size)))
    for ranks in (1, 2, 4, 8):
        share = intermediate // ranks
        # A shard that splits groups is padded by less than 16 channels in front and 32 behind,
        # at worst with a scale for every 16.
        channels, group_size = (share, size) if share % size == 0 else (share + 48, 16)
        bound = 2 * 3 * hidden * channels * (4 + (16 + 4) / group_size) / 8
        # A cache line of codes and a group may follow each panel of 64 rows, and each matrix.
        gaps = 2 * ((2 * channels + hidden) / 64 + 2) * (128 + 64 * (16 + 4) / 8)
        for rank in range(ranks):
            built = Rank(shape, config, rank, ranks, params_dtype=torch.float16)
            assert held_bytes(built) <= 1.005 * bound + gaps


def test_actorder_static_at_two_ranks_shards_the_down_scales():
    assert_serves(Experts(2, 64, 768), section(group(actorder="static")), size=2)


@pytest.mark.parametrize("placement", ["linear", "round_robin"])
@pytest.mark.parametrize(("count", "size"), [(4, 2), (5, 2), (7, 4)])
def test_expert_parallel(count, size, placement):
    options = EXPERT_PARALLEL | {"parallel_config__expert_placement_strategy": placement}
    grouped = dict(use_grouped_topk=True, num_expert_group=count, topk_group=2)
    experts = Experts(count, 64, 96, bias=True)
    ranks = assert_serves(experts, size=size, tokens=20, options=options, **grouped)
    held = [len(rank.layer.w2_weight_packed) for rank in ranks]
    assert sum(held) == count
    assert max(held) - min(held) <= 1


def test_padding_rows_are_skipped_on_the_rank_with_the_last_expert():
    experts = Experts(4)
    x, weights, ids = experts.inputs()
    ids[0], ids[1], weights[0] = -1, torch.tensor([2, 3]), float("nan")
    result = Rank(experts, None, 1, 2, EXPERT_PARALLEL).load(experts.tensors())(x, weights, ids)
    assert_close(result, experts.answer(x, weights, torch.where(ids >= 2, ids, -1)))


def test_data_parallel_ranks_share_the_channels():
    """Without expert parallelism vLLM gathers every rank's tokens, and cuts the experts."""
    options = {"across": ("_DP", "_EP")}
    ranks = assert_serves(Experts(intermediate=96), size=2, options=options)
    assert [rank.layer.moe_config.dp_size for rank in ranks] == [2, 2]


def test_load_balancing_moves_experts_between_ranks():
    forms = [{}, {"bits": 8}, {"symmetric": True}, {"size": 64}]
    groups = (group(**form, targets=[rf"re:.*experts\.{e}\."]) for e, form in enumerate(forms))
    experts, config = Experts(4, bias=True, form_of=lambda e, _: forms[e]), section(*groups)
    layer = dict(enable_eplb=True, num_redundant_experts=2)
    ranks = [Rank(experts, config, r, 2, BALANCED, **layer).load(experts.tensors()) for r in (0, 1)]
    logical = torch.tensor(EplbState.build_initial_global_physical_to_logical_map(4, 2))
    x, weights, _ = experts.inputs(6)
    physical = torch.arange(12).view(6, 2).int() % 6

    def assert_right():
        total = sum(rank(x, weights, physical) for rank in ranks)
        assert_close(total, experts.answer(x, weights, logical[physical]))

    assert_right()
    # vLLM copies the rows of these tensors from rank to rank, and does nothing more.
    order = torch.tensor([5, 3, 2, 4, 1, 0])
    for first, second in zip(*(rank.layer.get_expert_weights() for rank in ranks), strict=True):
        first[:], second[:] = torch.cat([first, second])[order].chunk(2)
    logical = logical[order]
    assert_right()


def test_load_balancing_refuses_layers_of_different_sizes():
    config = quant_config(section(group(), group(8, targets=[r"re:model\.layers\.1\..*"])))
    Rank(Experts(4), config, 0, 2, BALANCED, enable_eplb=True)
    with pytest.raises(AsymMoEError, match="--enable-eplb needs experts of one size"):
        Rank(Experts(4), config, 0, 2, BALANCED, enable_eplb=True, prefix=PREFIX.replace("0", "1"))
