"""The demo's real model. `pytest -s` prints the figures of docs/performance.md."""
