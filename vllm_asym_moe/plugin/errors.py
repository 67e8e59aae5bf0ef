"""The plugin's one error."""

from collections.abc import Iterator
from contextlib import contextmanager

from vllm_asym_moe.checkpoint.locations import FileFault
from vllm_asym_moe.formats.base import CheckpointError


class AsymMoEError(ValueError):
    """Stops the load."""

    def __str__(self) -> str:
        return f"asym_moe: {super().__str__().rstrip('.')}."


@contextmanager
def reported(*kinds: type[Exception], about: str = "") -> Iterator[None]:
    """Raise a fault of the checkpoint, or any of `kinds`, again as an AsymMoEError."""
    caught: tuple[type[Exception], ...] = (CheckpointError, FileFault, *kinds)
    try:
        yield
    except AsymMoEError:
        raise
    except caught as error:
        text = str(error).rstrip(". \n") or "it gives no reason"
        raise AsymMoEError(f"{about}: {text}" if about else text) from error
