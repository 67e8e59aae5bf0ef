"""What the plugin says: its logger and its one error."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from vllm_asym_moe.checkpoint.config import CheckpointError

# vLLM formats and shows only the loggers below its own.
logger = logging.getLogger("vllm.asym_moe")


class _IntoVllmLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if logger.isEnabledFor(record.levelno):
            logger.handle(record)


_HANDLER = _IntoVllmLog()


def forward_package_log() -> None:
    """Show in vLLM's log what the check of the kernels and the choice of tiles report."""
    package = logging.getLogger("vllm_asym_moe")
    package.addHandler(_HANDLER)
    package.setLevel(logger.getEffectiveLevel())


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
