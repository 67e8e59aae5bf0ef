"""The package's one logger."""

import logging

from vllm_asym_moe.core.text import printable

# vLLM formats and shows only the loggers below its own. Without vLLM this is a name like any other.
logger = logging.getLogger("vllm.asym_moe")


def _as_one_printable_line(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


logger.addFilter(_as_one_printable_line)
