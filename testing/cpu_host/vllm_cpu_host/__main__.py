"""Run a command with the CPU host switched on: python -m vllm_cpu_host COMMAND [ARGUMENT ...]

Some of vLLM's internal sockets listen on every interface whatever its settings say. So the
command gets a network namespace with nothing but loopback, where the system allows one.

TORCHDYNAMO_DISABLE=0 lets vLLM compile the model. ASYM_MOE_CPU_HOST_RUNNER=gpu runs vLLM's model
runner for GPUs in Triton's interpreter, which speculative decoding needs.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

from vllm_cpu_host import SWITCH

ENVIRONMENT = {
    SWITCH: "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    # Once torch has asked CUDA for devices, vLLM will not fork, and each worker imports it anew.
    "CUDA_VISIBLE_DEVICES": "-1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # These are C++, which the official wheel does not hold for CPUs.
    "VLLM_DISABLED_KERNELS": "Dynamic4bitLinearKernel,CPUWNA16LinearKernel",
}
# vLLM believes in Triton without a GPU if it is told that they are all hidden. It then takes the
# model runner that GPUs have, whose kernels the interpreter can run.
GPU_RUNNER = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
UNSHARE = ["unshare", "--net", "--map-root-user"]
INSIDE = "--inside-namespace"


def can_unshare() -> bool:
    if shutil.which("unshare") is None:
        return False
    return subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0


def bring_loopback_up() -> None:
    set_interface_flags, up = 0x8914, 0x1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_interface_flags, struct.pack("16sH22x", b"lo", up))


def main(command: list[str]) -> None:
    if not command:
        sys.exit(__doc__)
    if command[0] == INSIDE:
        bring_loopback_up()
        command = command[1:]
    elif can_unshare():
        command = [*UNSHARE, sys.executable, "-m", "vllm_cpu_host", INSIDE, *command]
    else:
        print("No network namespace: vLLM may listen on every interface.", file=sys.stderr)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = {"TORCHDYNAMO_DISABLE": "1", **os.environ, **ENVIRONMENT, "PATH": path}
    if os.environ.get(f"{SWITCH}_RUNNER") == "gpu":
        environment |= GPU_RUNNER
    os.execvpe(command[0], command, environment)


if __name__ == "__main__":
    main(sys.argv[1:])
