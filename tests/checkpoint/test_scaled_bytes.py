"""Dense weights in FP8 or plain int8, unpacked, against float64."""

import pytest
import torch

from vllm_asym_moe.formats import scaled_bytes
from vllm_asym_moe.formats.base import CheckpointError


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
@pytest.mark.parametrize("suffix", ["weight_scale", "weight_scale_inv", "scale"])
@pytest.mark.parametrize(
    ("shape", "block", "stored"),
    [
        ((48, 96), (48, 96), ()),
        ((48, 96), (1, 96), (48,)),
        ((48, 96), (1, 96), (48, 1)),
        ((48, 96), (1, 48), (48, 2)),  # the shapes fit groups of 64 too
        ((256, 384), (128, 128), (2, 3)),
        ((576, 192), (128, 128), (5, 2)),  # 2 divides 192, and the blocks are still of 128
        ((1100, 64), (128, 64), (9, 1)),
    ],
)
def test_each_weight_gets_its_blocks_scale(shape, block, stored, suffix, dtype):
    torch.manual_seed(0)
    codes, scale = (torch.randn(shape) * 30).to(dtype), torch.rand(stored) + 0.5
    grid = scale.double().reshape(-(-shape[0] // block[0]), -1)
    expected = codes.double() * torch.kron(grid, torch.ones(block))[: shape[0], : shape[1]]
    tensors, group_size = {"weight": codes, suffix: scale}, block[1] if block[0] == 1 else None
    weight = scaled_bytes.unpacked("m", tensors, torch.float32, group_size)
    assert torch.equal(weight, expected.float())


def test_scales_that_are_exponents():
    codes, exponents = torch.ones(2, 32).to(torch.float8_e4m3fn), torch.tensor([[127], [120]])
    weight = scaled_bytes.unpacked("m", {"weight": codes, "scale": exponents.byte()}, torch.float32)
    assert weight[:, 0].tolist() == [1, 2**-7]


@pytest.mark.parametrize(
    ("scale", "said"),
    [
        ({}, "m.weight_scale is missing"),
        ({"scale": torch.ones(7, 1)}, "fits no blocks"),
        ({"scale": torch.full((1,), 1e5)}, "not finite in torch.float16"),
    ],
)
def test_what_cannot_be_unpacked(scale, said):
    with pytest.raises(CheckpointError, match=said):
        scaled_bytes.unpacked("m", {"weight": torch.ones(48, 96).char(), **scale}, torch.float16)
