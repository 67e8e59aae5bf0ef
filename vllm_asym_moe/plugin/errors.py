"""The plugin's one error."""

from collections.abc import Iterator
from contextlib import contextmanager

from vllm_asym_moe.checkpoint.config import CheckpointError

REDOWNLOAD = "Download or quantize the checkpoint again, with its own config.json"


class AsymMoEError(ValueError):
    """Stops the load. The message always ends with the way to turn the plugin off."""

    def __str__(self) -> str:
        return (
            f"asym_moe: {super().__str__()}. "
            "To turn this plugin off, pass --quantization compressed-tensors."
        )


@contextmanager
def reported(*kinds: type[Exception], about: str = "") -> Iterator[None]:
    """Raise a CheckpointError, or any of `kinds`, again as an AsymMoEError."""
    caught: tuple[type[Exception], ...] = (CheckpointError, *kinds)
    try:
        yield
    except AsymMoEError:
        raise
    except caught as error:
        text = str(error).rstrip(". \n") or "it gives no reason"
        raise AsymMoEError(f"{about}: {text}" if about else text) from error
