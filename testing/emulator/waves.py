"""The registers of many waves that are at the same instruction."""

import copy
import functools

import numpy as np

from testing.emulator.assembly import EXEC, NULL, SCALAR_REGISTERS, EmulatorError, Operand

LANES = np.arange(32)
POISON = 0x7FFF7FFF  # NaN in every float format, and far outside every tensor

KINDS = {
    f"{letter}{8 * size}": np.dtype(f"{letter}{size}") for letter in "uif" for size in (2, 4, 8)
}
_HALF_TO_FLOAT = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


def widen(halves, kind="f16"):
    """16-bit patterns to float32."""
    if kind == "bf16":
        return (halves.astype(np.uint32) << 16).view(np.float32)
    return _HALF_TO_FLOAT.take(halves)


@functools.cache
def _constant(value_type, value, size):
    if value_type is str:
        raise EmulatorError(f"unknown operand {value}")
    if value_type is float:
        return np.full((1, 1), value, f"f{size}").view(f"u{size}")
    return np.full((1, 1), value % 256**size, f"u{size}")


class Waves:
    """Values are arrays [waves, 32] for vector registers and [waves, 1] for scalar ones.

    An operand's kind is a key of `KINDS`, or "mask" for a scalar register with a bit a lane.
    """

    def __init__(self, count, vector_registers, memory):
        self.v = np.full((vector_registers, count, 32), POISON, np.uint32)
        self.s = np.full((SCALAR_REGISTERS, count, 1), POISON, np.uint32)
        self.s[NULL], self.s[EXEC] = 0, 0xFFFFFFFF
        self.active = True  # EXEC as booleans, or plain True while every lane is on
        self.program = np.zeros((count, 1), np.int64)  # whose LDS each wave sees
        self.memory = memory
        self.pc = 0
        self.in_flight = {"load": (), "ds": (), "km": ()}  # footprints by counter, oldest first
        self.unready = 0  # their union

    def select(self, which):
        chosen = copy.copy(self)
        chosen.v, chosen.s = self.v.compress(which, 1), self.s.compress(which, 1)
        chosen.program, chosen.in_flight = self.program[which], dict(self.in_flight)
        chosen._update_active()
        return chosen

    def issue(self, counter, footprint):
        self.in_flight[counter] += (footprint,)
        self.unready |= footprint

    def wait(self, counter, remaining):
        if counter == "km" and remaining:
            return  # scalar loads return in any order
        self.in_flight[counter] = self.in_flight[counter][-remaining:] if remaining else ()
        self.unready = 0
        for footprints in self.in_flight.values():
            for footprint in footprints:
                self.unready |= footprint

    def read(self, operand: Operand, kind: str):
        if kind == "mask":
            bits = self._read_bits(operand, 4).view(np.uint8)
            return np.unpackbits(bits, axis=1, bitorder="little").view(bool)
        dtype = KINDS[kind]
        bits = self._read_bits(operand, dtype.itemsize)
        if operand.absolute:
            bits = bits << 1 >> 1
        if operand.negate:
            bits = bits ^ 1 << 8 * dtype.itemsize - 1
        return widen(bits) if kind == "f16" else bits.view(dtype)

    def _read_bits(self, operand, size):
        if not operand.file:
            if operand.half:
                return _constant(int, 0 if type(operand.value) is float else operand.value >> 16, 2)
            return _constant(type(operand.value), operand.value, size)
        registers = self.v if operand.file == "v" else self.s
        bits = registers[operand.first]
        if size == 2:
            return bits.view(np.uint16)[:, operand.half or 0 :: 2]
        if size == 8 and operand.count == 2:
            return registers[operand.first + 1].astype(np.uint64) << 32 | bits
        return bits.astype(f"u{size}", copy=False)

    def write(self, operand: Operand, kind: str, value, enabled=True):
        """`enabled` switches off lanes beyond those that EXEC does."""
        if kind == "mask":
            lanes = np.broadcast_to(value & self.active, self.v.shape[1:])
            value, kind = np.packbits(lanes, axis=1, bitorder="little").view(np.uint32), "u32"
        dtype = KINDS[kind]
        bits = value.astype(dtype, copy=False).view(f"u{dtype.itemsize}")
        words = (bits, bits >> 32) if dtype.itemsize == 8 else (bits,)
        for index, word in enumerate(words, operand.first):
            if operand.file == "v":
                target = self.v[index]
                if dtype.itemsize == 2:
                    target = target.view(np.uint16)[:, operand.half or 0 :: 2]
                np.copyto(target, word, "unsafe", self.active & enabled)
            elif operand.first != NULL:
                self.s[index] = word[:, :1]
                if index == EXEC:
                    self._update_active()

    def _update_active(self):
        lanes = self.read(Operand("s", EXEC, 1), "mask")
        self.active = bool(lanes.all()) or lanes
