"""`vllm-asym-moe check`"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from vllm_asym_moe.checkpoint.locations import locate
from vllm_asym_moe.cli.common import FAILED, TP_OPTION, bullets, format_size, plain_errors, say

if TYPE_CHECKING:
    from vllm_asym_moe.tools.check.report import ExpertGroup, HostMemory, Plan, Report, VllmKernel

_LABEL_WIDTH = 14
_MOST_CARDS, _MOST_GIB = 64, 2**16
_KERNELS = {"asym_moe": "asym_moe", "vllm": "vLLM's own", "nobody": "none, see below"}

_OUTCOMES = {
    "kernel": "has kernels for these weights",
    "emulation": "only emulates some or all of these weights",
    "refusal": "cannot load these weights",
}


def check(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hub id.")],
    tp: Annotated[int | None, TP_OPTION] = None,
    max_model_len: Annotated[
        int | None, typer.Option(min=1, max=2**31, help="The context that you need, in tokens.")
    ] = None,
    vram: Annotated[
        str | None,
        typer.Option(metavar="GIB[,GIB...]", help="Plan for these cards, not for this machine."),
    ] = None,
    ram: Annotated[
        str | None, typer.Option(metavar="GIB", help="The host memory that the server may use.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="A Hub branch, tag or commit.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say whether MODEL will serve here and with what command, from its config and headers alone.

    Exit status: 0 if they pass, 1 if they do not or no plan fits, 2 for a wrong call.
    """
    cards = [] if vram is None else [_gib(size, "--vram") for size in vram.split(",")]
    if len(cards) > _MOST_CARDS:
        raise typer.BadParameter(f"at most {_MOST_CARDS} cards.", param_hint="--vram")
    host = None if ram is None else _gib(ram, "--ram")
    with plain_errors():
        locate(model, revision)  # A mistyped folder need not wait for torch's import.
        from vllm_asym_moe.tools.check import run as checking
        from vllm_asym_moe.tools.check.memory import Wishes

        report = checking.check(model, revision, Wishes(tp, max_model_len, cards, host))
    if as_json:
        typer.echo(json.dumps({"ok": report.ok, **asdict(report)}, indent=2))
    else:
        # Lines are never wrapped, so that a tensor's name or the command can be copied whole.
        for label, text in _findings(report):
            say(f"{label:<{_LABEL_WIDTH}}{text}")
        _print_verdict(report)
    raise typer.Exit(0 if report.ok else FAILED)


def _gib(text: str, option: str) -> float:
    with suppress(ValueError):
        if 0.01 <= float(text) <= _MOST_GIB:
            return float(text)
    message = f"{text!r} is not a size in GiB, from 0.01 to {_MOST_GIB:,}."
    raise typer.BadParameter(message, param_hint=option)


def _findings(report: "Report") -> Iterator[tuple[str, str]]:
    from vllm_asym_moe.tools.machine import version_lines

    yield "Model", report.model
    if report.formats:
        yield "Format", f"{report.method}: {', '.join(report.formats)}"
    if report.shards:
        yield "Files", f"{_count(report.tensors, 'tensor')} in {_count(report.shards, 'shard')}"
    for group in report.expert_groups:
        yield "MoE layers", _name_layers(group.layers)
        yield "", _describe(group)
        yield "", f"kernel: {_KERNELS[group.served_by]}"
        is_said_below = report.vllm_alone and not group.without_plugin
        if group.served_by == "asym_moe" and report.ok and not is_said_below:
            yield "", f"without the plugin: {_own_kernel(group.without_plugin)}"
    if kinds := ", ".join(f"{count} {kind}" for kind, count in report.dense_layers.items()):
        yield "Other layers", f"linear layers, routers and embeddings: {kinds}"
    yield from (("", line) for line in _dense_lines(report))
    if report.quantizes_activations:
        yield "Activations", "stay in 16 bits with the plugin, though the checkpoint quantizes them"
    yield from zip(("vLLM alone", "", ""), _alone_lines(report), strict=False)
    is_pipeline = report.plan and report.plan.pipeline_parallel_size > 1
    each = "over the stages" if is_pipeline else "per GPU"
    if memory := report.memory_per_rank:
        total, ours = format_size(memory.total_bytes), format_size(memory.our_experts_bytes)
        yield "Weights", f"about {total} {each} at TP={report.tp}, {ours} of it quantized experts"
    if report.widened_bytes:
        yield (
            "",
            f"widening the codes to 4 or 8 bits adds {format_size(report.widened_bytes)} in all",
        )
    if step := report.step_bytes:
        total, experts = format_size(step.total), format_size(step.experts)
        yield "Decode step", f"reads {total} {each} for one request, {experts} of it experts"
        less = f"{step.saved / step.total:.0%} less" if step.saved else "which round nothing here"
        yield "", f"{format_size(step.total_with_int8_dense)} with int8 dense layers, {less}"
    if report.plan:
        yield from _plan_lines(report.plan)
        yield from zip(("Host memory", "", ""), _host_lines(report.plan.host), strict=False)
    yield from version_lines(report.versions).items()


def _dense_lines(report: "Report") -> Iterator[str]:
    floats = report.dense_without_plugin
    if floats:
        yield f"kernel for {' and '.join(floats)}: asym_moe"
    for name, kernel in floats.items():
        if kernel:
            yield f"{name} without the plugin: {_own_kernel(kernel)}"
    if report.dense_layers.keys() - {"unquantized", *floats}:  # it depends on card and options
        which = "for the others" if floats else "kernel"
        yield f"{which}: vLLM's own where it has one for this GPU, else asym_moe"


