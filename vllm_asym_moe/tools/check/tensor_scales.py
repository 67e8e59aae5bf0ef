"""The one scale of a whole NVFP4 or FP8 weight, which is small enough to read."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

import torch

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.files import SAMPLED_TENSORS
from vllm_asym_moe.checkpoint.headers import TensorEntry, read_bytes, read_tensor
from vllm_asym_moe.checkpoint.locations import Folder, Location
from vllm_asym_moe.checkpoint.modules import Module
from vllm_asym_moe.core.element import FP8
from vllm_asym_moe.formats.base import REDOWNLOAD, WeightSpec

_SPAN = 2**16  # bytes within which scales are read at once. Files sort their tensors by dtype


def check_tensor_scales(checkpoint: Checkpoint) -> None:
    """Adds the first that is wrong to the checkpoint's problems."""
    location = checkpoint.location
    most = None if isinstance(location, Folder) else SAMPLED_TENSORS
    alike: dict[object, list[Module]] = defaultdict(list)
    for module, suffix in islice(_scales(checkpoint), most):
        entry = module.tensors[suffix]
        alike[id(module.spec), entry.file, entry.dtype].append(module)
    for modules in alike.values():  # together, since a large model has 70,000
        spec = modules[0].spec
        assert spec is not None
        suffix = _suffix(spec)
        together = _read_all(location, [each.tensors[suffix] for each in modules])
        for module in modules if spec.format.value_problem(suffix, together, spec) else ():
            values = read_tensor(location, entry := module.tensors[suffix])
            for piece in values if module.stacked and values.ndim else [values]:
                if problem := spec.format.value_problem(suffix, piece, spec):
                    checkpoint.record(module.name, [f"{entry.name} {problem}. {REDOWNLOAD}."])
                    break
            if checkpoint.problems:
                return


def _suffix(spec: WeightSpec) -> str:
    return spec.format.scale if spec.scheme.element == FP8 else spec.format.tensor_scale


def _scales(checkpoint: Checkpoint) -> Iterator[tuple[Module, str]]:
    for module in () if checkpoint.problems else checkpoint.modules():
        if (spec := module.spec) and spec.scheme.is_ours_alone:
            suffix = _suffix(spec)
            if suffix in module.tensors and sum(module.shape(suffix)) <= 2:  # not one a row
                yield module, suffix


def _read_all(location: Location, entries: Sequence[TensorEntry]) -> torch.Tensor:
    """The values of tensors of one file and dtype, in any order."""
    spans: list[list[TensorEntry]] = []
    for entry in sorted(entries, key=lambda entry: entry.start):
        if not spans or entry.start - spans[-1][0].start > _SPAN:
            spans.append([])
        spans[-1].append(entry)
    values = bytearray()
    for span in spans:
        first, length = span[0].start, span[-1].start + span[-1].nbytes - span[0].start
        octets = read_bytes(location, span[0]._replace(nbytes=length), 0, length)
        for entry in span:
            values += octets[entry.start - first : entry.start - first + entry.nbytes]
    return torch.frombuffer(values, dtype=getattr(torch, entries[0].torch_dtype))
