"""Pretended platforms: vLLM's own platform classes, with the tensors on the CPU."""

import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum
from vllm.v1.worker import workspace

CARD = SimpleNamespace(
    name="gfx942",
    gcnArchName="gfx942",
    multi_processor_count=64,
    total_memory=2**36,
    major=9,
    minor=4,
    warp_size=64,
)
ENVIRONMENT = {
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1",
    # These would be chosen without their compiled code.
    "VLLM_DISABLED_KERNELS": "CPUWNA16LinearKernel,HummingLinearKernel",
}
ATTENTION = "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"
LATENT_ATTENTION = "vllm.v1.attention.backends.mla.triton_mla.TritonMLABackend"


def silu_and_mul(out, x):
    gate, up = x.float().chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate) * up)


def _attention(attn_selector_config=None, **_):
    return LATENT_ATTENTION if getattr(attn_selector_config, "use_mla", False) else ATTENTION


def _platform_class(name):
    if name == "rocm":
        from vllm.platforms.rocm import RocmPlatform as base
    else:
        base = Platform  # the others' modules need their compiled libraries

    class Pretended(base):
        _enum = PlatformEnum[name.upper()]
        device_name, device_type, dispatch_key = name, "cpu", "CPU"
        get_device_name = classmethod(lambda cls, *_: CARD.name)
        check_and_update_config = classmethod(lambda cls, *_: None)
        apply_config_platform_defaults = classmethod(lambda cls, *_: None)
        get_attn_backend_cls = classmethod(lambda cls, *_, **asked: _attention(**asked))
        use_custom_allreduce = is_pin_memory_available = classmethod(lambda cls: False)
        if name == "cuda":
            get_device_capability = classmethod(lambda cls, *_, **__: DeviceCapability(8, 0))

    return Pretended


@contextmanager
def rocm_card(arch):
    """Inside `pretend("rocm")`. vLLM asks once which card it has, and keeps the answers."""
    from vllm.platforms import rocm

    answers = {
        "_GCN_ARCH": arch,
        "_ON_GFX1X": arch.startswith(("gfx11", "gfx12")),
        "_ON_GFX1100": arch == "gfx1100",
        "_ON_CDNA": arch.startswith("gfx9"),
    }
    capability = DeviceCapability(*rocm._capability_from_gcn_arch(arch))
    with (
        mock.patch.multiple(rocm, **{k: v for k, v in answers.items() if hasattr(rocm, k)}),
        mock.patch.object(type(current_platform), "get_device_capability", return_value=capability),
        mock.patch.object(torch.ops._rocm_C, "gptq_gemm_rdna3", None, create=True),
    ):
        yield


@contextmanager
def pretend(name):
    """vLLM's modules hold the platform object itself, so it is its class that changes."""
    original = type(current_platform)
    with (
        mock.patch.object(torch.cuda, "get_device_properties", return_value=CARD),
        mock.patch.dict(os.environ, ENVIRONMENT),
        mock.patch.object(torch.accelerator, "empty_cache"),
        mock.patch.object(torch.accelerator, "max_memory_allocated", return_value=0),
        mock.patch.object(torch.ops._C, "silu_and_mul", silu_and_mul, create=True),
        mock.patch.object(workspace, "_manager", workspace.WorkspaceManager(torch.device("cpu"))),
    ):
        current_platform.__class__ = _platform_class(name)
        try:
            yield
        finally:
            current_platform.__class__ = original
