"""Graph capture without a GPU: record a call's launches, and replay them on the same memory.

As on a GPU, no Python of the captured call runs again, and the call may not read a result.
"""

from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)
from triton.runtime.interpreter import GridExecutor

aten = torch.ops.aten
ALIGN = "moe_lora_align_block_size"
CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
WAITS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class Graph(TorchDispatchMode):
    """`on_host` are the tensors that would not be on the GPU."""

    def __init__(self, function, on_host):
        super().__init__()
        self._launches, self._on_host = [], {tensor.data_ptr() for tensor in on_host}
        with ExitStack() as stack:
            for owner, name in ((GridExecutor, "__call__"), (torch.ops._moe_C, ALIGN)):
                stack.enter_context(mock.patch.object(owner, name, self._one(getattr(owner, name))))
            stack.enter_context(mock.patch.object(torch.Tensor, "tolist", self._tolist()))
            with self:
                self._result = function()

    def replay(self):
        self._result.fill_(torch.nan)
        with torch.inference_mode():
            for launch in self._launches:
                launch()
        return self._result

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        call = partial(operator, *args, **kwargs or {})
        if operator.namespace == "vllm":  # Python around launches, which are recorded one by one
            with self:
                return operator.redispatch(CPU, *args, **kwargs or {})
        by_position = operator is aten.index.Tensor and args[1][0].dtype != torch.bool
        if set(WAITS) & set(operator.tags) and not by_position:
            assert args[0].data_ptr() in self._on_host, f"{operator} waits for the GPU"
            return call()
        result = call()
        if operator._schema.is_mutable:
            self._launches.append(call)
        elif not operator.is_view and isinstance(result, torch.Tensor):
            self._launches.append(lambda: result.copy_(call()))
        return result

    def _tolist(self, original=torch.Tensor.tolist):
        def tolist(tensor):  # it passes no operator
            assert _get_current_dispatch_mode() is not self, "tolist waits for the GPU"
            return original(tensor)

        return tolist

    def _one(self, kernel):
        def launch(*args, **kwargs):
            self._launches.append(partial(kernel, *args, **kwargs))
            with _disable_current_modes():
                self._launches[-1]()

        return launch
