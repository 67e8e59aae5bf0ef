"""Dense layers whose share cuts a group or a word stay quantized, and keep every value."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    RowParallelLinear,
)

from tests.checkpoint.builder import check
from tests.plugin import families
from tests.plugin.checkpoints import PREFIX, Experts, Weight, group, pack_by_hand, section
from tests.plugin.dense import NAME, OURS, dense_layer, kernel_of, load_dense
from tests.plugin.models import Model, completed, config_of, save, under
from tests.plugin.platforms import rocm_card
from tests.plugin.ranks import assert_close, job, process_groups, quant_config
from tests.plugin.test_handover import hands_over
from tests.plugin.twins import compress
from tests.plugin.writers import WRITERS, Awq, CompressedTensors, Quark, fit
from vllm_asym_moe.plugin.errors import AsymMoEError
from vllm_asym_moe.tools.bench import dense_cases
from vllm_asym_moe.tools.bench.cases import LayerShape
from vllm_asym_moe.tools.bench.workload import workload_of

G128 = section(group(size=128))
PADDED = partial(pack_by_hand, padded_words=True)
# GLM-4.5-Air's shared expert, of 11 groups, and its first layer, of 85 and a half.
SHARED, FIRST = 1408, 10944


def streamed(config, parts, rows, columns, rank=0, ranks=1, dtype=torch.float32):
    """A row-parallel layer from one weight's tensors, or a fused one from several. No headers."""
    config = quant_config(config)
    with job(rank, ranks, quant_config=config):
        common = dict(bias=False, params_dtype=dtype, quant_config=config, return_bias=False)
        if len(parts) > 1:
            layer = MergedColumnParallelLinear(columns, [rows] * len(parts), prefix=NAME, **common)
        else:
            layer = RowParallelLinear(columns, rows, reduce_results=False, prefix=NAME, **common)
        load_dense(layer, *parts)
    return layer


def assert_holds(layer, values):
    """Bit for bit: a code times a 16-bit scale is exact in float32."""
    assert (layer.output_size_per_partition, layer.input_size_per_partition) == values.shape
    assert torch.equal(layer.quant_method.apply(layer, torch.eye(values.shape[1])).T, values)


def is_ambiguous(count, bits):
    """Whether both of compressed-tensors' packings give `count` codes as many words."""
    running, padded = (pack_by_hand(torch.zeros(1, count), bits, each) for each in (False, True))
    return 32 % bits and running.shape == padded.shape != (1, 1)


@pytest.mark.parametrize("fused", [False, True], ids=["by column", "fused by row"])
@pytest.mark.parametrize("name", [*WRITERS, "padded words"])
@settings(max_examples=10, derandomize=True, database=None, deadline=None)
@given(random=st.randoms(use_true_random=True))
def test_any_share_of_any_weight(name, fused, random):
    writer = WRITERS.get(name, WRITERS["compressed-tensors"])
    form = {
        "bits": random.choice(writer.widths if name in WRITERS else [3, 5, 6, 7]),
        "size": random.choice([16, 32, 48, 128, 128, None]),
        "symmetric": random.random() < 0.3,
    }
    if isinstance(writer, Quark):  # whose one scale a row is refused
        form["size"] = form["size"] or 64
    reordered = bool(writer.reorders and form["size"] and random.random() < 0.4)
    ranks, seed = random.choice([1, 2, 4, 8]), random.randrange(1000)
    rank, is_ct = random.randrange(ranks), isinstance(writer, CompressedTensors)
    rows, columns = 8 * random.randint(1, 6), 8 * random.randint(1, 50)
    if not isinstance(writer, Awq | Quark):  # which pack eight rows together
        rows -= random.choice([0, 3] if ranks == 1 or not fused else [0])
    while is_ct and is_ambiguous(rows, form["bits"]):  # which is refused, as tested below
        rows += 8
    while is_ct and is_ambiguous(columns, form["bits"]):
        columns += 8

    torch.manual_seed(seed)
    order = seed if reordered else None
    weights = [Weight(rows, columns, **form, order=order) for _ in range(1 + fused)]
    fit(writer, *weights)
    parts = [writer.tensors(w) if name in WRITERS else w.tensors(pack=PADDED) for w in weights]
    config = writer.section(**form, reordered=reordered)
    layer = streamed(config, parts, rows, columns, rank, ranks)
    assert_holds(
        layer, torch.cat([w.values().chunk(ranks, 0 if fused else 1)[rank] for w in weights])
    )


