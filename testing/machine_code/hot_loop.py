"""Figures read from a compiled kernel's machine code."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass

import triton

from testing.emulator.assembly import read_listing

_GLOBAL_LOAD = r"(global|buffer)_load|LDG(?!DEPBAR)"
_WAIT_FOR_LOADS = r"s_wait_loadcnt|vmcnt\("


@dataclass(frozen=True)
class Listing:
    instructions: list[str]
    labels: dict[str, int]
    registers: int
    spills: int

    @property
    def loop(self) -> list[str] | None:
        """The largest innermost loop; None if the compiler unrolled them all."""
        return max(self.loops, key=len, default=None)

    @property
    def loops(self) -> list[list[str]]:
        """The innermost ones that load."""
        ends = {}
        for index, instruction in enumerate(self.instructions):
            target = self.labels.get(instruction.split()[-1], index)
            if re.match(r"s_c?branch|BRA", instruction) and target < index:
                ends[target] = index + 1
        bodies = {start: self.instructions[start:end] for start, end in ends.items()}
        # A jump back to a shared exit looks like a loop, and so does a short wait on a barrier.
        loops = [s for s, body in bodies.items() if count(body, _GLOBAL_LOAD)]
        loops = [s for s in loops if not count(bodies[s], "s_endpgm")]
        inner = [s for s in loops if not any(s < t and ends[t] <= ends[s] for t in loops)]
        return [bodies[start] for start in inner]


def read(kernel) -> Listing:
    return _read_amd(kernel.asm["amdgcn"]) if "amdgcn" in kernel.asm else _read_sass(kernel)


def _read_amd(text: str) -> Listing:
    instructions, labels = read_listing(text)

    def field(name):
        return int(re.search(rf"\.{name}:\s*(\d+)", text)[1])

    spills = field("vgpr_spill_count") + field("private_segment_fixed_size")
    return Listing(instructions, labels, field("vgpr_count"), spills)


def _read_sass(kernel) -> Listing:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?(.*?)\s*;", text)
    labels = {hex(int(address, 16)): index for index, (address, _) in enumerate(found)}
    registers, stack = (int(re.search(rf"{name}:(\d+)", text)[1]) for name in ("REG", "STACK"))
    return Listing([instruction for _, instruction in found], labels, registers, stack)


def count(instructions: list[str], pattern: str) -> int:
    return sum(bool(re.match(pattern, instruction)) for instruction in instructions)


def load_widths(instructions: list[str]) -> Counter:
    """Loads from global memory, by bits to a lane."""
    widths = Counter()
    for opcode in (instruction.split()[0] for instruction in instructions):
        if not re.match(_GLOBAL_LOAD, opcode):
            continue
        if words := re.search(r"dword(?:x(\d))?", opcode):
            widths[32 * int(words[1] or 1)] += 1
        elif bits := re.search(r"[_.][buiUS]?(8|16|32|64|96|128)(?=$|[_.])", opcode):
            widths[int(bits[1])] += 1
        else:
            widths[8 if "byte" in opcode else 16 if "short" in opcode else 32] += 1
    return widths


def trips(instructions: list[str]) -> int:
    """Serial trips to memory on AMD: runs of loads with no wait for a load inside."""
    events = (
        "L" if re.match(_GLOBAL_LOAD, each) else "W" if re.search(_WAIT_FOR_LOADS, each) else ""
        for each in instructions
    )
    return len(re.findall("L+", "".join(events)))
