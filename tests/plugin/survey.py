"""Stock vLLM beside the plugin, form by form: python -m tests.plugin.survey [WORD ...]

Each case is one real MoE layer on a pretended gfx942, in fp16, with both sides' Triton kernels in
the interpreter, against float64. The few C++ operators around stock's kernel are written in torch.
Prints a JSON object a line. The README's table of what vLLM does alone rests on it.
"""

import os

# vLLM turns Triton off without a GPU, unless it is told that they are all hidden.
os.environ.update(TRITON_INTERPRET="1", HIP_VISIBLE_DEVICES="", CUDA_VISIBLE_DEVICES="")
os.environ.update(VLLM_PLUGINS="", VLLM_LOGGING_LEVEL="ERROR")

import json
import sys
from dataclasses import dataclass, field
from functools import partial

import torch

from testing.oracle import clamped_swiglu
from tests.plugin.checkpoints import GATED, Experts, group, pack_by_hand, section
from tests.plugin.operators import install_operators
from tests.plugin.platforms import pretend
from vllm_asym_moe.core.accuracy import TOLERANCE, relative_error


@dataclass
class Case:
    form: dict = field(default_factory=dict)  # of the weights, for Experts and for the config
    experts: dict = field(default_factory=dict)  # Experts' other keywords
    config: dict | None = None
    tensors: object = Experts.tensors
    ranks: int = 1
    layer: dict = field(default_factory=dict)  # Rank's keywords
    formula: object = None
    lora: bool = False


def without_a_zero_point(experts):
    return {n: t for n, t in experts.tensors().items() if n != "0.down_proj.weight_zero_point"}


def stacked(experts):
    return {n: t for n, t in experts.stacked(".weight_").items() if "shape" not in n}


def packed(padded_words):
    return partial(Experts.tensors, pack=partial(pack_by_hand, padded_words=padded_words))


CLAMP, CLAMPED = {"swiglu_limit": 0.5}, partial(clamped_swiglu, limit=0.5, alpha=1, beta=0)

CASES = {
    "int4 g32": Case(),
    "int4 g128": Case({"size": 128}),
    "int4 g16": Case({"size": 16}),
    "int4 g48": Case({"size": 48}, {"hidden": 192, "intermediate": 192}),
    "int4 channel-wise": Case({"size": None}),
    "int4 symmetric": Case({"symmetric": True}),
    "int8 g32": Case({"bits": 8}),
    "int2": Case({"bits": 2}),
    "int3": Case({"bits": 3}, tensors=packed(padded_words=False)),
    "int6, padded words": Case({"bits": 6}, tensors=packed(padded_words=True)),
    "unpacked zero points": Case(tensors=partial(Experts.tensors, packed_zeros=False)),
    "ragged last group": Case({"size": 128}, {"intermediate": 192}),
    "stacked tensors": Case(experts={"intermediate": 96}, tensors=stacked),
    "two ranks": Case(ranks=2),
    "expert parallel": Case(
        ranks=2, layer={"options": {"parallel_config__enable_expert_parallel": True}}
    ),
    "actorder: group": Case(config=section(group(actorder="group"))),
    "a shard ends inside a group": Case({"size": 128}, ranks=2),
    "schemes by projection": Case(
        experts={"form_of": lambda _, name: {"size": 64} if name == "down_proj" else {}},
        config=section(
            group(targets=["re:.*(gate|up)_proj"]), group(size=64, targets=["re:.*down_proj"])
        ),
    ),
    "schemes by expert": Case(
        experts={"form_of": lambda expert, _: {"symmetric": expert == 1}},
        config=section(
            group(targets=[r"re:.*experts\.0\."]),
            group(symmetric=True, targets=[r"re:.*experts\.1\."]),
        ),
    ),
    "actorder: static": Case(config=section(group(actorder="static")), ranks=2),
    "ungated relu2": Case(
        experts={"names": GATED[1:]},
        layer={"activation": "relu2_no_mul"},
        formula=lambda up: up.relu() ** 2,
    ),
    "clamp": Case(layer=CLAMP, formula=CLAMPED),
    "bias": Case(experts={"bias": True}),
    "a missing zero point": Case(tensors=without_a_zero_point),
    "an adapter": Case({"symmetric": True}, lora=True),
}


def outcome(case, quantization):
    """Whether the answer is "right" or "wrong", or else the error that stopped it."""
    from tests.plugin.adapters import Adapter, LoraRank, stand_in_for_a_gpu
    from tests.plugin.ranks import Rank, quant_config

    experts = Experts(2, **case.form, **case.experts)
    inputs = experts.inputs(2, dtype=torch.float16)
    try:
        config = quant_config(case.config or section(group(**case.form)), quantization)
        layer = {"params_dtype": torch.float16} | case.layer
        kind = LoraRank if case.lora else Rank
        ranks = [kind(experts, config, rank, case.ranks, **layer) for rank in range(case.ranks)]
        tensors = case.tensors(experts)
        ranks = [rank.load(tensors) for rank in ranks]
        if case.lora:
            stand_in_for_a_gpu()
            ranks[0].set_adapter(0, adapter := Adapter(experts, 8))
            ranks[0].choose([adapter] * 2)
            experts = adapter.merged()
        total = sum(rank(*inputs).double() for rank in ranks)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    expected = experts.answer(*inputs, *filter(None, [case.formula]))
    return "right" if relative_error(total, expected) < TOLERANCE[torch.float16] else "wrong"


def main(words):
    with pretend("rocm"):
        install_operators()
        for name, case in CASES.items():
            if not words or any(word in name for word in words):
                sides = {side: outcome(case, side) for side in ("compressed-tensors", "asym_moe")}
                print(json.dumps({"case": name} | sides), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
