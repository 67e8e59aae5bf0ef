"""A vLLM platform for machines without a GPU. Installed but not switched on, it does nothing."""

import gc
import os
import sys

SWITCH = "ASYM_MOE_CPU_HOST"


def platform() -> str | None:
    if os.environ.get(SWITCH) != "1":
        return None
    # Hide this CUDA library: the release that vLLM 0.27 pins fails on import before Python 3.12.
    sys.modules["flashinfer"] = None
    gc.set_threshold(200_000)  # or a sixth of vLLM's import goes into looking for garbage
    return "vllm_cpu_host.platform.HostPlatform"
