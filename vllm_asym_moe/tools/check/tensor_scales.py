"""The one scale of a whole NVFP4 or FP8 weight, which is small enough to read."""

from collections.abc import Iterator
from itertools import islice

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.files import SAMPLED_TENSORS
from vllm_asym_moe.checkpoint.headers import read_bytes, read_tensor
from vllm_asym_moe.checkpoint.locations import Folder
from vllm_asym_moe.checkpoint.modules import Module
from vllm_asym_moe.core.element import FP8
from vllm_asym_moe.formats.base import CheckpointError


def check_tensor_scales(checkpoint: Checkpoint) -> None:
    """Adds the first that is wrong to the checkpoint's problems."""
    location, sound = checkpoint.location, set[object]()
    most = None if isinstance(location, Folder) else SAMPLED_TENSORS
    for module, suffix in islice(_scales(checkpoint), most):
        assert module.spec is not None
        entry = module.tensors[suffix]
        octets = read_bytes(location, entry, 0, entry.nbytes)
        if (key := (suffix, entry.dtype, octets)) in sound:
            continue
        tensor = read_tensor(location, entry)
        try:
            for piece in tensor if module.stacked else [tensor]:
                module.spec.check(entry.name, suffix, piece)
            sound.add(key)
        except CheckpointError as error:
            checkpoint.record(module.name, [str(error)])
        if checkpoint.problems:
            return


def _scales(checkpoint: Checkpoint) -> Iterator[tuple[Module, str]]:
    for module in () if checkpoint.problems else checkpoint.modules():
        if (spec := module.spec) and spec.scheme.is_ours_alone:
            suffix = spec.format.scale if spec.scheme.element == FP8 else spec.format.tensor_scale
            if suffix in module.tensors and sum(module.shape(suffix)) <= 2:
                yield module, suffix
