"""A server replays a captured graph, and must give the same answer every time."""

from functools import partial

import pytest
import torch

from tests.kernels.cards import GPU
from tests.kernels.layer import Layer, make_hard
from tests.kernels.lora import LoraLayer
from tests.kernels.qwen3 import QWEN3

pytestmark = pytest.mark.gpu


def capture(function):
    """A function that replays `function`. Capturing fails if the host waits for the GPU."""
    function()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()

    def replay():
        result.fill_(torch.nan)
        graph.replay()
        return result

    return replay


def test_a_graph_follows_changed_routing():
    layer = Layer(QWEN3, "cuda")
    for plan, tokens in GPU.steps_with_tokens(layer):
        captured = layer.inputs(tokens)
        replay = capture(partial(GPU.run, layer, plan, *captured))
        x, weights, ids = layer.inputs(tokens)
        batches = [make_hard(*layer.inputs(tokens)), (x, weights, ids * 0), (x, weights, ids)]
        for batch in batches:
            for old, new in zip(captured, batch, strict=True):
                old.copy_(new)
            layer.assert_right(replay(), *batch, plan)


def test_a_graph_follows_changed_adapters():
    layer = LoraLayer(QWEN3, "cuda")
    for plan, tokens in GPU.steps_with_tokens(layer):
        inputs = layer.inputs(min(tokens, 64))
        replay = capture(partial(GPU.run, layer, plan, *inputs, adapter=layer.adapter(*inputs)))
        for a, _ in layer.factors.values():
            a.neg_()
        layer.assert_right(replay(), *inputs, plan)


def test_reruns_are_bitwise_equal():
    layer = Layer(QWEN3, "cuda")
    for plan, tokens in GPU.steps_with_tokens(layer):
        inputs = layer.inputs(tokens)
        first = GPU.run(layer, plan, *inputs)
        layer.assert_right(first, *inputs, plan)
        for _ in range(20):
            assert torch.equal(
                GPU.run(layer, plan, *inputs).view(torch.int16), first.view(torch.int16)
            )
