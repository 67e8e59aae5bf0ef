"""`vllm-asym-moe bench`"""

import time
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from vllm_asym_moe.cli.common import WRONG_CALL, TpOption, fail
from vllm_asym_moe.cli.measuring import (
    DEFAULT_MODEL,
    DenseOption,
    DtypeOption,
    ExpertParallelOption,
    FormatOption,
    Int8Option,
    MaxTokensOption,
    ModelArgument,
    find_layers,
    measuring,
)
from vllm_asym_moe.tools import MAX_TOKENS

_MOST_NAMED_TOKENS = 65536


def bench(
    model: ModelArgument = DEFAULT_MODEL,
    format: FormatOption = None,
    tp: TpOption = 1,
    expert_parallel: ExpertParallelOption = False,
    dtype: DtypeOption = None,
    max_tokens: MaxTokensOption = MAX_TOKENS,
    tokens: Annotated[
        str | None, typer.Option(metavar="N,...", help="Only these batch sizes, in tokens.")
    ] = None,
    routing: Annotated[
        str, typer.Option(metavar="NAME,...", help="How tokens are routed: uniform, skewed.")
    ] = "uniform,skewed",
    dense: DenseOption = True,
    int8: Int8Option = False,
    backends: Annotated[
        str | None,
        typer.Option(
            metavar="NAME,...",
            help="Values of --moe-backend or --linear-backend to time besides vLLM's default, "
            "'all', or 'stock' for the default alone. By default, all that fit in two minutes.",
        ),
    ] = None,
    vllm_folder: Annotated[
        Path | None, typer.Option(help="vLLM's package folder, if not the installed one.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Verify and time the plugin's kernels for MODEL on this GPU, against vLLM's own."""
    started = time.monotonic()
    counts = None if tokens is None else _counts(tokens)
    layers = find_layers(model, format, tp, expert_parallel, dtype, dense, int8)
    from vllm_asym_moe.tools.bench import baselines, run

    routings = _names("--routing", routing, run.SKEWS)
    counts = counts or run.default_tokens(max_tokens)
    with measuring() as progress, baselines.installed_vllm(vllm_folder, max(counts)) as vllm:
        chosen = None
        if backends is not None and vllm.names:
            chosen = _names("--backends", backends, ("all", baselines.STOCK, *vllm.names))
        options = run.Options(counts, routings, chosen, started)
        report = run.bench(layers.experts[0], layers.dense, vllm, options, progress)
    report.notes += layers.notes
    typer.echo(report.as_json() if as_json else report.as_markdown())
    if not report.right:
        fail("A result was wrong. Please report it, with the output above.")


def _counts(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and 1 <= float(part) <= _MOST_NAMED_TOKENS for part in parts):
        wanted = f"numbers from 1 to {_MOST_NAMED_TOKENS}, such as 1,16,512"
        fail(f"--tokens takes {wanted}, not '{text}'.", WRONG_CALL)
    return sorted(set(map(int, parts)))


def _names(option: str, text: str, known: Collection[str]) -> list[str]:
    names = list(dict.fromkeys(part.strip() for part in text.split(",")))
    for name in names:
        if name not in known:
            fail(f"{option} takes {', '.join(known)}; not '{name}'.", WRONG_CALL)
    return names
