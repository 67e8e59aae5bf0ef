"""vLLM's own layers outside a server: `bench` times them, and `check` asks for their kernels.

Call `importing.import_vllm` before importing `building`, `kernels` or `loading`.
"""
