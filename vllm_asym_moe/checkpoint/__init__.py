"""Checkpoints on disk: reading, checking and exporting them."""
