"""Import vLLM: the installed one, or another copy of its package folder."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import torch

AITER = "VLLM_ROCM_USE_AITER"  # off by default. vLLM's MXFP4 kernels for gfx950 need it


class VllmNotFoundError(Exception):
    """vLLM is absent, or is not as we know it."""


def import_vllm(folder: Path | None) -> str:
    """Returns its version."""
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # stdout is the report's
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    if not torch.cuda.is_available():  # unless told so, vLLM disables Triton and its interpreter
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
    try:
        vllm = importlib.import_module("vllm") if folder is None else _import_from(folder)
        importlib.import_module("vllm.model_executor.layers.fused_moe")
    except Exception as error:  # a build for another GPU or another torch fails in many ways
        subject = "vLLM" if folder is None else f"vLLM in {folder}"
        raise VllmNotFoundError(f"{subject} cannot be imported ({error})") from error
    return vllm.__version__


def one_line(error: Exception) -> str:
    """vLLM's assertions often have no message, and a KeyError's is only the key."""
    text = repr(error) if isinstance(error, KeyError) else str(error)
    return (" ".join(text.split()) or type(error).__name__)[:400]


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
