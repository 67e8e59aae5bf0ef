"""The plugin's one error."""

from collections.abc import Iterator
from contextlib import contextmanager

from vllm_asym_moe.checkpoint.locations import FileFault
from vllm_asym_moe.core.text import printable
from vllm_asym_moe.formats.base import CheckpointError

_LINES = 10


class AsymMoEError(ValueError):
    """Stops the load. Each argument is one line, whatever a checkpoint has put into it."""

    def __str__(self) -> str:
        lines, rest = list(map(str, self.args[:_LINES])), len(self.args) - _LINES
        lines += [f"... and {rest:,} more"] * (rest > 0)
        return f"asym_moe: {printable(*lines).rstrip('.')}."


@contextmanager
def reported(*kinds: type[Exception], about: str = "") -> Iterator[None]:
    """Raise a fault of the checkpoint, or any of `kinds`, again as an AsymMoEError."""
    caught: tuple[type[Exception], ...] = (CheckpointError, FileFault, *kinds)
    try:
        yield
    except AsymMoEError:
        raise
    except caught as error:
        text = " ".join(str(error).split()).rstrip(".") or "it gives no reason"
        raise AsymMoEError(f"{about}: {text}" if about else text) from error
