"""Small tensors whose values headers cannot show: unused ones, and doubtful zero points.

The plugin checks them as it loads them. The commands read them here.
"""

from itertools import islice

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.files import SAMPLED_TENSORS
from vllm_asym_moe.checkpoint.headers import read_tensor
from vllm_asym_moe.checkpoint.locations import Folder
from vllm_asym_moe.formats.base import CheckpointError


def check_leftovers(checkpoint: Checkpoint) -> None:
    """Adds the first that is wrong to the checkpoint's problems."""
    location, format = checkpoint.location, checkpoint.quant_config.format
    stored = (
        (module, module.spec, suffix)
        for module in (() if checkpoint.problems else checkpoint.modules())
        if module.spec and not module.spec.scheme.unsupported
        for suffix in (format.zero, format.group_index)
        if suffix in module.tensors
        if suffix == format.group_index or module.spec.is_unused(suffix) or format.may_be_ambiguous
    )
    for module, spec, suffix in islice(
        stored, None if isinstance(location, Folder) else SAMPLED_TENSORS
    ):
        tensor = read_tensor(location, module.tensors[suffix])
        try:
            for piece in tensor if module.stacked else [tensor]:
                spec.check(module.tensor_name(suffix), suffix, piece)
        except CheckpointError as error:
            checkpoint.record(module.name, [str(error)])
        if checkpoint.problems:
            return
