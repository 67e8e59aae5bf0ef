"""The layer itself. Needs torch and Triton only, so it runs where vLLM is absent."""
