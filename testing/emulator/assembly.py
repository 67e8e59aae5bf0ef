"""Parse AMDGCN assembly text."""

import ast
import functools
import re
from dataclasses import dataclass

VCC, NULL, M0, EXEC, SCC = 106, 124, 125, 126, 128
SCALAR_REGISTERS = 129  # SCC is kept as one more of them
NAMED_REGISTERS = {"vcc_lo": VCC, "vcc_hi": VCC + 1, "null": NULL, "m0": M0, "exec_lo": EXEC}
NAMED_REGISTERS |= {"scc": SCC} | {f"ttmp{i}": 108 + i for i in range(16)}

_REGISTER = re.compile(r"([sv])(?:(\d+)(?:\.([lh]))?|\[(\d+):(\d+)\])")
_MODIFIER = re.compile(r"\s+(\w+):(\[[\d,]+\]|\w+\(.*\)|-?\w+)|\s+(offen|clamp|glc|slc|dlc)\b")
_ENCODING = re.compile(r"_e32|_e64|_dpp")


class EmulatorError(Exception):
    pass


@dataclass(frozen=True)
class Operand:
    file: str  # "v", "s", or "" for a constant
    first: int = 0
    count: int = 0
    half: int | None = None  # of a register written as v0.l or v0.h
    value: int | float | str = 0
    negate: bool = False
    absolute: bool = False

    @functools.cached_property
    def footprint(self) -> int:
        """The registers named, as a set with a bit for each 16-bit half."""
        if not self.file or (self.file, self.first) == ("s", NULL):
            return 0
        halves = 4**self.count - 1 if self.half is None else 1 << self.half
        return halves << 2 * (self.first + (SCALAR_REGISTERS if self.file == "v" else 0))


@dataclass
class Instruction:
    opcode: str
    operands: list[Operand]
    modifiers: dict  # whoever understands a modifier removes it


@functools.cache
def parse_operand(text: str) -> Operand:
    signs = {}
    if match := re.fullmatch(r"neg\((.*)\)|-([|a-z].*)", text):
        signs["negate"], text = True, match[1] or match[2]
    if text.startswith("|"):
        signs["absolute"], text = True, text.strip("|")
    if text in NAMED_REGISTERS:
        return Operand("s", NAMED_REGISTERS[text], 1, **signs)
    if match := _REGISTER.fullmatch(text):
        file, index, half, first, last = match.groups()
        if index is None:
            return Operand(file, int(first), int(last) - int(first) + 1, **signs)
        return Operand(file, int(index), 1, half and "lh".index(half), **signs)
    return Operand("", value=_literal(text), **signs)


def _literal(text):
    return ast.literal_eval(text) if re.match(r"[-\[\d]", text) else text


def parse_instruction(text: str) -> Instruction:
    modifiers = {
        name or flag: _literal(value) if name else True
        for name, value, flag in _MODIFIER.findall(text)
    }
    opcode, _, operands = _MODIFIER.sub("", text).partition(" ")
    operands = [parse_operand(operand) for operand in operands.split(", ") if operand]
    return Instruction(_ENCODING.sub("", opcode), operands, modifiers)


def read_listing(text: str) -> tuple[list[str], dict[str, int]]:
    """The kernel's instructions, and the position of each label among them."""
    lines, labels = [], {}
    for line in text.partition(".amdhsa_kernel")[0].splitlines():
        line = line.partition(";")[0].strip()
        if line.endswith(":"):
            labels[line[:-1]] = len(lines)
        elif line and not line.startswith("."):
            lines.append(line)
    return lines, labels
