"""LoRA on experts, through vLLM's own layer and LoRA kernels, against merged weights in float64."""

from functools import partial
from unittest import mock

import pytest
import torch
from vllm.config import LoRAConfig
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager

from testing.oracle import clamped_swiglu
from tests.plugin.adapters import Adapter, LoraRank, answer, stand_in_for_a_gpu
from tests.plugin.checkpoints import PREFIX, Experts, group, section
from tests.plugin.ranks import Rank, assert_close, quant_config
from vllm_asym_moe.core.accuracy import relative_error
from vllm_asym_moe.core.pipeline import chunks
from vllm_asym_moe.core.pipeline.experts import BY_KERNEL
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.errors import AsymMoEError
from vllm_asym_moe.plugin.moe import experts as modular
from vllm_asym_moe.plugin.moe import method

EXPERT_PARALLEL = {"parallel_config__enable_expert_parallel": True}
REORDERED = section(group(actorder="group"))
interpreter = pytest.mark.interpreter


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    stand_in_for_a_gpu(partial(monkeypatch.setattr, raising=False))
    monkeypatch.setattr(method, "check_experts", mock.Mock(return_value=None))  # slow, interpreted


def small(**form):
    return Experts(**{"hidden": 64, "intermediate": 64} | form)


def assert_adapts(experts, config=None, size=1, tokens=3, formula=(), on_input=False, **layer):
    """Two adapters of different ranks and plain tokens, summed over `size` ranks."""
    adapters = [Adapter(experts, rank, shared_input="fused" in layer) for rank in (16, 4)]
    chosen = [(adapters[1], None, adapters[0])[token % 3] for token in range(tokens)]
    dtype, total = layer.get("params_dtype", torch.float16), 0
    x, weights, ids = inputs = experts.inputs(tokens, layer.get("top_k", 2), dtype)
    for index in range(size):
        rank = LoraRank(experts, config, index, size, **layer).load(experts.tensors())
        rank.set_adapter(0, adapters[0])
        rank.set_adapter(2, adapters[1])
        rank.choose(chosen)
        total += rank(*(each.T.contiguous().T for each in inputs)).double()  # strided
    if on_input:
        inputs = x * weights, torch.ones_like(weights), ids
    expected = answer(experts, chosen, inputs, *formula)
    for token in range(tokens):
        assert_close(total[token].to(dtype), expected[token])
    assert relative_error(total, experts.answer(*inputs, *formula)) > 0.1
    return rank


@interpreter
@pytest.mark.parametrize(
    ("dtype", "tokens", "kernels"),
    [(torch.float32, 3, []), (torch.float16, 1, ["decode"]), (torch.float16, 40, ["grouped"])],
)
def test_shards_that_split_a_group(dtype, tokens, kernels):
    experts, config = small(intermediate=80, size=64, bias=True), section(group(size=64))
    spies = {name: mock.Mock(wraps=run) for name, run in BY_KERNEL.items()}
    rank = assert_adapts(experts, config, 2, tokens, params_dtype=dtype)
    assert rank.method.layout.lead
    with mock.patch.dict(BY_KERNEL, spies):
        rank(*experts.inputs(tokens, dtype=dtype))
    assert [name for name, spy in spies.items() if spy.called] == kernels


@interpreter
def test_expert_parallel_where_the_layers_own_map_is_a_mask():
    """As it is on vLLM 0.27 with AITER."""
    mask = property(lambda layer: (layer._expert_map >= 0).int())
    with mock.patch("vllm.model_executor.layers.fused_moe.RoutedExperts.expert_map", mask):
        assert_adapts(small(count=4), size=2, options=EXPERT_PARALLEL)


@interpreter
@pytest.mark.parametrize("fused", [None, "GptOssForCausalLM"])
def test_interleaved_gate_and_up(fused):
    layer = {"activation": "swigluoai"} | ({"fused": fused} if fused else {})
    assert_adapts(small(), formula=[clamped_swiglu], params_dtype=torch.float32, **layer)


@interpreter
def test_an_adapter_of_fused_gate_and_up():
    assert_adapts(small(), size=2, fused="Qwen3VLMoeForCausalLM", params_dtype=torch.float32)


@interpreter
def test_ungated_experts():
    formula = [lambda up: up.relu() ** 2]
    assert_adapts(small(names=("up_proj", "down_proj")), formula=formula, activation="relu2_no_mul")


@interpreter
def test_the_routers_weight_on_the_input():
    layer = {"apply_router_weight_on_input": True, "top_k": 1, "params_dtype": torch.float32}
    assert_adapts(small(), on_input=True, **layer)


