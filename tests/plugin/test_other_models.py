"""Whole models in AWQ, GPTQ and AutoRound: through vLLM's loader and reload, beside `check`."""

import json

import pytest
import torch

from tests.checkpoint.builder import check, run
from tests.plugin.checkpoints import PREFIX, Experts, Weight
from tests.plugin.models import Model, completed, config_of, model_config, save, under
from tests.plugin.platforms import pretend
from tests.plugin.ranks import assert_close, run_layer
from tests.plugin.writers import WRITERS, fit
from vllm_asym_moe.plugin.errors import AsymMoEError

OURS, ATTENTION = "asym_moe", "model.layers.0.self_attn"
# vLLM's own kernels need a GPU, and take neither float32 nor this group size.
GROUP = 16


class Stored:
    """Experts and attention. `orders` seed those of q, k, v, o, gate, up and down."""

    def __init__(self, name, orders=(None,) * 7, seed=0, heads=2, **form):
        self.writer, form = WRITERS[name], {"size": GROUP} | form
        seeds = dict(zip(("gate_proj", "up_proj", "down_proj"), orders[4:], strict=True))
        self.experts = Experts(
            max(heads, 3), form_of=lambda _, name: {"order": seeds[name]}, seed=seed, **form
        )
        sizes = [(64 * heads, 128)] * 3 + [(128, 64 * heads)]
        self.dense = {
            n: Weight(*s, **form, order=o) for n, s, o in zip("qkvo", sizes, orders, strict=False)
        }
        fit(self.writer, *self.experts.weights.values(), *self.dense.values())
        self.sizes = {"num_attention_heads": heads, "num_key_value_heads": heads}
        self.sizes |= dict.fromkeys(("num_experts", "num_local_experts"), self.experts.count)
        self.section = self.writer.section(**form, reordered=orders[0] is not None)
        self.tensors = under(PREFIX, self.experts.tensors(writer=self.writer))
        for letter, weight in self.dense.items():
            self.tensors |= under(f"{ATTENTION}.{letter}_proj", self.writer.tensors(weight))

    def save(self, folder, **config):
        config = {"quantization_config": self.section} | self.sizes | config
        return save(folder, self.tensors, **config)

    def assert_served_by(self, *ranks):
        inputs = self.experts.inputs()
        total = sum(run_layer(rank.layers[0], rank.vllm_config, *inputs) for rank in ranks)
        assert_close(total, self.experts.answer(*inputs))
        blocks, x = [rank.module.model.layers[0].self_attn for rank in ranks], inputs[0]
        parts = [block.qkv_proj(x)[0].chunk(3, -1) for block in blocks]
        for letter, own in zip("qkv", zip(*parts, strict=True), strict=True):
            assert_close(torch.cat(own, -1), x.double() @ self.dense[letter].values().T)
        heads = torch.randn(3, self.dense["o"].codes.shape[1])
        shares = zip(blocks, heads.chunk(len(ranks), -1), strict=True)
        total = sum(block.o_proj.quant_method.apply(block.o_proj, own) for block, own in shares)
        assert_close(total, heads.double() @ self.dense["o"].values().T)


REORDERED = (1, 1, 1, 2, 3, 3, 4)


def load(folder, ranks=1, **options):
    return [Model(folder, OURS, rank=rank, size=ranks, **options) for rank in range(ranks)]


def unpacked(log):
    return [line for line in log() if "unpacks" in line]


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_on_two_ranks(tmp_path, name, log):
    stored = Stored(name)
    status, report = check(stored.save(tmp_path), "--tp", 2)
    assert (status, report["problems"]) == (0, [])
    stored.assert_served_by(*load(tmp_path, 2))
    assert not unpacked(log)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [2, 3, 8])
@pytest.mark.parametrize("size", [GROUP, None])
def test_no_width_of_a_dense_layer_is_unpacked(tmp_path, bits, size, symmetric, log):
    stored = Stored("GPTQModel", bits=bits, size=size, symmetric=symmetric)
    stored.assert_served_by(*load(stored.save(tmp_path), 2))
    assert not unpacked(log)


