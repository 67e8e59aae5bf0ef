"""What the expert cache adds to a layer on each target, and that other layers have none of it."""

from dataclasses import replace

import pytest

from testing.machine_code import hot_loop
from testing.machine_code.figures import TOKENS, compile_layer, gemms, measure, meta_cache
from tests.machine_code.budgets import ARCHS
from tests.machine_code.cases import combinations, skip_where_triton_lacks
from tests.machine_code.test_reordering import QWEN, spills

TARGETS = [*ARCHS, "gfx1200", "gfx1030", "gfx906", "sm_80"]


def is_amd(arch):
    return arch.startswith("gfx")


@combinations(lambda *case: case == ("gfx1201", "decode"), arch=ARCHS, kind=TOKENS)
def test_two_more_launches_and_the_same_loops(arch, kind):
    """A quarter of Qwen3-30B, whose pool passes 2 GiB and so gets no buffer instructions."""
    cached = compile_layer(arch, QWEN, TOKENS[kind], experts=meta_cache(QWEN, 48, 1536)[5])
    plain = compile_layer(arch, QWEN, TOKENS[kind])
    names = ["admit_kernel", "fetch_kernel", *(each.name for each in plain)]
    assert [each.name for each in cached] == names
    assert any("%frames_ptr" in each.kernel.asm["ttir"] for each in cached[2:])
    assert not any("%frames_ptr" in each.kernel.asm["ttir"] for each in plain)
    assert spills(arch, cached) == 0
    for ours, theirs in zip(gemms(cached), gemms(plain), strict=True):
        assert measure(ours).per_weight < 1.1 * measure(theirs).per_weight


@combinations(lambda arch: arch in ("gfx1201", "gfx942"), arch=TARGETS)
def test_the_copy_has_all_its_loads_in_flight(arch):
    skip_where_triton_lacks(arch)
    cache = meta_cache(QWEN, 48, 1536)
    _, copy = launches = compile_layer(arch, QWEN, 1, experts=cache[5])[:2]
    if not is_amd(arch):
        assert "ld.global.v4.b32" in copy.kernel.asm["ptx"]
        return
    assert spills(arch, launches) == 0
    instructions = hot_loop.read(copy.kernel).instructions
    tensors = len(copy.arguments["sources"])
    assert hot_loop.load_widths(instructions)[128] >= tensors
    assert hot_loop.trips(instructions) <= tensors + 3  # and a program takes one tensor's branch


@pytest.mark.release
@pytest.mark.parametrize("arch", ["gfx1201", "gfx1100", "gfx942"])
def test_the_keys_of_a_large_pool_stay_in_registers(arch):
    shape = replace(QWEN, experts=512)
    assert spills(arch, compile_layer(arch, shape, 1, experts=meta_cache(shape, 64, 2**15)[0])) == 0


def test_no_layer_or_batch_size_compiles_the_caches_kernels_again():
    cache = meta_cache(QWEN, 48, 1536)
    calls = [(0, 1), (1, 2), (16, 1), (47, 3)]
    launches = [compile_layer("gfx1201", QWEN, n, experts=cache[i])[:2] for i, n in calls]
    assert len({id(each.kernel) for pair in launches for each in pair}) == 2
