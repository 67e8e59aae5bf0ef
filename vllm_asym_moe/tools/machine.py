"""The vLLM, Triton and GPU that are installed here."""

from dataclasses import dataclass
from importlib import metadata

import torch

from vllm_asym_moe.core.arguments import interpreting
from vllm_asym_moe.plugin.compat import NEWEST_VLLM, Release, parse_release

# ROCm builds of Triton go by other distribution names.
_TRITON_NAMES = ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton")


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
