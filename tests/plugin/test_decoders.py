"""Every format, in order or reordered, keeps each weight's value under every sharding."""

import random
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.plugin.checkpoints import GATED, Experts, Weight
from tests.plugin.ranks import Rank, assert_serves
from tests.plugin.writers import WRITERS, fit
from vllm_asym_moe.core.panels import from_panels
from vllm_asym_moe.formats.base import WeightSpec
from vllm_asym_moe.formats.dense import unpacked
from vllm_asym_moe.formats.detect import parse_section
from vllm_asym_moe.plugin.errors import AsymMoEError

each_writer = pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
seeded = settings(max_examples=25, derandomize=True, database=None, deadline=None)
EXPERT_PARALLEL = {"parallel_config__enable_expert_parallel": True}


def draw_scheme(draw, writer):
    form = {
        "bits": draw(st.sampled_from(writer.widths)),
        "size": draw(st.sampled_from(getattr(writer, "sizes", [16, 32, 64, 128, None]))),
        "symmetric": draw(st.booleans()),
    }
    return form, bool(writer.reorders and form["size"] and draw(st.booleans()))


def held_weights(rank):
    """Gate, up and down of each local expert, in the order of the rank's own inputs."""
    experts = rank.method.packed(rank.layer)
    layout, hidden = experts.layout, experts.layout.hidden_size
    channels = slice(layout.lead, layout.down.columns)
    for index in range(experts.num_experts):
        gate_up, down = (
            from_panels(matrix, index).dequantize(torch.float64)[0]
            for matrix in (experts.gate_up, experts.down)
        )
        gate, up = gate_up[0::2][channels, :hidden], gate_up[1::2][channels, :hidden]
        if experts.order is not None:
            gate, up = (
                gate[:, experts.order[index, 0].argsort()],
                up[:, experts.order[index, -1].argsort()],
            )
        yield gate, up, down[:hidden, channels]


def by_channel(gate, up, down):
    """A channel is a row of gate and of up with a column of down. Their order means nothing."""
    return torch.cat([gate, up, down.T], 1).unique(dim=0, return_counts=True)


@each_writer
@seeded
@given(data=st.data())
def test_experts(writer, data):
    form, reordered = draw_scheme(data.draw, writer)
    hidden, intermediate = (32 * data.draw(st.integers(1, 6)) for _ in range(2))
    ranks, whole_experts = data.draw(st.sampled_from([1, 2, 4, 8])), data.draw(st.booleans())
    whole_experts &= ranks == 2
    up_apart, seed = data.draw(st.booleans()), data.draw(st.integers(0, 999))

    def order(expert, name):
        own = GATED.index(name) if up_apart or name == "down_proj" else 0
        return {"order": seed + 3 * expert + own} if reordered else {}

    experts = Experts(3, hidden, intermediate, form_of=order, seed=seed, **form)
    fit(writer, *experts.weights.values())
    tensors = list(experts.tensors(writer=writer).items())
    random.Random(seed).shuffle(tensors)  # so g_idx may come after the codes
    config = writer.section(**form, reordered=reordered)
    options = EXPERT_PARALLEL if whole_experts else {}
    shards = assert_serves(experts, config, ranks, dict(tensors), options=options)

    held = [list(held_weights(rank)) for rank in shards]
    by_expert = (
        [[each] for own in held for each in own] if whole_experts else zip(*held, strict=True)
    )
    for expert, parts in enumerate(by_expert):
        gates, ups, downs = zip(*parts, strict=True)
        found = by_channel(torch.cat(gates), torch.cat(ups), torch.cat(downs, 1))
        wanted = by_channel(*(experts.weights[expert, name].values() for name in GATED))
        assert all(map(torch.equal, found, wanted))


