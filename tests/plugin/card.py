"""A pretended second device, since vLLM's offloaders do nothing for a model that is on the CPU.

All memory is the CPU's. A mark on a storage says that it is the card's, and inside `Card()` torch
reports and moves tensors by that mark.
"""

import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves, tree_map
from vllm.model_executor.model_loader import utils
from vllm.model_executor.offloader import get_offloader, uva
from vllm.platforms import current_platform

CARD, HOST = torch.device("privateuseone", 0), torch.device("cpu")


def is_on_card(tensor):
    return getattr(tensor.untyped_storage(), "on_card", False)


def mapped_to_card(tensor):
    """As UVA does: the card's kernels read it, and it stays in the host's memory."""
    tensor.untyped_storage().on_card = tensor.untyped_storage().is_mapped = True
    return tensor


def resident(module):
    """The names of the parameters that have memory of their own on the card."""
    pool = getattr(get_offloader(), "buffer_pool", None)
    shared = {t.data_ptr() for slots in pool._buffers.values() for t in slots} if pool else ()
    return [
        name
        for name, each in module.named_parameters()
        if is_on_card(each)
        and not hasattr(each.untyped_storage(), "is_mapped")
        and each.data_ptr() not in shared
    ]


@contextmanager
def card_services():
    """What the offloaders ask of CUDA: views of the host's memory, and streams."""
    with ExitStack() as stack:
        for holder in (current_platform, uva, utils):  # by release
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

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if function == torch.Tensor.device.__get__:
            return CARD if is_on_card(args[0]) else function(*args)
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
                each.untyped_storage().on_card = True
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
