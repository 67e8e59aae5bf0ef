"""What a real vLLM layer on ROCm asks of the GPU, from its router's choice to its output."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.distributed import get_ep_group
from vllm.forward_context import set_forward_context

from testing.absent_gpu import absent_gpu
from tests.plugin.checkpoints import Experts
from tests.plugin.ranks import Rank, assert_close
from vllm_asym_moe.core import moe

EXPERT_PARALLEL = {"parallel_config__enable_expert_parallel": True}
DATA_PARALLEL = {"across": ("_DP", "_EP")}
ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


class TorchOperations(TorchDispatchMode):
    """Those that would launch something on a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and operation.overloadpacket.__name__ not in ALLOCATIONS:
            self.names.append(str(operation))
        return operation(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def router(monkeypatch):
    """vLLM's router allocates its results in the dtypes that it likes, and C++ fills them."""

    def topk_softmax(weights, ids, _sources, logits, *_):
        weights[:], ids[:] = logits.float().softmax(-1).topk(ids.shape[1])

    monkeypatch.setattr(torch.ops._moe_C, "topk_softmax", topk_softmax, raising=False)


def forward(rank, x, logits):
    """Without the runner's custom op, which would hide what happens inside it."""
    with rank.running(), set_forward_context(None, rank.vllm_config):
        shared_input = x if rank.runner.shared_experts else None
        return rank.runner._forward_impl(x, logits, shared_input)


def device_operations(monkeypatch, tokens, dtype, size=1, options=None):
    """The names of our launches and of torch's operations."""
    experts = Experts(16, 64, 64)
    rank = Rank(experts, None, 0, size, options, params_dtype=dtype).load(experts.tensors())
    operations, select = TorchOperations(), rank.runner.router.select_experts

    def route(*args, **kwargs):
        choice = select(*args, **kwargs)
        operations.names.clear()
        return choice

    monkeypatch.setattr(rank.runner.router, "select_experts", route)
    monkeypatch.setattr(moe, "uses_triton", lambda *_: True)  # though the tensors are on the CPU
    x, logits = torch.randn(tokens, 64).to(dtype), torch.randn(tokens, 16).to(dtype)
    with absent_gpu("gfx942") as launches, operations:
        forward(rank, x, logits)
    return [launch.name for launch in launches], operations.names


@pytest.mark.parametrize(
    ("size", "options"), [(1, None), (2, None), (2, EXPERT_PARALLEL)], ids=["one rank", "tp", "ep"]
)
def test_decode_takes_two_launches_and_nothing_else(monkeypatch, size, options):
    ours, torchs = device_operations(monkeypatch, 1, torch.bfloat16, size, options)
    assert (ours, torchs) == (["decode_kernel"] * 2, [])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_batch_takes_nothing_but_our_launches(monkeypatch, dtype):
    ours, torchs = device_operations(monkeypatch, 64, dtype)
    assert (ours.count("grouped_kernel"), torchs) == (2, [])


def test_shared_experts_run_once_on_an_input_that_we_leave_alone():
    experts, shared, calls = Experts(), torch.nn.Linear(128, 128).requires_grad_(False), []
    shared.register_forward_hook(lambda *_: calls.append(1))
    rank = Rank(experts, shared_experts=shared, renormalize=False).load(experts.tensors())
    x, logits = torch.randn(5, 128), torch.randn(5, 3)
    given = x.clone()
    shared_output, routed_output = forward(rank, given, logits)
    assert len(calls) == 1
    assert torch.equal(given, x)
    assert_close(shared_output, shared(x))
    assert_close(routed_output, experts.answer(x, *logits.softmax(-1).topk(2)))


def test_an_output_outlives_the_next_call():
    experts = Experts()
    rank = Rank(experts, renormalize=False).load(experts.tensors())
    x, logits = torch.randn(5, 128), torch.randn(5, 3)
    first = forward(rank, x, logits)
    forward(rank, -x, logits)
    assert_close(first, experts.answer(x, *logits.softmax(-1).topk(2)))


def test_data_parallel_ranks_still_get_each_others_tokens():
    """The pretended dispatch negates the tokens."""
    experts = Experts()
    x, weights, ids = experts.inputs()
    total = 0
    for index in range(2):
        rank = Rank(experts, None, index, 2, DATA_PARALLEL).load(experts.tensors())
        with rank.running():
            get_ep_group().dispatch = lambda tokens, *routing, **_: (-tokens, *routing)
        total += rank(x, weights, ids)
    assert_close(total, experts.answer(-x, weights, ids))


@pytest.mark.parametrize(("size", "options"), [(1, None), (2, DATA_PARALLEL)], ids=["alone", "dp"])
def test_a_padded_input_gets_a_padded_output(size, options):
    experts = Experts()
    x, weights, ids = experts.inputs()
    ranks = [Rank(experts, None, r, size, options).load(experts.tensors()) for r in range(size)]
    total = sum(rank(torch.cat([x, x[:, :32]], 1), weights, ids) for rank in ranks)
    assert_close(total[:, :128], experts.answer(x, weights, ids))
    assert torch.equal(total[:, 128:], torch.zeros(5, 32))
