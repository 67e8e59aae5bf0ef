"""Each reload gives the right answers or is refused, whatever came before it."""

import copy
import json
import random
import re
import shutil
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from tests.plugin.checkpoints import PREFIX, Experts, Weight
from tests.plugin.models import Model, completed, config_of, under
from tests.plugin.ranks import assert_close
from tests.plugin.test_handover import BY_NAME, hands_over
from tests.plugin.writers import WRITERS, fit
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.errors import AsymMoEError

ATTENTION = "model.layers.0.self_attn"
NORM = "model.layers.0.input_layernorm"
HIDDEN = 64
SIZES = dict(hidden_size=HIDDEN, moe_intermediate_size=HIDDEN, head_dim=32)
CODES, SCALES = ("weight_packed", "qweight"), ("weight_scale", "scales")
HAS_PLANS = find_spec("vllm.model_executor.model_loader.reload.plan") is not None


class Version:
    """One checkpoint of a training run. Each has its own weights and orders."""

    def __init__(self, writer, seed, reordered=False, plain_keys=False, **form):
        def order(inputs):
            return {"order": 100 * seed + inputs} if reordered else {}

        def order_in_expert(expert, name):
            return order(2 + 2 * expert + (name == "down_proj"))

        self.experts = Experts(3, HIDDEN, HIDDEN, form_of=order_in_expert, seed=seed, **form)
        self.dense = {p: Weight(HIDDEN, HIDDEN, **form, **order(p == "o")) for p in "qkvo"}
        fit(writer, *self.experts.weights.values(), *self.dense.values())
        self.quantized = under(PREFIX, self.experts.tensors(writer=writer))
        for part, weight in self.dense.items():
            self.quantized |= under(f"{ATTENTION}.{part}_proj", weight.tensors(writer=writer))
        if plain_keys:  # so the queries and values are unpacked
            keys = f"{ATTENTION}.k_proj"
            self.quantized = {n: t for n, t in self.quantized.items() if not n.startswith(keys)}
            self.quantized[f"{keys}.weight"] = self.dense["k"].values().float()
        section = writer.section(reordered=reordered, **form)
        self.config = config_of(quantization_config=section, **SIZES)
        self.tensors = completed(self.config, self.quantized)

    def save(self, folder, tensors=None):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config))
        save_file(tensors or self.tensors, folder / "model.safetensors")
        return folder

    def assert_served_by(self, model, rank=0, size=1):
        x, module = torch.randn(3, HIDDEN), model.module.get_submodule
        own = torch.arange(HIDDEN).chunk(size)[rank]
        qkv = torch.cat([self.dense[part].values()[own] for part in "qkv"])
        for name, inputs, weight in (
            ("qkv_proj", x, qkv),
            ("o_proj", x[:, own], self.dense["o"].values()[:, own]),
        ):
            layer = module(f"{ATTENTION}.{name}")
            assert_close(layer.quant_method.apply(layer, inputs), inputs.double() @ weight.T)
        model.assert_serves(self.share_of_experts(rank, size))
        assert module(NORM).weight.equal(self.tensors[f"{NORM}.weight"].float())

    def share_of_experts(self, rank, size):
        """With zeros in down for the other ranks' columns. A rank holds whole groups."""
        experts = copy.deepcopy(self.experts)
        for expert in range(experts.count):
            down = experts.weights[expert, "down_proj"]
            others = down.group_index.argsort(stable=True).argsort() * size // HIDDEN != rank
            down.codes[:, others] = down.zero[:, down.group_index[others]]
        return experts

    def names(self, suffixes):
        return [name for name in self.quantized if name.endswith(suffixes)]


def damaged(version, rng):
    name = rng.choice(version.names(SCALES))
    return version.tensors | {name: version.tensors[name] * float("nan")}


def misshapen(version, rng):
    name = rng.choice(version.names(CODES + SCALES))
    return version.tensors | {name: version.tensors[name].repeat(2, 2)}


def without_a_tensor(version, rng):
    lost = rng.choice(version.names(CODES + SCALES))
    return {name: tensor for name, tensor in version.tensors.items() if name != lost}


