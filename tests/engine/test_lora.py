"""LoRA in real engines, against transformers on the merged weights."""

import copy
import random
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.engine.adapters import save_and_merge, serve_in_steps
from tests.engine.engine import FIXTURE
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
    generator, vocabulary = random.Random(len(names)), range(2, VOCABULARY_SIZE)
    return {name: generator.choices(vocabulary, k=3 + 4 * i) for i, name in enumerate(names)}


def assert_adapts(
    model, scratch, names, steps, *flags, dtype="float32", start_on=None, **variables
):
    """The server starts with the adapters `names`. Returns its metrics."""
    base = load_reference(model)
    references = {"base": base} | {
        name: save_and_merge(scratch / name, copy.deepcopy(base), *adapter)
        for name, adapter in ADAPTERS.items()
    }
    flags = [*flags, "--dtype", dtype, "--enable-lora", "--max-loras", "2", "--lora-modules"]
    flags += [f"{name}={scratch / name}" for name in names]
    environment = {"TRITON_INTERPRET": "1"} | variables
    batches, metrics, log = serve_in_steps(start_on or model, flags, steps, scratch, environment)
    print(log)
    assert re.search("asym_moe is on: .*" + ("torch" if dtype == "float32" else "Triton"), log)
    for name, completion in (each for completions in batches for each in completions.items()):
        gaps = {of: logprob_gaps(each, [completion]).max() for of, each in references.items()}
        own = gaps.pop(name)
        print(f"{name}: {own:.1e} from its own weights, {min(gaps.values()):.1e} from any others")
        assert own < TOLERANCE[dtype]
        assert min(gaps.values()) > 0.1  # the control: the base model's, or another adapter's
    return metrics


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=release)])
def test_adapters_that_come_and_go_on_padded_shards(qwen2, tmp_path, dtype):
    steps = [
        batch("base", "all", "experts"),
        ("/v1/unload_lora_adapter", {"lora_name": "all"}),
        *(
            ("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(tmp_path / name)})
            for name in ("late", "attention")
        ),
        batch("late", "attention"),
    ]
    options = {"dtype": dtype, "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    metrics = assert_adapts(qwen2, tmp_path, ["all", "experts"], steps, *TWO_RANKS, **options)
    assert re.search(r'running_lora_adapters="\w+,\w+"', metrics), "no batch had two adapters"


@release
@pytest.mark.parametrize("option", ["--enable-expert-parallel", "--fully-sharded-loras"])
def test_other_ways_to_split_an_adapter(qwen2, tmp_path, option):
    if option == "--fully-sharded-loras" and compat.release() == (0, 27):
        pytest.skip("this vLLM's LoRA kernel multiplies in bf16, which the interpreter cannot")
    steps = [batch("base", "experts", "late")]
    assert_adapts(qwen2, tmp_path, ["experts", "late"], steps, *TWO_RANKS, option)


@release
@pytest.mark.skipif(not compat.shares_adapters_across_data_parallel(), reason="the load stops")
@pytest.mark.parametrize("flags", [[], ["--enable-expert-parallel"]])
def test_data_parallel(qwen2, tmp_path, flags):
    steps = [batch("experts"), batch("base", "experts", "late")]  # at first, one rank is idle
    flags = [*flags, "--data-parallel-size", "2", "--api-server-count", "1"]
    assert_adapts(qwen2, tmp_path, ["experts", "late"], steps, *flags)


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
    reload = {"method": "reload_weights", "kwargs": {"weights_path": str(qwen2)}}
    steps = [("/collective_rpc", reload), batch("base", "all")]
    assert_adapts(qwen2, tmp_path, ["all"], steps, start_on=damaged, VLLM_SERVER_DEV_MODE="1")
