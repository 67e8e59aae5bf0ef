"""What the tests of vLLM's options share: a model, prompts, and the comparison."""

import random
import re

from safetensors.torch import load_file

from tests.engine.engine import FIXTURE, Completion, call
from tests.engine.reference import load_reference, logprob_gaps, with_one_wrong_zero_point
from tests.engine.test_engines import TOLERANCE
from tests.engine.test_other_libraries import damage_for
from tests.engine.tiny_models import EXPERTS, VOCABULARY_SIZE, quantize_in_place, save_model, scheme

REORDERED = FIXTURE.parent / "tiny-gptq-desc-act"  # experts and attention
KERNELS = {"TRITON_INTERPRET": "1"}  # in float16; float32 takes the torch path
PROMPTS = [random.Random(size).choices(range(2, VOCABULARY_SIZE), k=size) for size in (40, 7, 2)]
INT8 = ["--additional-config", '{"asym_moe": {"dense": "int8"}}']


def on_int8_grid(tensors):
    """Dense weights that int8 holds exactly, so that transformers needs no rounding of ours.

    Each run of 64 has steps of its own, a power of two, and reaches 127 of them either way.
    """

    def on_grid(weight):
        runs = weight.float().unflatten(1, (-1, 64))
        step = 2 ** (runs.abs().amax(-1, keepdim=True).clamp(min=2**-10) / 127).log2().round()
        codes = (runs / step).round().clamp(-127, 127)
        ends = runs.argsort(stable=True)
        codes.scatter_(-1, ends[..., :1], -127).scatter_(-1, ends[..., -1:], 127)
        return (codes * step).flatten(1).to(weight.dtype)

    dense = re.compile(r"(self_attn\..*_proj|shared_expert.*_proj|eh_proj|head)\.weight$")
    return {name: on_grid(each) if dense.search(name) else each for name, each in tensors.items()}


CACHE_COUNTS = [call("cache_counts")]


def with_a_cache(model, share, ranks=1):
    """The flags that take about this share of the experts' bytes off each of the ranks."""
    tensors = load_file(model / "model.safetensors")
    nbytes = sum(tensor.nbytes for name, tensor in tensors.items() if ".experts." in name)
    flags = ["--cpu-offload-gb", f"{share * nbytes / ranks / 2**30:.9f}"]
    return [*flags, "--worker-extension-cls", "tests.engine.workers.CacheCounts"]


def assert_cached(responses, caches=(1,)):
    """Of the answer to CACHE_COUNTS: each rank has so many caches, and all were too small."""
    ranks = [rank["caches"] for rank in responses[0]["results"]]
    assert tuple(map(len, ranks)) == caches
    for hits, misses, capacity, experts in (cache for rank in ranks for cache in rank):
        assert hits > 0
        assert misses > capacity
        assert capacity < experts


def rounded_layers(log):
    """Of each model on each rank."""
    return [int(count) for count in re.findall(r"asym_moe rounds (\d+) dense layers", log)]


def save_mixed_model(folder):
    """Experts that need padding, and dense layers with and without zero points."""
    experts = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=96)
    save_model(
        folder, "qwen2_moe", num_hidden_layers=2, shared_expert_intermediate_size=64, **experts
    )
    return quantize_in_place(
        folder,
        scheme(EXPERTS, bits=4, group_size=32),
        scheme(r".*\.self_attn\.\w+_proj$", bits=8, group_size=32),
        scheme(r".*\.shared_expert\.\w+_proj$", bits=4, group_size=32, symmetric=True),
    )


def model_named(name, folder):
    return REORDERED if name == "reordered" else save_mixed_model(folder)


def assert_right(model, responses, dtype="float32"):
    """As transformers answers, and not as it does with one wrong number in an expert."""
    completions = [Completion.from_response(response) for response in responses]
    damage = (
        damage_for(model) if (model / "dequantized.json").exists() else with_one_wrong_zero_point
    )
    damaged = damage(load_file(model / "model.safetensors"))
    gap, wrong = (
        logprob_gaps(load_reference(model, tensors), completions).max()
        for tensors in (None, damaged)
    )
    print(f"largest gap in a log-probability: {gap:.1e}; with the damage: {wrong:.1e}")
    assert gap < TOLERANCE[dtype] < wrong
