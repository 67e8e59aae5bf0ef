"""What Triton must make of the hopper variant. Without each of these, an H100 was slow or wrong."""

import re
from dataclasses import replace

import pytest

from testing.machine_code.figures import compile_layer, gemms, measure
from testing.machine_code.hot_loop import count
from tests.kernels.layer import FORMS, FP4_FORMS
from tests.machine_code.cases import combinations
from vllm_asym_moe.core.tiling.plan import GroupedTiles, Plan, Step
from vllm_asym_moe.tools.bench.cases import PRESETS

QWEN = PRESETS["qwen3-30b-a3b"]


def waits_for_all_products(loop):
    """Else ptxas reuses registers that a wgmma in flight still reads."""
    waits = re.findall(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", "\n".join(loop))
    return set(waits) == {"0x0"}


@combinations(lambda form, tokens: form == "int4-bf16", form=FORMS | FP4_FORMS, tokens=[16, 512])
def test_the_loaded_words_are_the_operand(form, tokens):
    for launch in gemms(compile_layer("sm_90", replace(QWEN, **(FORMS | FP4_FORMS)[form]), tokens)):
        figures = measure(launch)
        words = figures.weights * launch.arguments["ELEMENT"].bits / 32
        if tokens == 16:  # only packed words, scales and zero points change threads
            assert count(figures.body, "SHFL") <= words + 4
            assert (count(figures.body, "HMMA"), count(figures.body, "HGMMA")) == (16, 0)
        else:  # and here every load is made ahead, through shared memory
            assert count(figures.body, r"SHFL|LDG\.|STS") == 0
            assert waits_for_all_products(figures.body)


@pytest.mark.release
def test_the_portable_variant_also_waits_for_its_products():
    plan = Plan("portable", (Step(1, (GroupedTiles(64, 4, 32, stages=3),) * 2),))
    for launch in gemms(compile_layer("sm_90", QWEN, 512, plan=plan)):
        assert waits_for_all_products(measure(launch).body)
