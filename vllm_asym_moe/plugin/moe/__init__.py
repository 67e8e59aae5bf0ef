"""Routed experts inside vLLM."""
