"""vLLM's own layers, built, loaded and called as in one of its workers."""

import copy
import gc
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker import workspace

from vllm_asym_moe.core.bitpack import pack_codes
from vllm_asym_moe.core.weight import QuantizedWeight
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.tools.bench import stored
from vllm_asym_moe.tools.bench.batch import Layer, copies_needed
from vllm_asym_moe.tools.bench.timing import measuring_device
from vllm_asym_moe.tools.bench.workload import DenseWorkload, ExpertsWorkload, Site, Workload


@contextmanager
def worker(max_tokens: int) -> Iterator[Any]:
    """What a worker sets up before it builds a model, for a job of one rank. Yields its config."""
    device, config = measuring_device(), VllmConfig()
    config.scheduler_config.max_num_batched_tokens = max_tokens
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # gloo listens, even with no other rank
    with ExitStack() as stack:
        store = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "store")
        stack.enter_context(set_current_vllm_config(config))
        stack.callback(distributed.destroy_distributed_environment)
        distributed.init_distributed_environment(1, 0, f"file://{store}", device.index or 0, "gloo")
        stack.callback(distributed.destroy_model_parallel)
        distributed.initialize_model_parallel()
        if not workspace.is_workspace_manager_initialized():
            workspace.init_workspace_manager(device)
        gc.freeze()  # or each collection scans all that vLLM has imported
        stack.callback(gc.unfreeze)
        yield config


def build(config: Any, site: Site) -> Any:
    """An empty layer, by `config.quant_config`. Raises whatever vLLM refuses it with."""
    shape = site.shape
    common = {"params_dtype": shape.dtype, "quant_config": config.quant_config}
    with set_default_torch_dtype(shape.dtype), site.device:
        if not site.of_experts:
            prefix = "model.layers.0.self_attn.o_proj"
            return ColumnParallelLinear(
                shape.hidden, shape.intermediate, bias=False, prefix=prefix, **common
            )
        config.parallel_config.enable_expert_parallel = site.ep_size > 1
        try:
            # A tensor-parallel rank's layer is a narrower one, which `shape` already is.
            return compat.moe_factory()(
                num_experts=shape.experts,
                top_k=shape.top_k,
                hidden_size=shape.hidden,
                intermediate_size=shape.intermediate,
                activation=shape.activation + ("" if shape.gated else "_no_mul"),
                ckpt_names=("gate_proj", "down_proj", "up_proj" if shape.gated else None),
                has_bias=site.has_bias,
                tp_size=site.ep_size,
                prefix="model.layers.0.mlp.experts",
                **common,
            ).routed_experts
        finally:  # vLLM would keep the layer for good, and refuse another of its name
            config.compilation_config.static_forward_context.clear()


@contextmanager
def loaded_copies(config: Any, workload: Workload) -> Iterator[list[Layer]]:
    """Layers that hold the workload's weights, and can be called inside this block."""
    first = _loaded(config, workload)
    more = range(1, copies_needed(workload.packed.nbytes))
    if isinstance(workload, ExpertsWorkload):  # its kernel object holds some of the tensors
        layers = [first, *(_loaded(config, workload) for _ in more)]
        calls: list[Layer] = [partial(_run_experts, layer) for layer in layers]
    else:  # hundreds, which would take long to repack
        layers = [first, *(_with_own_tensors(first) for _ in more)]
        calls = [partial(layer.quant_method.apply, layer) for layer in layers]
    with set_forward_context(None, config), torch.no_grad():
        yield calls


def _run_experts(layer: Any, *inputs: torch.Tensor) -> torch.Tensor:
    return layer.quant_method.apply(layer, *inputs, None, None)  # no shared experts


def _loaded(config: Any, workload: Workload) -> Any:
    layer = build(config, workload.site)
    with set_default_torch_dtype(workload.shape.dtype), torch.no_grad():
        if isinstance(workload, ExpertsWorkload):
            _load_experts(layer, workload)
        else:
            assert isinstance(workload, DenseWorkload)
            (tensors,) = stored.tensors(workload.weight, workload.shape, workload.order)
            for suffix, tensor in tensors.items():
                if (parameter := _parameter(layer, suffix)) is not None:
                    parameter.weight_loader(parameter, tensor)
        layer.quant_method.process_weights_after_loading(layer)
    return layer


def _load_experts(layer: Any, workload: ExpertsWorkload) -> None:
    *inputs, down = workload.projections.values()
    if workload.shape.activation == "swigluoai":
        inputs = _interleaved(*inputs)
    for shard_id, weight in [*zip(("w1", "w3"), inputs, strict=False), ("w2", down)]:
        matrix, orders = ("w2", None) if shard_id == "w2" else ("w13", workload.order)
        for expert, tensors in enumerate(stored.tensors(weight, workload.shape, orders)):
            for suffix, tensor in tensors.items():
                if (parameter := _parameter(layer, name := f"{matrix}_{suffix}")) is not None:
                    parameter.weight_loader(parameter, tensor, name, shard_id, expert)


def _parameter(layer: Any, name: str) -> Any:
    """None for a tensor that the layer does without, such as `g_idx`."""
    parameter = getattr(layer, name, None)
    return parameter if parameter is not None and parameter.numel() else None


def _interleaved(gate: QuantizedWeight, up: QuantizedWeight) -> list[QuantizedWeight]:
    """The two halves of a matrix whose rows alternate, as vLLM's swigluoai reads it."""

    def halves(*parts: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.stack(parts, 2).flatten(1, 2).chunk(2, 1)

    zeros = [
        None if gate.zero_point is None else pack_codes(zero.mT, gate.bits).mT
        for zero in halves(gate.unpack_zero(), up.unpack_zero())
    ]
    parts = zip(halves(gate.packed, up.packed), halves(gate.scale, up.scale), zeros, strict=True)
    return [QuantizedWeight(*part, gate.bits, gate.group_size, gate.columns) for part in parts]


def _with_own_tensors(layer: Any) -> Any:
    def own(tensor: torch.Tensor | None) -> torch.Tensor | None:
        if tensor is None:
            return None
        data = copy.deepcopy(tensor.data)  # unlike clone(), it keeps any padding between rows
        parameter = torch.nn.Parameter(data, requires_grad=False)
        vars(parameter).update(vars(tensor))  # vLLM marks those that a kernel must not read
        return parameter

    twin = copy.copy(layer)
    twin._parameters = {name: own(each) for name, each in layer._parameters.items()}
    twin._buffers = {name: own(each) for name, each in layer._buffers.items()}
    return twin
