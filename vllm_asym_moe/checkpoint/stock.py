"""What becomes of the weights that stay with vLLM, as far as the checkpoint and release tell."""

import re
from collections.abc import Sequence

from vllm_asym_moe.checkpoint.config import CheckpointError, Quantization, WeightFormat
from vllm_asym_moe.core.weight import GROUP_MULTIPLE

Release = tuple[int, ...]

OLDEST_VLLM, NEWEST_VLLM = (0, 27), (0, 36)
_ZERO_POINTS_ON_ROCM = (0, 29)  # the first release whose Triton MoE kernel gets them
_WITHOUT_REORDERING = (0, 30)
_DENSE_ODD_ZERO_POINTS = (0, 31)


def parse_release(version: str) -> Release:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def check_reordering(quantization: Quantization, release: Release) -> None:
    """Raises CheckpointError where `actorder: group` stops the load, in whichever layer it is."""
    reordered = any(each.reordered for each in quantization.targets.values())
    if reordered and release >= _WITHOUT_REORDERING:
        raise CheckpointError(
            "the config's actorder scatters the columns of each group, which our kernels do not "
            "undo, and vLLM dropped actorder: group in 0.30. Quantize with actorder: weight"
        )


def handover_obstacle(
    formats: Sequence[WeightFormat], release: Release, on_rocm: bool
) -> str | None:
    """Why vLLM cannot take over a layer whose experts have these distinct formats.

    None means that the layer is offered to vLLM, which may still lack a kernel for this GPU.
    """
    if len(formats) > 1:
        return "it gives every expert the first one's scheme"
    (weights,) = formats
    if weights.reordered and (on_rocm or release >= _WITHOUT_REORDERING):
        return "only Marlin, on NVIDIA and before vLLM 0.30, applies actorder: group"
    if weights.symmetric:
        return None
    if weights.bits != 4 or weights.quantizes_activations:
        return "it applies zero points only to int4 weights with unquantized activations"
    if on_rocm and release < _ZERO_POINTS_ON_ROCM:
        return "it applies zero points on ROCm only from 0.29"
    return None


def loader_obstacle(model_type: str, formats: Sequence[WeightFormat]) -> str | None:
    """Why vLLM's own code for this model would not pass the experts' tensors on."""
    if model_type == "gpt_oss" and not all(each.symmetric for each in formats):
        return "vLLM's loader for gpt-oss skips zero points. Quantize it with symmetric: true"
    return None


def dense_width_obstacle(
    weights: WeightFormat, columns: int, words: int, release: Release
) -> str | None:
    """Why vLLM does not load a dense weight whose rows hold `columns` codes in `words` words."""
    bits = weights.bits
    if words != -(-columns * bits // 32):
        cause = f"its {bits}-bit codes are padded to whole words, which is served for experts only"
    elif not weights.symmetric and bits not in (4, 8) and release < _DENSE_ODD_ZERO_POINTS:
        cause = f"this vLLM takes no {bits}-bit dense layer with zero points"
    else:
        return None
    return f"{cause}. Quantize the dense layers to 4 or 8 bits"


def dense_obstacle(group_size: int | None, columns: int) -> str | None:
    """Why our linear kernel does not take a dense weight with `columns` inputs on each rank."""
    if group_size is not None and (group_size % GROUP_MULTIPLE or columns % group_size):
        return (
            f"a dense layer's group size must be a multiple of {GROUP_MULTIPLE} that divides its "
            f"{columns} inputs on each rank, and it is {group_size}"
        )
    return None