@each_writer
@seeded
@given(data=st.data())
def test_unpacked_dense_weights(writer, data):
    form, reordered = draw_scheme(data.draw, writer)
    rows, columns = 32 * data.draw(st.integers(1, 3)), 128 * data.draw(st.integers(1, 3))
    seed = data.draw(st.integers(0, 999))
    torch.manual_seed(seed)
    fit(writer, weight := Weight(rows, columns, **form, order=seed if reordered else None))
    (scheme,) = parse_section(writer.section(**form, reordered=reordered)).schemes
    spec, stored = WeightSpec(scheme, rows, columns), writer.tensors(weight)
    for suffix, tensor in stored.items():
        spec.check("it", suffix, tensor)
    assert torch.equal(unpacked(stored, spec, torch.float64), weight.values())


@pytest.mark.parametrize("name", ["AWQ", "GPTQModel"])
def test_gate_and_up_stored_as_one_weight(name):
    writer = WRITERS[name]
    experts = Experts(order=1 if writer.reorders else None)
    tensors = {k: t for k, t in experts.tensors(writer=writer).items() if "down_proj" in k}
    for expert in range(experts.count):
        fused = experts.gate_up(expert, writer=writer)
        tensors |= {f"{expert}.gate_up_proj.{suffix}": each for suffix, each in fused.items()}
    assert_serves(experts, writer.section(reordered=writer.reorders), 2, tensors)


@pytest.mark.parametrize("name", ["AWQ", "GPTQModel", "AutoRound"])
def test_data_parallel_ranks_share_the_channels(name):
    writer = WRITERS[name]
    experts = Experts(intermediate=96, order=1 if writer.reorders else None)
    config, options = writer.section(reordered=writer.reorders), {"across": ("_DP", "_EP")}
    ranks = assert_serves(experts, config, 2, experts.tensors(writer=writer), options=options)
    assert [rank.layer.moe_config.dp_size for rank in ranks] == [2, 2]


def test_reordered_experts_with_biases_and_no_gate():
    experts, writer = Experts(names=GATED[1:], bias=True, order=1), WRITERS["GPTQ v2"]
    relu2 = {"activation": "relu2_no_mul", "formula": lambda up: up.relu() ** 2}
    assert_serves(
        experts, writer.section(reordered=True), 2, experts.tensors(writer=writer), **relu2
    )


@pytest.mark.parametrize("projection", GATED)
def test_a_dynamic_rule_reorders_one_projection(projection):
    experts = Experts(form_of=lambda _, name: {"order": 1} if name == projection else {})
    writer = WRITERS["GPTQ v2"]
    config = writer.section(dynamic={f"+:.*{projection}": {"desc_act": True}})
    assert_serves(experts, config, 2, experts.tensors(writer=writer))


def test_the_first_dynamic_rule_that_matches_counts():
    forms, writer = [{"bits": 8}, {"bits": 2}, {}], WRITERS["GPTQ v2"]
    experts = Experts(form_of=lambda expert, _: forms[expert])
    rules = {r"+:model.*experts\.0\.": forms[0], r".*experts\.[01]\.": forms[1]}
    assert_serves(experts, writer.section(dynamic=rules), 2, experts.tensors(writer=writer))


def test_older_gptqmodel_shifts_zero_points_by_the_configs_width():
    experts, writer = Experts(bits=8), WRITERS["GPTQModel 4"]
    tensors = experts.tensors(writer=writer)
    for (expert, name), weight in experts.weights.items():
        tensors[f"{expert}.{name}.qzeros"] = writer.zeros(weight, bits=4)
    assert_serves(experts, writer.section(dynamic={"+:.*experts": {"bits": 8}}), 1, tensors)


@pytest.mark.parametrize(("stored", "declared"), [("GPTQ v2", "AutoGPTQ"), ("AutoGPTQ", "GPTQ v2")])
def test_symmetric_weights_that_declare_the_other_version(stored, declared):
    experts, elsewhere = Experts(symmetric=True), {"+:lm_head": {"sym": False}}
    config = WRITERS[declared].section(symmetric=True, dynamic=elsewhere)
    assert_serves(experts, config, 1, experts.tensors(writer=WRITERS[stored]))


