"""The `vllm-asym-moe` command: arguments and printing only, one module a command."""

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


@app.callback()
def _overview() -> None:
    """Tools for serving asymmetric compressed-tensors MoE checkpoints in vLLM."""


def main() -> None:
    app(prog_name="vllm-asym-moe")
