"""A dense layer fills the card at every batch size, at the shapes of Qwen3-30B-A3B's attention."""

import math

import torch

from testing.machine_code import hot_loop
from testing.machine_code.figures import compile_linear, gemms
from tests.machine_code.cases import combinations
from vllm_asym_moe.core.layout import MatrixLayout

COMPUTE_UNITS = {"gfx942": 304, "gfx1201": 64, "gfx1100": 96, "gfx90a": 110, "gfx950": 256}
LAYERS = {"qkv": (5120, 2048), "o": (2048, 4096)}
TOKENS = [*range(1, 18), 32, 33, 64, 65, 128, 150, 256, 512, 1024, 1500, 2048, 2500, 8192]


@combinations(
    lambda *case: case == ("gfx942", "o", 4), arch=COMPUTE_UNITS, layer=LAYERS, bits=[4, 8]
)
def test_every_batch_size_fills_the_card(arch, layer, bits):
    rows, columns = LAYERS[layer]
    for tokens in TOKENS:
        layout = MatrixLayout(rows, columns, bits, 32)
        launches = compile_linear(arch, layout, torch.bfloat16, tokens)
        (gemm,) = gemms(launches)
        assert math.prod(gemm.grid) >= 0.8 * COMPUTE_UNITS[arch], tokens
        assert hot_loop.read(gemm.kernel).spills == 0
        assert not any("tt.atomic" in launch.kernel.asm["ttir"] for launch in launches)
        if tokens <= 16:  # one program for each stripe and split of K, so each weight is read once
            assert gemm.grid[0] * gemm.arguments["TILE"].BLOCK_N == rows
            assert len(launches) == (1 if tokens <= 4 else 2)
