"""Build vLLM's layers, empty, as one of its workers does."""

import gc
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers import PretrainedConfig
from vllm import distributed
from vllm._aiter_ops import rocm_aiter_ops
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.worker import workspace

from vllm_asym_moe.formats import modelopt, quark
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.tools.layer_shape import Site
from vllm_asym_moe.tools.machine import measuring_device
from vllm_asym_moe.tools.vllm_layers.importing import AITER
from vllm_asym_moe.tools.vllm_layers.stored import DENSE_PREFIX, EXPERTS_PREFIX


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


@contextmanager
def aiter_on() -> Iterator[None]:
    """vLLM reads the variable when it is imported."""
    before, os.environ[AITER] = os.environ.get(AITER), "1"
    try:
        rocm_aiter_ops.refresh_env_variables()
        yield
    finally:
        del os.environ[AITER]
        os.environ.update({} if before is None else {AITER: before})
        rocm_aiter_ops.refresh_env_variables()


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """vLLM 0.27's own leaves the dtype set when it refuses a layer."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def _in_a_model(config: Any, site: Site) -> Iterator[None]:
    """ModelOpt's and Quark's methods ask for the model's dtype and family. A real config would
    import the model's class, which takes seconds."""
    before = config.model_config
    if site.shape.method in (modelopt.METHOD, quark.METHOD):
        model = config.model_config = object.__new__(ModelConfig)  # with the class's defaults
        model.hf_config = model.hf_text_config = PretrainedConfig()
        model.dtype = site.shape.dtype
    try:
        yield
    finally:
        config.model_config = before


def build_unquantized(site: Site, is_head: bool) -> Any:
    """An empty dense layer. A head has a method of its own, which pads no rows on ROCm."""
    rows, columns, dtype = site.shape.intermediate, site.shape.hidden, site.shape.dtype
    with site.device:
        if is_head:
            return ParallelLMHead(rows, columns, params_dtype=dtype, padding_size=1)
        return ColumnParallelLinear(columns, rows, bias=False, params_dtype=dtype)


def build(config: Any, site: Site) -> Any:
    """An empty layer, by `config.quant_config`. Raises whatever vLLM refuses it with."""
    shape = site.shape
    common = {"params_dtype": shape.dtype, "quant_config": config.quant_config}
    with default_dtype(shape.dtype), site.device, _in_a_model(config, site):
        if not site.of_experts:
            return ColumnParallelLinear(
                shape.hidden, shape.intermediate, bias=False, prefix=DENSE_PREFIX, **common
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
                prefix=EXPERTS_PREFIX,
                **common,
            ).routed_experts
        finally:  # vLLM would keep the layer for good, and refuse another of its name
            config.compilation_config.static_forward_context.clear()
