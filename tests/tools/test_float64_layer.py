"""The answer that the GPU's and the emulator's tests rely on, against compressed-tensors."""

import pytest
import torch

from tests.core.oracle import quantized
from tests.gpu.layer import OUTLIER_COLUMNS, RAGGED, Layer, values


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (4, None), (8, 16)])
def test_it_reads_weights_as_compressed_tensors_packs_them(bits, group):
    weight, expected = quantized(2, 21, 72, bits, group)
    assert torch.equal(values(weight, 1), expected[1])


@pytest.mark.parametrize("name", RAGGED)
def test_only_the_outlier_columns_are_zero(name):
    empty = ~values(Layer(RAGGED[name]).weights["up"], 2).any(0)
    assert tuple(empty.nonzero()[:, 0].tolist()) == OUTLIER_COLUMNS
