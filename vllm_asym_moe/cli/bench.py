"""`vllm-asym-moe bench`"""

from pathlib import Path
from typing import Annotated

import typer

from vllm_asym_moe.cli.common import fail
from vllm_asym_moe.cli.measuring import (
    DEFAULT_MODEL,
    MAX_TOKENS,
    DtypeOption,
    MaxTokensOption,
    ModelArgument,
    TpOption,
    find_shards,
    measuring,
)


def bench(
    model: ModelArgument = DEFAULT_MODEL,
    tp: TpOption = 1,
    dtype: DtypeOption = None,
    max_tokens: MaxTokensOption = MAX_TOKENS,
    vllm_folder: Annotated[
        Path | None, typer.Option(help="vLLM's package folder, if not the installed one.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check and time one of MODEL's MoE layers on this GPU, beside vLLM's own kernel."""
    first_rank = find_shards(model, tp, dtype)[0]
    from vllm_asym_moe.tools.bench import run as benchmark

    with measuring() as progress:
        report = benchmark.bench(first_rank, progress, max_tokens, vllm_folder)
    typer.echo(report.as_json() if as_json else report.as_markdown())
    if not report.right:
        fail("A result was wrong. Please report it, with the output above.")
