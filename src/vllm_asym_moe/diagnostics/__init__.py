"""Checking, measuring and tuning the kernels on the card at hand."""
