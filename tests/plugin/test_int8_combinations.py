"""`"dense": "int8"` with other features, and through updates, sleep and failures, by seeded draws.

The reference is vLLM alone, on the unquantized values and on the same rank.
"""

import random
import re
from functools import cache

import pytest

from tests.plugin import families
from tests.plugin.checkpoints import group
from tests.plugin.int8 import int8, rounded, rounding_error
from tests.plugin.models import Model
from tests.plugin.ranks import process_groups
from tests.plugin.twins import Twins, compress, rewritten
from tests.plugin.writers import WRITERS
from vllm_asym_moe.plugin.errors import AsymMoEError

pytestmark = pytest.mark.usefixtures("any_family", "poisoned_memory")


def biased():
    """A vocabulary that is padded, and keys that end inside a panel on two ranks."""
    sizes = dict(vocab_size=250, num_attention_heads=8, num_key_value_heads=2, head_dim=96)
    sizes |= dict(attention_bias=True)
    return families.from_transformers(
        "Qwen3MoeForCausalLM", **families.SIZES | families.QWEN_EXPERTS | sizes
    )


def shared_kv():
    """Rows of qkv_proj that no tensor fills."""
    kinds = ["sliding_attention", "full_attention"] * 2
    model = families.gemma4(num_hidden_layers=4, layer_types=kinds, num_kv_shared_layers=2)
    for name in filter(re.compile(r"[23]\.self_attn\.[kv]_").search, list(model[1])):
        del model[1][name]
    return model


FAMILIES = [biased, families.qwen3_next, families.deepseek, families.llama4, shared_kv]
EVENTS = ["update", "sleep", "lacking", "not finite", "broken off"]


@cache
def built(family):
    return family()


def checkpoints(draw, family):
    """Two sets of weights for one model."""
    config, tensors = built(family)
    # With the queries, vLLM fuses a quantized weight with 16-bit ones, and so it is unpacked.
    also = draw.choice(["", r"|.*\.o_proj$", r"|.*\.q_proj$"] if family is not shared_kv else [""])
    writer = draw.choice([None, "AWQ", "GPTQModel", "AutoRound"])
    for values in (tensors, {n: t.flip(0) if t.ndim == 2 else t for n, t in tensors.items()}):
        twins = compress((config, values), [group(targets=[rf"re:.*\.experts\.\d+\..*{also}"])])
        yield rewritten(twins, WRITERS[writer]) if writer else twins


def shuffled(draw, tensors):
    return dict(draw.sample(list(tensors.items()), len(tensors)))


def fail(model, draw, event, tensors):
    def one_of(pattern):
        wanted = re.compile(rf"(?!vis).*{pattern}_proj\.weight$")
        return draw.choice(list(filter(wanted.match, tensors)))

    def broken_off():
        yield from list(tensors.items())[: len(tensors) // 2]
        raise ConnectionError

    if event == "lacking":  # a layerwise update may leave out whole layers, but no part of one
        name = one_of(r"(up|\bv)")
        given, kind = ((n, t) for n, t in tensors.items() if n != name), AsymMoEError
    elif event == "not finite":
        name = one_of(r"\.0\..*(out|o|down|\bv)")
        given, kind = (tensors | {name: tensors[name] / 0}).items(), AsymMoEError
    else:
        given, kind = broken_off(), ConnectionError
    with pytest.raises(kind), model.updating():
        model.module.load_weights(given)


def addresses(model):
    layers = rounded(model).items()
    return {(name, t.data_ptr()) for name, each in layers for t in each.parameters()}


def assert_holds(model, twin):
    assert len(rounded(model)) >= 3
    for name, layer in rounded(model).items():
        reference = twin.module.get_submodule(name)
        # vLLM alone leaves the rows that no tensor fills as they were.
        assert rounding_error(layer, reference.weight.nan_to_num(0)) <= 1, name
        assert layer.bias is reference.bias is None or layer.bias.equal(reference.bias)
        assert not hasattr(layer, "weight")


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.release] * (n >= 5)) for n in range(60)]
)
def test_a_life(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setenv("VLLM_RELOAD_MODE", draw.choice(["direct", "layerwise"]))
    pair = list(checkpoints(draw, FAMILIES[seed % len(FAMILIES)]))
    size, dtype = draw.choice([1, 2]), draw.choice(["float32", "bfloat16", "float16"])
    rank = draw.randrange(size)
    options = dict(dtype=dtype, rank=rank, size=size, parallel_config__tensor_parallel_size=size)
    unchecked = {"load_config__model_loader_extra_config": {"enable_weights_track": False}}
    twins = [
        Model(Twins.save(each, tmp_path / f"twin{n}", quantized=False), **options | unchecked)
        for n, each in enumerate(pair)
    ]
    model, now = Model(pair[0].save(tmp_path / "model"), "asym_moe", **int8() | options), 0
    assert_holds(model, twins[now])
    before = addresses(model)

    for event in draw.choices(EVENTS, k=3):
        now = 1 - now
        with process_groups(rank, size):
            if event == "sleep":  # at level 2
                for layer in rounded(model).values():
                    for parameter in layer.parameters():
                        parameter.untyped_storage().fill_(0xFF)
            elif event != "update":
                fail(model, draw, event, shuffled(draw, pair[now].packed))
            model.reload(shuffled(draw, pair[now].packed))
        assert_holds(model, twins[now])
        assert addresses(model) == before