@pytest.mark.parametrize(
    ("columns", "ranks", "width", "size"),
    [
        (SHARED, 2, 704, 64),
        (SHARED, 4, 352, 32),
        (SHARED, 8, 192, 32),
        (FIRST, 1, FIRST, 128),
        (FIRST, 2, 5472, 32),
        (FIRST, 4, 2848, 128),
        (FIRST, 8, 1472, 128),
    ],
)
def test_glm_airs_down_projections(columns, ranks, width, size):
    weight, x = Weight(8, columns, size=128), torch.randn(3, columns)
    tensors, shape = weight.tensors(), (8, columns)
    for rank, (own, values) in enumerate(
        zip(x.chunk(ranks, 1), weight.values().chunk(ranks, 1), strict=True)
    ):
        layer = dense_layer(G128, tensors, shape, rank=rank, size=ranks)
        assert_close(layer(own), own.double() @ values.T)
        layout = layer.quant_method.layout
        assert (layout.columns, layout.group_size, layout.element.bits) == (width, size, 4)


@pytest.mark.parametrize("bits", [4, 3])
@pytest.mark.parametrize(("ranks", "reordered"), [(2, False), (8, False), (2, True)])
def test_bench_and_tune_take_the_servers_layout(ranks, reordered, bits, monkeypatch):
    monkeypatch.setattr("vllm_asym_moe.tools.bench.workload.measuring_device", lambda: "cpu")
    shape = LayerShape(2, 1, 64, SHARED, bits=bits, group_size=128, reordered=reordered)
    model = dense_cases.Model(shape, dense_cases.DenseSizes(64, 8, 8, 128, shared=SHARED))
    workload = workload_of(dense_cases.dense_shards(model, ranks)[0][-1])
    assert workload.batch(2, 0).expected.shape == (2, 64)

    weight = Weight(64, SHARED, bits, 128, order=1 if reordered else None)
    config = WRITERS["compressed-tensors"].section(bits, 128, reordered=reordered)
    layer = streamed(config, [weight.tensors()], 64, SHARED, ranks - 1, ranks)
    assert workload.packed.layout == layer.quant_method.layout


