"""Runnable examples. The package is here so that an installed `examples` cannot shadow it."""
