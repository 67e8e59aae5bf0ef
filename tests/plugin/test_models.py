"""Files through vLLM's own models and loader: the names that each release and family wants."""

import pytest
import torch

from testing.oracle import clamped_swiglu
from tests.plugin.checkpoints import GATED, PREFIX, Experts, group, section
from tests.plugin.models import Model, save, under
from tests.plugin.ranks import run_layer
from vllm_asym_moe.plugin.errors import AsymMoEError

SECOND = "model.layers.1.mlp.experts"
BLOCK = "model.layers.0.block_sparse_moe"
MIXTRAL_NAMES = ("w1", "w3", "w2")


def test_per_expert_tensors(tmp_path):
    experts = Experts()
    Model(save(tmp_path, under(PREFIX, experts.tensors()))).assert_serves(experts)


# With 64 channels, gate and up together are as tall as the hidden size, like granite's.
@pytest.mark.parametrize("intermediate", [64, 96])
@pytest.mark.parametrize("separator", [".weight_", "_"])
def test_stacked_tensors(tmp_path, separator, intermediate):
    experts = Experts(intermediate=intermediate)
    tensors = under(PREFIX, experts.stacked(separator))
    Model(save(tmp_path, tensors, moe_intermediate_size=intermediate)).assert_serves(experts)


@pytest.mark.parametrize("router", ["router.weight", "router.layer.weight"])
@pytest.mark.parametrize("names", [GATED, MIXTRAL_NAMES])
def test_granite_under_either_spelling(tmp_path, names, router):
    experts, routing = Experts(names=names), torch.randn(3, 128)
    tensors = under(f"{BLOCK}.experts", experts.tensors()) | {f"{BLOCK}.{router}": routing}
    config = section(group(targets=[rf"re:.*\.experts\.\d+\.({'|'.join(names)})$"]))
    model = Model(save(tmp_path, tensors, "granitemoe", quantization_config=config))
    model.assert_serves(experts)
    assert torch.equal(model.module.get_submodule(BLOCK).gate.weight, routing)


@pytest.mark.parametrize("names", [GATED, MIXTRAL_NAMES])
def test_mixtral_under_either_spelling(tmp_path, names):
    experts = Experts(names=names)
    tensors = under(f"{BLOCK}.experts", experts.tensors())
    Model(save(tmp_path, tensors, "mixtral")).assert_serves(experts)


def test_names_that_the_models_loader_skips_stop_the_load(tmp_path):
    tensors = under(PREFIX, Experts(names=("fc1", "fc3", "fc2")).tensors())
    with pytest.raises(AsymMoEError, match=r"\.0\.fc\d is not a projection that we know"):
        Model(save(tmp_path, tensors))


def test_dummy_weights_need_no_checkpoint(tmp_path):
    config = section(group(8), ignore=["lm_head", "re:.*gate$"])
    model = Model(save(tmp_path, quantization_config=config), load_format="dummy")
    assert run_layer(model.layers[0], model.vllm_config, *Experts().inputs()).isfinite().all()


def plain(experts):
    return {f"{e}.{name}.weight": w.values().bfloat16() for (e, name), w in experts.weights.items()}


@pytest.mark.parametrize(
    "ignore",
    [
        [r"re:model\.layers\.0\..*"],
        [f"{PREFIX}.{expert}.{name}" for expert in range(3) for name in GATED],
        [f"{PREFIX}.gate_up_proj", f"{PREFIX}.down_proj"],
    ],
    ids=["pattern", "literal names", "stacked names"],
)
def test_an_ignored_layer_stays_unquantized(tmp_path, ignore):
    first, second = Experts(), Experts(seed=1)
    tensors = under(PREFIX, plain(first)) | under(SECOND, second.tensors())
    config = section(ignore=["lm_head", "re:.*(attn|gate$)", *ignore])
    folder = save(tmp_path, tensors, num_hidden_layers=2, quantization_config=config)
    model = Model(folder, dtype="bfloat16")
    stored = torch.stack([tensors[f"{PREFIX}.{e}.down_proj.weight"] for e in range(3)])
    assert torch.equal(model.layers[0].w2_weight, stored)
    model.assert_serves(None, second)


def test_an_ignored_shared_expert_stays_unquantized(tmp_path):
    experts, shared = Experts(), "model.layers.0.mlp.shared_expert"
    dense = {f"{shared}.{name}.weight": torch.randn(128, 128).bfloat16() for name in GATED}
    dense[f"{shared}_gate.weight"] = torch.randn(1, 128).bfloat16()
    config = section(ignore=["lm_head", "re:.*(attn|gate$)", "re:.*shared_expert.*"])
    sizes = dict(shared_expert_intermediate_size=128, quantization_config=config)
    model = Model(save(tmp_path, under(PREFIX, experts.tensors()) | dense, **sizes))
    model.assert_serves(experts)
    loaded = model.module.get_submodule(shared).down_proj.weight
    assert torch.equal(loaded, dense[f"{shared}.down_proj.weight"].float())


@pytest.mark.parametrize("stage", [0, 1])
def test_a_pipeline_stage_holds_and_asks_for_its_own_layers_only(tmp_path, stage):
    layers = [Experts(), Experts(seed=1)]
    tensors = under(PREFIX, layers[0].tensors()) | under(SECOND, layers[1].tensors())
    model = Model(save(tmp_path, tensors, num_hidden_layers=2), rank=stage, size=2, across=["_PP"])
    model.assert_serves(layers[stage])


def test_gpt_oss_with_zero_points_is_not_left_to_vllm_whose_loader_skips_them(tmp_path):
    with pytest.raises(AsymMoEError, match="gpt-oss skips zero points"):
        Model(save(tmp_path, family="gpt_oss"), kernel_config__moe_backend="triton")


def test_symmetric_gpt_oss_with_interleaved_rows(tmp_path):
    experts = Experts(bias=True, symmetric=True)
    tensors = {
        n.replace("down_proj.", "w2_"): t for n, t in experts.tensors().items() if "down" in n
    }
    for e in range(3):
        tensors |= {f"{e}.w13_{name}": t for name, t in experts.gate_up(e, True).items()}
    tensors = {name: tensor for name, tensor in tensors.items() if "shape" not in name}
    config = section(group(symmetric=True, targets=[r"re:.*\.experts\."]))
    folder = save(tmp_path, under(PREFIX, tensors), "gpt_oss", quantization_config=config)
    Model(folder, "asym_moe").assert_serves(experts, formula=clamped_swiglu)
