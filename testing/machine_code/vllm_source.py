"""vLLM's Triton kernel, its launcher and its choice of tiles, read from its source.

vLLM is never imported, so it chooses as on ROCm on any machine.
"""

import __future__

import ast
import functools
import importlib.util
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl

MODULE = "model_executor.layers.fused_moe.fused_moe"
LAUNCH = "invoke_fused_moe_wna16_triton_kernel"
CHOOSE_TILES = "try_get_optimal_moe_config"


@dataclass(frozen=True)
class VllmPackage:
    launch: Callable[..., None]
    choose_tiles: Callable[..., dict[str, int]]


@functools.cache
def read_vllm() -> VllmPackage:
    functions = _read_functions(installed_folder() / f"{MODULE.replace('.', '/')}.py")
    return VllmPackage(functions[LAUNCH], functions[CHOOSE_TILES])


def installed_folder() -> Path:
    return Path(importlib.util.find_spec("vllm").origin).parent


class _DropImports(ast.NodeTransformer):
    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.Pass:
        return ast.copy_location(ast.Pass(), node)


def _read_functions(source: Path) -> dict[str, Any]:
    """Define the functions that we need, among stand-ins for what they import from vLLM."""
    module = ast.parse(source.read_bytes())
    functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    needed = [LAUNCH, CHOOSE_TILES]
    for name in needed:  # grows by the functions that each one calls
        used = {node.id for node in ast.walk(functions[name]) if isinstance(node, ast.Name)}
        needed += used & functions.keys() - set(needed)
    module.body = [_DropImports().visit(functions[name]) for name in needed]
    namespace = {"__name__": "vllm_fused_moe", "__file__": str(source), **_stand_ins()}
    # Under the file's own name, because Triton reads a kernel's source from there.
    flags = __future__.annotations.compiler_flag
    exec(compile(module, source, "exec", flags), namespace)
    return namespace


def _stand_ins() -> dict[str, Any]:
    """A ROCm platform with default settings, on a card for which vLLM has no tuned tiles."""

    def nothing(*args: Any, **kwargs: Any) -> None:
        return None

    return {
        "functools": functools,
        "json": json,
        "os": os,
        "torch": torch,
        "triton": triton,
        "tl": tl,
        "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False, VLLM_TUNED_CONFIG_FOLDER=None),
        "logger": SimpleNamespace(info_once=nothing, warning_once=nothing),
        "current_platform": SimpleNamespace(is_rocm=lambda: True, is_cuda=lambda: False),
        "get_device_name_as_file_name": lambda: "",
        "get_config": nothing,
        "resolve_moe_use_td": lambda: False,
    }
