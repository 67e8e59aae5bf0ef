"""Tools that the tests and the benchmarks share. Not part of the wheel."""
