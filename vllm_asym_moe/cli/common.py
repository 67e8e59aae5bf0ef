"""How every command prints, and what it says when it cannot go on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, NoReturn

import typer

from vllm_asym_moe.checkpoint.locations import FileFault, NoSuchModel
from vllm_asym_moe.core.text import printable

FAILED = 1
WRONG_CALL = 2
MOST_PROBLEMS_SHOWN = 10

TP_OPTION = typer.Option(
    "--tensor-parallel-size", "-tp", "--tp", min=1, max=4096, help="As for `vllm serve`."
)
TpOption = Annotated[int, TP_OPTION]

# Left out of our requirements, so that installing us cannot replace a ROCm image's builds.
_PACKAGES_THAT_VLLM_BRINGS = {
    "compressed_tensors",
    "filelock",
    "huggingface_hub",
    "numpy",
    "pydantic",
    "regex",
    "safetensors",
    "torch",
    "transformers",
    "triton",
    "vllm",
}


def say(*lines: str) -> None:
    typer.echo(printable(*lines))


def fail(message: str, status: int = FAILED, details: Sequence[str] = ()) -> NoReturn:
    typer.echo(printable(f"Error: {message}", *details), err=True)
    raise typer.Exit(status)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn a missing package, a wrong MODEL or a damaged file into a message and an exit status.

    A command imports torch and everything that needs it inside this, which keeps --help quick.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _PACKAGES_THAT_VLLM_BRINGS:
            raise
        fail(
            f"This command needs {package}, which is not installed. Run it in the Python "
            "environment that holds vLLM. On a machine without one, `pip install vllm` brings it.",
            WRONG_CALL,
        )
    except NoSuchModel as error:
        fail(str(error), WRONG_CALL)
    except FileFault as error:
        fail(str(error))


def bullets(items: Sequence[str], rest: str = "more") -> list[str]:
    lines = [f"  - {item}" for item in items[:MOST_PROBLEMS_SHOWN]]
    left = len(items) - len(lines)
    return [*lines, f"  ... and {left:,} {rest}."] if left else lines


def format_size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 2**27 else f"{nbytes / 2**20:.2f} MiB"
