"""The runs of eight columns that cards without matrix cores take, in Triton's interpreter."""

import pytest

from tests.kernels.layer import RAGGED, RAGGED_FP4, Layer, make_hard
from vllm_asym_moe import fused_moe
from vllm_asym_moe.core.tiling import tuning_file
from vllm_asym_moe.core.tiling.gpu import Gpu

pytestmark = [pytest.mark.interpreter, pytest.mark.usefixtures("poisoned_memory")]


@pytest.mark.parametrize(
    ("gpu", "name"),
    [
        (Gpu("gfx906", 64), "int4-g16-fp16"),
        (Gpu("gfx1030", 32), "int8-channel-fp16"),
        (Gpu("gfx1030", 32), "nvfp4-fp16"),
    ],
)
def test_experts(gpu, name, monkeypatch):
    monkeypatch.setattr(tuning_file, "current_gpu", lambda: gpu)
    layer = Layer((RAGGED | RAGGED_FP4)[name], bias=True)
    x, weights, ids = make_hard(*layer.inputs(5))
    y = fused_moe(x, layer.experts, weights, ids, activation=layer.shape.activation)
    layer.assert_right(y, x, weights, ids)
