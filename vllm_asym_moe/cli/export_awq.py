"""`vllm-asym-moe export-awq`"""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from vllm_asym_moe.cli.common import WRONG_CALL, bullets, fail, format_size, plain_errors, say
from vllm_asym_moe.cli.progress import progress_bar
from vllm_asym_moe.tools.export_awq.destination import BadDestination, check_folders


def export_awq(
    source: Annotated[
        Path, typer.Argument(metavar="SRC", help="An int4 compressed-tensors checkpoint's folder.")
    ],
    destination: Annotated[
        Path, typer.Argument(metavar="DST", help="The folder to create. It must not exist.")
    ],
    follow_links: Annotated[
        bool,
        typer.Option("--follow-links", help="Follow links that leave SRC and the Hub cache."),
    ] = False,
    round_tiny_scales: Annotated[
        bool,
        typer.Option(
            "--round-tiny-scales",
            help="Round all scales too small for float16, not only negligible ones.",
        ),
    ] = False,
) -> None:
    """Convert a checkpoint to AutoAWQ's GEMM format. Only negligible scales are rounded.

    Exit status: 0 if DST is written, 1 if it is not, 2 for a wrong call.
    """
    with plain_errors(), _export_errors(destination):
        check_folders(source, destination)  # A wrong call need not wait for torch's import.
        from vllm_asym_moe.formats.base import CheckpointError
        from vllm_asym_moe.tools.export_awq import export, scales

        try:
            with _exit_on_termination(), progress_bar() as show:
                result = export.export_awq(
                    source,
                    destination,
                    follow_links=follow_links,
                    round_tiny_scales=round_tiny_scales,
                    progress=partial(show, "Converting"),
                )
        except CheckpointError as error:
            fail(f"{destination} was not written.", details=bullets(error.args))
    say(
        f"Wrote {destination}: {result.converted_weights:,} weights converted and verified "
        f"(int4 g{result.group_size}), {result.kept_tensors:,} tensors and "
        f"{result.copied_files:,} files copied, {format_size(result.nbytes)}."
    )
    if result.rounded_scales:
        say(
            f"Note: {result.rounded_scales:,} tiny scales were rounded. "
            f"No weight moved by more than {scales.LARGEST_ROUNDING_ERROR:.1e}."
        )
    for note in result.notes:
        say(f"Note: {note}")


@contextmanager
def _export_errors(destination: Path) -> Iterator[None]:
    try:
        yield
    except BadDestination as error:
        fail(str(error), WRONG_CALL)
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        fail(f"{destination} was not written. {error.strerror or error}{where}.")


@contextmanager
def _exit_on_termination() -> Iterator[None]:
    """Let `kill` and a closed terminal remove the unfinished folder, as Ctrl-C does."""
    fatal = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in fatal:  # Under nohup, SIGHUP stays ignored.
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
