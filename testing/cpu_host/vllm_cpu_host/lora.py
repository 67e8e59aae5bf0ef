"""LoRA. vLLM has a PyTorch form for dense layers, and for experts only its Triton kernels."""

import os
from unittest import mock

import torch
import triton
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

# Without a GPU, vLLM gives its modules a placeholder for Triton. These get the real one.
with mock.patch.multiple("vllm.triton_utils", HAS_TRITON=True, triton=triton, tl=triton.language):
    from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU


class HostPunicaWrapper(PunicaWrapperCPU):
    def __init__(self, *args, **kwargs):
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise NotImplementedError("The CPU host needs TRITON_INTERPRET=1 for LoRA.")
        super().__init__(*args, **kwargs)
        torch.accelerator.current_device_index = lambda: 0  # vLLM's tiles go by the device
        self._triton = PunicaWrapperGPU(*args, **kwargs)
        for name in ("token_mapping_meta", "add_lora_w13", "add_lora_w2"):
            setattr(self, name, getattr(self._triton, name))

    def update_metadata(self, *args, **kwargs):
        super().update_metadata(*args, **kwargs)
        self._triton.update_metadata(*args, **kwargs)

    def add_lora_logits(self, y, x, lora_a, lora_b, *args, **kwargs):
        """vLLM 0.27's form fails on a prompt's logits, which outnumber the requests.

        It also gives a request without an adapter, whose index is -1, the last slot's.
        """
        if lora_b.any():
            delta = torch.zeros_like(y)
            super().add_lora_logits(delta, x, lora_a, lora_b, *args, **kwargs)
            y += delta * (self.sampler_indices[: len(y), None] >= 0)