@interpreter
@pytest.mark.parametrize("size", [1, 2])
def test_reordered_channels(size):
    """An engine has tensor parallel, which needs real collectives."""
    experts = small(count=4, form_of=lambda expert, name: {"order": expert})
    options = EXPERT_PARALLEL if size > 1 else {}
    assert_adapts(experts, REORDERED, size, options=options, params_dtype=torch.float32)


@interpreter
@pytest.mark.release
def test_a_batch_for_which_vllm_has_another_lora_kernel():
    assert_adapts(small(intermediate=80, size=64), section(group(size=64)), 2, tokens=300)


@interpreter
def test_each_chunk_has_its_own_tokens_adapters(monkeypatch):
    monkeypatch.setattr(chunks, "MAX_CHUNK_TOKENS", 8)
    assert_adapts(small(), tokens=11)


@interpreter
@pytest.mark.parametrize(("tokens", "order"), [(2, None), (2, 1), (40, None)])
def test_a_graph_follows_adapters_that_come_and_go(tokens, order):
    from tests.plugin.graphs import Graph

    experts = small(order=order)
    rank = LoraRank(experts, REORDERED if order else None).load(experts.tensors())
    rank.set_adapter(0, first := Adapter(experts, 8))
    rank.choose([first] * tokens)
    captured, meta = experts.inputs(tokens, dtype=torch.float16), rank.punica.token_mapping_meta
    on_host = [getattr(meta, name) for name in dir(meta) if name.endswith("_cpu")]
    rank(*captured)  # a warm-up, as vLLM's
    graph = Graph(partial(rank, *captured), on_host)

    rank.set_adapter(0, None)
    rank.set_adapter(1, second := Adapter(experts, 4))
    for chosen in ([None, second] * (tokens // 2), [None] * tokens):
        for old, new in zip(captured, experts.inputs(tokens), strict=True):
            old.copy_(new)
        rank.choose(chosen)
        assert_close(graph.replay(), answer(experts, chosen, captured))


def adapters_given(rank, experts):
    inputs = experts.inputs(dtype=torch.float32)
    with mock.patch.object(modular, "fused_moe", wraps=modular.fused_moe) as spy:
        assert_close(rank(*inputs), experts.answer(*inputs))
    return [call.kwargs["adapter"] for call in spy.call_args_list]


def test_a_batch_without_adapters_takes_the_plain_kernels():
    experts = small()
    rank = LoraRank(experts, params_dtype=torch.float32).load(experts.tensors())
    rank.set_adapter(0, Adapter(experts, 8))
    assert method.check_experts.call_args.kwargs["lora"] is True
    rank.choose([None] * 5)
    assert adapters_given(rank, experts) == [None]


def test_adapters_on_attention_alone_leave_the_layer_as_it_is():
    experts, lora = small(), LoRAConfig(target_modules=["qkv_proj", "o_proj"])
    rank = Rank(experts, options={"lora_config": lora}).load(experts.tensors())
    assert method.check_experts.call_args.kwargs["lora"] is False
    assert adapters_given(rank, experts) == [None]


def test_adapters_in_another_dtype_are_refused():
    with pytest.raises(AsymMoEError, match="--lora-dtype"):
        LoraRank(small(), options={"lora_config": LoRAConfig(lora_dtype=torch.bfloat16)})


def test_load_balancing_is_refused():
    options = EXPERT_PARALLEL | {"parallel_config__enable_eplb": True}
    with pytest.raises(AsymMoEError, match=f"{PREFIX} cannot take LoRA.*--enable-eplb"):
        LoraRank(small(count=4), size=2, options=options, enable_eplb=True)


def test_experts_that_take_turns_among_ranks_are_refused():
    with (
        mock.patch.object(ExpertMapManager, "placement_strategy", "round_robin"),
        pytest.raises(AsymMoEError, match="--expert-placement-strategy linear"),
    ):
        LoraRank(small(count=4), size=2, options=EXPERT_PARALLEL)


@pytest.mark.parametrize(
    ("kind", "release", "order", "cause"),
    [
        ("dp", (0, 32), None, "each load their own adapters"),
        ("dp", (0, 36), 1, "splits their reordered channels"),
        ("pcp", (0, 36), None, "prefill context parallel"),
    ],
)
def test_ranks_that_exchange_tokens_are_refused(monkeypatch, kind, release, order, cause):
    config = quant_config(REORDERED if order else None)
    monkeypatch.setattr(compat, "release", lambda: release)
    options, sizes = {"across": (f"_{kind.upper()}", "_EP")}, {"tp_size": 1, f"{kind}_size": 2}
    with pytest.raises(AsymMoEError, match=cause):
        LoraRank(small(order=order), config, size=2, options=options, **sizes)
