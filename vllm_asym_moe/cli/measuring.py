"""What `bench` and `tune` share: their arguments, the layer's shape, and a progress bar."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from typing import TYPE_CHECKING, Annotated

import typer

from vllm_asym_moe.cli.common import WRONG_CALL, fail, plain_errors
from vllm_asym_moe.cli.progress import progress_bar

if TYPE_CHECKING:
    from vllm_asym_moe.tools.bench import workload
    from vllm_asym_moe.tools.bench.cases import LayerShape


class Dtype(str, Enum):
    float16 = "float16"
    bfloat16 = "bfloat16"


DEFAULT_MODEL = "qwen3-30b-a3b"
MAX_TOKENS = 8192
ModelArgument = Annotated[
    str, typer.Argument(metavar="[MODEL]", help="A folder, a Hub id, or a preset's name.")
]
TpOption = Annotated[int, typer.Option("--tp", min=1, help="Tensor-parallel size.")]
DtypeOption = Annotated[Dtype | None, typer.Option(help="If not the one in the model's config.")]
MaxTokensOption = Annotated[int, typer.Option(min=1, max=MAX_TOKENS, help="The largest batch.")]


def find_shards(model: str, tp: int, dtype: Dtype | None) -> "list[workload.Shard]":
    with plain_errors():
        import torch

        from vllm_asym_moe.tools.bench.workload import shards

        shape = _shape(model)
    try:
        return shards(replace(shape, dtype=getattr(torch, dtype.value)) if dtype else shape, tp)
    except ValueError as error:
        fail(str(error), WRONG_CALL)


def _shape(model: str) -> "LayerShape":
    from vllm_asym_moe.tools.bench.cases import PRESETS

    if not os.path.exists(model) and "/" not in model:
        if model.lower() not in PRESETS:
            fail(f"'{model}' is no folder, Hub id or preset: {', '.join(PRESETS)}.", WRONG_CALL)
        return PRESETS[model.lower()]

    from vllm_asym_moe.checkpoint.files import read_config
    from vllm_asym_moe.checkpoint.locations import locate
    from vllm_asym_moe.formats.base import CheckpointError
    from vllm_asym_moe.tools.layer_shape import layer_shape

    try:
        return layer_shape(read_config(locate(model)))
    except CheckpointError as error:
        fail(str(error))


@contextmanager
def measuring() -> "Iterator[workload.Progress]":
    """Show progress on stderr, and turn what can go wrong on a GPU into a message."""
    import torch

    from vllm_asym_moe.core.selfcheck import KernelCheckError
    from vllm_asym_moe.tools.bench.timing import NoGpuError
    from vllm_asym_moe.tools.bench.vllm_package import VllmNotFoundError

    try:
        with progress_bar() as show:
            yield show
    except (NoGpuError, VllmNotFoundError) as error:
        fail(str(error), WRONG_CALL)
    except (KernelCheckError, OSError) as error:
        fail(str(error))
    except torch.OutOfMemoryError:
        fail("The GPU ran out of memory. Stop what else uses it, raise --tp or lower --max-tokens.")
