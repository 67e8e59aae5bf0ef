"""Check and time a model's layers on this GPU, beside those that vLLM builds."""
