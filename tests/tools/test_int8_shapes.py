"""The int8 layers that the commands infer from headers, against those that vLLM's models get."""

import re
from functools import partial
from itertools import product
from unittest import mock

import pytest

pytest.importorskip("vllm")

from tests.checkpoint.builder import check
from tests.plugin.int8 import int8, rounded
from tests.plugin.ranks import job
from tests.registry import loading
from tests.registry.architectures import BUILT
from tests.registry.checkpoints import checkpoints_of
from tests.registry.recipes import RECIPES, save
from tests.registry.test_architectures import IS_NEWEST, built
from tests.registry.tiny import Draft
from vllm_asym_moe.checkpoint.locations import Folder
from vllm_asym_moe.tools.bench.dense_cases import rounded_shards
from vllm_asym_moe.tools.bench.models import read_model

SAMPLE = {"GraniteMoeHybridForCausalLM", "Qwen3_5MoeForConditionalGeneration"}
# vLLM fuses or shares some of their layers in a way of its own, or builds them on one rank only.
OWN_WAYS = re.compile(
    r"Bailing|Beam|Ernie4_5_VL|Laguna|MistralLarge3|MuseSpark|SarvamMLA|Step3(Text|VL)"
    r"|Qwen4ExpForConditionalGeneration"
)
# vLLM 0.27 quantizes neither FlexOlmo's experts nor Jamba's mixer, and cannot pad Kimi's experts.
NOT_ON_THE_OLDEST = re.compile(r"(FlexOlmo|Jamba)\w+ |Kimi(K3|Linear)For\w+ 2")


def cases():
    for architecture, tp in product(built(), (1, 2)):
        if not IS_NEWEST and NOT_ON_THE_OLDEST.match(f"{architecture} {tp}"):
            continue
        if not isinstance(BUILT[architecture], Draft) and not OWN_WAYS.match(architecture):
            is_sampled = architecture in SAMPLE and tp == 2
            yield pytest.param(architecture, tp, marks=[] if is_sampled else pytest.mark.release)


def build(folder, architecture, tp, **options):
    """The last rank's layers that are rounded. `folder` gets the checkpoint."""
    last = partial(job, rank=tp - 1, size=tp, parallel_config__tensor_parallel_size=tp)
    with loading.card():
        checkpoints = checkpoints_of(architecture)
        save(folder, *checkpoints.weights.quantized(RECIPES["experts"], "asymmetric"))
        with mock.patch.object(loading, "job", last):
            return rounded(checkpoints.load(folder, "asym_moe", **int8(), **options)).values()


@pytest.mark.parametrize(("architecture", "tp"), list(cases()))
def test_the_shapes_and_the_saving(tmp_path, architecture, tp):
    layers = build(tmp_path, architecture, tp, weights=False)
    layouts = [each.asym_moe_claim.method.layout for each in layers]
    shapes = [each.shape for each in rounded_shards(read_model(Folder(tmp_path))[0], tp)[0]]
    inferred = {(each.intermediate, each.hidden) for each in shapes}
    assert inferred == {(each.rows, each.columns) for each in layouts}
    step = check(tmp_path, "--tp", tp)[1]["step_bytes"]
    saved = sum(2 * each.rows * each.columns - each.nbytes() for each in layouts)
    assert step["total"] - step["total_with_int8_dense"] == saved