@pytest.mark.parametrize(("version", "stored"), [("0.5.1", "AutoGPTQ"), ("0.6.0", "GPTQ v2")])
def test_autorounds_packing_for_gptqmodel_changed(version, stored):
    experts, writer = Experts(), WRITERS[stored]
    fit(writer, *experts.weights.values())
    settings = {"packing_format": "auto_round:gptqmodel", "autoround_version": version}
    assert_serves(
        experts, WRITERS["AutoRound"].section(**settings), 1, experts.tensors(writer=writer)
    )


@pytest.mark.parametrize(("name", "method"), [("AWQ", "awq_marlin"), ("GPTQ v2", "gptq_marlin")])
def test_vllms_names_for_the_methods(name, method):
    experts, writer = Experts(), WRITERS[name]
    assert_serves(experts, writer.section(quant_method=method), 1, experts.tensors(writer=writer))


def test_static_groups_are_not_gathered():
    experts, writer = Experts(), WRITERS["GPTQ v2"]
    config = writer.section(reordered=True, static_groups=True)
    (rank,) = assert_serves(experts, config, 1, experts.tensors(writer=writer))
    assert rank.method.packed(rank.layer).order is None


def test_load_balancing_brings_an_expert_with_two_orders():
    experts = Experts(4, form_of=lambda e, name: {"order": e + (e == 3 and name == "up_proj")})
    options = EXPERT_PARALLEL | {"parallel_config__enable_eplb": True}
    config = WRITERS["compressed-tensors"].section(reordered=True)
    ranks = [
        Rank(experts, config, r, 2, options, enable_eplb=True).load(experts.tensors())
        for r in (0, 1)
    ]
    for first, second in zip(*(rank.layer.get_expert_weights() for rank in ranks), strict=True):
        first[:], second[:] = torch.cat([second, first]).chunk(2)
    x, weights, ids = experts.inputs(8)
    total = sum(rank(x, weights, (ids + 2) % 4) for rank in ranks)
    torch.testing.assert_close(total.double(), experts.answer(x, weights, ids), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "form", "suffix", "damage", "cause"),
    [
        ("AutoGPTQ", {}, "qzeros", lambda t: t | 0xF0, "ambiguous zero point"),
        ("AutoRound as GPTQ", {"bits": 3}, "qzeros", lambda t: t | 7, "a stored 7 is 0 or 8"),
        ("AutoGPTQ", {"symmetric": True}, "qzeros", lambda t: t + 1, "zero point of 9, not 8"),
        ("GPTQ v2", {}, "g_idx", lambda t: t.flip(0), "reorders the columns"),
        ("GPTQ v2", {"order": 1}, "g_idx", lambda t: t.clamp(max=2), "32 columns in each group"),
        ("GPTQ v2", {"order": 1}, "g_idx", lambda t: t + 1, "32 columns in each group"),
        ("GPTQ v2", {"order": 1}, "g_idx", None, ""),
        ("AWQ", {}, "qzeros", None, ""),
        ("AWQ", {}, "qweight", lambda t: t.T, r"needs int32 \[128, 16\]"),  # as GEMV has it
        ("GPTQ v2", {}, "qweight", lambda t: t.view(8, -1), r"needs int32 \[16, 128\]"),  # Marlin
        ("AWQ", {}, "scales", lambda t: t[:2], "group size disagrees with its 2 groups"),
        ("AWQ", {}, "scales", lambda t: t / 0, "not finite"),
    ],
)
def test_a_wrong_tensor_is_named(name, form, suffix, damage, cause):
    experts, writer, key = Experts(**form), WRITERS[name], f"1.down_proj.{suffix}"
    fit(writer, *experts.weights.values())
    tensors = experts.tensors(writer=writer)
    stored = tensors.pop(key)
    tensors |= {key: damage(stored)} if damage else {}
    scheme = {each: value for each, value in form.items() if each != "order"}
    with pytest.raises(AsymMoEError, match=f"{re.escape(key)}.*{cause}"):
        Rank(experts, writer.section(**scheme, reordered="order" in form)).load(tensors)
