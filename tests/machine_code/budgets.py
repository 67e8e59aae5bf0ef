"""Instructions for each weight and lane, as last recorded for each release of Triton.

    python -m tests.machine_code.budgets    # record them anew for the installed one

A row of budgets.json has gate and up's figure, then down's, for each of `figures.TOKENS`.
"""

import json
import re
from dataclasses import replace
from pathlib import Path

import triton

from testing.machine_code.figures import TOKENS, compile_layer, gemms, measure
from tests.kernels.layer import FORMS
from vllm_asym_moe.tools.bench.cases import PRESETS

PATH = Path(__file__).with_suffix(".json")
RELEASE = triton.__version__.rpartition(".")[0]
ARCHS = ["gfx1201", "gfx1100", "gfx1151", "gfx90a", "gfx942", "gfx950", "sm_90"]
SHAPES = {
    form: replace(PRESETS["qwen3-30b-a3b"], **FORMS[form])
    for form in ("int4-bf16", "int4-fp16", "int8-bf16")
}


def recorded(arch, form, kind):
    first = 2 * list(TOKENS).index(kind)
    return json.loads(PATH.read_text())[RELEASE][f"{arch} {form}"][first : first + 2]


def record():
    rows = {
        f"{arch} {form}": [
            round(measure(launch).per_weight, 2)
            for tokens in TOKENS.values()
            for launch in gemms(compile_layer(arch, shape, tokens))
        ]
        for arch in ARCHS
        for form, shape in SHAPES.items()
    }
    text = json.dumps(json.loads(PATH.read_text()) | {RELEASE: rows}, indent=2)
    PATH.write_text(
        re.sub(r"\s+(?=[\d\]])", " ", text).replace("[ ", "[").replace(" ]", "]") + "\n"
    )


if __name__ == "__main__":
    record()
