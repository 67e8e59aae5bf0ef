"""Pretended cards with all that vLLM's choice of an FP4 kernel depends on."""

import re
from contextlib import ExitStack, contextmanager
from inspect import getsource
from unittest import mock

import torch
from vllm import _aiter_ops
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

from tests.plugin.platforms import rocm_card


@contextmanager
def card(arch):
    """Inside the `platform` fixture. amd-quark and AITER are there, as in vLLM's ROCm image."""
    from vllm.model_executor.kernels.linear.mxfp4 import emulation
    from vllm.model_executor.layers.fused_moe.experts import ocp_mx_emulation_moe

    with ExitStack() as stack:
        for module in (emulation, ocp_mx_emulation_moe):
            found = mock.patch.object(module, "has_quark", return_value=True, create=True)
            stack.enter_context(found)
        stack.enter_context(_nvidia(arch) if arch.startswith("sm_") else _amd(arch))
        yield


@contextmanager
def _nvidia(arch):
    capability = DeviceCapability(*divmod(int(arch[3:]), 10))
    with (
        mock.patch.object(type(current_platform), "get_device_capability", return_value=capability),
        ExitStack() as stack,
    ):
        for name in ("cutlass_scaled_mm_supports_fp4", "mxfp4_experts_quant_supported"):
            stack.enter_context(mock.patch.object(torch.ops._C, name, (99).__lt__, create=True))
        yield


@contextmanager
def _amd(arch):
    from vllm.platforms import rocm

    answers = {"_GCN_ARCH": arch}
    exec("\n".join(re.findall(r"^_ON_\w+ = .*", getsource(rocm), re.M)), answers)
    del answers["__builtins__"]
    with (
        rocm_card(arch),
        mock.patch.multiple(rocm, **answers),
        mock.patch.object(_aiter_ops, "IS_AITER_FOUND", True),
    ):
        yield
