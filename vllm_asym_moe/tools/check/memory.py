"""Plans memory for this machine's cards, or for the user's, and says why where nothing fits."""

import json
import math
import os
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from vllm_asym_moe.core.text import shell_line
from vllm_asym_moe.plugin import NAME
from vllm_asym_moe.plugin.host_memory import available_bytes
from vllm_asym_moe.tools.check.placement import Model
from vllm_asym_moe.tools.check.planner import Planner
from vllm_asym_moe.tools.check.report import Plan
from vllm_asym_moe.tools.machine import GIB, Card, Machine

_INT8_OPTION = ("--additional-config", json.dumps({NAME: {"dense": "int8"}}))
_VISIBLE = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_NEVER_FREE = GIB // 2  # of a card's nominal size: the driver's part, and a process's context


@dataclass(frozen=True)
class Wishes:
    """The user's options. Sizes are in GiB."""

    tp: int | None = None
    context: int | None = None
    vram: Sequence[float] = ()
    ram: float | None = None


def planner_for(model: Model, machine: Machine, wishes: Wishes) -> Planner | None:
    """None where there is no card to plan for."""
    cards = [_nominal(gib, index) for index, gib in enumerate(wishes.vram)]
    cards = cards or serving_cards(machine)
    if not cards:
        return None
    if wishes.tp and not any(_count_alike(card, cards) >= wishes.tp for card in cards):
        # As if there were enough like the smallest: they may be on other nodes.
        smallest = min(cards, key=lambda card: card.memory_bytes)
        cards = [replace(smallest, index=index) for index in range(wishes.tp)]
    host = int(wishes.ram * GIB) if wishes.ram else None if wishes.vram else available_bytes()
    return Planner(model, cards, host, machine.rocm or bool(wishes.vram), wishes.tp, wishes.context)


def serving_cards(machine: Machine) -> list[Card]:
    """A processor's own GPU counts only where there is no other."""
    cards = [replace(card, index=index) for index, card in enumerate(machine.gpus)]
    return [card for card in cards if not card.is_integrated] or cards


def serve_command(
    words: list[str], wishes: Wishes, plan: Plan | None, on_rocm: bool, int8: bool = False
) -> str:
    """`words` with the options that the plan needs, and no others."""
    tp, context, variables = wishes.tp or 1, wishes.context, {}
    options: dict[str, object] = {}
    if plan:
        tp, variables = plan.tensor_parallel_size, _variables(plan, on_rocm, bool(wishes.vram))
        is_default = plan.max_model_len == plan.default_max_model_len
        options = {
            "--pipeline-parallel-size": plan.pipeline_parallel_size > 1
            and plan.pipeline_parallel_size,
            # Where its limit is unknown, a number might exceed it.
            "--max-model-len": not is_default
            and (plan.max_model_len if context or plan.default_max_model_len else "auto"),
            "--max-num-seqs": plan.max_num_seqs,
            "--gpu-memory-utilization": plan.gpu_memory_utilization,
            "--cpu-offload-gb": plan.cpu_offload_gb and f"{plan.cpu_offload_gb:.10g}",
        }
    options = {"--tensor-parallel-size": tp > 1 and tp, "--max-model-len": context} | options
    words = words + [str(word) for pair in options.items() if pair[1] for word in pair]
    settings = [f"{name}={shell_line([value])}" for name, value in variables.items()]
    return " ".join([*settings, shell_line([*words, *_INT8_OPTION * int8])])


def plan_warnings(planner: Planner, plan: Plan) -> Iterator[str]:
    if planner.model.kv_layers.is_rough:
        yield "This model's attention is not fully understood here, so its KV cache is a guess."
    if plan.max_model_len < planner.useful_context:
        yield f"No plan has room for a context of {planner.useful_context:,} tokens."
    if plan.cpu_offload_gb and not plan.expert_cache_bytes:
        where = "in host memory" if plan.host.full_cache_bytes else "on the GPU"
        yield (
            f"There is no room {where} for a cache of experts, "
            "so each token reads the offloaded weights over PCIe."
        )
    if plan.cpu_offload_gb and planner.model.overhead.has_encoder:
        yield "If you send only text, --language-model-only frees the encoder's memory."


