"""A vLLM platform for machines without a GPU. Installed but not switched on, it does nothing."""

import os

SWITCH = "ASYM_MOE_CPU_HOST"


def is_on() -> bool:
    return os.environ.get(SWITCH) == "1"


def platform() -> str | None:
    return "vllm_cpu_host.platform.HostPlatform" if is_on() else None


def start_workspace() -> None:
    """Modular MoE kernels need the workspace manager, which 0.27's CPU worker never starts."""
    if not is_on():
        return
    import torch
    from vllm.v1.worker import workspace

    if not workspace.is_workspace_manager_initialized():
        workspace.init_workspace_manager(torch.device("cpu"))
