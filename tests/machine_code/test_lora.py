"""What LoRA adds to a layer's kernels, and that it leaves a plain layer's as they are."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from testing.absent_gpu import absent_gpu
from testing.machine_code.figures import compile_layer, gemms, measure, meta_inputs
from tests.machine_code.test_reordering import QWEN, each_card, spills
from vllm_asym_moe import PackedExperts, fused_moe
from vllm_asym_moe.core.element import INT4
from vllm_asym_moe.core.layout import PackedMatrix
from vllm_asym_moe.core.pipeline import chunks
from vllm_asym_moe.core.pipeline.experts import BY_KERNEL
from vllm_asym_moe.core.share import ExpertsShape
from vllm_asym_moe.core.weight import Grouping


@each_card
@pytest.mark.parametrize("tokens", [1, 512])
def test_the_terms_cost_no_launch_and_no_spill_and_stay_out_of_the_loop(arch, tokens):
    plain, adapted = (compile_layer(arch, QWEN, tokens, adapter=a) for a in (None, mock.Mock()))
    assert [each.name for each in adapted] == [each.name for each in plain]
    assert "%delta_ptr" in gemms(adapted)[0].kernel.asm["ttir"]
    assert not any("%delta_ptr" in each.kernel.asm["ttir"] for each in plain)
    assert spills(arch, adapted) <= spills(arch, plain)
    if arch != "sm_90":
        with_terms, without = (measure(gemms(each)[0]).per_weight for each in (adapted, plain))
        assert with_terms < 1.03 * without


def test_ranks_with_unlike_padding_call_an_adapter_on_the_same_tokens(monkeypatch):
    """With --fully-sharded-loras, each call is a collective."""
    monkeypatch.setitem(BY_KERNEL, "grouped", mock.Mock())
    monkeypatch.setattr(chunks, "MAX_SCRATCH_BYTES", 2**24)
    whole = ExpertsShape(2048, 1368 * 4, True, [Grouping(INT4, 128)], [Grouping(INT4, 128)])
    layouts, calls = [whole.layout(rank, 4) for rank in range(4)], []
    assert len({layout.down.padded_columns for layout in layouts}) > 1
    x, weights, ids = meta_inputs(replace(QWEN, top_k=1), 50_000)
    for layout in layouts:
        matrices = (layout.gate_up, layout.down)
        experts = PackedExperts(
            layout, *(PackedMatrix.empty(each, 4, torch.bfloat16, "meta") for each in matrices)
        )
        with absent_gpu("gfx1201"):
            fused_moe(x, experts, weights, ids, backend="triton", adapter=(adapter := mock.Mock()))
        calls.append([call.args[1] for call in adapter.add_gate_up.call_args_list])
    assert len(calls[0]) > 1
    assert all(each == calls[0] for each in calls)
