"""`check` says of a layer's experts what the plugin then does with them in vLLM."""

import pytest

from tests.checkpoint.builder import (
    EXPERT,
    EXPERTS,
    HIDDEN,
    INTERMEDIATE,
    check,
    moe_checkpoint,
)
from vllm_asym_moe.tools.check import run as checking
from vllm_asym_moe.tools.check.machine import Machine

vllm = pytest.importorskip("vllm")
PREFIX = "model.layers.1.mlp.experts"


def plugins_verdict(checkpoint):
    from tests.plugin.checkpoints import Experts
    from tests.plugin.platforms import pretend
    from tests.plugin.ranks import Rank
    from vllm_asym_moe.plugin.errors import AsymMoEError
    from vllm_asym_moe.plugin.moe.method import AsymMoEMethod

    tensors = {
        name.removeprefix(f"{PREFIX}."): tensor
        for name, tensor in checkpoint.tensors.items()
        if name.startswith(PREFIX)
    }
    try:
        with pretend("rocm"):
            sizes = Experts(EXPERTS, HIDDEN, INTERMEDIATE)
            rank = Rank(sizes, checkpoint.quantization, prefix=PREFIX)
            if not isinstance(rank.method, AsymMoEMethod):
                return "vllm"
            rank.load(tensors)
    except AsymMoEError:
        return "refused"
    return "asym_moe"


def checks_verdict(checkpoint, tmp_path, monkeypatch):
    machine = Machine(vllm.__version__, None, rocm=True, gpus=[])
    monkeypatch.setattr(checking, "this_machine", lambda: machine)
    status, report = check(checkpoint.save(tmp_path / "model"))
    if status:
        return "refused"
    return next(g["served_by"] for g in report["expert_groups"] if PREFIX in g["layers"])


def edited(weights=(), section=(), without="nothing", **form):
    checkpoint = moe_checkpoint(**form)
    checkpoint.quantization["config_groups"]["group_0"]["weights"].update(weights)
    checkpoint.quantization.update(section)
    checkpoint.remove(without)
    return checkpoint


def float8():
    weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
    activations = weights | {"strategy": "token", "dynamic": True}
    groups = {"g": {"targets": ["Linear"], "weights": weights, "input_activations": activations}}
    return edited(section={"config_groups": groups, "format": "float-quantized"})


def ignored():
    checkpoint = edited(section={"ignore": ["lm_head", r"re:.*\.gate$", f"re:{PREFIX}"]})
    checkpoint.experts(PREFIX, checkpoint.plain)
    return checkpoint


def packed_zeros_called_symmetric():
    checkpoint = edited({"symmetric": True})
    for name, tensor in checkpoint.tensors.items():
        if name.endswith("weight_zero_point"):
            tensor.fill_(0x88888888 - 2**32)
    return checkpoint


CASES = {
    "int4": (edited, "asym_moe"),
    "int8 channel-wise": (lambda: edited(bits=8, group_size=None), "asym_moe"),
    "a ragged group": (lambda: edited(group_size=128), "asym_moe"),
    "unpacked zero points": (lambda: edited(int8=True), "asym_moe"),
    "actorder: static": (lambda: edited({"actorder": "static"}), "asym_moe"),
    "ignored": (ignored, "vllm"),
    "float8": (float8, "vllm"),
    "actorder: dynamic": (lambda: edited({"actorder": "dynamic"}), "refused"),
    "a wrong group size": (lambda: edited({"group_size": 64}), "refused"),
    "a group size of 7": (lambda: edited({"group_size": 7}), "refused"),
    "zero points called symmetric": (lambda: edited({"symmetric": True}), "refused"),
    "packed zeros called symmetric": (packed_zeros_called_symmetric, "refused"),
    "no zero point": (lambda: edited(without=f"{EXPERT}.weight_zero_point"), "refused"),
    "no last expert": (lambda: edited(without=f"{PREFIX}.2."), "refused"),
    "sparse": (lambda: edited(section={"sparsity_config": {"format": "bitmask"}}), "refused"),
}


@pytest.mark.parametrize("case", CASES)
def test_both_reach_one_verdict(tmp_path, monkeypatch, case):
    make, expected = CASES[case]
    assert checks_verdict(make(), tmp_path, monkeypatch) == expected
    assert plugins_verdict(make()) == expected
