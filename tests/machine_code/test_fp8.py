"""What FP8 may cost beside int8."""

import pytest

from testing.machine_code import hot_loop
from testing.machine_code.figures import compile_linear, gemms, measure
from tests.kernels.layer import BF16, FP16
from tests.machine_code.budgets import ARCHS
from vllm_asym_moe.core.element import FP8, INT8
from vllm_asym_moe.core.layout import MatrixLayout


@pytest.mark.release
@pytest.mark.parametrize("group", [32, 4096])
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize("arch", ARCHS)
def test_a_dense_layer(arch, dtype, group):
    for tokens in (1, 4, 200):
        fp8, int8 = (
            compile_linear(arch, MatrixLayout(2048, 4096, element, group), dtype, tokens)
            for element in (FP8, INT8)
        )
        assert not any(hot_loop.read(launch.kernel).spills for launch in fp8)
        ours, theirs = (measure(*gemms(each)) for each in (fp8, int8))
        assert ours.per_weight <= 1.5 * theirs.per_weight
