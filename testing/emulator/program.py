"""Decode a kernel once, and run it: branches, barriers and waits."""

import functools
import operator
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from testing.emulator import alu, memory
from testing.emulator.assembly import EXEC, SCC, VCC, EmulatorError, parse_instruction, read_listing

BARRIER, END = "barrier", "end"
_FLOW = {"s_barrier": BARRIER, "s_barrier_wait": BARRIER, "s_endpgm": END}
_CONDITIONS = {"scc0": (SCC, False), "scc1": (SCC, True), "vccz": (VCC, False)}
_CONDITIONS |= {"vccnz": (VCC, True), "execz": (EXEC, False), "execnz": (EXEC, True)}
# Scheduling hints, cache control, and waits that guard no register.
_NO_EFFECT = {"s_nop", "v_nop", "s_clause", "s_delay_alu", "s_setprio", "s_sendmsg"}
_NO_EFFECT |= {"s_set_inst_prefetch_distance", "s_barrier_signal", "buffer_gl0_inv", "global_inv"}
_NO_EFFECT |= {"s_wait_alu", "s_waitcnt_depctr", "s_waitcnt_vscnt", "s_wait_storecnt"}
_WAITS = {
    "s_wait_loadcnt": lambda n: {"load": n},
    "s_wait_dscnt": lambda n: {"ds": n},
    "s_wait_kmcnt": lambda n: {"km": n},
    "s_wait_loadcnt_dscnt": lambda n: {"load": n >> 8, "ds": n & 255},
    "s_wait_storecnt_dscnt": lambda n: {"ds": n & 255},
    "vmcnt": lambda n: {"load": n},
    "lgkmcnt": lambda n: {"ds": n, "km": n},
}
_DECODERS = alu.DECODERS | memory.DECODERS


class Step(NamedTuple):
    run: Callable  # returns BARRIER, END, the waves that a branch split off, or None
    needs: int = 0  # footprint of the registers that must not be waiting for a load


def _wait(waits):
    counts = [pair for name, n in waits for pair in _WAITS[name](int(n, 0)).items()]

    def run(waves):
        for counter, remaining in counts:
            waves.wait(counter, remaining)

    return Step(run)


def _branch(condition, destination):
    register, when = _CONDITIONS[condition] if condition else (None, None)

    def run(waves):
        taken = (waves.s[register, :, 0] != 0) == when if condition else np.True_
        if taken.all():
            waves.pc = destination
        elif taken.any():
            jumping, staying = waves.select(taken), waves.select(~taken)
            jumping.pc = destination
            return jumping, staying
        return None

    return Step(run)


def _dual(first, second, shared):
    """Both halves of a dual instruction read before either writes."""

    def run(waves):
        before = waves.v[shared].copy()
        first.run(waves)
        after, waves.v[shared] = waves.v[shared].copy(), before
        second.run(waves)
        waves.v[shared] = after

    return Step(run, first.needs | second.needs)


@functools.cache
def _decoder(opcode):
    for pattern, decoder in _DECODERS.items():
        if match := pattern.fullmatch(opcode):
            return decoder, match.groups()
    return alu.table_operation, ()


def _decode_data(instruction):
    decoder, fields = _decoder(instruction.opcode)
    run = decoder(instruction, *fields)
    if instruction.modifiers:
        raise EmulatorError(f"unknown modifier {', '.join(instruction.modifiers)}")
    # Loads of one kind return in order, so one may follow another into the same register.
    operands = instruction.operands[1:] if getattr(run, "loads", 0) else instruction.operands
    return Step(run, functools.reduce(operator.or_, (each.footprint for each in operands), 0))


def _decode(line, labels):
    opcode, _, rest = line.partition(" ")
    if opcode in _NO_EFFECT or opcode in _FLOW:
        return Step(lambda waves: _FLOW.get(opcode))
    if opcode in _WAITS:
        return _wait([(opcode, rest)])
    if opcode == "s_waitcnt":
        return _wait(re.findall(r"(vmcnt|lgkmcnt)\((\d+)\)", rest))
    if match := re.fullmatch(rf"s_branch|s_cbranch_({'|'.join(_CONDITIONS)})", opcode):
        return _branch(match[1], labels[rest])
    instructions = [parse_instruction(half) for half in line.split(" :: ")]
    steps = [_decode_data(instruction) for instruction in instructions]
    return steps[0] if len(steps) == 1 else _dual(*steps, instructions[0].operands[0].first)


class Program:
    def __init__(self, assembly):
        self.lines, labels = read_listing(assembly)
        self.steps, failures = [], {}
        for line in self.lines:
            try:
                self.steps.append(_decode(line, labels))
            except EmulatorError as error:
                failures[line.split()[0]] = f"{line}: {error}"
        if failures:
            raise EmulatorError("\n".join(failures.values()))

    def run(self, waves):
        """Waves that branch apart go on separately. A barrier opens when none can go on."""
        running, at_barrier = [waves], []
        with np.errstate(all="ignore"):
            while running:
                waves = running.pop()
                stop = self._run_until_stopped(waves)
                if stop is BARRIER:
                    at_barrier.append(waves)
                elif stop is not END:
                    running.extend(stop)
                if not running:
                    running, at_barrier = at_barrier, []

    def _run_until_stopped(self, waves):
        try:
            while True:
                run, needs = self.steps[waves.pc]
                waves.pc += 1
                if needs & waves.unready:
                    raise EmulatorError("a register is used before its load was waited for")
                if stop := run(waves):
                    return stop
        except EmulatorError as error:
            raise EmulatorError(f"{self.lines[waves.pc - 1]}: {error}") from None
