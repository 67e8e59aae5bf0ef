"""Runs the machine code that Triton emits for RDNA 3 and 4 (gfx11, gfx12) on CPU tensors.

    with absent_gpu("gfx1201", execute):
        y = fused_moe(x, experts, topk_weights, topk_ids, backend="triton")

It raises `EmulatorError` on an unknown opcode or modifier, on an access outside a tensor or
outside LDS, and on a register used before its load was waited for. Registers and LDS start as NaN.

It does not model time, pipeline hazards or races: waves run in lockstep where they can, so a
missing barrier goes unseen. Dot products, WMMA, division and transcendentals are correctly
rounded, which the hardware's are not quite.

To add an instruction, add a line to `operations.py`.
"""

from testing.emulator.assembly import EmulatorError
from testing.emulator.machine import execute

__all__ = ["EmulatorError", "execute"]
