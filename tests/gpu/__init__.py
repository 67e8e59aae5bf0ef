"""Tests for a real GPU. They need only torch, Triton and pytest:

    pytest tests/gpu [--vllm-folder=FOLDER]

Under TRITON_INTERPRET=1 those that can fail without a GPU run on the CPU at a tiny size, which
keeps them and their helpers working. docs/development.md says more.
"""

import pytest

from vllm_asym_moe.core.arguments import interpreting

REHEARSAL = interpreting()
DEVICE = "cpu" if REHEARSAL else "cuda"
NEEDS_GPU = [] if REHEARSAL else [pytest.mark.gpu]


def on_gpu(full, rehearsed):
    return rehearsed if REHEARSAL else full
