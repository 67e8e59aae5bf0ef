"""The `vllm-asym-moe` command: arguments and printing only, one module a command."""

from importlib.metadata import version
from typing import Annotated

import typer

from vllm_asym_moe.cli import bench, check, export_awq, tune

app = typer.Typer(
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
        print("vllm-asym-moe", version("vllm-asym-moe"))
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
