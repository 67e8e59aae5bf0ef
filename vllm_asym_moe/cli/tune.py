"""`vllm-asym-moe tune`"""

from typing import Annotated

import typer

from vllm_asym_moe.cli.common import TpOption, say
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


def tune(
    model: ModelArgument = DEFAULT_MODEL,
    format: FormatOption = None,
    tp: TpOption = 1,
    expert_parallel: ExpertParallelOption = False,
    dtype: DtypeOption = None,
    max_tokens: MaxTokensOption = MAX_TOKENS,
    dense: DenseOption = True,
    int8: Int8Option = False,
    candidates: Annotated[
        int | None, typer.Option(min=1, help="Try at most this many tile sizes in each round.")
    ] = None,
) -> None:
    """Find this GPU's fastest tile sizes for MODEL's layers, and save them for `vllm serve`."""
    layers = find_layers(model, format, tp, expert_parallel, dtype, dense, int8)
    from vllm_asym_moe.tools import tune as tuner
    from vllm_asym_moe.tools.bench.dense_served import served_by_us
    from vllm_asym_moe.tools.bench.workload import limited

    with measuring():
        ours, notes = served_by_us(layers.dense)
    for note in (*layers.notes, *notes):
        say(note)
    for shard in layers.experts + ours:
        with measuring() as progress:
            tuned = tuner.tune(shard, progress, limited(max_tokens, shard), candidates)
        say(*tuned.as_lines())
