"""Quantization formats: their configs and tensors. No files and no vLLM."""
