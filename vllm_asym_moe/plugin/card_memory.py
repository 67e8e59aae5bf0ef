"""Whether a model's weights fit the GPU. vLLM finds out only once it has read them all."""

import gc
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.platforms.interface import in_wsl

from vllm_asym_moe.plugin import offload_compat
from vllm_asym_moe.plugin.errors import AsymMoEError
from vllm_asym_moe.plugin.offload_plan import free_margin, offload_to_fit, size_text


class CardMemory:
    """Made as a model's first layer is built. In doubt, it takes the weights to fit."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        model, self._device = vllm_config.model_config, device
        share, (free, total) = offload_compat.usable_share(vllm_config), torch.cuda.mem_get_info()
        self._usable = min(int(total * (share or 1)), free + torch.cuda.memory_reserved(device))
        grows = getattr(vllm_config.cache_config, "enable_extensible_kv_cache", False)
        self._margin = free_margin(current_platform.is_rocm()) if grows else 0
        # With recurrent layers, vLLM refuses to capture graphs for more requests than blocks.
        self._fewer_requests = " --max-num-seqs 16" * bool(model.is_hybrid)
        self._may_spill = share is None and in_wsl()  # whose driver lends the host's memory
        self._before = torch.cuda.memory_allocated(device)  # perhaps another model's
        head = model.get_vocab_size() * model.get_hidden_size() * model.dtype.itemsize
        self._head = head // vllm_config.parallel_config.tensor_parallel_size
        self._may_go = self._head * offload_compat.may_tie_later(model)

    @property
    def used(self) -> int:
        return torch.cuda.memory_allocated(self._device) - self._before

    def is_nearly_full(self, nbytes: int = 0) -> bool:
        """With so many more, the next layer or the head might run out of memory."""
        return self._before + self.used + nbytes + self._head > self._usable * 0.9

    def cannot_take(self, nbytes: int) -> bool:
        if self._may_spill or self.used + nbytes - self._may_go <= self._usable:
            return False
        gc.collect()
        return self.used + nbytes - self._may_go > self._usable

    def refuse_unless_it_takes(self, nbytes: int, offloaded: int) -> None:
        if not self.cannot_take(nbytes):
            return
        weights = self._before + self.used + nbytes
        value = offload_to_fit(weights + offloaded, max(0, self._usable - self._margin))
        raise AsymMoEError(
            f"the weights would take {size_text(weights)} of this GPU, and vLLM may use "
            f"{size_text(self._usable)} of it. Pass --cpu-offload-gb {value:g} --max-model-len "
            f"auto{self._fewer_requests}, which leaves room for a KV cache, or use more GPUs. "
            "`vllm-asym-moe check` plans the memory"
        )
