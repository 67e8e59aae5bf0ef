"""vLLM's Triton kernel, its launcher and its choice of tiles, read from its source.

vLLM is never imported. So a few of its files are enough, and it chooses as on ROCm on any machine.
"""

import __future__

import ast
import functools
import importlib.util
import json
import os
import re
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl

from vllm_asym_moe.tools.vllm_layers.importing import VllmNotFoundError

MODULE = "model_executor.layers.fused_moe.fused_moe"
LAUNCH = "invoke_fused_moe_wna16_triton_kernel"
CHOOSE_TILES = "try_get_optimal_moe_config"
_LIBRARIES = ("_C.*so", "_C_stable_libtorch.*so", "_moe_C*.so")


@dataclass(frozen=True)
class VllmPackage:
    version: str
    launch: Callable[..., None]
    choose_tiles: Callable[..., dict[str, int]]
    notes: tuple[str, ...] = ()


def read_vllm(folder: Path | None = None, device_name: str | None = None) -> VllmPackage:
    """`folder` is vLLM's package folder, by default the installed one. `device_name` selects among
    the tile tables that vLLM ships, such as "Radeon 8060S Graphics"; by default it is this GPU's.
    """
    folder, on_gpu = folder or installed_folder(), torch.cuda.is_available()
    if device_name is None:
        device_name = torch.cuda.get_device_name() if on_gpu else ""
    functions = _read_functions(folder / f"{MODULE.replace('.', '/')}.py", device_name)
    path = folder / "_version.py"
    version = runpy.run_path(str(path))["__version__"] if path.exists() else "of unknown version"
    notes = load_libraries(folder) if on_gpu else []
    return VllmPackage(version, functions[LAUNCH], functions[CHOOSE_TILES], tuple(notes))


def load_libraries(folder: Path) -> list[str]:
    """Put vLLM's compiled kernels into `torch.ops`. Returns why any library did not load."""
    faults = []
    for library in (path for pattern in _LIBRARIES for path in folder.glob(pattern)):
        try:
            torch.ops.load_library(str(library))
        except OSError as error:  # built for another GPU or another torch
            faults.append(f"{library.name} does not load: {error.__cause__ or error}")
    return faults


def installed_folder() -> Path:
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        raise VllmNotFoundError("vLLM is not installed")
    return Path(spec.origin).parent


class _DropImports(ast.NodeTransformer):
    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.Pass:
        return ast.copy_location(ast.Pass(), node)


@functools.cache
def _read_functions(source: Path, device_name: str) -> dict[str, Any]:
    """Define the functions that we need, among stand-ins for what they import from vLLM."""
    if not source.is_file():
        raise VllmNotFoundError(f"{source} does not exist: expected vLLM's package folder")
    module = ast.parse(source.read_bytes())
    functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    needed = [LAUNCH, CHOOSE_TILES]
    for name in needed:  # grows by the functions that each one calls
        if name not in functions:
            raise VllmNotFoundError(f"{source} does not define {name}")
        used = {node.id for node in ast.walk(functions[name]) if isinstance(node, ast.Name)}
        needed += used & functions.keys() - set(needed)
    module.body = [_DropImports().visit(functions[name]) for name in needed]
    namespace = {"__name__": "vllm_fused_moe", "__file__": str(source), **_stand_ins(device_name)}
    # Under the file's own name, because Triton reads a kernel's source from there.
    flags = __future__.annotations.compiler_flag
    exec(compile(module, source, "exec", flags), namespace)
    return namespace


def _stand_ins(device_name: str) -> dict[str, Any]:
    """A ROCm platform with default settings, whatever card is present."""

    def nothing(*args: Any, **kwargs: Any) -> None:
        return None

    return {
        "functools": functools,
        "json": json,
        "os": os,
        "torch": torch,
        "triton": triton,
        "tl": tl,
        "envs": SimpleNamespace(
            VLLM_BATCH_INVARIANT=False,
            VLLM_TUNED_CONFIG_FOLDER=os.environ.get("VLLM_TUNED_CONFIG_FOLDER"),
        ),
        "logger": SimpleNamespace(info_once=nothing, warning_once=nothing),
        "current_platform": SimpleNamespace(is_rocm=lambda: True, is_cuda=lambda: False),
        "get_device_name_as_file_name": lambda: re.sub(r"[\s/]+", "_", device_name),
        "get_config": nothing,
        "resolve_moe_use_td": lambda: False,
    }
