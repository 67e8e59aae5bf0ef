"""One real vLLM MoE layer as one rank of a larger job would build it, without the other ranks."""

import copy
from contextlib import contextmanager
from functools import reduce
from inspect import signature
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.plugin.checkpoints import PREFIX, section
from vllm_asym_moe.core.accuracy import TOLERANCE, relative_error
from vllm_asym_moe.plugin import compat, register
from vllm_asym_moe.plugin.claims import claim_of
from vllm_asym_moe.plugin.load import Load
from vllm_asym_moe.plugin.stream import WeightStream


def quant_config(config=None, name="asym_moe"):
    register()
    return get_quantization_config(name).from_config(copy.deepcopy(config or section()))


def peers(rank=0, size=1):
    """A process group whose collectives hand back what they are given."""
    return SimpleNamespace(
        world_size=size,
        rank_in_group=rank,
        rank=rank,
        is_first_rank=rank == 0,
        is_last_rank=rank == size - 1,
        device_group=SimpleNamespace(size=lambda: size, rank=lambda: rank),
        device_communicator=SimpleNamespace(all2all_manager=SimpleNamespace(world_size=size)),
        dispatch=lambda *tensors, **_: tensors,
        combine=lambda result, **_: result,
        combine_into_output=lambda result, output, **_: output.copy_(result),
        allocate_combine_input=lambda *_, **__: None,
    )


def process_groups(rank=0, size=1, across=("_TP", "_EP")):
    """The groups `across` have `size` ranks, and the others one."""
    groups = {name: peers() for name in ("_TP", "_EP", "_DP", "_PCP", "_PP", "_DCP")}
    groups |= {name: peers(rank, size) for name in across}
    return mock.patch.multiple(parallel_state, **groups)


@contextmanager
def job(rank=0, size=1, across=("_TP", "_EP"), parts=None, **options):
    """`parts` are VllmConfig's arguments; `options` its attributes, as in load_config__device."""
    config = VllmConfig(**parts or {})
    for path, value in options.items():
        *parents, name = path.split("__")
        setattr(reduce(getattr, parents, config), name, value)
    with process_groups(rank, size, across), set_current_vllm_config(config):
        yield config


def run_layer(layer, vllm_config, x, weights, ids):
    with set_forward_context(None, vllm_config):
        return layer.quant_method.apply(layer, x, weights, ids, None, None).clone()


def streamed(module, tensors):
    """A new load of a module that is no whole model, with all that a model's tensors pass."""
    if not any(map(claim_of, module.modules())):
        return tensors
    stream = WeightStream(module)
    return stream(tensors, Load(module, stream.source, is_draft=False))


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
        dtype = set_default_torch_dtype(layer.get("params_dtype", torch.float32))
        with dtype, job(rank, size, **options or {}) as self.vllm_config:
            self.runner = compat.moe_factory()(
                num_experts=experts.count,
                hidden_size=experts.hidden,
                intermediate_size=experts.intermediate,
                quant_config=config,
                ckpt_names=(inputs[0], down, inputs[1] if len(inputs) > 1 else absent),
                has_bias=bool(experts.biases),
                **defaults | layer,
            )
        self._groups = process_groups(rank, size, ["_EP"])
        self.layer = self.runner.routed_experts
        self.method = self.layer.quant_method

    @contextmanager
    def running(self):
        with self._groups, set_current_vllm_config(self.vllm_config):
            yield

    def load(self, tensors):
        self.feed(tensors)
        return self.process()

    def feed(self, tensors):
        prefix = f"{self.layer.layer_name}."
        named = ((prefix + name, tensor) for name, tensor in tensors.items())
        stream = streamed(self.runner, named)
        list(self.layer.load_weights((name.removeprefix(prefix), t) for name, t in stream))

    def process(self):
        with self.running():
            self.method.process_weights_after_loading(self.layer)
        return self

    def __call__(self, x, weights, ids):
        with self._groups:
            return run_layer(self.layer, self.vllm_config, x, weights, ids)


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
