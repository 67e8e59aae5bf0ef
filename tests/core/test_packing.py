"""Every step from a checkpoint's tensors to the packed layout keeps each weight's value."""

from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.core.compressed import Layer, quantized
from vllm_asym_moe import QuantizedWeight, pack_experts
from vllm_asym_moe.core import packing
from vllm_asym_moe.core.bitpack import pack_codes, unpack_codes
from vllm_asym_moe.core.codes import group_count
from vllm_asym_moe.core.element import INT4
from vllm_asym_moe.core.layout import plan_experts
from vllm_asym_moe.core.panels import from_panels
from vllm_asym_moe.core.weight import Grouping
from vllm_asym_moe.tools.bench.cases import PRESETS

seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)
groups = st.sampled_from([16, 32, 48, 64, 128, None])
forms = st.fixed_dictionaries(
    {
        "bits": st.integers(2, 8),
        "group": groups,
        "zeros": st.sampled_from(["packed", "plain", "none"]),
        "dtype": st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    }
)
# From 151 codes on, the two packings never take the same number of words.
sizes = st.integers(151, 300)


def values(matrix):
    experts = range(matrix.num_experts)
    return torch.cat([from_panels(matrix, e).dequantize(torch.float64) for e in experts])


def assert_holds(experts, gate, up, down):
    """The packed values are these, and zero everywhere else."""
    lead, (_, intermediate, hidden) = experts.layout.lead, up.shape
    gate_up, packed_down = values(experts.gate_up), values(experts.down)
    channels = slice(lead, lead + intermediate)
    want = torch.zeros_like(gate_up)
    want[:, 0::2][:, channels, :hidden], want[:, 1::2][:, channels, :hidden] = gate, up
    assert torch.equal(gate_up, want)
    want = torch.zeros_like(packed_down)
    want[:, :hidden, channels] = down
    assert torch.equal(packed_down, want)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("bits", range(2, 9))
