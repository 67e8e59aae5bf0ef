"""What --additional-config gives under `asym_moe`. test_kernels.py runs each choice of kernels."""

import pytest
import torch
from safetensors.torch import save_file
from vllm.config import CUDAGraphMode

from tests.plugin.checkpoints import PREFIX, Experts
from tests.plugin.models import Model, completed, config_of, save, under
from tests.plugin.ranks import Rank
from vllm_asym_moe.plugin.errors import AsymMoEError

NORM, OUTPUT = (f"model.layers.0.self_attn.{name}.weight" for name in ("q_norm", "o_proj"))


def settings(given):
    return {"additional_config": {"asym_moe": given, "another_plugin": {"kernels": 1}}}


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"kernel": "torch"}, "takes the keys kernels, optional_weights, dense"),
        ("torch", "takes the keys"),
        ({"kernels": "amd"}, "must be one of auto, portable, torch, not 'amd'"),
        ({"kernels": ["torch"]}, "must be one of"),
        ({"dense": "int4"}, "dense must be one of auto, int8, not 'int4'"),
        ({"offload": "cache"}, "offload must be one of auto, vllm, not 'cache'"),
        ({"optional_weights": NORM}, "must be a list of names"),
    ],
)
def test_an_unknown_key_or_value_stops_the_load(given, said):
    with pytest.raises(AsymMoEError, match=said):
        Rank(Experts(), options=settings(given))


def test_torch_is_refused_where_graphs_would_capture_it():
    graphs = {
        "device_config__device_type": "cuda",
        "compilation_config__cudagraph_mode": CUDAGraphMode.FULL_AND_PIECEWISE,
    }
    with pytest.raises(AsymMoEError, match="--enforce-eager"):
        Rank(Experts(), options=graphs | settings({"kernels": "torch"}), params_dtype=torch.float16)


def without(folder, *names):
    tensors = completed(config_of(), under(PREFIX, Experts().tensors()))
    kept = {name: tensor for name, tensor in tensors.items() if name not in names}
    save_file(kept, save(folder) / "model.safetensors")
    return folder


def test_an_optional_weight_excuses_only_itself(tmp_path):
    optional = settings({"optional_weights": ["*.q_norm.weight"]})
    with pytest.raises(AsymMoEError, match=f"lacks {NORM}"):
        Model(without(tmp_path, NORM))
    Model(without(tmp_path, NORM), **optional).assert_serves(Experts())
    with pytest.raises(AsymMoEError, match=rf"lacks {OUTPUT}\. "):
        Model(without(tmp_path, NORM, OUTPUT), **optional)


def test_vllms_own_switch_does_not_turn_the_count_off(tmp_path):
    untracked = {"load_config__model_loader_extra_config": {"enable_weights_track": False}}
    with pytest.raises(AsymMoEError, match=f"lacks {OUTPUT}"):
        Model(without(tmp_path, OUTPUT), **untracked)
