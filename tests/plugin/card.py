"""A pretended second device, since vLLM's offloaders do nothing for a model that is on the CPU.

All memory is the CPU's. A mark on a storage says that it is the card's, and inside `Card()` torch
reports and moves tensors by that mark.
"""

import os
import weakref
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves, tree_map
from vllm.model_executor.model_loader import utils
from vllm.model_executor.offloader import get_offloader, uva
from vllm.platforms import current_platform
from vllm.utils import torch_utils

from tests.plugin.platforms import CARD as PROPERTIES

CARD, HOST = torch.device("privateuseone", 0), torch.device("cpu")


class Memory:
    """The card's own, in bytes. An allocation beyond `total` fails."""

    def __init__(self, total=2**36):
        self.total, self.used, self.peak = total, 0, 0
        self.stores_to_host = 0  # bytes that the card has written through its views

    def allocate(self, storage):
        if hasattr(storage, "on_card"):
            return
        storage.on_card = True
        self._add(storage.nbytes())
        weakref.finalize(storage, self._add, -storage.nbytes())
        if self.used > self.total:
            raise torch.OutOfMemoryError("the pretended card is full")

    def _add(self, nbytes):
        self.used += nbytes
        self.peak = max(self.peak, self.used)


class _Generator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


MEMORY = Memory()


def is_mapped(tensor):
    return hasattr(tensor.untyped_storage(), "is_mapped")


def is_on_card(tensor):
    return getattr(tensor.untyped_storage(), "on_card", False)


def mapped_to_card(tensor):
    """As UVA does: the card's kernels read it, and it stays in the host's memory."""
    alias = tensor.untyped_storage()[:]
    alias.on_card = alias.is_mapped = True
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def resident(module):
    """The names of the parameters that have memory of their own on the card."""
    pool = getattr(get_offloader(), "buffer_pool", None)
    shared = {t.data_ptr() for slots in pool._buffers.values() for t in slots} if pool else ()
    return [
        name
        for name, each in module.named_parameters()
        if is_on_card(each) and not is_mapped(each) and each.data_ptr() not in shared
    ]


@contextmanager
def card_services(memory=MEMORY, **properties):
    """What the offloaders ask of CUDA: views of the host's memory, streams, and its sizes."""
    card = SimpleNamespace(**vars(PROPERTIES) | {"total_memory": memory.total} | properties)
    with ExitStack() as stack:
        sizes = dict.fromkeys(("memory_allocated", "memory_reserved"), lambda *_: memory.used)
        sizes["mem_get_info"] = lambda: (card.total_memory - memory.used, card.total_memory)
        sizes["get_device_properties"] = lambda *_: card
        stack.enter_context(mock.patch.multiple(torch.cuda, **sizes))
        stack.enter_context(mock.patch.object(torch, "Generator", _Generator))
        stack.enter_context(mock.patch.object(uva, "should_pin_memory", return_value=True))
        for holder in (current_platform, uva, utils, torch_utils):  # by release
            name = "get_accelerator_view_from_cpu_tensor"
            stack.enter_context(mock.patch.object(holder, name, mapped_to_card, create=True))
        stack.enter_context(mock.patch.object(uva, "is_uva_available", return_value=True))
        stack.enter_context(
            mock.patch.dict(os.environ, VLLM_WEIGHT_OFFLOADING_DISABLE_PIN_MEMORY="1")
        )
        stack.enter_context(mock.patch.object(torch, "get_device_module", return_value=torch.cpu))
        streams = dict.fromkeys(("Event", "Stream", "stream", "current_stream"), mock.MagicMock())
        yield stack.enter_context(
            mock.patch.multiple(torch.cuda, **streams, is_current_stream_capturing=lambda: False)
        )


def _tensors(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _is_card(value):
    is_name = isinstance(value, str) and value.startswith(CARD.type)
    return is_name or (isinstance(value, torch.device) and value.type == CARD.type)


class Card(TorchFunctionMode):
    """Like a GPU, it refuses to mix the two devices, but for copies and indices."""

    def __init__(self, memory=MEMORY):
        super().__init__()
        self.memory = memory

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if function == torch.Tensor.device.__get__:
            return CARD if is_on_card(args[0]) else function(*args)
        if name == "pin_memory":
            return args[0].clone()
        if name in ("copy_", "__setitem__", "fill_", "zero_") and is_mapped(args[0]):
            is_itself = name == "copy_" and args[0].data_ptr() == args[1].data_ptr()
            self.memory.stores_to_host += 0 if is_itself else args[0].nbytes
        if name in ("__get__", "__set__", "copy_", "set_", "_has_compatible_shallow_copy_type"):
            return function(*args, **kwargs)
        if function is torch._C._nn._parse_to:
            return function(*args, **kwargs)

        inputs = _tensors(args, kwargs)
        wanted = self._wanted(function, name, args, kwargs)
        if wanted is None:
            self._refuse_a_mix(name, args, inputs)
            to_card = any(map(is_on_card, inputs))
        else:
            to_card = _is_card(wanted)
            args, kwargs = tree_map(lambda each: HOST if _is_card(each) else each, (args, kwargs))
        result = function(*args, **kwargs)

        old = {id(each.untyped_storage()) for each in inputs}
        if name in ("to", "cpu", "as_tensor") and inputs and id(result.untyped_storage()) in old:
            if is_on_card(result) == to_card:
                return result
            result = result.detach().clone()
        for each in _tensors(result):
            if to_card and id(each.untyped_storage()) not in old and not each.is_meta:
                self.memory.allocate(each.untyped_storage())
        return result

    def _wanted(self, function, name, args, kwargs):
        """The device that the call names, if any."""
        if name == "cpu":
            return HOST
        if name == "to" and len(args) > 1 and not isinstance(args[1], torch.dtype):
            other = args[1]
            return (CARD if is_on_card(other) else HOST) if torch.is_tensor(other) else other
        if kwargs.get("device") is None and function in _device._device_constructors():
            kwargs["device"] = _device.CURRENT_DEVICE
        return kwargs.get("device")

    def _refuse_a_mix(self, name, args, inputs):
        if name in ("__getitem__", "__setitem__"):
            if is_on_card(args[0]):
                return
            inputs = _tensors(args[:2])
        if len({is_on_card(each) for each in inputs if each.ndim and each.numel()}) > 1:
            raise RuntimeError(f"{name} got tensors on both {CARD} and {HOST}")
