"""The software and the GPUs that are installed here."""

import platform
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from vllm_asym_moe import __version__
from vllm_asym_moe.core.arguments import interpreting
from vllm_asym_moe.plugin.compat import NEWEST_VLLM, Release, parse_release
from vllm_asym_moe.plugin.host_memory import is_shared_with

# ROCm builds of Triton go by other distribution names.
_TRITON_NAMES = ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton")
_SYSTEM = ("Python", "ROCm", "HIP", "CUDA", "Linux", "driver")
_KERNEL_MODULES, _PCI_DEVICES = Path("/sys/module"), Path("/sys/bus/pci/devices")
GIB = 2**30


@dataclass(frozen=True)
class Card:
    name: str
    architecture: str
    memory_bytes: int
    used_bytes: int = 0  # if `with_memory_in_use` has looked
    is_integrated: bool = False
    dedicated_bytes: int = 0  # of an integrated GPU: what the firmware keeps from the host
    index: int = 0  # torch's, once a plan needs it

    @property
    def free_bytes(self) -> int:
        return self.memory_bytes - self.used_bytes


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


def with_memory_in_use(machine: Machine) -> Machine:
    """As a worker of vLLM's would find it. Asking takes a context on each card."""
    cards = list(machine.gpus)
    for index, card in enumerate(cards if torch.cuda.is_available() else ()):
        free = 0
        with suppress(RuntimeError):  # not even room for the context
            free = torch.cuda.mem_get_info(index)[0]
        cards[index] = replace(card, used_bytes=max(0, card.memory_bytes - free))
    return replace(machine, gpus=cards)


def versions(machine: Machine) -> dict[str, str | None]:
    """All that a bug report needs. None: it is not installed."""
    kinds = (f"{c.name} ({c.architecture}, {c.memory_bytes / GIB:.0f} GiB)" for c in machine.gpus)
    cards = [f"{count} x {kind}" for kind, count in Counter(kinds).items()]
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
    card: Any = torch.cuda.get_device_properties(index)
    on_rocm = torch.version.hip is not None
    kind = card.gcnArchName.partition(":")[0] if on_rocm else f"sm_{card.major}{card.minor}"
    if not is_shared_with(card):
        return Card(card.name, kind, card.total_memory)
    dedicated = 0
    with suppress(AttributeError, OSError, ValueError):
        address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
        dedicated = int((_PCI_DEVICES / address / "mem_info_vram_total").read_text())
    return Card(card.name, kind, card.total_memory, is_integrated=True, dedicated_bytes=dedicated)
