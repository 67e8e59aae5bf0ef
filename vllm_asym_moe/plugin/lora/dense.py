"""Factors for a linear layer, an embedding or the output head. vLLM cuts each rank's share."""

from typing import Any

import torch
from vllm.lora.layers import (
    LogitsProcessorWithLoRA,
    MergedColumnParallelLinearWithLoRA,
    VocabParallelEmbeddingWithLoRA,
)
from vllm.model_executor.layers.linear import QKVParallelLinear

from vllm_asym_moe.checkpoint.names import LANGUAGE, Place
from vllm_asym_moe.checkpoint.peft import PeftAdapter
from vllm_asym_moe.plugin.errors import AsymMoEError
from vllm_asym_moe.plugin.lora.layers import check_rank


class DenseTarget:
    def __init__(self, manager: Any, name: str, place: Place, rotary: Any) -> None:
        """`rotary` is the model's method that permutes rows as they load, if it has one."""
        is_language = place.tower == LANGUAGE
        self._rotary = rotary if is_language else None
        fused = _fused_modules(manager, name, place.layer if is_language else None)
        wrapper = manager.modules[name]
        self.wrapper, self._inputs, self._outputs = wrapper, *_sizes(wrapper)
        self._sliced = isinstance(wrapper, MergedColumnParallelLinearWithLoRA)
        # The slices of the output that each module covers. Gemma 4's keys are its values too.
        self.spans, start = {name: [range(len(self._outputs))]}, 0
        for part in fused if self._sliced else ():
            span = range(start, start + 1)
            if part.endswith("qkv") and len(fused) < len(self._outputs):  # of a gated delta net
                span = range(start, start + 3)
                for index, letter in zip(span, "qkv", strict=True):  # as Tinker adapts it
                    self.spans[part.removesuffix("qkv") + letter] = [range(index, index + 1)]
            self.spans.setdefault(part, []).append(span)
            start = span.stop

    def factors(self, adapter: PeftAdapter, modules: dict[str, str]) -> tuple[Any, Any]:
        """`modules` gives vLLM's name for each of the adapter's."""
        all_a: list[torch.Tensor | None] = [None] * len(self._outputs)
        all_b = all_a.copy()
        for module, own in modules.items():
            a, b = stored = adapter.modules[module]
            sizes = [self._outputs[index] for index in self.spans[own][0]]
            if not (a.ndim == b.ndim == 2 and self._fits(len(b), a.shape[1], sum(sizes))):
                raise AsymMoEError(
                    f"{module!r} does not fit a weight of {[sum(sizes), self._inputs]}: {stored}"
                )
            # PEFT adapts a router that is no nn.Linear as a parameter, and matches that name.
            as_parameter = adapter.targets_parameter(f"{module}.weight")
            a, b = adapter.scaled(module + ".weight" * as_parameter, stored)
            check_rank(module, len(a), self.wrapper)
            if self._rotary:  # vLLM does not do this for an adapter
                b = self._rotary(f"{own}.weight", b.contiguous())[1]
            for span in self.spans[own]:
                for index, rows in zip(span, b.split(sizes) if self._sliced else [b], strict=False):
                    if all_a[index] is not None:
                        raise AsymMoEError(f"it has two sets of factors for {own!r}")
                    all_a[index], all_b[index] = a, rows
        return (all_a, all_b) if self._sliced else (all_a[0], all_b[0])

    def _fits(self, rows: int, columns: int, outputs: int) -> bool:
        """Trainers often cut the padding off a vocabulary."""
        if isinstance(self.wrapper, VocabParallelEmbeddingWithLoRA):
            return rows == outputs and columns <= self._inputs
        if isinstance(self.wrapper, LogitsProcessorWithLoRA):
            return rows <= outputs and columns == self._inputs
        return (rows, columns) == (outputs, self._inputs)


def _fused_modules(manager: Any, name: str, layer: int | None) -> list[str]:
    """That vLLM made this layer of. Older releases omit that Gemma 4 uses its keys as values."""
    fused, config = manager.packed_modules.get(name, []), manager.model.config.get_text_config()
    has_no_values = getattr(config, "attention_k_eq_v", False) and layer is not None
    if has_no_values and config.layer_types[layer] == "full_attention":
        return [each.replace(".v_proj", ".k_proj") for each in fused]
    return fused


def _sizes(wrapper: Any) -> tuple[int, list[int]]:
    """The inputs, and the outputs of each slice, before they are split among ranks."""
    layer = wrapper.base_layer
    if isinstance(wrapper, VocabParallelEmbeddingWithLoRA):
        return layer.org_vocab_size, [layer.embedding_dim]
    if isinstance(wrapper, LogitsProcessorWithLoRA):
        return wrapper.hidden_size, [wrapper.vocab_size]
    sizes = getattr(layer, "output_sizes", [layer.output_size])
    if isinstance(layer, QKVParallelLinear):  # its own sizes count each copy of a head
        heads = (layer.total_num_heads, layer.total_num_kv_heads, layer.total_num_kv_heads)
        sizes = [count * layer.head_size for count in heads]
    copied = getattr(layer, "replicated_shard_ids", ())
    sizes = [size // layer.tp_size if i in copied else size for i, size in enumerate(sizes)]
    return layer.input_size, [*sizes, *wrapper.output_slices[len(sizes) :]]
