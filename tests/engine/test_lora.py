"""LoRA in real engines, against transformers on the merged weights."""

import copy
import json
import random
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.engine.adapters import save_and_merge, save_and_merge_with_peft
from tests.engine.engine import FIXTURE, Completion, call, completion, converse
from tests.engine.reference import load_reference, logprob_gaps, with_one_wrong_zero_point
from tests.engine.test_engines import TOLERANCE
from tests.engine.tiny_models import EXPERTS, VOCABULARY_SIZE, quantize_in_place, save_model, scheme
from vllm_asym_moe.plugin import compat

pytest.importorskip("vllm_cpu_host")

ATTENTION = r"self_attn\.\w_proj"
# Modules, rank and alpha.
ADAPTERS = {
    "all": (rf"{ATTENTION}|experts?\..*_proj", 8, 8),
    "experts": (r"experts\.\d", 4, 8),
    "late": (r"experts\.\d", 16, 8),
    "attention": (ATTENTION, 2, 4),
}
TWO_RANKS = ["--tensor-parallel-size", "2"]
release = pytest.mark.release


@pytest.fixture
def qwen2(tmp_path):
    """Each of two ranks holds one and a half groups of an expert, and half of the shared one's."""
    sizes = {"moe_intermediate_size": 192, "shared_expert_intermediate_size": 64}
    counts = {"num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2}
    folder = save_model(tmp_path / "model", "qwen2_moe", **sizes, **counts)
    dense = scheme(r".*\.(self_attn|shared_expert)\.\w+_proj$", bits=4, group_size=64)
    return quantize_in_place(folder, scheme(EXPERTS, bits=4, group_size=64), dense)


def batch(*names):
    """One request to each adapter, all at once."""
    generator, vocabulary = random.Random(len(names)), range(2, VOCABULARY_SIZE)
    prompts = (generator.choices(vocabulary, k=3 + 4 * index) for index in range(len(names)))
    requests = [completion(prompt, new_tokens=3) for prompt in prompts]
    return [
        {"path": each["path"], "body": each["body"] | {"model": name}}
        for name, each in zip(names, requests, strict=True)
    ]


def load(folder):
    body = {"lora_name": folder.name, "lora_path": str(folder)}
    return {"path": "/v1/load_lora_adapter", "body": body}


def answer_to(body, response):
    if not body["echo"]:
        reported, prompt = response["choices"][0]["logprobs"], body["prompt"]
        reported["tokens"][:0] = map(str, prompt)
        reported["top_logprobs"][:0] = [{}] * len(prompt)
    return Completion.from_response(response)


def assert_answers(model, references, rounds, *flags, dtype="float32", **variables):
    """Each answer is that of its adapter's merged model. Returns the responses, metrics last."""
    flags = [*flags, "--dtype", dtype, "--enable-lora", "--max-loras", "2", "--enforce-eager"]
    flags += ["--served-model-name", "base"]
    environment = {"TRITON_INTERPRET": "1"} | variables
    rounds = [*rounds, [{"path": "/metrics"}]]
    responses, log = converse(model, flags, rounds, environment)
    print(log)
    assert re.search("asym_moe is on: .*" + ("torch" if dtype == "float32" else "Triton"), log)
    answers = [
        (request["body"]["model"], answer_to(request["body"], response))
        for pair in zip(rounds, responses, strict=True)
        for request, response in zip(*pair, strict=True)
        if request["path"] == "/v1/completions"
    ]
    assert answers
    for name, answer in answers:
        gaps = {of: logprob_gaps(each, [answer]).max() for of, each in references.items()}
        own = gaps.pop(name)
        print(f"{name}: {own:.1e} from its own weights, {min(gaps.values()):.1e} from any others")
        assert own < TOLERANCE[dtype]
        assert min(gaps.values()) > 0.1  # the control: the base model's, or another adapter's
    return responses


def assert_adapts(model, scratch, names, rounds, *flags, start_on=None, **options):
    """The server starts with `names`: those of ADAPTERS, or "peft" for PEFT's all-linear."""
    base = load_reference(model)
    references = {"base": base} | {
        name: save_and_merge(scratch / name, copy.deepcopy(base), *adapter)
        for name, adapter in ADAPTERS.items()
    }
    rules = {"use_rslora": True, "alpha_pattern": {"gate.weight": 16}}
    references["peft"] = save_and_merge_with_peft(scratch / "peft", copy.deepcopy(base), **rules)
    flags += ("--lora-modules", *(f"{name}={scratch / name}" for name in names))
    return assert_answers(start_on or model, references, rounds, *flags, **options)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=release)])
