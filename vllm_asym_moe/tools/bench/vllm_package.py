"""The two functions of vLLM that the baseline calls."""

import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

MODULE = "model_executor.layers.fused_moe.fused_moe"
LAUNCH = "invoke_fused_moe_wna16_triton_kernel"
CHOOSE_TILES = "try_get_optimal_moe_config"


class VllmNotFoundError(Exception):
    """vLLM is absent, or is not as we know it."""


@dataclass(frozen=True)
class VllmPackage:
    version: str
    launch: Callable[..., None]
    choose_tiles: Callable[..., dict[str, int]]
    notes: tuple[str, ...] = ()


# Given a package folder, or None for the installed one. Also puts its kernels into `torch.ops`.
VllmLoader = Callable[[Path | None], VllmPackage]


def import_vllm(folder: Path | None) -> VllmPackage:
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # stdout is the report's
    on_gpu = torch.cuda.is_available()
    if not on_gpu:  # unless told that there is no GPU, vLLM disables Triton and its interpreter
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
    try:
        vllm = importlib.import_module("vllm") if folder is None else _import_from(folder)
        module = importlib.import_module(f"vllm.{MODULE}")
        launch, tuned_tiles = getattr(module, LAUNCH), getattr(module, CHOOSE_TILES)
    except Exception as error:  # a build for another GPU or another torch fails in many ways
        subject = "vLLM" if folder is None else f"vLLM in {folder}"
        raise VllmNotFoundError(f"{subject} cannot be imported ({error})") from error

    def choose_tiles(w1: Any, w2: Any, top_k: int, form: str, tokens: int, block: Any) -> Any:
        if not on_gpu:  # the tables go by the card's name
            return module.get_default_config(tokens, *w1, top_k, form, block)
        # Told the group size, vLLM on NVIDIA chooses for a CUDA kernel of its own.
        return tuned_tiles(w1, w2, top_k, form, tokens, block if torch.version.hip else [0, 0])

    return VllmPackage(vllm.__version__, launch, choose_tiles)


def _import_from(folder: Path) -> Any:
    source = folder.resolve() / "__init__.py"
    if not source.is_file():
        raise ImportError("it is no package folder")
    if (present := sys.modules.get("vllm")) is not None:
        if not source.samefile(present.__file__ or ""):
            raise ImportError(f"{present.__file__} is already in use")
        return present
    spec = importlib.util.spec_from_file_location("vllm", source)
    assert spec is not None
    assert spec.loader is not None
    package = sys.modules["vllm"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package
