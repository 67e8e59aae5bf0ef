"""One rank's model under vLLM's own manager of adapters, and how far it is from merged weights."""

import re
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from itertools import count

import torch
import torch.nn.functional as F
from vllm.config import LoRAConfig, set_current_vllm_config
from vllm.lora.layers import BaseLayerWithLoRA, FusedMoEWithLoRA, LoRAMapping
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.linear import LinearBase

from tests.plugin.adapters import stand_in_for_a_gpu
from tests.plugin.models import Model
from tests.plugin.ranks import assert_close, process_groups, run_layer
from tests.plugin.twins import PROJECTIONS
from vllm_asym_moe.core.accuracy import TOLERANCE, relative_error

TOKENS = 6


def without_pinned_memory(put):
    stand_in_for_a_gpu(put)
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.lora") and "PIN_MEMORY" in vars(module):
            put(module, "PIN_MEMORY", False)


class LoraServer:
    """`split` is "tensor", "expert" or "pipeline". `lora` are LoRAConfig's keywords."""

    def __init__(
        self,
        twins,
        folder,
        rank=0,
        size=1,
        split="tensor",
        load_format="auto",
        flag="asym_moe",
        **lora,
    ):
        self.twins, self.folder, self._numbers = twins, folder, count(2)
        self.rank, self.size, self.split = rank, size, split
        across, kind = (["_PP"], "pipeline") if split == "pipeline" else (["_TP", "_EP"], "tensor")
        self._ranks = {"rank": rank, "size": size, "across": across}
        self._options = self._ranks | {
            f"parallel_config__{kind}_parallel_size": size,
            "parallel_config__enable_expert_parallel": split == "expert",
        }
        config = LoRAConfig(lora_dtype=torch.float32, max_loras=2, **lora)
        saved = twins.save(folder / "model")
        self.model = Model(saved, flag, load_format, lora_config=config, **self._options)
        module, vllm_config = self.model.module, self.model.vllm_config
        with self.running():
            device = torch.device("cpu")
            self.manager = LRUCacheWorkerLoRAManager(vllm_config, device, module.embedding_modules)
            self.manager.create_lora_manager(module, vllm_config)
            self.manager.add_dummy_lora(LoRARequest("warm-up", 1, "unused"), 8)

    @contextmanager
    def running(self):
        with process_groups(**self._ranks), set_current_vllm_config(self.model.vllm_config):
            yield

    def use(self, adapter, number=None, **request):
        """For each token of the next batches. `adapter` is a Tuned, or a folder."""
        number = number or next(self._numbers)
        if hasattr(adapter, "save"):
            adapter = adapter.save(self.folder / f"adapter{number}")
        wanted = LoRARequest(f"adapter{number}", number, str(adapter), **request)
        with self.running():
            self.manager.set_active_adapters({wanted}, LoRAMapping([number] * TOKENS, [number]))
        self.slot = self.model.module.lora_manager.lora_index_to_id.index(number)
        return number

    def assert_merged(self, changes):
        """The slot's factors. For dense layers, against vLLM's own load of the merged weights."""
        assert changes
        assert set(changes) <= set(self.twins.plain)
        merged = replace(self.twins, plain=self._merged(changes))
        folder = merged.save(self.folder / "merged", quantized=False)
        twin = Model(folder, **self._options).module
        errors = {
            name: relative_error(self._weight(name), layer.weight)
            for name, layer in twin.named_modules(remove_duplicate=False)
            if isinstance(layer, LinearBase | torch.nn.Linear) and layer.weight.ndim == 2
        }
        wrong = {n: error for n, error in errors.items() if not error < TOLERANCE[torch.float32]}
        assert not wrong, wrong

        wrappers = [e for e in self.model.module.modules() if isinstance(e, FusedMoEWithLoRA)]
        for layer, wrapper in zip(self.model.layers, wrappers, strict=True):
            all_a = *wrapper.w13_lora_a_stacked, *wrapper.w2_lora_a_stacked
            all_b = *wrapper.w13_lora_b_stacked, *wrapper.w2_lora_b_stacked
            before, after = self._share(layer, self.twins.plain), self._share(layer, merged.plain)
            for a, b, plain, expected in zip(all_a, all_b, before, after, strict=True):
                assert_close((plain + b[self.slot] @ a[self.slot]).float(), expected)

    def assert_experts_answer(self, changes, activation=None):
        """Through vLLM's LoRA kernels, which are slow in the interpreter, against float64."""
        for layer in self.model.layers:
            *inputs, down = self._share(layer, self._merged(changes))
            top_k, x = layer.moe_config.experts_per_token, torch.randn(TOKENS, down.shape[1])
            # Each expert gets some.
            ids = torch.arange(TOKENS * top_k).view(TOKENS, top_k) % layer.global_num_experts
            routing, expected = torch.rand(ids.shape), 0
            for index, expert in enumerate(self._experts(layer)):
                share = torch.where(ids == expert, routing, 0).sum(1, keepdim=True).double()
                on_input = layer.apply_router_weight_on_input
                before, after = (share, share > 0) if on_input else (1, share)
                sums = ((x.double() * before) @ weight[index].T for weight in inputs)
                h = (activation or (lambda gate, up: F.silu(gate) * up))(*sums)
                expected = expected + after * (h @ down[index].T)
            with self.running():
                actual = run_layer(layer, self.model.vllm_config, x, routing, ids.int())
            assert_close(actual, expected)

    def _merged(self, changes):
        return {name: each + changes.get(name, 0) for name, each in self.twins.plain.items()}

    def _weight(self, name):
        """Of the layer that the model calls by this name, with the adapter if that applies it."""
        layer = reduce(
            lambda at, part: getattr(_plain(at), part), name.split("."), self.model.module
        )
        plain = _plain(layer)
        if isinstance(plain, torch.nn.Linear):
            return plain.weight
        inputs = getattr(plain, "input_size_per_partition", plain.input_size)
        weight = plain.quant_method.apply(plain, torch.eye(inputs)).T
        if layer is plain:
            return weight
        pairs = zip(layer.lora_a_stacked, layer.lora_b_stacked, strict=True)
        return weight + torch.cat([b[self.slot, 0] @ a[self.slot, 0] for a, b in pairs])

    def _experts(self, layer):
        experts = torch.arange(layer.global_num_experts)
        is_split = self.split == "expert"
        return (experts.tensor_split(self.size)[self.rank] if is_split else experts).tolist()

    def _share(self, layer, tensors):
        """This rank's experts and channels: a float64 stack for each projection, with down last."""
        number = re.search(r"layers\.(\d+)\.", layer.layer_name)[1]
        pattern = rf"(?!mtp).*layers\.{number}\.(?:\w+\.)*experts\.(\d+)\.(\w+)\.weight"
        found = filter(None, (re.fullmatch(pattern, name) for name in tensors))
        weights = {(int(name[1]), name[2]): tensors[name[0]].double() for name in found}
        *inputs, down = (
            torch.stack([weights[expert, name] for expert in self._experts(layer)])
            for name in PROJECTIONS
            if (0, name) in weights
        )
        size, rank = (self.size, self.rank) if self.split == "tensor" else (1, 0)
        return [*(each.chunk(size, 1)[rank] for each in inputs), down.chunk(size, 2)[rank]]


def _plain(layer):
    return layer.base_layer if isinstance(layer, BaseLayerWithLoRA) else layer
