"""The software and the GPUs that are installed here."""

import platform
from collections import Counter
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

from vllm_asym_moe import __version__
from vllm_asym_moe.core.arguments import interpreting
from vllm_asym_moe.plugin.compat import NEWEST_VLLM, Release, parse_release

# ROCm builds of Triton go by other distribution names.
_TRITON_NAMES = ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton")
_SYSTEM = ("Python", "ROCm", "HIP", "CUDA", "Linux", "driver")
_KERNEL_MODULES = Path("/sys/module")


@dataclass(frozen=True)
class Card:
    name: str
    architecture: str
    memory_bytes: int


@dataclass(frozen=True)
class Machine:
    vllm: str | None
    triton: str | None
    rocm: bool
    gpus: list[Card]

    @property
    def release(self) -> Release:
        return _release(self.vllm)


def installed_release() -> Release:
    return _release(_version("vllm"))


def this_machine() -> Machine:
    return Machine(
        vllm=_version("vllm"),
        triton=next(filter(None, map(_version, _TRITON_NAMES)), None),
        rocm=torch.version.hip is not None,
        gpus=[_gpu(i) for i in range(torch.cuda.device_count() * torch.cuda.is_available())],
    )


def versions(machine: Machine) -> dict[str, str | None]:
    """All that a bug report needs. None: it is not installed."""
    cards = [
        f"{count} x {gpu.name} ({gpu.architecture}, {gpu.memory_bytes / 2**30:.0f} GiB)"
        for gpu, count in Counter(machine.gpus).items()
    ]
    return {
        "vllm-asym-moe": __version__,
        "Python": platform.python_version(),
        "vLLM": machine.vllm,
        "torch": str(torch.__version__),
        "Triton": machine.triton,
        "transformers": _version("transformers"),
        "compressed-tensors": _version("compressed-tensors"),
        "ROCm": getattr(torch.version, "rocm", None),  # older torch builds give only HIP's
        "HIP": torch.version.hip,
        "CUDA": torch.version.cuda,
        "Linux": platform.release(),
        "driver": _driver("amdgpu" if machine.rocm else "nvidia"),
        "GPU": ", ".join(cards) or None,
    }


def version_lines(found: dict[str, str | None]) -> dict[str, str]:
    """For a report's text, by label."""
    stated = {name: f"{name} {value}" for name, value in found.items() if value and name != "GPU"}
    return {
        "Packages": ", ".join(text for name, text in stated.items() if name not in _SYSTEM),
        "System": ", ".join(text for name, text in stated.items() if name in _SYSTEM),
        "GPU": found["GPU"] or "none",
    }


def _driver(module: str) -> str | None:
    if not (folder := _KERNEL_MODULES / module).is_dir():
        return None
    version = folder / "version"  # which Linux's own amdgpu lacks
    return f"{module} {version.read_text().strip() if version.is_file() else 'in-tree'}"


class NoGpuError(Exception):
    pass


def measuring_device() -> torch.device:
    if interpreting():
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise NoGpuError(f"This command needs a GPU, and torch {torch.__version__} sees none.")
    return torch.device("cuda", torch.cuda.current_device())


def _release(version: str | None) -> Release:
    return parse_release(version) if version else NEWEST_VLLM


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _gpu(index: int) -> Card:
    card = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return Card(card.name, card.gcnArchName.partition(":")[0], card.total_memory)
    return Card(card.name, f"sm_{card.major}{card.minor}", card.total_memory)
