"""The kernels against float64, on this machine's GPU and as RDNA machine code in the emulator.

Outputs and scratch memory start as NaN.
"""
