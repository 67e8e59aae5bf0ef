"""Apply a LoRA adapter exactly as its writer would merge it, or refuse it when it is loaded.

vLLM's own reader leaves out what it cannot place, and misreads several layouts. So ours takes its
place (`hooks`). It reads the files (`peft`), finds each module's layer (`targets`), and gives
vLLM's LoRA layers (`layers`) finished factors (`dense`, `experts`). Slots, caching and kernels stay
vLLM's.
"""

from typing import Any

import torch

from vllm_asym_moe.plugin.source import Source


def install(model: torch.nn.Module, source: Source) -> None:
    """For the outermost model, once it is built and before vLLM gives it LoRA layers."""
    from vllm_asym_moe.plugin.lora import hooks, layers, targets  # they import vLLM's LoRA kernels

    def on_wrapped(manager: Any) -> None:
        layers.mend(manager)
        hooks.load_adapters_with(targets.Targets(manager, source).load, manager)

    hooks.when_wrapped(model, on_wrapped)
