"""The one progress display: a bar on a terminal, and lines in a log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yields `show(doing, done, total)`. A log gets a line for each tenth, on stderr."""
    console = Console(stderr=True)
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_interactive)
    task = bar.add_task("starting", total=None)
    logged = -1

    def show(doing: str, done: int, total: int) -> None:
        nonlocal logged
        bar.update(task, description=doing, completed=done, total=total)
        percent = int(bar.tasks[0].percentage)
        if bar.disable and percent // 10 != logged:
            console.out(f"{doing}: {percent}%", highlight=False)
            logged = percent // 10

    with bar:
        yield show
