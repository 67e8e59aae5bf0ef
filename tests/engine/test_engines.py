"""Tiny models in real engines against transformers.

An engine takes long to start, so each test takes a model family, a weight format and a kind of
parallelism together. tests/plugin has the breadth.
"""

import random
import re
import shutil
from importlib.metadata import version

import pytest
from safetensors.torch import load_file, save_file

from examples.quantize_granite import quantize_granite
from tests.engine import float4
from tests.engine.engine import FIXTURE, serve
from tests.engine.reference import load_reference, logprob_gaps, with_one_wrong_zero_point
from tests.engine.tiny_models import EXPERTS, VOCABULARY_SIZE, quantize_in_place, save_model, scheme

pytest.importorskip("vllm_cpu_host")

# The largest gap in any log-probability. Only the order of sums differs in fp32.
TOLERANCE = {"float32": 2e-4, "float16": 2e-2}


def assert_two_ranks_have_our_layers(log, kind):
    """Workers' lines interleave, so a name such as Worker_TP1_EP1 may start another's message."""
    assert set(re.findall(rf"_{kind}(\d)\w* pid=", log)) == {"0", "1"}
    assert len(re.findall(r"asym_moe is on: \d+ MoE layers", log)) == 2


def assert_matches_transformers(
    model, *flags, dtype="float32", damage=with_one_wrong_zero_point, **options
):
    """Returns the server's log."""
    generator = random.Random(0)
    prompts = [generator.choices(range(2, VOCABULARY_SIZE), k=length) for length in (40, 7, 2)]
    completions, log = serve(model, prompts, ["--dtype", dtype, *flags], **options)
    print(log)
    assert [len(completion.tokens) for completion in completions] == [44, 11, 6]

    gap = logprob_gaps(load_reference(model), completions).max()
    print(f"largest gap in a log-probability: {gap:.1e}")
    assert gap < TOLERANCE[dtype]

    # The comparison is sharp enough to notice the smallest fault that matters here.
    damaged = damage(load_file(model / "model.safetensors"))
    wrong = logprob_gaps(load_reference(model, damaged), completions).max()
    assert wrong > TOLERANCE[dtype]
    return log


def test_reloaded_llm_compressor_checkpoint_through_the_triton_kernels(tmp_path):
    """The engine starts on a damaged copy, so it passes only if the reload replaces that."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    damaged = with_one_wrong_zero_point(load_file(FIXTURE / "model.safetensors"))
    save_file(damaged, tmp_path / "model.safetensors")
    log = assert_matches_transformers(
        FIXTURE, dtype="float16", environment={"TRITON_INTERPRET": "1"}, start_on=tmp_path
    )
    assert re.search("asym_moe is on: 1 MoE layers.*Triton", log)


def test_tensor_parallel_with_a_split_group_a_shared_expert_and_int8_dense_layers(tmp_path):
    save_model(
        tmp_path,
        "qwen2_moe",
        num_hidden_layers=2,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=192,  # each rank holds one and a half groups
        shared_expert_intermediate_size=160,  # two and a half, and the second rank starts in one
    )
    dense = scheme(r".*\.(self_attn|shared_expert)\.\w+_proj$", bits=8, group_size=32)
    quantize_in_place(tmp_path, scheme(EXPERTS, bits=4, group_size=64), dense)
    log = assert_matches_transformers(tmp_path, "--tensor-parallel-size", "2")
    assert_two_ranks_have_our_layers(log, "TP")


def assert_matches_with_expert_parallel(folder, *flags):
    quantize_in_place(folder, scheme(EXPERTS, bits=4, group_size=32))
    flags = ["--tensor-parallel-size", "2", "--enable-expert-parallel", *flags]
    log = assert_matches_transformers(folder, *flags)
    assert_two_ranks_have_our_layers(log, "EP")


def test_expert_parallel_with_an_odd_number_of_experts(tmp_path):
    save_model(tmp_path, "mixtral", num_hidden_layers=2, num_local_experts=5, intermediate_size=64)
    assert_matches_with_expert_parallel(tmp_path)


@pytest.mark.skipif(
    version("vllm").startswith("0.27."), reason="this vLLM builds ungated experts only on GPUs"
)
def test_expert_parallel_with_ungated_relu2_experts(tmp_path):
    save_model(
        tmp_path,
        "nemotron_h",
        hybrid_override_pattern="*E*E",  # attention and experts: the CPU host has no Mamba
        head_dim=32,
        n_routed_experts=5,
        moe_intermediate_size=96,
        moe_shared_expert_intermediate_size=64,
    )
    # In this family, prefix caching insists on a Mamba layer.
    assert_matches_with_expert_parallel(tmp_path, "--no-enable-prefix-caching")


def test_data_parallel_with_granite_from_the_demos_quantizer(tmp_path):
    source = save_model(
        tmp_path / "source",
        "granitemoe",
        num_hidden_layers=2,
        num_local_experts=4,
        num_experts_per_tok=2,
        intermediate_size=64,
    )
    quantize_granite(source, tmp_path / "quantized")
    log = assert_matches_transformers(tmp_path / "quantized", data_parallel_size=2)
    assert_two_ranks_have_our_layers(log, "DP")


def test_pipeline_parallel_with_gelu_experts_and_widths_that_differ_by_layer(tmp_path):
    save_model(
        tmp_path,
        "gemma4_text",
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=16,
        head_dim=32,
        global_head_dim=32,
        hidden_size_per_layer_input=0,
        intermediate_size=64,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=64,
    )
    quantize_in_place(
        tmp_path,
        scheme(rf".*\.layers\.0{EXPERTS}", bits=4, group_size=32),
        scheme(rf".*\.layers\.1{EXPERTS}", bits=8, group_size=64),
    )
    log = assert_matches_transformers(tmp_path, "--pipeline-parallel-size", "2")
    assert_two_ranks_have_our_layers(log, "PP")


@pytest.mark.release
@pytest.mark.parametrize(("element", "ranks"), [("nvfp4", "PP"), ("mxfp4", "DP")])
def test_float4_with_pipeline_and_data_parallel_after_a_reload(tmp_path, element, ranks):
    sizes = dict(num_hidden_layers=2, num_local_experts=4, intermediate_size=96)
    source = save_model(tmp_path / "source", "granitemoe", **sizes)
    quantize_granite(source, model := tmp_path / "model", element)
    shutil.copytree(model, old := tmp_path / "old")
    damage = float4.with_one_wrong_code
    save_file(damage(load_file(model / "model.safetensors")), old / "model.safetensors")
    flags = ["--pipeline-parallel-size", "2"] * (ranks == "PP")
    options = dict(damage=damage, start_on=old, data_parallel_size=1 + (ranks == "DP"))
    assert_two_ranks_have_our_layers(assert_matches_transformers(model, *flags, **options), ranks)
