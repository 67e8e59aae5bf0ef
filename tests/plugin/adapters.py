"""vLLM's own LoRA layer and kernels around one of our layers, and the merged weights' answer."""

import copy
from types import SimpleNamespace

import torch
from vllm.config import LoRAConfig
from vllm.lora.layers import LoRAMapping
from vllm.lora.layers.fused_moe import FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.lora.ops.triton_ops import fused_moe_lora_op
from vllm.lora.ops.triton_ops import utils as kernel_utils
from vllm.lora.punica_wrapper import utils as punica_utils
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU
from vllm.utils import torch_utils
from vllm_cpu_host.routing import moe_lora_align_block_size

from tests.plugin.ranks import Rank

SLOTS = 3


def stand_in_for_a_gpu(put=setattr):
    put(torch.ops._moe_C, moe_lora_align_block_size.__name__, moe_lora_align_block_size)
    put(torch.accelerator, "current_device_index", lambda: 0)
    for module in (torch_utils, punica_utils):
        put(module, "PIN_MEMORY", False)
        put(module, "is_pin_memory_available", lambda: False)  # by release
    for module in (fused_moe_lora_op, kernel_utils):
        put(module, "get_max_shared_memory_bytes", lambda _: 2**16)


class Adapter:
    """`.factors` are A and B for each projection, stacked over the experts."""

    def __init__(self, experts, rank, shared_input=False):
        self.experts, self.factors = experts, {}
        for name in experts.names:
            rows, columns = experts.weights[0, name].codes.shape
            a = torch.randn(experts.count, rank, columns) / (2 * columns) ** 0.5
            if shared_input and name == experts.names[1]:
                a = self.factors[experts.names[0]][0]
            self.factors[name] = a.half(), (torch.randn(len(a), rows, rank) / rank**0.5).half()

    def merged(self):
        experts = copy.copy(self.experts)
        experts.weights = {
            (expert, name): SimpleNamespace(
                values=(weight.values() + b[expert].double() @ a[expert].double()).clone
            )
            for (expert, name), weight in self.experts.weights.items()
            for a, b in [self.factors[name]]
        }
        return experts


def answer(experts, adapters, inputs, *formula):
    """`adapters` has an Adapter or None for each token."""
    rows = {
        each: (each.merged() if each else experts).answer(*inputs, *formula) for each in {*adapters}
    }
    return torch.stack([rows[each][token] for token, each in enumerate(adapters)])


class LoraRank(Rank):
    """With `fused`, adapters hold gate and up as one weight, as that architecture's do."""

    def __init__(self, experts, config=None, rank=0, size=1, options=None, fused=None, **layer):
        dtype = layer.setdefault("params_dtype", torch.float16)
        self.lora_config = LoRAConfig(max_loras=SLOTS, max_lora_rank=16, lora_dtype=dtype)
        options = {"lora_config": self.lora_config} | (options or {})
        super().__init__(experts, config, rank, size, options, **layer)
        self.fused, self.slots = fused, [None] * SLOTS
        self.punica = PunicaWrapperGPU(512, 512, "cpu", lora_config=self.lora_config)

    def process(self):
        super().process()
        with self.running():
            self.wrapper = (FusedMoE3DWithLoRA if self.fused else FusedMoEWithLoRA)(self.runner)
            model = SimpleNamespace(architectures=[self.fused])
            self.wrapper.create_lora_weights(SLOTS, self.lora_config, model)
            self.wrapper.set_mapping(self.punica)
        return self

    def set_adapter(self, slot, adapter):
        self.slots[slot] = adapter
        if adapter is None:
            return self.wrapper.reset_lora(slot)
        *inputs, down = adapter.factors.values()
        factors = [inputs[0], down, inputs[-1]]
        if self.fused:
            axis = 2 if self.fused == "GptOssForCausalLM" else 1
            factors = [
                (inputs[0][0], torch.stack([b for _, b in inputs], axis).flatten(1, 2)),
                down,
            ]
        expert_map = self.layer._expert_map
        local = slice(None) if expert_map is None else expert_map >= 0
        a, b = ([pair[side][local] for pair in factors] for side in (0, 1))
        return self.wrapper.set_lora(slot, a, b)

    def choose(self, adapters):
        """One Adapter or None for each token."""
        ids = [self.slots.index(each) + 1 if each else 0 for each in adapters]
        self.punica.update_metadata(LoRAMapping(ids, ids), [*range(1, SLOTS + 1)], SLOTS + 1, 64)
