"""What the hot loops may cost, at Qwen3-30B-A3B's shape with groups of 32."""

from dataclasses import replace

import torch

from tests.machine_code.cases import combinations
from tests.machine_code.figures import TOKENS, compile_layer, compile_vllm, gemms, measure
from tests.machine_code.hot_loop import count, load_widths, loads_in_flight
from vllm_asym_moe.tools.bench.cases import PRESETS

QWEN = PRESETS["qwen3-30b-a3b"]

# Instructions for each weight and lane, by family and width: decode, 16-row tile, large batch.
BUDGETS = {
    "rdna4": {4: (2.5, 3, 6.5), 8: (4, 3.5, 6.5)},
    "rdna3": {4: (2.5, 5.5, 11), 8: (4.5, 6.5, 11)},
    "cdna": {4: (4, 4.5, 9), 8: (4, 4.5, 9)},
    "nvidia": {4: (5.5, 5, 5), 8: (5.5, 5, 5)},
}
# Family, and compute units by the makers' data sheets.
CARDS = {
    "gfx1201": ("rdna4", 64),
    "gfx1100": ("rdna3", 96),
    "gfx1151": ("rdna3", 40),
    "gfx90a": ("cdna", 110),
    "gfx942": ("cdna", 304),
    "gfx950": ("cdna", 256),
    "sm_90": ("nvidia", 132),
}
FORMS = {
    "int4-bf16": QWEN,
    "int4-fp16": replace(QWEN, dtype=torch.float16),
    "int8-bf16": replace(QWEN, bits=8),
}


def loads_weights_wide(figures, bits):
    """Enough comes by 128-bit loads to be the codes, and too little by narrower ones."""
    widths = load_widths(figures.body)
    narrow = sum(width * loads for width, loads in widths.items() if width < 128)
    return narrow < figures.weights * bits / 2 and 128 * widths[128] >= figures.weights * bits


def has_code_of_its_own(arch, form, kind):
    """Every form on one card, and the commonest on each card that takes another branch."""
    return arch == "gfx1201" or (form == "int4-bf16" and arch not in ("gfx1151", "gfx90a"))


@combinations(has_code_of_its_own, arch=CARDS, form=FORMS, kind=TOKENS)
def test_hot_loop(arch, form, kind):
    shape, (family, compute_units) = FORMS[form], CARDS[arch]
    budget = dict(zip(TOKENS, BUDGETS[family][shape.bits], strict=True))[kind]
    launches = compile_layer(arch, shape, TOKENS[kind])
    assert len(gemms(launches)) == 2

    for launch in gemms(launches):
        figures = measure(launch)
        assert figures.tokens == {"decode": 1, "16-row tile": 16, "large batch": 64}[kind]
        assert figures.per_weight <= budget
        assert figures.listing.spills == 0
        assert loads_weights_wide(figures, shape.bits)
        if kind == "decode":
            assert launch.grid[0] >= compute_units
            assert loads_in_flight(figures.multiplying) >= 4
            assert count(figures.multiplying, r"ds_|s_barrier|LDS|STS|BAR") == 0
        else:
            assert count(figures.body, r"v_wmma|v_mfma|HG?MMA") > 0

    for launch in launches:
        assert "tt.atomic" not in launch.kernel.asm["ttir"]
        assert "inline_asm" not in launch.kernel.asm["ttir"]


def test_vllms_kernel_fails_the_same_measures():
    figures = measure(compile_vllm("gfx1201", QWEN, 1)[0])
    assert figures.per_weight > 10
    assert not loads_weights_wide(figures, 4)
    assert count(figures.body, "ds_") > 0
