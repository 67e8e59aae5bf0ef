"""The demo's model in a vLLM engine, with experts and int8 dense layers as gfx1201 machine code.

On the CPU host, one engine completes a prompt with resident experts, on the torch path. A second
has half of them in a cache, and its kernels are compiled for RDNA4 and executed in the emulator.
"""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
from tqdm import tqdm

from examples.demo import granite_checkpoint
from testing.absent_gpu import absent_gpu
from testing.emulator import execute
from testing.oracle import assert_right, dequantize
from vllm_asym_moe import fused_moe
from vllm_asym_moe.core.accuracy import TOLERANCE, relative_error
from vllm_asym_moe.core.linear import linear
from vllm_asym_moe.core.panels import from_panels
from vllm_asym_moe.plugin.moe.host import caches_in

ARCH = "gfx1201"
DTYPE = torch.bfloat16
PROMPT = "The capital of France is"
NEW_TOKENS = 4
DENSE_LAYERS = 2  # in each block: qkv and o. The head is tied to the embedding


class Emulated:
    """Stands in for a layer's function. The model goes on with what the machine code computed."""

    def __init__(self, progress: tqdm) -> None:
        self.progress = progress
        self.kernels: Counter[str] = Counter()
        self.errors: list[float] = []  # of each call's worst token

    def run(self, expected, function, *arguments, **options) -> torch.Tensor:
        with absent_gpu(ARCH, execute) as launches:
            y = function(*arguments, **options | {"backend": "triton"})
        assert launches
        self.kernels.update(launch.name for launch in launches)
        self.errors.append(max(map(relative_error, y, expected)))
        self.progress.update()
        return y

    def report(self, label: str, calls: int, against: str) -> None:
        error, indent = max(self.errors, default=float("inf")), " " * 14
        print(f"{label + ':':14}{len(self.errors)} of {calls} calls as {ARCH} machine code")
        print(indent + ", ".join(f"{count} {name}" for name, count in self.kernels.items()))
        print(f"{indent}worst token {error:.1e} from {against}, of {TOLERANCE[DTYPE]:.0e} allowed")
        assert len(self.errors) == calls
        assert error < TOLERANCE[DTYPE]


class EmulatedExperts(Emulated):
    site = "vllm_asym_moe.plugin.moe.experts.fused_moe"

    def __call__(self, x, experts, *routing, out, backend, **options) -> torch.Tensor:
        # Past the cache, or the torch path would have done the machine code's copying.
        expected = fused_moe(x.float(), experts.resident(), *routing, backend="torch", **options)
        return self.run(expected, fused_moe, x, experts, *routing, out=out, **options)


class EmulatedDense(Emulated):
    site = "vllm_asym_moe.plugin.dense.method.linear"

    def __call__(self, x, matrix, **options) -> torch.Tensor:
        held = from_panels(matrix, 0)
        assert matrix.layout.element.bits == 8
        groups = torch.arange(x.shape[1]) // held.group_size
        expected = x.double() @ dequantize(held.codes, held.zero, held.scale, groups)[0].T
        y = self.run(expected, linear, x, matrix, **options)
        assert_right(y, expected)
        return y


def start_engine(checkpoint: Path, **options):
    from vllm import LLM

    return LLM(
        str(checkpoint),
        quantization="asym_moe",
        additional_config={"asym_moe": {"dense": "int8"}},
        dtype=DTYPE,
        enforce_eager=True,
        max_model_len=64,
        **options,
    )


def complete(engine) -> str:
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    return engine.generate(PROMPT, greedy, use_tqdm=False)[0].outputs[0].text


def experts_bytes(model) -> int:
    return sum(each.nbytes for name, each in model.named_parameters() if "experts.w" in name)


def compare(checkpoint: Path) -> None:
    resident = start_engine(checkpoint)
    torch_answer, (nbytes,) = complete(resident), resident.apply_model(experts_bytes)
    engine = start_engine(checkpoint, cpu_offload_gb=nbytes / 2 / 2**30)
    ((cache,),) = engine.apply_model(caches_in)
    calls = len(cache) * NEW_TOKENS
    with tqdm(total=calls * (1 + DENSE_LAYERS), desc=f"Emulating {ARCH}", unit="call") as progress:
        experts, dense = EmulatedExperts(progress), EmulatedDense(progress)
        with mock.patch(experts.site, experts), mock.patch(dense.site, dense):
            answer = complete(engine)

    print(f"\nPrompt:       {PROMPT!r}")
    print(f"Torch path:   {torch_answer!r}")
    print(f"Machine code: {answer!r}")
    held = sum(layer.num_experts for layer in cache.layers)
    counts = f"{cache.hits} hits, {cache.misses} misses"
    print(f"Cache:        {cache.capacity} of {held} experts; {counts}")
    experts.report("Experts", calls, "the torch path")
    dense.report("Dense layers", calls * DENSE_LAYERS, "float64")
    assert 2 * cache.capacity == held
    assert cache.hits > 0
    assert cache.misses > cache.capacity
    assert answer == torch_answer
    assert "Paris" in answer


@pytest.mark.release
@pytest.mark.usefixtures("granite")
@pytest.mark.parametrize("scheme", ["int4", "nvfp4", "mxfp4"])
def test_the_answer_is_the_torch_paths(scheme, pytestconfig):
    granite = granite_checkpoint(scheme)
    host = [sys.executable, "-m", "vllm_cpu_host"]
    command = [*host, sys.executable, "-m", "tests.granite.test_machine_code", granite]
    in_one_process = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    assert subprocess.run(command, cwd=pytestconfig.rootpath, env=in_one_process).returncode == 0


if __name__ == "__main__":
    compare(Path(sys.argv[1]))