def without_a_part(version, rng):
    lost = rng.choice([f"{ATTENTION}.k_proj.", f"{PREFIX}.1.", f"{PREFIX}.2.down_proj."])
    return {name: tensor for name, tensor in version.tensors.items() if not name.startswith(lost)}


class Trainer:
    """The ways in which new weights reach a server."""

    def __init__(self, model, folder, rng):
        self.model, self.folder, self.rng, self.plan = model, folder, rng, None
        self.ways = [self.at_once, self.in_buckets, self.from_a_folder]
        if HAS_PLANS and compat.reloads_directly(model.module):
            self.ways.append(self.planned)

    def at_once(self, version, tensors):
        self.model.reload(tensors)

    def in_buckets(self, version, tensors):
        items, size = self.rng.sample(list(tensors.items()), len(tensors)), self.rng.randint(1, 9)
        with self.model.updating():
            for start in range(0, len(items), size):
                self.model.module.load_weights(iter(items[start : start + size]))

    def from_a_folder(self, version, tensors):
        shutil.rmtree(self.folder)
        self.folder = self.folder.with_name(str(self.rng.randrange(3)))  # the old name at times
        self.model.reload_from(version.save(self.folder, tensors))

    def planned(self, version, tensors):
        from vllm.model_executor.model_loader.reload.plan import load_planned, plan_loads

        module, forms = self.model.module, [(n, t.dtype, t.shape) for n, t in tensors.items()]
        with self.model.updating():
            if self.plan is None or self.plan[0] != forms:  # a plan serves many updates
                declared = [SimpleNamespace(name=n, dtype=d, shape=s) for n, d, s in forms]
                self.plan = forms, plan_loads(module, declared)
            load_planned(module, self.plan[1], tensors.items())

    def give_up(self, version):
        items = self.rng.sample(list(version.tensors.items()), len(version.tensors) // 2)
        with suppress(ConnectionError), self.model.updating():
            self.model.module.load_weights(iter(items))
            raise ConnectionError


def run_sequence(folder, monkeypatch, writer, mode, seed, steps):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)  # releases without a direct one ignore this
    rng = random.Random(f"{writer} {mode} {seed}")
    writer = WRITERS[writer]
    draw = partial(
        Version,
        writer,
        reordered=writer.reorders and rng.random() < 0.7,
        bits=rng.choice([bits for bits in (4, 4, 8, 3) if bits in writer.widths]),
        plain_keys=rng.random() < 0.3,
        symmetric=writer.reorders and rng.random() < 0.3,
    )
    ranks = rng.choice([1, 2])
    place = dict(rank=rng.randrange(ranks), size=ranks)
    model = Model(draw(0).save(folder / "0"), "asym_moe", **place)
    trainer = Trainer(model, folder / "0", rng)
    for step in range(1, steps + 1):
        version, send = draw(step), rng.choice(trainer.ways)
        fault = rng.choice([damaged, misshapen, without_a_tensor, without_a_part, None, None])
        print(step, send.__name__, fault and fault.__name__)
        if fault is None and rng.random() < 0.3:
            trainer.give_up(draw(steps + step))
        if fault is None or step == steps:
            send(version, version.tensors)
            version.assert_served_by(model, **place)
        else:
            # vLLM stops a direct reload itself, where a whole parameter is absent.
            with pytest.raises((AsymMoEError, RuntimeError), match=r"asym_moe|did not load"):
                send(version, fault(version, rng))


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.release) for seed in range(1, 6))]
)
def test_a_drawn_sequence(tmp_path, monkeypatch, writer, mode, seed):
    run_sequence(tmp_path, monkeypatch, writer, mode, seed, steps=8)


