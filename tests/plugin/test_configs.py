"""Every spelling of a config serves the same weights, and a wrong one names its cause."""

import json

import pytest
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.models.utils import WeightsMapper

from tests.plugin.checkpoints import GATED, PREFIX, Experts, group, section
from tests.plugin.dense import assert_serves_dense
from tests.plugin.models import Model, model_config, save, under
from tests.plugin.ranks import Rank, assert_serves, job, quant_config
from vllm_asym_moe.plugin.errors import AsymMoEError

LITERALS = [f"{PREFIX}.{expert}.{name}" for expert in range(3) for name in GATED]
PACKED = {"format": "pack-quantized"}
OFFLINE_ROTATION = {
    "type": "hadamard",
    "apply": [{"targets": ["Linear"], "location": "weight_input"}],
}

SPELLINGS = {
    "the commonest": section(group(observer="mse", zp_dtype="torch.int8", dynamic=False)),
    "mixed-precision": section(group() | PACKED, format="mixed-precision"),
    "mixed-precision, a group without a format": section(format="mixed-precision"),
    "a group whose format is null": section(group() | {"format": None}),
    "only patterns": section(group(targets=["re:.*_proj$"])),
    "ignore is null": section(ignore=None),
    "no strategy": section(group(strategy=None)),
    **{f"actorder {a}": section(group(actorder=a)) for a in (None, False, "weight", "static")},
    "empty extras": section(transform_config={}, sparsity_config={}, kv_cache_scheme=None),
    "zeros in dense storage": section(
        sparsity_config={"format": "dense", "sparsity_structure": "2:4", "targets": ["Linear"]}
    ),
    "a rotation folded into the weights": section(
        transform_config={"config_groups": {"u": OFFLINE_ROTATION}}
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    assert_serves(Experts(), SPELLINGS[name], size=2)


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_in_dense_layers(name):
    assert_serves_dense(SPELLINGS[name], platform="cpu")


@pytest.mark.parametrize("size", [None, -1])
def test_channel_wise_spellings(size):
    assert_serves(Experts(size=None), section(group(size=None, group_size=size)), size=2)


@pytest.mark.parametrize(
    "targets",
    [LITERALS, [r"re:.*experts\.\d+\.w[123]$"], [r"re:.*\.experts$"], ["Qwen3MoeExperts"]],
    ids=["literal names", "Mixtral's names", "the module", "its class"],
)
def test_targets(targets):
    assert_serves(Experts(), section(group(targets=targets)))


def test_a_name_outranks_a_pattern_and_a_pattern_a_class():
    by_class, by_pattern = group(3), group(8, targets=[r"re:.*experts\.[12]\."])
    config = section(by_class, by_pattern, group(size=64, targets=LITERALS[-3:]))
    forms = [{"bits": 3}, {"bits": 8}, {"size": 64}]
    assert_serves(Experts(form_of=lambda expert, _: forms[expert]), config)


def test_targets_follow_a_models_renaming_of_its_modules():
    config = quant_config(section(group(targets=LITERALS)))
    config.apply_vllm_mapper(WeightsMapper(orig_to_new_prefix={"model.": "language_model."}))
    assert_serves(Experts(), config, prefix=PREFIX.replace("model.", "language_model."))


def test_the_old_name_compression_config(tmp_path):
    experts, config = Experts(), section(group(targets=[r"re:.*\.experts\."]))
    tensors = under(PREFIX, experts.tensors())
    save(tmp_path, tensors, quantization_config=None, compression_config=config)
    Model(tmp_path).assert_serves(experts)


def test_a_config_under_text_config(tmp_path):
    experts, config = Experts(), section(group(targets=[r"re:.*\.experts\."]))
    save(tmp_path, under(PREFIX, experts.tensors()), quantization_config=config)
    text = json.loads((tmp_path / "config.json").read_text())
    outer = {"model_type": "llava", "architectures": text["architectures"], "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    with job(parts={"model_config": model_config(tmp_path)}) as vllm_config:
        assert_serves(experts, vllm_config.quant_config)


def test_ignored_draft_layers_stay_unquantized():
    config = quant_config(section(ignore=["re:mtp.*"]))
    assert_serves(Experts(), config)
    draft = Rank(Experts(), config, prefix="mtp.layers.0.mlp.experts")
    assert type(draft.method) is UnquantizedFusedMoEMethod


ONLINE_ROTATION = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (section(ignore=[r"re:.*experts\.1\."]), r"only some experts .*experts\.1\.gate_proj"),
        (section(ignore=["re:.*down_proj"]), r"only some experts .*experts\.0\.down_proj"),
        (section(transform_config={"config_groups": {"u": ONLINE_ROTATION}}), "rotates"),
        (section(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (section(group(size=None, strategy="group")), r"group_0\.weights is not valid"),
        (section(group(size="32")), "group_size must be a whole number"),
        (section(group(symmetric="false")), "symmetric must be true or false"),
        (section(ignore="lm_head"), "ignore must be a list"),
        (section(ignore=["re:*gate"]), "bad pattern"),
    ],
)
def test_configs_that_nobody_serves(config, cause):
    with pytest.raises(AsymMoEError, match=cause):
        Rank(Experts(), config)