@pytest.mark.parametrize(("ranks", "pads"), [(2, False), (4, False), (8, True)])
def test_torch_compile_sees_padding_only_where_no_group_divides_the_share(ranks, pads):
    weight, graphs = Weight(8, SHARED, size=128), []
    layer = dense_layer(G128, weight.tensors(), (8, SHARED), rank=1, size=ranks)

    def record(graph, _):
        graphs.append([node.target for node in graph.graph.nodes])
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(layer, backend=record, fullgraph=True, dynamic=True)
    for tokens in (3, 70):
        x = torch.randn(tokens, SHARED // ranks)
        assert_close(compiled(x), x.double() @ weight.values().chunk(ranks, 1)[1].T)
    (graph,) = graphs
    assert torch.ops.asym_moe.linear in graph
    assert any("pad" in str(target) for target in graph) == pads


def test_hip_kernels_keep_whole_groups_and_get_no_split_one():
    def kernel(columns):
        config = section(group(size=128, symmetric=True))
        return kernel_of(dense_layer(config, None, (64, columns), size=2, dtype=torch.float16))

    with rocm_card("gfx1100"):
        assert kernel(1536) == "RDNA3W4A16"
        assert kernel(SHARED) == OURS


def test_another_ranks_scales_do_not_count_against_the_range():
    weight = Weight(8, 96, size=16)  # the first of eight ranks has only the first group
    weight.scale[0] = torch.tensor([2.0**-22] + [2.0**4] * 5)
    layer = dense_layer(section(group(size=16)), weight.tensors(), (8, 96), size=8)
    assert_holds(layer, weight.values()[:, :12])


def test_words_whose_packing_cannot_be_told_are_named():
    with pytest.raises(AsymMoEError, match=f"{NAME}.weight_packed.*order cannot be told"):
        dense_layer(
            section(group(3, symmetric=True)), Weight(8, 40, 3, 32, True).tensors(), (8, 40)
        )
    with pytest.raises(AsymMoEError, match=f"zero points of {NAME}.*order cannot be told"):
        streamed(section(group(3, None)), [Weight(16, 128, 3, None).tensors()], 16, 128)


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("ranks", "bits", "order"), [(2, 4, None), (8, 4, None), (8, 6, None), (2, 4, 1)]
)
def test_through_the_triton_kernels(ranks, bits, order):
    weight = Weight(32, 352, bits, 128, order=order)
    config = WRITERS["compressed-tensors"].section(bits, 128, reordered=bool(order))
    layer = streamed(config, [weight.tensors()], 32, 352, 1, ranks, torch.float16)
    for tokens in (1, 20):
        x = torch.randn(tokens, 352 // ranks).half()
        assert_close(layer(x), x.double() @ weight.values().chunk(ranks, 1)[1].T)


class Attention:
    """A model whose groups are ragged, and whose shares on two ranks cut every kind of word."""

    def __init__(self, name, seed=0, bits=4, reordered=False):
        self.writer, form = (
            WRITERS.get(name, WRITERS["compressed-tensors"]),
            dict(bits=bits, size=48),
        )
        storage = {"writer": self.writer} if name in WRITERS else {"pack": PADDED}
        order = {"order": seed} if reordered else {}
        experts = Experts(2, seed=seed, **form, **order)
        shapes = {"q": (264, 128), "k": (88, 128), "v": (88, 128), "o": (128, 264)}
        self.weights = {
            f"model.layers.0.self_attn.{letter}_proj": Weight(*shape, **form, **order)
            for letter, shape in shapes.items()
        }
        self.weights["lm_head"] = Weight(67, 128, **form, **order)
        fit(self.writer, *experts.weights.values(), *self.weights.values())
        self.section = self.writer.section(**form, reordered=reordered)
        self.section |= {"ignore": ["re:.*gate$"], "lm_head": True}
        for each in self.section.get("config_groups", {}).values():
            each["targets"].append("lm_head")
        tensors = under(PREFIX, experts.tensors(**storage))
        for module, weight in self.weights.items():
            tensors |= under(module, weight.tensors(**storage))
        self.config = dict(num_attention_heads=6, num_key_value_heads=2, head_dim=44, vocab_size=67)
        self.config |= dict.fromkeys(("num_experts", "num_local_experts"), 2)
        self.tensors = completed(config_of(**self.config), tensors)

    def save(self, folder):
        return save(folder, self.tensors, quantization_config=self.section, **self.config)

    def assert_held_by_the_second_rank(self, model):
        q, k, v, o, head = (weight.values() for weight in self.weights.values())
        block = model.module.model.layers[0].self_attn
        assert_holds(block.qkv_proj, torch.cat([each.chunk(2)[1] for each in (q, k, v)]))
        assert_holds(block.o_proj, o.chunk(2, 1)[1])
        assert_holds(model.module.lm_head, torch.cat([head[64:], torch.zeros(61, 128)]))


def second_rank(folder, **options):
    return Model(folder, "asym_moe", rank=1, size=2, **options)


@pytest.mark.parametrize(
    ("name", "bits"), [("compressed-tensors", 4), ("padded words", 5), ("AutoRound", 6)]
)
def test_a_model_with_and_without_headers(tmp_path, name, bits, log):
    stored = Attention(name, bits=bits)
    status, report = check(stored.save(tmp_path), "--tp", 2)
    assert (status, report["problems"]) == (0, [])
    stored.assert_held_by_the_second_rank(second_rank(tmp_path))
    assert not any("unpacks" in line for line in log())

    (tmp_path / "model.safetensors").unlink()
    torch.save(stored.tensors, tmp_path / "model.pt")
    stored.assert_held_by_the_second_rank(second_rank(tmp_path, load_format="pt"))


def test_with_headers_the_codes_tell_how_zero_points_are_packed(tmp_path):
    assert is_ambiguous(88, 3)
    stored = Attention("padded words", bits=3)
    assert check(stored.save(tmp_path), "--tp", 2)[1]["problems"] == []
    stored.assert_held_by_the_second_rank(second_rank(tmp_path))


def test_a_ragged_embedding_is_unpacked(tmp_path, log):
    weight, name = Weight(64, 128, size=48, symmetric=True), "model.embed_tokens"
    tensors = under(PREFIX, Experts().tensors()) | under(name, weight.tensors())
    config = section(group(), group(size=48, symmetric=True, targets=[name]))
    model = Model(save(tmp_path, tensors, quantization_config=config))
    assert torch.equal(model.module.get_submodule(name).weight, weight.values())
    assert any("no embedding in int4 g48 symmetric for rows of 128" in line for line in log())


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize(
    ("name", "form"),
    [("compressed-tensors", {}), ("padded words", {"bits": 5}), ("GPTQModel", {"reordered": True})],
)
def test_dummy_weights_and_then_reloads(tmp_path, monkeypatch, mode, name, form):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    model = second_rank(Attention(name, **form).save(tmp_path), load_format="dummy")
    layer = model.module.get_submodule(NAME)
    assert layer.quant_method.apply(layer, torch.randn(3, 132)).isfinite().all()
    before = {name: each.data_ptr() for name, each in model.module.named_parameters()}
    for seed in (1, 2):
        stored = Attention(name, seed, **form)
        with process_groups(1, 2):
            model.reload(stored.tensors)
        stored.assert_held_by_the_second_rank(model)
    assert before == {name: each.data_ptr() for name, each in model.module.named_parameters()}


@hands_over
def test_batch_invariance_has_them_unpacked(tmp_path, monkeypatch, log):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    weight = Weight(128, 128, size=48)
    tensors = under(PREFIX, Experts(symmetric=True).tensors()) | under(NAME, weight.tensors())
    config = section(group(symmetric=True), group(size=48, targets=[NAME]))
    layer = Model(save(tmp_path, tensors, quantization_config=config)).module.get_submodule(NAME)
    assert torch.equal(layer.weight, weight.values())
    assert any("unpacks 1 dense" in line and "batch size" in line for line in log())


def glm(first=320):
    """The shared expert has three groups, and the first layer two and a half."""
    model = families.glm4(moe_intermediate_size=384, intermediate_size=first)
    return compress(model, [group(size=128)], skip=["lm_head", r"\.gate$"])


@pytest.mark.usefixtures("any_family")
@pytest.mark.parametrize("rank", [0, 1])
def test_glm_on_two_ranks(tmp_path, log, rank):
    twins = glm()
    status, report = check(twins.save(tmp_path), "--tp", 2)
    assert (status, report["problems"]) == (0, [])
    options = dict(rank=rank, size=2, parallel_config__tensor_parallel_size=2)
    layers = Model(tmp_path, "asym_moe", **options).module.model.layers
    for name, mlp in (
        ("0.mlp", layers[0].mlp),
        ("1.mlp.shared_experts", layers[1].mlp.shared_experts),
    ):
        gate, up, down = (
            twins.plain[f"model.layers.{name}.{each}_proj.weight"]
            for each in ("gate", "up", "down")
        )
        assert_holds(mlp.gate_up_proj, torch.cat([gate.chunk(2)[rank], up.chunk(2)[rank]]))
        assert_holds(mlp.down_proj, down.chunk(2, 1)[rank])
    assert not any("unpacks" in line for line in log())


@pytest.mark.usefixtures("any_family")
def test_check_divides_the_true_length_of_padded_words(tmp_path):
    """Their shape also fits 330 columns, which four ranks could not share."""
    twins, name = glm(first=328), "model.layers.0.mlp.down_proj"
    twins.packed |= under(name, Weight(families.HIDDEN, 328, 3, 128).tensors(pack=PADDED))
    twins.quantization["config_groups"]["own"] = group(3, 128, targets=[name])
    assert check(twins.save(tmp_path), "--tp", 4)[1]["problems"] == []
