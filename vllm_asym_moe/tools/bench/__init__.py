"""Check and time one layer on this GPU, beside vLLM's kernels."""