def _alone_lines(report: "Report") -> Iterator[str]:
    if not (alone := report.vllm_alone):
        return
    yield f"{_OUTCOMES[alone.outcome]} on {alone.card or 'ROCm'}"
    if alone.card is None:
        cards = "NVIDIA's cards" + " and gfx950" * ("mxfp4" in report.formats)
        yield f"it may have kernels for {cards}: run check there, without --vram"
    elif report.plugin_command and alone.outcome == "emulation":
        yield "but the card has native FP4, so the model stays with vLLM" + (
            ", whose kernels for it need AITER" * report.machine.rocm
        )
    elif report.plugin_command:
        yield "so the flag is needed only for a cache of experts, or for int8 dense layers"
    if report.plugin_command and report.plan and report.plan.expert_cache_bytes:
        yield "without the flag it offloads as much, and has no cache of experts"


def _plan_lines(plan: "Plan") -> Iterator[tuple[str, str]]:
    usable, cards = format_size(plan.usable_bytes), len(plan.gpus)
    where = "the card" if cards == 1 else f"the tightest of {cards} cards"
    yield "GPU memory", f"vLLM can use {usable} of {where}:"
    offloaded = f", with {plan.cpu_offload_gb:g} GiB offloaded" if plan.cpu_offload_gb else ""
    yield "", f"{format_size(plan.weight_bytes)} for weights{offloaded}"
    yield "", f"{format_size(plan.overhead_bytes)} for activations and graphs, an estimate"
    left = format_size(plan.kv_cache_bytes)
    yield "", f"{left} left for the KV cache, about {plan.kv_cache_tokens:,} tokens"
    if plan.expert_cache_bytes:
        pool, behind = format_size(plan.expert_cache_bytes), format_size(plan.host_expert_bytes)
        share = plan.expert_cache_bytes / plan.host_expert_bytes
        yield "Expert cache", f"{pool} of those weights, which holds {share:.0%} of {behind}"
    limit = plan.default_max_model_len
    of = f", of the model's {limit:,}" if limit and limit != plan.max_model_len else ""
    yield "Context", f"{plan.max_model_len:,} tokens{of}"


def _host_lines(host: "HostMemory") -> Iterator[str]:
    full = host.full_cache_bytes
    needs = f"needs about {format_size(host.least_bytes)}"
    needs += f", and {format_size(full)} for the full cache" if full else ""
    yield needs + (f"; {format_size(n)} is available" if (n := host.available_bytes) else "")
    if host.table_bytes:
        yield f"{format_size(host.table_bytes)} of that is the n-gram table"
    if host.is_shared_with_gpu:
        yield "that includes the GPU's part: one memory serves both, so offloading gains nothing"


def _print_verdict(report: "Report") -> None:
    if report.warnings:
        _print_list("Warnings:", report.warnings, "yellow")
    if not report.ok:
        _print_list("The check fails:", report.problems, "red")
        return
    _print_list("Not checked:", list(report.not_checked))
    if report.int8_command:
        typer.secho("\nTo read fewer bytes a step, at a small cost in accuracy:", bold=True)
        say(f"  {report.int8_command}")
    plan = report.plan
    has_options = plan and (plan.cpu_offload_gb or plan.max_model_len != plan.default_max_model_len)
    if report.plugin_command or (report.bench_command and has_options):
        typer.secho("\nTo serve with the plugin:", bold=True)
        say(f"  {report.plugin_command or report.serve_command}")
    advice = (
        "vLLM's own HIP kernel may be faster here. Compare" if report.bench_command else "Serve"
    )
    advice += " on vLLM's own kernels" * bool(report.plugin_command)
    typer.secho(f"\nThe config and headers pass. {advice} with:", fg="green", bold=True)
    say(f"  {report.bench_command or report.serve_command}")


def _print_list(title: str, items: list[str], colour: str | None = None) -> None:
    typer.secho(f"\n{title}", fg=colour, bold=True)
    say(*bullets(items, rest="more, which --json lists"))


def _describe(group: "ExpertGroup") -> str:
    return (
        f"{group.experts} {'gated' if group.gated else 'ungated'} experts, "
        f"hidden size {group.hidden_size}, intermediate size {group.intermediate_size}, "
        f"{', '.join(group.formats) or 'unquantized'}"
    )


def _own_kernel(kernel: "VllmKernel | None") -> str:
    if kernel is None:
        return "unknown, since vLLM chooses its kernel only on a GPU"
    if kernel.name is None:
        return f"vLLM cannot load these layers: {kernel.refusal}"
    return kernel.name + ", one of vLLM's HIP kernels" * kernel.is_hip


def _name_layers(names: list[str]) -> str:
    """model.layers.{0-2,5}.mlp.experts"""
    runs: dict[tuple[str, str], list[list[int]]] = defaultdict(list)
    unnumbered = []
    for name in names:
        if not (parts := re.fullmatch(r"(.*\.)(\d+)(\..*)", name)):
            unnumbered.append(name)
            continue
        own, number = runs[parts[1], parts[3]], int(parts[2])
        if own and own[-1][-1] == number - 1:
            own[-1][1:] = [number]
        else:
            own.append([number])
    numbered = [before + _name_runs(own) + after for (before, after), own in runs.items()]
    return ", ".join(numbered + unnumbered)


def _name_runs(runs: list[list[int]]) -> str:
    text = ",".join("-".join(map(str, run)) for run in runs)
    return text if text.isdigit() else f"{{{text}}}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
