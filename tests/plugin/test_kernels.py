"""The Triton kernels behind a real vLLM layer, and the check that they get at load."""

import pytest
import torch

from testing.oracle import clamped_swiglu
from tests.plugin.checkpoints import Experts, Weight, group, section
from tests.plugin.dense import assert_serves_dense, dense_layer
from tests.plugin.ranks import Rank, assert_close, assert_serves
from vllm_asym_moe.core import reference, selfcheck
from vllm_asym_moe.core.pipeline import experts as moe_pipeline
from vllm_asym_moe.core.pipeline import linear as linear_pipeline
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.plugin import summary
from vllm_asym_moe.plugin.errors import AsymMoEError

pytestmark = pytest.mark.interpreter

FP16 = {"params_dtype": torch.float16}


@pytest.fixture(autouse=True)
def nothing_checked_yet(monkeypatch):
    monkeypatch.setattr(selfcheck, "_checked", {})


@pytest.fixture
def kernels(monkeypatch):
    """The kernel of each call that reaches Triton."""
    used, real = [], moe_pipeline.moe

    def recording(x, *arguments):
        *_, plan, _ = arguments
        used.append(plan.step_for(len(x)).kernel)
        real(x, *arguments)

    monkeypatch.setattr(moe_pipeline, "moe", recording)
    return used


def assert_both_kernels_serve(kernels, experts, config=None, size=1, **layer):
    for tokens, kernel in ((1, "decode"), (24, "grouped")):
        assert_serves(experts, config, size, tokens=tokens, **FP16, **layer)
        assert kernels[-size:] == [kernel] * size


def test_a_shard_that_ends_inside_a_group_with_bias_and_a_clamp(kernels):
    experts, config = Experts(2, 64, 96, bias=True, size=64), section(group(size=64))
    layer = dict(activation="swigluoai", formula=clamped_swiglu)
    assert_both_kernels_serve(kernels, experts, config, size=2, **layer)


def test_uneven_expert_parallel_with_widened_channel_wise_weights(kernels):
    experts, config = Experts(3, 64, 32, bits=6, size=None), section(group(6, None))
    options = {"parallel_config__enable_expert_parallel": True}
    assert_both_kernels_serve(kernels, experts, config, size=2, options=options)


def test_a_dense_layer():
    assert_serves_dense(section(group(8)), dtype=torch.float16, bits=8)
    assert len(selfcheck._checked) == 1


@pytest.mark.parametrize(
    ("shape", "form"), [((72, 128), {}), ((8, 40), {"size": None, "symmetric": True})], ids=str
)
def test_a_dense_layer_that_vllms_generic_kernel_would_take(shape, form):
    weight = Weight(*shape, **form)
    layer = dense_layer(section(group(**form)), weight.tensors(), shape, dtype=torch.float16)
    assert len(selfcheck._checked) == 1
    for tokens in (1, 70):
        x = torch.randn(tokens, shape[1]).half()
        assert_close(layer(x), x.double() @ weight.values().T)


@pytest.fixture
def faulty(monkeypatch):
    """On a pretended gfx1201, the variants in the returned set give wrong answers."""
    variants = set()

    def launch_or_fail(*arguments):
        *inputs, out, plan, adapter = arguments
        out.copy_(reference.moe(*inputs, adapter) * (1.1 if plan.variant in variants else 1))

    monkeypatch.setattr(moe_pipeline, "moe", launch_or_fail)
    for module in (selfcheck, summary):
        monkeypatch.setattr(module, "current_gpu", lambda: Gpu("gfx1201", 32))
    return variants


def test_a_faulty_amd_variant_gives_way_and_the_log_says_so(faulty, log):
    faulty.add("amd")
    assert_serves(Experts(2, 64, 32), tokens=1, **FP16)
    warning, line = log()
    assert "the amd variant of the decode kernel disagrees" in warning
    assert line.endswith("architecture gfx1201; kernels: portable Triton variant")


def test_two_faulty_variants_stop_the_start(faulty):
    faulty.update(("amd", "portable"))
    experts = Experts(2, 64, 32)
    with pytest.raises(AsymMoEError, match="No kernel works on gfx1201"):
        Rank(experts, **FP16).load(experts.tensors())


def test_a_faulty_dense_kernel_is_not_used(monkeypatch, log):
    monkeypatch.setattr(linear_pipeline, "linear", lambda x, matrix, out, plan: out.fill_(1))
    assert_serves_dense(section(group(8)), dtype=torch.float16, bits=8)
    assert any("unpacks dense layers" in line and "No kernel works" in line for line in log())


def with_kernels(name):
    return {"additional_config": {"asym_moe": {"kernels": name}}}


def test_the_portable_variant_on_request_never_runs_another(faulty, log):
    faulty.add("amd")
    assert_serves(Experts(2, 64, 32), tokens=1, options=with_kernels("portable"), **FP16)
    assert not any("disagrees" in line for line in log())
    assert log()[-1].endswith("architecture gfx1201; kernels: portable Triton variant")


def test_a_dense_layer_keeps_to_the_portable_variant_on_request(monkeypatch):
    variants = set()

    def linear(x, matrix, out, plan):
        variants.add(plan.variant)
        out.copy_(reference.linear(x, matrix))

    monkeypatch.setattr(linear_pipeline, "linear", linear)
    monkeypatch.setattr(selfcheck, "current_gpu", lambda: Gpu("gfx1201", 32))
    weight, x = Weight(64, 128), torch.randn(3, 128).half()
    layer = dense_layer(section(), weight.tensors(), dtype=x.dtype, **with_kernels("portable"))
    assert_close(layer(x), x.double() @ weight.values().T)
    assert variants == {"portable"}


def test_torch_on_request_launches_nothing(monkeypatch, log):
    monkeypatch.delattr(moe_pipeline, "moe")
    monkeypatch.delattr(linear_pipeline, "linear")
    assert_serves(Experts(2, 64, 32), options=with_kernels("torch"), **FP16)
    assert log()[-1].endswith("kernels: torch path")
    weight, x = Weight(64, 128), torch.randn(3, 128).half()
    layer = dense_layer(section(), weight.tensors(), dtype=x.dtype, **with_kernels("torch"))
    assert_close(layer(x), x.double() @ weight.values().T)
    assert not layer.quant_method.is_unpacked


@pytest.mark.parametrize("up_apart", [False, True])
def test_reordered_experts_on_two_ranks(kernels, up_apart):
    def form_of(expert, name):
        return {"order": expert + 5 * (name == "down_proj") + 9 * (up_apart and name == "up_proj")}

    experts = Experts(2, 64, 96, form_of=form_of)
    assert_both_kernels_serve(kernels, experts, section(group(actorder="group")), size=2)