def test_adapters_that_come_and_go_on_padded_shards(qwen2, tmp_path, dtype):
    save_and_merge(tmp_path / "dora", load_reference(qwen2), *ADAPTERS["attention"])
    config = tmp_path / "dora/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dora": True}))
    rounds = [
        batch("base", "all", "experts"),
        [{"path": "/v1/unload_lora_adapter", "body": {"lora_name": "all"}}],
        [load(tmp_path / "dora") | {"refused": True}],
        [load(tmp_path / "peft"), load(tmp_path / "attention")],
        batch("peft", "attention"),
    ]
    options = {"dtype": dtype, "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    responses = assert_adapts(qwen2, tmp_path, ["all", "experts"], rounds, *TWO_RANKS, **options)
    (refusal,), (metrics,) = responses[2], responses[-1]
    assert "the LoRA adapter 'dora' is refused: with 'use_dora'" in refusal
    assert re.search(r'running_lora_adapters="\w+,\w+"', metrics), "no batch had two adapters"


@release
@pytest.mark.parametrize("option", ["--enable-expert-parallel", "--fully-sharded-loras"])
def test_other_ways_to_split_an_adapter(qwen2, tmp_path, option):
    if option == "--fully-sharded-loras" and compat.release() == (0, 27):
        pytest.skip("this vLLM's LoRA kernel multiplies in bf16, which the interpreter cannot")
    rounds = [batch("base", "peft", "late")]
    assert_adapts(qwen2, tmp_path, ["peft", "late"], rounds, *TWO_RANKS, option)


@release
@pytest.mark.skipif(compat.release() < compat.DATA_PARALLEL_LORA, reason="the load stops")
@pytest.mark.parametrize("flags", [[], ["--enable-expert-parallel"]])
def test_data_parallel(qwen2, tmp_path, flags):
    rounds = [batch("peft"), batch("base", "peft", "late")]  # at first, one rank is idle
    flags = [*flags, "--data-parallel-size", "2"]
    assert_adapts(qwen2, tmp_path, ["peft", "late"], rounds, *flags)


@release
def test_reordered_channels_across_ranks(tmp_path):
    model = FIXTURE.with_name("tiny-gptq-desc-act")
    assert_adapts(model, tmp_path, ["all"], [batch("base", "all")], *TWO_RANKS)


@release
def test_attention_alone(qwen2, tmp_path):
    flags = ["--lora-target-modules", "q_proj", "k_proj", "v_proj", "o_proj"]
    assert_adapts(qwen2, tmp_path, ["attention"], [batch("base", "attention")], *flags)


@release
@pytest.mark.skipif(compat.release() == (0, 27), reason="this vLLM loses its tensors' names")
def test_a_reload_under_an_adapter(qwen2, tmp_path):
    damaged = shutil.copytree(qwen2, tmp_path / "damaged")
    weights = damaged / "model.safetensors"
    save_file(with_one_wrong_zero_point(load_file(qwen2 / weights.name)), weights)
    rounds = [[call("reload_weights", weights_path=str(qwen2))], batch("base", "all")]
    assert_adapts(qwen2, tmp_path, ["all"], rounds, start_on=damaged)


@release
def test_a_block_that_vllm_names_otherwise_with_unequal_numbers_of_experts(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_local_experts": 5, "intermediate_size": 192}
    model = save_model(tmp_path / "model", "mixtral", **sizes)
    base = load_reference(quantize_in_place(model, scheme(EXPERTS, bits=4, group_size=64)))
    merged = save_and_merge_with_peft(tmp_path / "peft", copy.deepcopy(base))
    module = {"name": "peft", "path": str(tmp_path / "peft"), "is_3d_lora_weight": True}
    flags = ["--enable-mixed-moe-lora-format", "--lora-modules", json.dumps(module)]
    flags += [*TWO_RANKS, "--enable-expert-parallel"]
    assert_answers(model, {"base": base, "peft": merged}, [batch("base", "peft")], *flags)


@release
def test_a_router_that_older_releases_build_as_a_plain_linear_layer(tmp_path):
    sizes = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "moe_intermediate_size": 64}
    counts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    model = save_model(tmp_path / "model", "glm4_moe", head_dim=32, **sizes, **counts)
    quantize_in_place(model, scheme(EXPERTS, bits=4, group_size=64))
    assert_adapts(model, tmp_path, ["peft"], [batch("base", "peft")])


@release
def test_the_embedding_and_a_quantized_head(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_local_experts": 4, "intermediate_size": 128}
    model = save_model(tmp_path / "model", "mixtral", **sizes)
    quantize_in_place(model, *(scheme(each, 4, 64) for each in (EXPERTS, "lm_head")))
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"]["ignore"] = []
    (model / "config.json").write_text(json.dumps(config))
    base, tables = load_reference(model), ["lm_head", "embed_tokens"]
    merged = save_and_merge_with_peft(tmp_path / "peft", copy.deepcopy(base), target_modules=tables)
    flags = ["--lora-modules", f"peft={tmp_path / 'peft'}", "--lora-target-modules", *tables]
    # With an adapter for the head, vLLM 0.36 gives no log-probabilities for the prompt.
    requests = [each | {"body": each["body"] | {"echo": False}} for each in batch("base", "peft")]
    assert_answers(model, {"base": base, "peft": merged}, [requests], *flags)


@release
@pytest.mark.parametrize("name", ["nvfp4", "quark-mxfp4"])
def test_adapters_on_float4(tmp_path, name):
    rounds = [batch("all", "base", "experts")]
    model = FIXTURE.parent / f"tiny-{name}"
    assert_adapts(model, tmp_path, ["all", "experts"], rounds, *TWO_RANKS, dtype="float16")