def why_nothing_fits(planner: Planner) -> Iterator[str]:
    """The cause, and then what would fit."""
    context = planner.least_context
    placement = min(planner.placements(), key=lambda each: each.worst_excess(context))
    stage = max(placement.stages, key=lambda each: placement.excess(each, context))
    others = placement.overhead_bytes(context) + placement.kv_bytes(stage, context)
    yield (
        f"No plan fits {_gpus(len(placement.cards))}. vLLM can use {_gib(stage.usable_bytes)} of a "
        f"card, and needs {_gib(stage.weight_bytes)} there for weights, and {_gib(others)} for "
        f"activations, graphs and a context of {context:,} tokens."
    )
    if (used := max(card.used_bytes for card in planner.cards)) > GIB:
        yield f"{_gib(used)} of a GPU is in use. Stop what uses it, or plan with --vram."
    if planner.is_unified:
        yield "One memory serves both the GPU and the host, so offloading gains nothing."
        if planner.model.table_bytes:
            yield f"The n-gram table takes {_gib(planner.model.table_bytes)} of it."
    elif plan := replace(planner, host_bytes=None, context=context).plan():
        yield (
            f"It would fit with {math.ceil(plan.host.least_bytes / GIB)} GiB of host memory, "
            f"and {_gib(planner.host_bytes or 0)} is available."
        )
    else:
        yield "Even with all its layers offloaded, too much stays on the GPU."
    if planner.context and (plan := replace(planner, context=None).plan()):
        yield f"It would fit with --max-model-len {plan.max_model_len}."
    if options := " or on ".join(_larger_machines(planner)):
        yield f"It would fit without offloading on {options}."


def _larger_machines(planner: Planner) -> Iterator[str]:
    def fits(gib: float, count: int) -> bool:
        cards = [_nominal(gib, index) for index in range(count)]
        return bool(Planner(planner.model, cards, None, context=planner.context).resident_plan())

    size = round(max(card.memory_bytes for card in planner.cards) / GIB)
    if count := next((n for n in (2, 4, 8, 16) if size and fits(size, n)), None):
        yield f"{_gpus(count)} of {size} GiB"
    sizes = range(8, 296, 8)  # as cards are sold
    if (found := bisect_left(sizes, True, key=lambda gib: fits(gib, 1))) < len(sizes):
        yield f"one GPU of {sizes[found]} GiB"


def _variables(plan: Plan, on_rocm: bool, is_away: bool) -> dict[str, str]:
    variables = {}
    if plan.gpus != list(range(len(plan.gpus))):
        # torch numbers the cards that these leave visible, and vLLM wants the two to agree.
        names = [] if is_away else [name for name in _VISIBLE if os.environ.get(name)]
        visible = os.environ[names[0]].split(",") if names else []
        chosen = ",".join(visible[n].strip() if n < len(visible) else str(n) for n in plan.gpus)
        variables = dict.fromkeys(names or [_VISIBLE[not (on_rocm or is_away)]], chosen)
    if plan.layer_partition:
        variables["VLLM_PP_LAYER_PARTITION"] = ",".join(map(str, plan.layer_partition))
    return variables


def _nominal(gib: float, index: int) -> Card:
    nbytes = math.ceil(gib * GIB)
    return Card("", "", nbytes, min(nbytes, _NEVER_FREE), index=index)


def _count_alike(card: Card, cards: Sequence[Card]) -> int:
    return sum(other.architecture == card.architecture for other in cards)


def _gpus(count: int) -> str:
    return "one GPU" if count == 1 else f"{count} GPUs"


def _gib(nbytes: int) -> str:
    return f"{nbytes / GIB:.1f} GiB"
