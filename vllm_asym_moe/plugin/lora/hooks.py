"""Put our reader of adapters in the place of vLLM's, for one model. No class is changed.

If vLLM stops calling one of these hooks, the model's first call or the adapter's load fails.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.interfaces import supports_lora

from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.errors import AsymMoEError

_UNHOOKED = "this vLLM sets up LoRA in a way that the plugin does not know. Serve without LoRA"


class CheckedLoRAModel(LoRAModel):
    """One that our reader has made."""


def when_wrapped(model: Any, then: Callable[[Any], None]) -> None:
    """Call `then` with vLLM's manager of adapters, once that has wrapped the model's layers.

    The manager's last step is to put itself on the model. Until then, this one model has a
    subclass of its class, as torch's parametrizations give a module.
    """
    if not supports_lora(model):
        return
    if _is_wrapped(model):
        raise AsymMoEError(_UNHOOKED)
    model.is_3d_moe_weight = False  # a stack for gate and one for up can hold every layout
    own_class, tables, stand_ins = type(model), model.embedding_modules, []

    def embedding_modules(self: Any) -> Any:
        """vLLM asks before it wraps them, and then reads the dtype and device of each `weight`."""
        for table in self.modules():
            if isinstance(table, VocabParallelEmbedding) and not hasattr(table, "weight"):
                table.weight = next(table.parameters()).new_empty(0, dtype=table.params_dtype)
                stand_ins.append(table)
        return tables

    def restore(self: Any) -> None:
        object.__setattr__(self, "__class__", own_class)
        while stand_ins:
            del stand_ins.pop().weight

    def set_manager(self: Any, manager: Any) -> None:
        restore(self)
        self.lora_manager = manager
        then(manager)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Only a draft gets this far, since vLLM gives it no adapters."""
        if _is_wrapped(self):
            raise AsymMoEError(_UNHOOKED)
        restore(self)
        return self(*args, **kwargs)

    members = {
        "embedding_modules": property(embedding_modules),
        "lora_manager": property(lambda _: None, set_manager),
        "__call__": call,
        "__module__": own_class.__module__,
    }
    model.__class__ = type(own_class.__name__, (own_class,), members)


def load_adapters_with(load: Callable[[Any], CheckedLoRAModel], manager: Any) -> None:
    """For the worker that is making this manager. Nothing refers to it but the stack."""
    worker = next((each for each in compat.callers() if isinstance(each, WorkerLoRAManager)), None)
    if worker is None or not compat.set_adapter_reader(worker, load):
        raise AsymMoEError(_UNHOOKED)
    _admit_only_checked(manager)
    runner = next((e for e in compat.callers() if getattr(e, "lora_manager", None) is worker), None)
    if runner and compat.keeps_unread_answers(runner.vllm_config):
        runner.add_lora = partial(_add_on_all_ranks, worker)


def _is_wrapped(model: Any) -> bool:
    """A draft may share the wrapped embedding of its target."""
    wrappers = (each for each in model.modules() if isinstance(each, BaseLayerWithLoRA))
    return any(isinstance(each.base_layer, LinearBase | MoERunner) for each in wrappers)


def _admit_only_checked(manager: Any) -> None:
    """And the adapters of zeros with which vLLM warms up."""
    add = manager.add_adapter

    def add_adapter(adapter: Any) -> bool:
        held = (each.lora_b for each in adapter.loras.values())
        factors = (b for each in held for b in (each if isinstance(each, list) else [each]))
        if isinstance(adapter, CheckedLoRAModel) or all(b is None or not b.any() for b in factors):
            return add(adapter)
        raise AsymMoEError(_UNHOOKED)

    manager.add_adapter = add_adapter


def _add_on_all_ranks(worker: Any, request: Any) -> bool:
    """The engine reads no answer after the first error, so only the last rank may raise one."""
    added, failure = False, None
    try:
        added = worker.add_adapter(request)
    except Exception as error:
        failure = str(error)
    for group in (get_tp_group(), get_pp_group()):
        failures: list[str | None] = [None] * group.world_size
        torch.distributed.all_gather_object(failures, failure, group.cpu_group)
        failure = next((each for each in failures if each is not None), None)
    if failure is not None and added:
        worker.remove_adapter(request.lora_int_id)
    if failure is not None and get_tp_group().is_last_rank and get_pp_group().is_last_rank:
        raise ValueError(failure)
    return added
