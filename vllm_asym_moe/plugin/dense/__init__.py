"""Dense layers inside vLLM."""
