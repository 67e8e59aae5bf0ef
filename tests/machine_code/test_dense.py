"""A dense layer fills the card at every batch size, at the shapes of Qwen3-30B-A3B's attention."""

import math
import re

import torch

from testing.machine_code import hot_loop
from testing.machine_code.figures import compile_linear, gemms, measure
from tests.machine_code.cases import combinations, skip_where_triton_lacks
from vllm_asym_moe.core.element import integer
from vllm_asym_moe.core.layout import MatrixLayout
from vllm_asym_moe.core.rounding import int8_layout

COMPUTE_UNITS = {"gfx942": 304, "gfx1201": 64, "gfx1100": 96, "gfx90a": 110, "gfx950": 256}
LAYERS = {"qkv": (5120, 2048), "o": (2048, 4096)}
TOKENS = [*range(1, 18), 32, 33, 64, 65, 128, 150, 256, 512, 1024, 1500, 2048, 2500, 8192]


@combinations(
    lambda *case: case == ("gfx942", "o", 4), arch=COMPUTE_UNITS, layer=LAYERS, bits=[4, 8]
)
def test_every_batch_size_fills_the_card(arch, layer, bits):
    rows, columns = LAYERS[layer]
    for tokens in TOKENS:
        layout = MatrixLayout(rows, columns, integer(bits), 32)
        launches = compile_linear(arch, layout, torch.bfloat16, tokens)
        (gemm,) = gemms(launches) or launches  # torch's GEMM follows the one that dequantizes
        assert math.prod(gemm.grid) >= 0.8 * COMPUTE_UNITS[arch], tokens
        assert hot_loop.read(gemm.kernel).spills == 0
        assert not any("tt.atomic" in launch.kernel.asm["ttir"] for launch in launches)
        if tokens <= 16:  # one program for each stripe and split of K, so each weight is read once
            assert gemm.grid[0] * gemm.arguments["TILE"].BLOCK_N == rows
            assert len(launches) == (1 if tokens <= 4 else 2)


@combinations(
    lambda layer, bits: bits == 4 and layer == (2048, 4096),
    layer=[*LAYERS.values(), (4096, 2048), (2048, 512), (1024, 2048), (12288, 4096), (2880, 4096)],
    bits=[4, 8],
)
def test_partial_sums_are_under_a_quarter_of_the_weights_on_gfx942(layer, bits):
    layout = MatrixLayout(*layer, integer(bits), 32)
    (gemm,) = gemms(compile_linear("gfx942", layout, torch.bfloat16, 16))
    out, programs = gemm.arguments["out_ptr"], math.prod(gemm.grid)
    assert out.dtype != torch.float32 or out.nbytes < layout.nbytes() / 4
    assert programs >= 0.8 * COMPUTE_UNITS["gfx942"]
    assert programs * gemm.kernel.metadata.num_warps >= 0.8 * 4 * COMPUTE_UNITS["gfx942"]
    if gemm.name == "grouped_kernel":
        figures = measure(gemm)
        assert hot_loop.trips(figures.body) == 1
        assert hot_loop.count(figures.body, "ds_") <= 8  # only inputs pass through shared memory


@combinations(
    lambda arch, layer, dtype: layer == (151936, 2048) and dtype == torch.bfloat16,
    arch=["gfx1201", "gfx1100", "gfx1151"],
    # Heads, attention, and shared experts, of Qwen3, Gemma 4, gpt-oss and granite.
    layer=[(151936, 2048), (262144, 2816), (201088, 2880), *LAYERS.values(), (2048, 512)],
    dtype=[torch.bfloat16, torch.float16],
)
def test_int8_decode(arch, layer, dtype):
    for tokens in (1, 2, 4):
        (launch,) = compile_linear(arch, int8_layout(*layer), dtype, tokens)
        figures = measure(launch)
        widths = hot_loop.load_widths(figures.body)
        assert figures.listing.spills == 0
        assert 128 * widths[128] >= 8 * figures.weights
        assert widths.total() - widths[128] <= figures.weights / 32  # scales and zero points
        assert tokens > 1 or figures.per_weight < 4


@combinations(
    lambda *case: case == ("gfx942", 8), arch=[*COMPUTE_UNITS, "gfx1030", "sm_90"], bits=[4, 8]
)
def test_weights_are_written_out_by_wide_stores(arch, bits):
    skip_where_triton_lacks(arch)
    launches = compile_linear(
        arch, MatrixLayout(151936, 2048, integer(bits), 32), torch.bfloat16, 8192
    )
    assert len({each.kernel.hash for each in launches}) == 1
    assert sum(len(each.arguments["out_ptr"]) for each in launches) == 151936
    assert launches[0].arguments["out_ptr"].untyped_storage().nbytes() <= 64 * 2**20
    listing = hot_loop.read(launches[0].kernel)
    stores = [each for each in listing.instructions if re.match("(buffer|global)_store|STG", each)]
    assert listing.spills == 0
    assert stores
    assert all(re.match(r"\S*(128|dwordx4)", each) for each in stores)