@pytest.mark.parametrize("name", ["compressed-tensors", "GPTQModel"])
@pytest.mark.parametrize(("ranks", "bits"), [(1, 4), (2, 4), (4, 3)])
def test_reordered_layers_stay_packed(tmp_path, name, ranks, bits, log, monkeypatch):
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", "TritonW4A16LinearKernel,ConchLinearKernel")
    stored = Stored(name, REORDERED, heads=4, size=128, bits=bits)
    status, report = check(stored.save(tmp_path), "--tp", ranks)
    models = load(tmp_path, ranks)
    stored.assert_served_by(*models)
    assert (status, unpacked(log)) == (0, [])
    held = max(sum(each.nbytes for each in model.layers[0].parameters()) for model in models)
    assert report["memory_per_rank"]["our_experts_bytes"] == held


def test_thinly_scattered_groups_take_less_memory_unpacked(tmp_path, log):
    stored = Stored("GPTQModel", REORDERED, heads=4)
    stored.assert_served_by(*load(stored.save(tmp_path), 4))
    assert "o_proj, because activation reordering leaves each rank too few" in unpacked(log)[0]


def test_fused_weights_in_different_orders(tmp_path, log):
    stored = Stored("GPTQModel", range(7))
    stored.assert_served_by(*load(stored.save(tmp_path)))
    assert "3 dense weights" in unpacked(log)[0]


def test_a_quantized_router_and_head(tmp_path):
    stored = Stored("GPTQ v2", REORDERED)
    router, head = Weight(3, 128, size=GROUP, order=5), Weight(64, 128, size=GROUP, order=6)
    stored.tensors |= under("model.layers.0.mlp.gate", stored.writer.tensors(router))
    stored.tensors |= under("lm_head", stored.writer.tensors(head))
    assert check(stored.save(tmp_path))[0] == 0
    module, x = load(tmp_path)[0].module, torch.randn(2, 128)
    assert_close(module.model.layers[0].mlp.gate(x)[0], x.double() @ router.values().T)
    assert_close(module.lm_head.quant_method.apply(module.lm_head, x), x.double() @ head.values().T)


def test_autogptqs_biases_of_zero(tmp_path):
    stored = Stored("AutoGPTQ", symmetric=True)
    for name in [name for name in stored.tensors if name.endswith("scales")]:
        stored.tensors[name.replace("scales", "bias")] = torch.zeros(128).half()
    assert check(stored.save(tmp_path))[1]["problems"] == []
    stored.assert_served_by(*load(tmp_path))
    name = f"{ATTENTION}.o_proj.bias"
    stored.tensors[name] += 1
    with pytest.raises(AsymMoEError, match=f"{name} is not zero"):
        load(stored.save(tmp_path))


def test_symmetric_weights_beside_a_rule_for_others(tmp_path):
    """Their zero points, here of the other version, are not taken for that rule's."""
    stored = Stored("GPTQ v2", symmetric=True)
    stored.section |= {"checkpoint_format": "gptq", "dynamic": {"+:lm_head": {"sym": False}}}
    stored.assert_served_by(*load(stored.save(tmp_path)))


