"""The package's one logger."""

import logging

# vLLM formats and shows only the loggers below its own. Without vLLM this is a name like any other.
logger = logging.getLogger("vllm.asym_moe")
