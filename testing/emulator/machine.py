"""Start a launch's waves as the card would: arguments in memory, ids in registers."""

import functools
import math
import re
import struct

import numpy as np

from testing.emulator.assembly import NAMED_REGISTERS, EmulatorError
from testing.emulator.memory import Memory
from testing.emulator.program import Program
from testing.emulator.waves import LANES, Waves

_WAVES_AT_ONCE = 512  # enough to hide Python's overhead, few enough to stay in the CPU's cache
_SCALAR_FORMATS = {"i1": "?", "u1": "?", "i32": "i", "u32": "I", "i64": "q", "fp32": "f"}
_ARGUMENT = re.compile(r"\.offset:\s+(\d+)\s+\.size:\s+\d+\s+\.value_kind:\s+(\w+)")
_decode = functools.lru_cache(maxsize=64)(Program)


def execute(launch, assembly=None):
    """Run a `Launch` on its CPU tensors. `assembly` replaces the kernel's own."""
    assembly = assembly or launch.kernel.asm["amdgcn"]
    metadata = launch.kernel.metadata
    if not metadata.target.arch.startswith(("gfx11", "gfx12")):
        raise EmulatorError(f"{metadata.target.arch} is not gfx11 or gfx12")
    if max(launch.grid[1:]) >= 2**16:
        raise EmulatorError(f"grid {launch.grid}: the card keeps 16 bits of the later axes")
    try:
        program = _decode(assembly)
        memory = Memory()
        arguments = _map_arguments(launch, assembly, memory)
        total, at_once = math.prod(launch.grid), _WAVES_AT_ONCE // metadata.num_warps
        for first in range(0, total, at_once):
            programs = np.arange(first, min(first + at_once, total))
            memory.lds = np.full((len(programs), metadata.shared), 0xFF, np.uint8)
            program.run(_start_waves(launch, assembly, programs, memory, arguments))
    except EmulatorError as error:
        raise EmulatorError(f"{launch.name} on {metadata.target.arch}: {error}") from None


def _flatten(name, kind, value):
    if isinstance(kind, tuple):
        for index, pair in enumerate(zip(kind, value, strict=True)):
            yield from _flatten(f"{name}[{index}]", *pair)
    elif kind != "constexpr":
        yield name, kind, value


def _map_arguments(launch, assembly, memory):
    places = _ARGUMENT.findall(assembly)
    # The compiler may read on to the end of a 64-byte line.
    block = bytearray(_setting(assembly, "kernarg_size") + 64)
    offsets = (int(offset) for offset, _ in places)
    for parameter, signature in launch.kernel.src.signature.items():
        for name, kind, value in _flatten(parameter, signature, launch.arguments[parameter]):
            if kind.startswith("*"):
                struct.pack_into("Q", block, next(offsets), memory.map_tensor(name, value))
            else:
                struct.pack_into(_SCALAR_FORMATS[kind], block, next(offsets), value)
    for offset, kind in places:
        if kind.startswith("hidden_block_count_"):
            struct.pack_into("I", block, int(offset), launch.grid["xyz".index(kind[-1])])
    return memory.map("the arguments", np.frombuffer(block, np.uint8))


def _setting(assembly, name):
    return int(re.search(rf"\.amdhsa_{name} (\d+)", assembly)[1])


def _start_waves(launch, assembly, programs, memory, arguments):
    setting = functools.partial(_setting, assembly)
    per_program = launch.kernel.metadata.num_warps
    registers = setting("next_free_vgpr") + setting("private_segment_fixed_size") // 4
    waves = Waves(len(programs) * per_program, registers, memory)
    waves.program, wave = np.divmod(np.arange(len(programs) * per_program)[:, None], per_program)
    x, y, z = np.unravel_index(programs[waves.program], launch.grid, order="F")
    waves.v[0] = wave * 32 + LANES
    first = 2 * (setting("user_sgpr_dispatch_ptr") + setting("user_sgpr_queue_ptr"))
    waves.s[first + 1], waves.s[first] = divmod(arguments, 2**32)
    if launch.kernel.metadata.target.arch.startswith("gfx12"):
        for name, value in {"ttmp9": x, "ttmp7": z << 16 | y, "ttmp8": wave << 25}.items():
            waves.s[NAMED_REGISTERS[name]] = value
    else:
        ids = {"x": x, "y": y, "z": z}
        wanted = [ids[axis] for axis in ids if setting(f"system_sgpr_workgroup_id_{axis}")]
        waves.s[setting("user_sgpr_count") :][: len(wanted)] = wanted
    return waves
