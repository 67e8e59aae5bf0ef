"""The emulator itself: right on a kernel that we did not write, and loud about what is wrong."""

import re

import pytest
import torch
import triton
import triton.language as tl

from testing.absent_gpu import absent_gpu
from testing.emulator import EmulatorError, execute
from testing.machine_code.vllm_layer import VllmLayer, vllm_matrices
from testing.machine_code.vllm_source import read_vllm
from testing.oracle import assert_right
from tests.core.compressed import Layer


@pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.bfloat16, 4), (torch.float16, 8)], ids=["int4", "int8"]
)
def test_vllms_kernel_is_right(arch, dtype, bits):
    layer = Layer(4, 128, 128, bits=bits, dtype=dtype)
    x, weights, ids = layer.inputs(19, dtype=dtype)
    with absent_gpu(arch, execute) as launches:
        y = VllmLayer(read_vllm()).moe(x, *vllm_matrices(layer.weights), weights, ids)
    assert [launch.name for launch in launches] == ["fused_moe_kernel_gptq_awq"] * 2
    assert_right(y, layer(x, weights, ids))


@triton.jit(do_not_specialize=["shift"])
def centre(x_ptr, out_ptr, shift):
    index = tl.arange(0, 128)
    x = tl.load(x_ptr + (index + shift))
    tl.store(out_ptr + index, x - tl.sum(x))


def launch_centre(arch, x, out, shift=0):
    with absent_gpu(arch) as launches:
        centre[(1,)](x, out, shift)
    return launches[0]


def run_edited(arch, pattern, replacement):
    launch = launch_centre(arch, torch.ones(128), torch.empty(128))
    assembly, edits = re.subn(pattern, replacement, launch.kernel.asm["amdgcn"])
    assert edits
    execute(launch, assembly)


def test_a_sum_across_lanes_and_waves(arch):
    x, out = torch.arange(128.0), torch.empty(128)
    execute(launch_centre(arch, x, out))
    assert torch.equal(out, x - x.sum())


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        ("v_cubeid_f32 v0, v0, v0, v0", "unknown opcode"),
        ("v_add_f32_e64 v0, v0, v0 mul:2", "unknown modifier mul"),
        ("v_add_nc_u32_e64 v0, v0, v0 clamp", "unknown modifier clamp"),
        ("v_mov_b32_dpp v0, v0 row_mirror row_mask:0xf bank_mask:0xf", "unknown"),
        ("ds_load_b32 v0, v0 offset:4096", "outside LDS"),
    ],
)
def test_it_refuses(arch, instruction, message):
    with pytest.raises(EmulatorError, match=message):
        run_edited(arch, r"\ncentre:.*", rf"\g<0>\n{instruction}")


@pytest.mark.parametrize("counter", ["vmcnt|loadcnt", "lgkmcnt|dscnt", "lgkmcnt|kmcnt"])
def test_a_missing_wait(arch, counter):
    with pytest.raises(EmulatorError, match="before its load was waited for"):
        run_edited(arch, rf"s_wait.*({counter}).*", "")


def test_a_wait_that_leaves_one_load_too_many(arch):
    with pytest.raises(EmulatorError, match="before its load was waited for"):
        run_edited(arch, r"(vmcnt\(|loadcnt 0x)0", r"\g<1>1")


@pytest.mark.parametrize("storage", [2**10, 2**29 + 1], ids=["buffer", "global"])
@pytest.mark.parametrize(("shift", "length"), [(1, 128), (-1, 128), (0, 127)])
def test_an_access_outside_a_tensor(arch, storage, shift, length, tmp_path):
    memory = torch.from_file(str(tmp_path / "memory"), shared=True, size=storage)
    launch = launch_centre(arch, memory[128:256], memory[256:][:length], shift)
    with pytest.raises(EmulatorError, match="outside"):
        execute(launch)