def test_both_packings_unpack(bits, padded):
    codes = [(7 * i + 3) % 2**bits for i in range(200)]
    per_word = 32 // bits
    starts = [i // per_word * 32 + i % per_word * bits if padded else i * bits for i in range(200)]
    number = sum(code << start for code, start in zip(codes, starts, strict=True))
    octets = bytearray(number.to_bytes((starts[-1] + bits + 31) // 32 * 4, "little"))
    assert unpack_codes(torch.frombuffer(octets, dtype=torch.int32), bits, 200).tolist() == codes


def test_a_width_that_fits_both_packings_is_refused():
    with pytest.raises(ValueError, match="both of compressed-tensors' packings"):
        unpack_codes(torch.zeros(5, dtype=torch.int32), 3, 48)


@seeded
@given(forms, sizes, st.integers(0, 40))
def test_each_step_keeps_values(form, columns, after):
    torch.manual_seed(0)
    weight, want = quantized(2, 160, columns, **form)
    codes = replace(weight, in_features=columns).unpack()
    assert torch.equal(codes.dequantize(torch.float64), want)
    assert torch.equal(codes.split_groups(16).dequantize(torch.float64), want)
    padded = codes.pad_columns(columns + after).dequantize(torch.float64)
    assert torch.equal(padded, torch.nn.functional.pad(want, (0, after)))


@seeded
@given(st.lists(forms, min_size=6, max_size=6), sizes, sizes)
def test_schemes_may_differ_by_projection_and_expert(schemes, hidden, intermediate):
    torch.manual_seed(0)
    weights, want = {}, {}
    for name, counts in {"gate": (1, 2), "up": (2, 1), "down": (1, 2)}.items():
        shape = (hidden, intermediate) if name == "down" else (intermediate, hidden)
        pairs = [quantized(count, *shape, **schemes.pop()) for count in counts]
        weights[name], want[name] = [w for w, _ in pairs], torch.cat([v for _, v in pairs])
    assert_holds(pack_experts(**weights), **want)


@seeded
@given(groups, st.integers(0, 200), st.integers(1, 150))
@example(128, 96, 96)
@example(128, 112, 32)
@example(None, 40, 64)
def test_a_shard_may_start_and_end_inside_a_group(group, start, width):
    layer = Layer(2, 64, width, group=group)
    whole, whole_values = quantized(2, 64, 352, group=group, zeros="plain")
    first = start // group if group else 0
    held = slice(first, first + group_count(width, group, start))
    columns = slice(start, start + width)
    shard = QuantizedWeight(
        pack_codes(whole.unpack().codes[..., columns], 4),
        whole.scale[..., held],
        whole.zero_point[..., held],
        bits=4,
        group_size=group,
        first_column=start,
    )
    experts = pack_experts(**layer.weights | {"down": shard})
    assert_holds(experts, **layer.values | {"down": whole_values[..., columns]})


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("groups", [(32, 32), (128, 32), (None, 48), (None, None)], ids=str)
def test_whole_words_are_never_unpacked(bits, groups, monkeypatch):
    layer = Layer(2, 160, 96, bits=bits, group=groups[0])
    layer.weights["up"], layer.values["up"] = quantized(2, 96, 160, bits, groups[1], zeros="none")
    before = [weight.packed.clone() for weight in layer.weights.values()]
    monkeypatch.delattr(QuantizedWeight, "unpack")
    assert_holds(pack_experts(**layer.weights), **layer.values)
    assert all(map(torch.equal, before, (weight.packed for weight in layer.weights.values())))


def test_packing_in_pieces_changes_nothing(monkeypatch):
    layer = Layer(3, 200, 168)
    monkeypatch.setattr(packing, "WEIGHTS_AT_ONCE", 1)
    assert_holds(pack_experts(**layer.weights), **layer.values)


def test_out_may_be_the_memory_that_the_codes_came_from(monkeypatch):
    layer = Layer(3, 128, 64)
    monkeypatch.setattr(packing, "WEIGHTS_AT_ONCE", 1)
    out = pack_experts(**layer.weights)
    down = layer.weights["down"]
    shared = out.down.codes[:, : down.packed[0].numel()].view_as(down.packed).copy_(down.packed)
    weights = layer.weights | {"down": replace(down, packed=shared)}
    assert_holds(pack_experts(**weights, out=out), **layer.values)


@pytest.mark.parametrize("group", [32, 64, 128])
@pytest.mark.parametrize("name", PRESETS)
def test_layout_is_within_two_percent_of_the_checkpoint(name, group):
    shape, scheme = PRESETS[name], [Grouping(INT4, group)]
    hidden, intermediate = shape.hidden, shape.intermediate

    def stored(rows, columns):
        return rows * (columns / 2 + group_count(columns, group) * 2.5)

    checkpoint = (1 + shape.gated) * stored(intermediate, hidden) + stored(hidden, intermediate)
    layout = plan_experts(hidden, intermediate, shape.gated, scheme, scheme)
    assert checkpoint <= layout.nbytes() <= 1.02 * checkpoint


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {"bits": 9}, "bits must be"),
        (lambda w: {"group_size": 24}, "group_size must be"),
        (lambda w: {"group_size": 64}, "up: scale must have 2 groups"),
        (lambda w: {"packed": w.packed.long()}, "packed must be int32"),
        (lambda w: {"packed": w.packed[..., 1:]}, "up: packed must have 16 words"),
        (lambda w: {"scale": w.scale[:, 1:]}, "scale must be float"),
        (lambda w: {"scale": w.scale.to("meta")}, "scale is on meta"),
        (lambda w: {"zero_point": w.zero_point.mT}, "zero_point must be int32"),
        (lambda w: {"zero_point": torch.full_like(w.scale, 9).char()}, "zero_point must lie"),
        (lambda w: {"bias": torch.zeros(3)}, "bias must be"),
        (lambda w: vars(w.select(slice(1))), "gate has 4 experts, expected 1"),
    ],
)
def test_a_wrong_weight_is_named(change, message):
    weights = Layer().weights
    with pytest.raises(ValueError, match=message):
        pack_experts(**weights | {"up": replace(weights["up"], **change(weights["up"]))})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, None) for name in ("packed", "scale", "bits", "first_column")),
        *((name, [1]) for name in ("packed", "scale", "zero_point", "bias", "bits")),
        ("packed", torch.zeros(4, 0, 16, dtype=torch.int32)),
        ("bits", 4.0),
        ("group_size", 32.0),
        ("group_size", "32"),
        ("in_features", 128.0),
        ("in_features", 0),
        ("first_column", 0.0),
        ("first_column", -32),
    ],
)
def test_a_field_of_the_wrong_kind_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must "):
        replace(Layer().weights["up"], **{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [("up", None), ("down", None), ("down", []), ("gate", torch.ones(1)), ("out", torch.ones(1))],
)
def test_an_argument_of_the_wrong_kind_is_named(name, value):
    with pytest.raises(TypeError, match=f"^{name} must "):
        pack_experts(**Layer().weights | {name: value})


def test_a_width_from_a_tensor_is_taken_as_a_number():
    layer = Layer()
    weights = {name: replace(each, bits=torch.tensor(4)) for name, each in layer.weights.items()}
    assert_holds(pack_experts(**weights), **layer.values)


def with_a_row_of(weight, expert, *scales):
    weight.scale[expert, 5] = torch.tensor(scales)
    return weight


@pytest.mark.parametrize("name", ["gate", "up", "down"])
@pytest.mark.parametrize(("bits", "span"), [(4, 24), (8, 20)])
def test_a_row_whose_scales_span_too_much_is_named(name, bits, span):
    weights = Layer(4, 128, 128, bits=bits, dtype=torch.bfloat16).weights
    weight = with_a_row_of(weights[name], 3, 2**-10, 0, 1, -(2.0 ** (span - 10)))
    weights[name] = [weight.select(slice(2)), weight.select(slice(2, 4))]
    pack_experts(**weights)
    weight.scale[3, 5, 0] *= 0.99
    with pytest.raises(ValueError, match=rf"^{name}: in expert 3, row 5 .* 2\*\*{span} "):
        pack_experts(**weights)
    with pytest.raises(ValueError, match=r"^weight: in expert 0, row 5 "):
        packing.pack_linear(weight.select(slice(3, 4)))


@pytest.mark.parametrize("bits", [4, 8])
def test_dead_groups_may_stand_beside_ordinary_ones(bits):
    weight, _ = quantized(1, 64, 128, bits, dtype=torch.bfloat16)
    matrix = packing.pack_linear(with_a_row_of(weight, 0, 4e-31, 0, 2e-3, 2))
    assert torch.equal(matrix.panels("scale")[0, 0].T, weight.scale[0])
