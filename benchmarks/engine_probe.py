"""A worker extension that times the load, and names the kernels that the model got.

vLLM imports this in each worker before it loads the model, and the import starts the stopwatches.
"""

import functools
import sys
import time
from collections import Counter
from unittest import mock

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from vllm_asym_moe.core import selfcheck
from vllm_asym_moe.core.selfcheck import check_experts, check_linear
from vllm_asym_moe.plugin.compat import dense_kernel, experts_kernel

_seconds = Counter()
_first_calls = {}


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _timed(name, function):
    @functools.wraps(function)
    def timed(*args, **kwargs):
        _first_calls.setdefault(function, (args, kwargs))
        start = _now()
        result = function(*args, **kwargs)
        _seconds[name] += _now() - start
        return result

    return timed


def _start_stopwatches() -> None:
    BaseModelLoader.load_model = _timed("load_s", BaseModelLoader.load_model)
    DefaultModelLoader.load_weights = _timed("read_s", DefaultModelLoader.load_weights)
    ours = [module for name, module in sys.modules.items() if name.startswith("vllm_asym_moe.")]
    for check in (check_experts, check_linear):
        for module in ours:
            if vars(module).get(check.__name__) is check:
                setattr(module, check.__name__, _timed("check_s", check))


def _check_again() -> dict:
    """The experts' check once more, now that Triton holds its kernels."""
    if check_experts not in _first_calls:
        return {}
    args, kwargs = _first_calls[check_experts]
    start = _now()
    with mock.patch.object(selfcheck, "_checked", {}):
        check_experts(*args, **kwargs)
    return {"check_again_s": _now() - start}


class Probe:
    def load_facts(self) -> dict:
        modules = list(self.get_model().modules())
        experts = {experts_kernel(m.quant_method) for m in modules if isinstance(m, RoutedExperts)}
        linear = {dense_kernel(m) for m in modules if isinstance(m, LinearBase)}
        dense = {kernel for kernel in linear if "Unquantized" not in kernel.__name__}
        return {
            **_seconds,
            **_check_again(),
            "experts": sorted(kernel.__name__ for kernel in experts),
            "dense": sorted(kernel.__name__ for kernel in dense),
            "plugin": any(each.__module__.startswith("vllm_asym_moe.") for each in experts | dense),
        }


_start_stopwatches()
