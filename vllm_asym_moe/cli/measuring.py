"""What `bench` and `tune` share: their arguments, the layers' shapes, and a progress bar."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from vllm_asym_moe.cli.common import WRONG_CALL, fail, plain_errors
from vllm_asym_moe.cli.progress import progress_bar
from vllm_asym_moe.tools import MAX_TOKENS

if TYPE_CHECKING:
    from vllm_asym_moe.tools.bench import workload
    from vllm_asym_moe.tools.bench.dense_cases import DenseShard, Model


class Dtype(str, Enum):
    float16 = "float16"
    bfloat16 = "bfloat16"


DEFAULT_MODEL = "qwen3-30b-a3b"
ModelArgument = Annotated[
    str, typer.Argument(metavar="[MODEL]", help="A folder, a Hub id, or a preset's name.")
]
FormatOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="A preset's weights: int4, the default, nvfp4 or mxfp4 in compressed-tensors, "
        "or modelopt-nvfp4, quark-mxfp4 or quark-int4.",
    ),
]
DtypeOption = Annotated[Dtype | None, typer.Option(help="By default, that of the model's config.")]
MaxTokensOption = Annotated[
    int, typer.Option(min=1, max=MAX_TOKENS, help="The largest batch, in tokens.")
]
ExpertParallelOption = Annotated[
    bool,
    typer.Option("--enable-expert-parallel", help="As for `vllm serve`: GPUs hold whole experts."),
]
DenseOption = Annotated[
    bool, typer.Option(help="Also attention's and the shared expert's quantized layers.")
]
Int8Option = Annotated[
    bool,
    typer.Option(
        "--int8-dense", help='Also the layers that "dense": "int8" rounds, such as the head.'
    ),
]


class Layers(NamedTuple):
    experts: "list[workload.Shard]"  # the distinct parts that the ranks hold
    dense: "list[DenseShard]"
    notes: list[str]


def find_layers(
    name: str,
    format: str | None,
    tp: int,
    expert_parallel: bool,
    dtype: Dtype | None,
    dense: bool,
    int8: bool,
) -> Layers:
    with plain_errors():
        import torch

        from vllm_asym_moe.tools.bench.dense_cases import dense_shards, rounded_shards
        from vllm_asym_moe.tools.bench.workload import shards

        model, notes = _model(name, format)
    if dtype:
        model = replace(model, experts=replace(model.experts, dtype=getattr(torch, dtype.value)))
    try:
        experts = shards(model.experts, tp, expert_parallel)
    except ValueError as error:
        fail(str(error), WRONG_CALL)
    dense_layers, left_out = dense_shards(model, tp) if dense else ([], [])
    rounded, none_found = rounded_shards(model, tp) if int8 else ([], [])
    return Layers(experts, dense_layers + rounded, notes + left_out + none_found)


def _model(model: str, format: str | None) -> "tuple[Model, list[str]]":
    from vllm_asym_moe.tools.bench.cases import DEFAULT_FORMAT, FORMATS, PRESETS
    from vllm_asym_moe.tools.bench.dense_cases import preset_model

    if not os.path.exists(model) and "/" not in model:
        if model.lower() not in PRESETS:
            fail(
                f"'{model}' is not a folder, a Hub id or one of the presets: {', '.join(PRESETS)}.",
                WRONG_CALL,
            )
        if (weights := (format or DEFAULT_FORMAT).lower()) not in FORMATS:
            fail(f"--format takes {', '.join(FORMATS)}; not '{format}'.", WRONG_CALL)
        return preset_model(model.lower(), weights), []
    if format is not None:
        fail("--format is for presets. A checkpoint is measured in its own.", WRONG_CALL)

    from vllm_asym_moe.checkpoint.locations import locate
    from vllm_asym_moe.formats.base import CheckpointError
    from vllm_asym_moe.tools.bench.models import read_model

    try:
        return read_model(locate(model))
    except CheckpointError as error:
        fail(str(error))


@contextmanager
def measuring() -> "Iterator[workload.Progress]":
    """Show progress on stderr, and turn what can go wrong on a GPU into a message."""
    import torch

    from vllm_asym_moe.core.selfcheck import KernelCheckError
    from vllm_asym_moe.tools.machine import NoGpuError, measuring_device
    from vllm_asym_moe.tools.vllm_layers.importing import VllmNotFoundError

    try:
        measuring_device()  # before the slow import of vLLM
        with _stdout_kept_clean(), progress_bar() as show:
            yield show
    except (NoGpuError, VllmNotFoundError) as error:
        fail(str(error), WRONG_CALL)
    except (KernelCheckError, OSError) as error:
        fail(str(error))
    except torch.OutOfMemoryError:
        fail(
            "The GPU ran out of memory. Stop what else uses it, raise --tensor-parallel-size or "
            "lower --max-tokens."
        )


@contextmanager
def _stdout_kept_clean() -> Iterator[None]:
    """stdout is the report's, so what compilers and C++ libraries print goes to stderr."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
