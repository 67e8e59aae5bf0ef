"""Triton kernels, one to a file with its launcher, and the pieces that they share.

A count that may pass 65,535 goes on the first axis of a grid: gfx12 keeps 16 bits of the others.
"""
