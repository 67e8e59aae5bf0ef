"""Sleep at level 2: whatever loading allocated is lost, and a reload must bring all of it back."""

import gc
import re

import pytest
import torch
from vllm.model_executor.layers.linear import LinearBase

from tests.plugin import families
from tests.plugin.checkpoints import group
from tests.plugin.models import Model
from tests.plugin.ranks import process_groups, run_layer
from tests.plugin.twins import compress, rewritten
from tests.plugin.writers import WRITERS

sleep = pytest.importorskip("vllm_cpu_host.sleep")
pytestmark = pytest.mark.usefixtures("any_family")

SKIP = [r"lm_head|\.gate$|router|vis"]


def qwen3(**sizes):
    return families.from_transformers(
        "Qwen3MoeForCausalLM", **families.TEXT | families.QWEN_EXPERTS | sizes
    )


def reordered():
    return rewritten(compress(qwen3(moe_intermediate_size=96), skip=SKIP), WRITERS["GPTQModel"])


def symmetric():
    return compress(qwen3(moe_intermediate_size=96), [group(symmetric=True)], SKIP)


def three_bits():
    return compress(qwen3(), [group(3, 64)], SKIP)


def split_groups():
    return compress(qwen3(moe_intermediate_size=192, head_dim=48), [group(4, 64)], SKIP)


def shared_kv():
    """Rows of qkv_proj that no tensor fills."""
    kinds = ["sliding_attention", "full_attention"] * 2
    model = families.gemma4(num_hidden_layers=4, layer_types=kinds, num_kv_shared_layers=2)
    for name in filter(re.compile(r"[23]\.self_attn\.[kv]_").search, list(model[1])):
        del model[1][name]
    return compress(model, [group(8)], SKIP)


@torch.no_grad()
def outputs(model, ranks):
    """Of each quantized layer, for the same inputs every time."""
    torch.manual_seed(0)
    results = []
    for layer in model.module.modules():
        if isinstance(layer, LinearBase) and hasattr(layer, "weight_packed"):
            x = torch.randn(4, layer.input_size_per_partition)
            results.append(layer.quant_method.apply(layer, x))
    for layer in model.layers:
        routing, ids = torch.rand(8, 4).topk(2)
        with process_groups(ranks - 1, ranks):
            x = torch.randn(8, families.HIDDEN)
            results.append(run_layer(layer, model.vllm_config, x, routing, ids.int()))
    return results


def start(twins, folder, ranks, has_twin):
    """Where there is a twin, what the model computes before it sleeps is compared with float64."""
    if has_twin:
        return twins.assert_served(folder, ranks=ranks)
    last = dict(rank=ranks - 1, size=ranks, parallel_config__tensor_parallel_size=ranks)
    return Model(twins.save(folder), "asym_moe", **last)


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize(
    ("make", "ranks", "has_twin"),
    [
        (reordered, 1, True),
        pytest.param(reordered, 2, False, marks=pytest.mark.release),
        pytest.param(symmetric, 1, True, marks=pytest.mark.release),
        pytest.param(three_bits, 1, True, marks=pytest.mark.release),
        pytest.param(split_groups, 2, True, marks=pytest.mark.release),
        pytest.param(shared_kv, 1, False, marks=pytest.mark.release),
    ],
)
def test_a_reload_restores_what_sleep_discards(
    tmp_path, monkeypatch, request, make, ranks, has_twin, mode
):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    twins = make()
    gc.freeze()
    try:
        model = start(twins, tmp_path, ranks, has_twin)
        pool = sleep.WeightPool()
    finally:
        gc.unfreeze()
    before = outputs(model, ranks)

    buffers = [(each, each.clone()) for each in model.module.buffers()]  # vLLM's worker keeps these
    pool.suspend(2)
    for buffer, contents in buffers:
        buffer.copy_(contents)
    assert all(layer.w2_weight_scale.isnan().all() for layer in model.layers)

    request.getfixturevalue("poisoned_memory")  # a layerwise reload loads into new tensors
    with process_groups(ranks - 1, ranks):
        model.reload(twins.packed)
    for after, expected in zip(outputs(model, ranks), before, strict=True):
        assert after.equal(expected)