@pytest.mark.parametrize(
    ("first", "second"),
    [("GPTQ v2", "AutoGPTQ"), ("AutoRound", "AutoRound as GPTQ"), ("AutoGPTQ", "GPTQ v2")],
)
def test_a_folder_whose_config_reads_the_zero_points_otherwise(tmp_path, first, second):
    model = Model(Version(WRITERS[first], 0).save(tmp_path / "0"), "asym_moe")
    with pytest.raises(AsymMoEError, match="Start the server on the new checkpoint"):
        model.reload_from(Version(WRITERS[second], 1).save(tmp_path / "1"))
    sound = Version(WRITERS[first], 2)
    model.reload(sound.tensors)
    sound.assert_served_by(model)


def test_a_layerwise_update_may_bring_only_some_layers(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    old, new = (Version(WRITERS["GPTQModel"], seed, reordered=True) for seed in (0, 1))
    model = Model(old.save(tmp_path / "0"), "asym_moe")
    model.reload({name: t for name, t in new.tensors.items() if name.startswith(PREFIX)})
    old.experts = new.experts
    old.assert_served_by(model)


def without(tensors, pattern):
    return {name: each for name, each in tensors.items() if not re.search(pattern, name)}


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize("start", ["auto", "dummy"])
@pytest.mark.parametrize("lost", ["mlp.gate.weight", "lm_head.weight"])
def test_a_folder_must_hold_the_unquantized_layers_too(tmp_path, monkeypatch, mode, start, lost):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    old, new = (Version(WRITERS["compressed-tensors"], seed) for seed in (0, 1))
    old.config["quantization_config"]["ignore"].append("re:.*gate$")
    model = Model(old.save(tmp_path / "0"), "asym_moe", start)
    model.vllm_config.load_config.load_format = "auto"
    with pytest.raises(AsymMoEError, match=rf"lacks \S*{lost}"):
        model.reload_from(new.save(tmp_path / "1", without(new.tensors, lost)))
    model.reload_from(new.save(tmp_path / "2"))
    new.assert_served_by(model)


def test_no_layer_of_a_refused_update_stays(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    old, new = (Version(WRITERS["AWQ"], seed) for seed in (0, 1))
    model = Model(old.save(tmp_path / "0"), "asym_moe")
    with pytest.raises(AsymMoEError, match="not finite"):
        model.reload(damaged(new, random.Random(0)))
    with pytest.raises(AsymMoEError, match=f"lacks {NORM}"):
        model.reload(without(old.tensors, NORM))


def test_a_folder_whose_config_adds_a_rotation(tmp_path):
    old, new = (Version(WRITERS["compressed-tensors"], seed) for seed in (0, 1))
    rotation = {"type": "hadamard", "apply": [{"targets": ["re:.*o_proj"], "location": "input"}]}
    new.config["quantization_config"]["transform_config"] = {"config_groups": {"u": rotation}}
    with pytest.raises(AsymMoEError, match="under transforms"):
        Model(old.save(tmp_path / "0"), "asym_moe").reload_from(new.save(tmp_path / "1"))


@pytest.mark.parametrize("flag", [None, "asym_moe"])
def test_only_without_the_flag_may_a_layer_keep_its_bias(tmp_path, monkeypatch, flag):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    version = Version(WRITERS["compressed-tensors"], 0)
    version.config["attention_bias"] = True
    biases = {f"{ATTENTION}.{part}_proj.bias": torch.randn(HIDDEN) for part in "qkv"}
    model = Model(version.save(tmp_path / "0", version.tensors | biases), flag)
    if flag:
        with pytest.raises(AsymMoEError, match=r"lacks \S+q_proj.bias"):
            model.reload(version.tensors)
    else:
        model.reload(version.tensors)
        held = model.module.get_submodule(f"{ATTENTION}.qkv_proj").bias
        assert held.equal(torch.cat(list(biases.values())))


@hands_over
def test_experts_on_vllms_kernel_need_their_scales_again(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    version = Version(WRITERS["compressed-tensors"], 0, symmetric=True)
    model = Model(version.save(tmp_path / "0"), "asym_moe", dtype="float16", **BY_NAME)
    with pytest.raises(AsymMoEError, match=rf"lacks {PREFIX}\S+weight_scale"):
        model.reload(without(version.tensors, "experts.*scale"))
