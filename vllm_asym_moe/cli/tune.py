"""`vllm-asym-moe tune`"""

from typing import Annotated

import typer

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


def tune(
    model: ModelArgument = DEFAULT_MODEL,
    tp: TpOption = 1,
    dtype: DtypeOption = None,
    max_tokens: MaxTokensOption = MAX_TOKENS,
    candidates: Annotated[
        int | None, typer.Option(min=1, help="Try at most this many tiles of each kind.")
    ] = None,
) -> None:
    """Find this GPU's fastest tiles for MODEL's MoE layers, and save them for `vllm serve`."""
    shards = find_shards(model, tp, dtype)
    from vllm_asym_moe.tools import tune as tuner

    for shard in shards:
        with measuring() as progress:
            tuned = tuner.tune(shard, progress, max_tokens, candidates)
        typer.echo(tuned.as_text())
