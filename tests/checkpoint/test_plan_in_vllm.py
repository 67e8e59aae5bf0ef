"""What `check` plans is what the server then does."""

import shlex

import pytest
import torch

pytest.importorskip("vllm")

from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from benchmarks.random_checkpoint import write_checkpoint
from tests.checkpoint.builder import check
from tests.checkpoint.published import FIXTURES, save_published
from tests.engine.engine import completion, converse
from tests.engine.options import PROMPTS, assert_right, save_mixed_model
from tests.plugin.cached import Checkpoint, Server, of_groups, quick_collection
from tests.plugin.checkpoints import group
from tests.plugin.int8 import int8
from tests.plugin.models import Model
from tests.plugin.platforms import pretend
from tests.tools.test_engine_benchmark import TINY
from vllm_asym_moe.checkpoint.description import read_checkpoint
from vllm_asym_moe.checkpoint.locations import Folder
from vllm_asym_moe.plugin import compat, register
from vllm_asym_moe.tools.check import placement
from vllm_asym_moe.tools.check import run as checking
from vllm_asym_moe.tools.machine import GIB, Machine


@pytest.fixture(autouse=True)
def newest_vllm(monkeypatch):
    """Its margin is fixed, so a byte less of a small card is a byte less for the model."""
    monkeypatch.setattr(checking, "this_machine", lambda: Machine("0.36.0", "3.8.0", True, []))


def planned_on_a_card_that_lacks(share, folder, *options):
    """The report for a card on which that share of the experts has no room."""
    roomy = check(folder, "--vram", 16, *options)[1]
    plan, experts = roomy["plan"], roomy["memory_per_rank"]["our_experts_bytes"]
    spare = plan["kv_cache_bytes"] * (1 - plan["max_model_len"] / plan["kv_cache_tokens"])
    status, report = check(folder, "--vram", 16 - (spare + share * experts) / GIB, *options)
    assert (status, report["problems"]) == (0, [])
    return report


class Random:
    def __init__(self, format):
        self.format = format

    def save(self, folder):
        write_checkpoint(folder, 4, self.format, **TINY, max_position_embeddings=64)
        return folder


def two_widths():
    groups = group(targets=[r"re:.*layers\.[01]\.mlp\.experts.*"]), group(bits=8)
    return Checkpoint(
        form_of=lambda layer: {"bits": 4 if layer < 2 else 8}, config=of_groups(*groups)
    )


@pytest.mark.parametrize(
    ("checkpoint", "tp", "share"),
    [
        (Checkpoint, 1, 0.5),
        (Checkpoint, 2, 0.3),
        (Checkpoint, 1, 0.9),  # less than a layer stays, so there is no cache
        (two_widths, 1, 0.3),
        (lambda: Checkpoint(dtype=torch.float32), 1, 0.4),  # wide scales
        (lambda: Random("nvfp4"), 1, 0.5),
        pytest.param(lambda: Random("quark-mxfp4"), 2, 0.4, marks=pytest.mark.release),
    ],
)
def test_the_server_holds_the_experts_where_the_plan_does(tmp_path, checkpoint, tp, share):
    folder = checkpoint().save(tmp_path)
    plan = planned_on_a_card_that_lacks(share, folder, "--tp", tp)["plan"]
    with pretend("rocm"), quick_collection():
        options = dict(ranks=(0, tp), dtype="bfloat16")
        server = Server(folder, int(plan["cpu_offload_gb"] * GIB), **options)
    parameters = dict(server.model.module.named_parameters())
    assert sum(parameters[name].nbytes for name in server.on_host) == plan["host_expert_bytes"] > 0
    assert sum(cache.pool.nbytes for cache in server.caches) == plan["expert_cache_bytes"]
    assert bool(server.caches) == (share < 0.9)
    # Besides the weights, the card holds the rotary table and the caches' directories.
    assert 0 <= server.memory.used - plan["weight_bytes"] < 2**14


@pytest.mark.parametrize(
    ("name", "tp", "rounds"),
    [
        ("modelopt-mixed", 2, True),
        ("quark-mxfp4", 4, False),  # which splits the experts' groups
        *(
            pytest.param(name, tp, tp == 2, marks=pytest.mark.release)
            for name in ("nvfp4", "mxfp4", "modelopt-nvfp4", "modelopt-mixed", "modelopt-blocks")
            for tp in (1, 2, 4)
        ),
    ],
)
def test_the_weights_of_each_format_are_those_of_the_loaded_model(name, tp, rounds):
    checkpoint = read_checkpoint(Folder(folder := FIXTURES / f"tiny-{name}"))
    sizes = placement.Model(checkpoint, set(checkpoint.expert_layers), compat.release())
    ranks = {"size": tp, "parallel_config__tensor_parallel_size": tp}
    with pretend("rocm"):
        model = Model(folder, "asym_moe", dtype="bfloat16", **ranks, **int8() if rounds else {})
    held = {name: each.nbytes for name, each in model.module.named_parameters()}
    experts = sum(nbytes for name, nbytes in held.items() if ".experts." in name)
    planned = sizes.weights(tp)
    assert experts == sum(layer.nbytes for layer in planned.experts.values())
    output = sum(n for name, n in held.items() if ".o_proj." in name and "shape" not in name)
    assert output == planned.held["model.layers.0.self_attn.o_proj"]
    if tp < 4:  # where a rank's rows fill their panels. The rest is scalars and gaps
        assert abs(sum(held.values()) - sizes.by_layer(tp, rounds).total()) < 256


def test_vllms_parser_takes_every_option(tmp_path):
    folder = save_published(tmp_path, "Qwen3.5-35B")
    report = check(folder, "--vram", ",".join(["8"] * 6), "--max-model-len", 30000)[1]
    with pretend("rocm"):
        register()
        parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    for command, plan in (("serve_command", "plan"), ("int8_command", "int8_plan")):
        parsed = parser.parse_args(["--model", *shlex.split(report[command])[2:]])
        sizes = ("tensor_parallel_size", "pipeline_parallel_size", "max_model_len", "max_num_seqs")
        for name in (*sizes, "gpu_memory_utilization", "cpu_offload_gb"):
            assert getattr(parsed, name) == report[plan][name] > 0
    assert parsed.additional_config == {"asym_moe": {"dense": "int8"}}


def test_the_printed_command_starts_an_engine_with_the_planned_cache(tmp_path):
    pytest.importorskip("vllm_cpu_host")
    report = planned_on_a_card_that_lacks(0.3, folder := save_mixed_model(tmp_path))
    _, _, model, *flags = shlex.split(report["serve_command"])
    rounds = [[completion(prompt) for prompt in PROMPTS]]
    (answers,), log = converse(model, [*flags, "--enforce-eager", "--dtype", "float32"], rounds)
    assert_right(folder, answers)
    plan = report["plan"]
    held = round(8 * plan["expert_cache_bytes"] / plan["host_expert_bytes"])
    assert f"asym_moe caches {held} of 8 experts" in log
