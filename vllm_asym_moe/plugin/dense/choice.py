"""Where our dense kernel takes the place of the one that vLLM chose."""

from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform

from vllm_asym_moe.core.arguments import KERNEL_DTYPES
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.dense.kernel import AsymLinearKernel

# Triton alone, for any card. Not the hybrid kernels for RDNA, which decode in HIP.
_GENERIC_KERNELS = ("TritonW4A16LinearKernel", "ConchLinearKernel")


def prefers_ours(chosen: Any) -> bool:
    """Whether `chosen` is a generic kernel that no option asks for, on a layer that we can take."""
    return (
        type(chosen).__name__ in _GENERIC_KERNELS
        and compat.linear_backend(get_current_vllm_config()) == "auto"
        and not envs.VLLM_BATCH_INVARIANT  # our sums depend on the batch size
        and AsymLinearKernel.__name__ not in envs.VLLM_DISABLED_KERNELS
        # Anywhere else, ours would be the torch path.
        and current_platform.is_cuda_alike()
        and chosen.config.act_type in KERNEL_DTYPES
        and AsymLinearKernel.can_implement(chosen.config)[0]
    )
