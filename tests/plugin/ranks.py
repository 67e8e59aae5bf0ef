"""One real vLLM MoE layer as one rank of a larger job would build it, without the other ranks."""

import copy
from contextlib import contextmanager
from inspect import signature
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, RoutedExperts
from vllm.model_executor.layers.quantization import get_quantization_config

from tests.plugin.checkpoints import PREFIX, section
from vllm_asym_moe.diagnostics.error import TOLERANCE, relative_error
from vllm_asym_moe.plugin import register


def quant_config(config=None, name="asym_moe"):
    register()
    return get_quantization_config(name).from_config(copy.deepcopy(config or section()))


@contextmanager
def job(rank=0, size=1, **options):
    """`options` are attributes of VllmConfig, such as load_config__load_format."""

    def peers(rank=0, size=1):
        return SimpleNamespace(world_size=size, rank_in_group=rank, rank=rank)

    config = VllmConfig()
    for path, value in options.items():
        *parents, name = path.split("__")
        setattr(getattr(config, parents[0]) if parents else config, name, value)
    groups = {name: peers() for name in ("_DP", "_PCP", "_PP", "_DCP")}
    groups |= {name: peers(rank, size) for name in ("_TP", "_EP")}
    with mock.patch.multiple(parallel_state, **groups), set_current_vllm_config(config):
        yield config


class Rank:
    """`layer` are FusedMoEFactory's keywords, and `options` are job's."""

    def __init__(self, experts, config=None, rank=0, size=1, options=None, **layer):
        *inputs, down = experts.names
        # Older releases mark a missing up projection with "", and newer ones with None.
        absent = (
            None if "None" in str(signature(RoutedExperts).parameters["ckpt_up_proj_name"]) else ""
        )
        config = quant_config(config) if config is None or isinstance(config, dict) else config
        defaults = dict(top_k=2, params_dtype=torch.float32, prefix=PREFIX)
        with job(rank, size, **options or {}) as self.vllm_config:
            self.runner = FusedMoEFactory(
                num_experts=experts.count,
                hidden_size=experts.hidden,
                intermediate_size=experts.intermediate,
                quant_config=config,
                ckpt_names=(inputs[0], down, inputs[1] if len(inputs) > 1 else absent),
                has_bias=bool(experts.biases),
                **defaults | layer,
            )
        self.layer = self.runner.routed_experts
        self.method = self.layer.quant_method

    def load(self, tensors):
        list(self.layer.load_weights(tensors.items()))
        return self.process()

    def process(self):
        with set_current_vllm_config(self.vllm_config):
            self.method.process_weights_after_loading(self.layer)
        return self

    def __call__(self, x, weights, ids):
        with set_forward_context(None, self.vllm_config):
            return self.method.apply(self.layer, x, weights, ids, None, None).clone()


def assert_close(actual, expected):
    assert relative_error(actual, expected) < TOLERANCE[actual.dtype]


def assert_serves(experts, config=None, size=1, tensors=None, formula=(), tokens=5, **layer):
    """The sum over `size` ranks, each loaded from the whole checkpoint, is the right answer."""
    tensors = tensors or experts.tensors()
    inputs = experts.inputs(tokens, dtype=layer.get("params_dtype", torch.float32))
    ranks = [Rank(experts, config, rank, size, **layer).load(tensors) for rank in range(size)]
    total = sum(rank(*inputs).double() for rank in ranks).to(inputs[0].dtype)
    assert_close(total, experts.answer(*inputs, *[formula] if formula else []))
    return ranks
