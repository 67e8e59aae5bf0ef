"""The `vllm-asym-moe` command: arguments and printing only, one module a command."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from vllm_asym_moe import __version__
from vllm_asym_moe.cli import bench, check, export_awq, tune
from vllm_asym_moe.core.text import printable


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _printable_usage_errors() if args else nullcontext():  # else the error is the help
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _printable_usage_errors():
            return super().invoke(ctx)


@contextmanager
def _printable_usage_errors() -> Iterator[None]:
    """They quote the arguments. Their class is click's or typer's, depending on the release."""
    try:
        yield
    except Exception as error:
        if hasattr(error, "message"):
            error.message = printable(str(error.message))
        raise


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(check.check)
app.command()(bench.bench)
app.command()(tune.tune)
app.command()(export_awq.export_awq)


def _show_version(asked: bool) -> None:
    if asked:
        print("vllm-asym-moe", __version__)
        raise typer.Exit


@app.callback()
def _overview(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Tools for serving mixture-of-experts checkpoints with integer weights in vLLM."""


def main() -> None:
    app(prog_name="vllm-asym-moe")
