"""Triton kernels, one to a file with its launcher, and the pieces that they share.

A GEMM multiplies M rows of K inputs with a matrix of N rows and K columns. docs/architecture.md has
the other words. Three rules hold throughout:

- Constants travel in flat named tuples. Before Triton 3.8 a field is a plain Python value, which
  must be bound to a `tl.constexpr` to bound a `static_range`, or to enter a jitted function as a
  string or inside a shape.
- A pointer that may be unaligned is an argument of its own. Triton specializes on the alignment of
  everything inside a tuple, and would compile again for a slice of the routing.
- A count that may pass 65,535 goes on the first axis of a grid: gfx12 keeps 16 bits of the others.
"""