@pytest.mark.parametrize(
    ("name", "file"), [("AWQ", "quant_config.json"), ("AutoGPTQ", "quantize_config.json")]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_config_in_a_file_of_its_own(tmp_path, name, file, encoding):
    stored = Stored(name)
    stored.save(tmp_path, quantization_config=None)
    old = {"w_bit": 4, "q_group_size": GROUP, "version": "GEMM", "zero_point": True}
    section = old if name == "AWQ" else {"bits": 4, "group_size": GROUP, "sym": False}
    (tmp_path / file).write_text(json.dumps(section), encoding)
    assert check(tmp_path)[0] == 0
    stored.assert_served_by(*load(tmp_path))


@pytest.mark.parametrize(("name", "orders"), [("AWQ", (None,) * 7), ("AutoGPTQ", REORDERED)])
def test_without_headers(tmp_path, name, orders):
    stored = Stored(name, orders)
    (stored.save(tmp_path) / "model.safetensors").unlink()
    torch.save(completed(config_of(), stored.tensors), tmp_path / "model.pt")
    stored.assert_served_by(*load(tmp_path, load_format="pt"))
    (dummy, _) = load(tmp_path, 2, load_format="dummy")
    assert run_layer(dummy.layers[0], dummy.vllm_config, *stored.experts.inputs()).isfinite().all()
    stored.assert_served_by(*load(tmp_path, 2, load_format="pt"))


@pytest.fixture(params=["direct", "layerwise"])
def each_reload(request, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", request.param)


@pytest.mark.usefixtures("each_reload")
@pytest.mark.parametrize("name", ["AWQ", "GPTQModel"])
def test_reloads_keep_every_address(tmp_path, name):
    def version(seed):
        orders = [seed + each if WRITERS[name].reorders else None for each in REORDERED]
        return Stored(name, orders, seed)

    (model,) = load(version(0).save(tmp_path))
    before = {name: each.data_ptr() for name, each in model.module.named_parameters()}
    for stored in map(version, (1, 2)):
        model.reload(completed(config_of(), stored.tensors))
        stored.assert_served_by(model)
    assert before == {name: each.data_ptr() for name, each in model.module.named_parameters()}


@pytest.mark.usefixtures("each_reload")
@pytest.mark.parametrize("orders", [(1, 5, 1, 2, 3, 3, 4), (1, 1, 1, 2, 3, 5, 4)], ids=["k", "up"])
def test_a_reload_cannot_part_weights_that_share_an_order(tmp_path, orders):
    (model,) = load(Stored("GPTQModel", REORDERED).save(tmp_path))
    with pytest.raises(AsymMoEError, match="differ in g_idx"):
        model.reload(completed(config_of(), Stored("GPTQModel", orders).tensors))


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("AWQ", {"version": "GEMV"}, "packed for GEMV"),
        ("AWQ", {"version": "gemv_fast"}, "packed for GEMV_FAST"),
        ("AWQ", {"version": "marlin"}, "packed for MARLIN"),
        ("AWQ", {"backend": "llm-awq"}, "LLM-AWQ"),
        ("AWQ", {"bits": 8}, "8-bit weights"),
        ("AWQ", {"w_bit": 3}, "contradicts itself"),
        ("AWQ", {"group_size": "32"}, "group_size must be a whole number"),
        ("AutoGPTQ", {"checkpoint_format": "marlin"}, "packed for marlin"),
        ("AutoGPTQ", {"is_marlin_format": True}, "packed for marlin"),
        ("AutoGPTQ", {"group_size": 24}, "groups of 24"),
        ("AutoGPTQ", {"bits": None}, "has no bits"),
        ("GPTQModel", {"format": "gptq_p"}, "packed for gptq_p"),
        ("GPTQModel", {"pack_dtype": "int16"}, "words of int16"),
        ("GPTQModel", {"rotation": "hadamard"}, "rotates its activations"),
        ("GPTQModel", {"dynamic": {"+:.*up_proj": {"bits": 5}}}, "5-bit weights"),
        ("GPTQModel", {"dynamic": {"+:*": {}}}, "bad pattern"),
        ("AutoRound", {"data_type": "mx_fp"}, "type mx_fp"),
        ("AutoRound", {"extra_config": {"x": {"act_bits": 8}}}, "quantizes its activations"),
        ("AutoRound", {"packing_format": "auto_round:mlx"}, "packed for auto_round:mlx"),
        ("AutoRound", {"quant_method": "mxfp4"}, "in MXFP4 format"),
    ],
)
def test_a_variant_that_we_do_not_decode_stops_with_its_name(tmp_path, name, settings, cause):
    stored = Stored(name)
    stored.section |= settings
    status, report = check(stored.save(tmp_path))
    assert status == 1
    assert cause in report["problems"][0]
    with pytest.raises(ValueError, match=f"asym_moe: .*{cause}"):
        load(tmp_path)


def test_check_finds_an_ambiguous_zero_point(tmp_path):
    stored, name = Stored("AutoGPTQ"), f"{ATTENTION}.v_proj.qzeros"
    stored.tensors[name][3, 2] |= 0xF00
    assert f"{name} holds an ambiguous" in check(stored.save(tmp_path))[1]["problems"][0]
    with pytest.raises(AsymMoEError, match=f"{name} holds an ambiguous"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["AWQ", "GPTQModel", "AutoRound as GPTQ"])
def test_only_the_flag_gives_us_these_formats(tmp_path, name):
    Stored(name, size=32, symmetric=True).save(tmp_path)
    with pretend("cuda"):  # older releases take no AutoRound on ROCm
        own = model_config(tmp_path, dtype="float16").quantization
    assert own in ("auto_awq", "auto_gptq", "inc")
    assert model_config(tmp_path, OURS).quantization == OURS


def test_export_awq_says_what_it_reads(tmp_path):
    (tmp_path / "in").mkdir()
    result = run("export-awq", Stored("GPTQModel").save(tmp_path / "in"), tmp_path / "out")
    assert (result.exit_code, "in GPTQ format" in result.stderr) == (1, True)
