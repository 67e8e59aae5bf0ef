"""What the hot loops may cost, at Qwen3-30B-A3B's shape with groups of 32."""

import pytest

from testing.machine_code.figures import TOKENS, compile_layer, compile_vllm, gemms, measure
from testing.machine_code.hot_loop import count, load_widths, read
from tests.machine_code.budgets import ARCHS, SHAPES, recorded
from tests.machine_code.cases import combinations

# By the makers' data sheets.
COMPUTE_UNITS = dict(zip(ARCHS, (64, 96, 40, 110, 304, 256, 132), strict=True))


def loads_weights_wide(figures, bits):
    """Enough comes by 128-bit loads to be the codes, and too little by narrower ones."""
    widths = load_widths(figures.body)
    narrow = sum(width * loads for width, loads in widths.items() if width < 128)
    return narrow < figures.weights * bits / 2 and 128 * widths[128] >= figures.weights * bits


def has_code_of_its_own(arch, form, kind):
    """Every form on one card, and the commonest on each card that takes another branch."""
    if arch == "gfx90a":
        return (form, kind) == ("int4-fp16", "large batch")
    return arch == "gfx1201" or (form == "int4-bf16" and arch != "gfx1151")


@combinations(has_code_of_its_own, arch=ARCHS, form=SHAPES, kind=TOKENS)
def test_hot_loop(arch, form, kind):
    shape = SHAPES[form]
    launches = compile_layer(arch, shape, TOKENS[kind])

    for launch, budget in zip(gemms(launches), recorded(arch, form, kind), strict=True):
        figures = measure(launch)
        # From both sides, so that a budget follows a kernel that has become leaner.
        assert figures.per_weight == pytest.approx(budget, rel=0.1)
        assert figures.listing.spills == 0
        assert loads_weights_wide(figures, shape.bits)
        if kind == "decode":
            assert launch.grid[0] >= 0.8 * COMPUTE_UNITS[arch]
            assert count(figures.multiplying, r"ds_|s_barrier|LDS|STS|BAR") == 0
        else:
            assert count(figures.body, r"v_wmma|v_mfma|HG?MMA") > 0

    for launch in launches:
        assert arch == "sm_90" or read(launch.kernel).spills == 0
        assert "tt.atomic" not in launch.kernel.asm["ttir"]
        assert arch == "sm_90" or "inline_asm" not in launch.kernel.asm["ttir"]


def test_vllms_kernel_fails_the_same_measures():
    figures = measure(compile_vllm("gfx1201", SHAPES["int4-bf16"], 1)[0])
    assert figures.per_weight > 10
    assert not loads_weights_wide(figures, 4)
    assert count(figures.body, "ds_") > 0
