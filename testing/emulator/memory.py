"""Tensors, LDS, and the instructions that move data between them and registers."""

import ctypes
import re
from dataclasses import replace

import numpy as np

from testing.emulator.alu import gather_lanes
from testing.emulator.assembly import EmulatorError, Operand
from testing.emulator.waves import LANES

# Each tensor has an address range to itself, so that no overrun can land in another. It starts
# just under a multiple of 2^32, so that address arithmetic which drops a carry goes wrong.
_RANGE_BITS = 40
_START = 2**39 - 256
_MASKED = 0x8000_0000  # the buffer offset with which Triton switches a lane off


class Memory:
    def __init__(self):
        self.ranges = {}
        self.lds = np.empty((0, 0), np.uint8)  # [programs, bytes]

    def map(self, name, data, alignment=0):
        """Give `data` (bytes, as an array) an address."""
        index = len(self.ranges) + 1
        start = (index << _RANGE_BITS) + _START + alignment
        self.ranges[index] = name, start, data
        return start

    def map_tensor(self, name, tensor):
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        size = (last + 1) * tensor.element_size() if tensor.numel() else 0
        data = np.frombuffer((ctypes.c_uint8 * size).from_address(tensor.data_ptr()), np.uint8)
        return self.map(name, data, tensor.data_ptr() % 256)

    def locate(self, addresses, size):
        """The one tensor that holds all of `addresses`, and their offsets in it."""
        low, high = int(addresses.min()), int(addresses.max()) + size
        if low >> _RANGE_BITS not in self.ranges:
            raise EmulatorError(f"address {low:#x} is outside every tensor")
        name, start, data = self.ranges[low >> _RANGE_BITS]
        if low < start or high > start + len(data):
            span = f"bytes {low - start} to {high - start}"
            raise EmulatorError(f"{span} reach outside `{name}`, which has {len(data)}")
        return data, addresses - start

    def locate_lds(self, addresses, programs, size):
        if int(addresses.max()) + size > self.lds.shape[1]:
            raise EmulatorError(f"byte {addresses.max()} is outside LDS")
        return self.lds.reshape(-1), programs * self.lds.shape[1] + addresses


def _items(data, size):
    """A view with an item of `size` bytes starting at every byte."""
    return np.ndarray(len(data) - size + 1, f"V{size}", data, strides=(1,))


def _transfer(loading, half, item, registers, locate):
    """`locate(waves, size)` gives the lanes that take part, and `(data, offsets)` for them."""
    size = int(item[1:]) // 8
    if half:
        registers = replace(registers, half=1 if half.endswith("hi") else registers.half or 0)

    def load(waves):
        lanes, place = locate(waves, size)
        loaded = np.zeros(lanes.shape, f"V{size}")
        if place:
            loaded[lanes] = _items(place[0], size)[place[1]]
        if size < 4:
            values = loaded.view(f"{'i' if item[0] == 'i' else 'u'}{size}")
            waves.write(registers, "u16" if half else "u32", values)
        else:
            words = loaded.view(np.uint32).reshape(*lanes.shape, -1).transpose(2, 0, 1)
            np.copyto(waves.v[registers.first :][: size // 4], words, where=waves.active)

    def store(waves):
        lanes, place = locate(waves, size)
        if place:
            words = waves.v[registers.first :][: -(-size // 4)].transpose(1, 2, 0)[lanes]
            start = 2 * (registers.half or 0)
            values = np.ascontiguousarray(words).view(np.uint8)[:, start : start + size]
            _items(place[0], size)[place[1]] = values.view(f"V{size}")[:, 0]

    return (load, registers.footprint) if loading else (store, 0)


def _active(waves):
    return np.broadcast_to(waves.active, waves.v.shape[1:])


def _in_tensor(waves, lanes, addresses, size):
    addresses = np.broadcast_to(addresses, lanes.shape)[lanes]
    return lanes, waves.memory.locate(addresses, size) if addresses.size else None


def _counted(counter, run, footprint):
    def counted_run(waves):
        run(waves)
        waves.issue(counter, footprint)

    counted_run.loads = footprint
    return counted_run


def _vector_memory(instruction, direction, half, item, data, locate):
    for cache_policy in ("glc", "slc", "dlc", "th", "scope"):
        instruction.modifiers.pop(cache_policy, None)
    run, footprint = _transfer(direction == "load", half, item, data, locate)
    return _counted("load", run, footprint) if direction == "load" else run


def buffer_access(instruction, direction, half, item):
    data, lane_offset, resource, scalar_offset = instruction.operands
    constant = instruction.modifiers.pop("offset", 0)
    if not instruction.modifiers.pop("offen", False):
        lane_offset = Operand("")

    def locate(waves, size):
        base = waves.read(replace(resource, count=2), "i64")
        if (base >> 48).any():
            raise EmulatorError("a buffer with a stride is not modelled")
        offsets = waves.read(lane_offset, "u32") + np.uint32(constant)
        lanes = _active(waves) & (offsets < waves.s[resource.first + 2])
        # The card would drop any offset past the range, and so hide a negative one.
        if (_active(waves) & ~lanes & (offsets >> 16 != _MASKED >> 16)).any():
            raise EmulatorError("an offset is outside the buffer's range")
        return _in_tensor(waves, lanes, base + waves.read(scalar_offset, "u32") + offsets, size)

    return _vector_memory(instruction, direction, half, item, data, locate)


def global_access(instruction, direction, half, item):
    data, address, base = instruction.operands
    if direction == "store":
        data, address = address, data
    constant = instruction.modifiers.pop("offset", 0)

    def locate(waves, size):
        addresses = waves.read(address, "i64") + constant
        if base.file:
            addresses = addresses + waves.read(base, "i64")
        return _in_tensor(waves, _active(waves), addresses, size)

    return _vector_memory(instruction, direction, half, item, data, locate)


def scalar_load(instruction, item):
    target, base, offset = instruction.operands
    constant, size = instruction.modifiers.pop("offset", 0), int(item[1:]) // 8

    def run(waves):
        addresses = waves.read(base, "i64") + waves.read(offset, "i64") + constant
        data, offsets = waves.memory.locate(addresses & -min(size, 4), size)
        words = _items(data, size)[offsets].view(f"{item[0]}{size}" if size < 4 else np.uint32)
        waves.s[target.first :][: target.count] = words.T[..., None]

    return _counted("km", run, target.footprint)


def spill(instruction, direction):
    """Spilled words are kept as further registers, counted from the end."""
    data = [operand for operand in instruction.operands if operand.value != "off"]
    if len(data) != 1:
        raise EmulatorError("scratch memory at a computed address is not modelled")
    (data,), first = data, instruction.modifiers.pop("offset", 0) // 4
    instruction.modifiers.pop("th", None)

    def run(waves):
        pair = waves.v[data.first :][: data.count], waves.v[::-1][first:][: data.count]
        np.copyto(*(pair if direction == "load" else pair[::-1]), where=waves.active)

    return _counted("load", run, data.footprint) if direction == "load" else run


def lds_access(instruction, direction, paired, stride64, item, half):
    loading = direction == "load"
    address, *data = instruction.operands[::-1] if loading else instruction.operands
    if paired:
        step = int(item[1:]) // 8 * (64 if stride64 else 1)
        constants = [step * instruction.modifiers.pop(f"offset{i}", 0) for i in (0, 1)]
        if loading:
            count = data[0].count // 2
            data = [Operand("v", data[0].first + i * count, count) for i in (0, 1)]
    else:
        constants = [instruction.modifiers.pop("offset", 0)]

    def locator(constant):
        def locate(waves, size):
            lanes = _active(waves)
            addresses = (waves.read(address, "u32") + np.uint32(constant))[lanes]
            programs = np.broadcast_to(waves.program, lanes.shape)[lanes]
            return lanes, addresses.size and waves.memory.locate_lds(addresses, programs, size)

        return locate

    parts = [
        _transfer(loading, half, item, registers, locator(constant))
        for registers, constant in zip(data, constants, strict=True)
    ]
    parts.sort(key=lambda part: bool(part[1] & address.footprint))  # overwrite the address last

    def run(waves):
        for part, _ in parts:
            part(waves)

    return _counted("ds", run, sum(footprint for _, footprint in parts))


def lds_add(instruction):
    (address, data), constant = instruction.operands, instruction.modifiers.pop("offset", 0)

    def run(waves):
        if (lanes := _active(waves)).any():
            addresses = (waves.read(address, "u32") + np.uint32(constant))[lanes]
            programs = np.broadcast_to(waves.program, lanes.shape)[lanes]
            lds, offsets = waves.memory.locate_lds(addresses, programs, 4)
            np.add.at(lds.view(np.uint32), offsets // 4, waves.read(data, "u32")[lanes])

    return _counted("ds", run, 0)


def lds_permute(instruction):
    target, address, source = instruction.operands
    constant = instruction.modifiers.pop("offset", 0)

    def run(waves):
        lanes = waves.read(address, "u32") + constant >> 2 & 31
        waves.write(target, "u32", gather_lanes(waves, source, lanes))

    return _counted("ds", run, target.footprint)


def lds_swizzle(instruction):
    target, source = instruction.operands
    pattern = re.fullmatch(r"swizzle\((SWAP|BROADCAST),(.*)\)", instruction.modifiers.pop("offset"))
    if pattern is None:
        raise EmulatorError("unknown swizzle")
    size, *lane = map(int, pattern[2].split(","))
    lanes = LANES & -size | lane[0] if lane else LANES ^ size

    def run(waves):
        waves.write(target, "u32", gather_lanes(waves, source, lanes))

    return _counted("ds", run, target.footprint)


_ITEM = r"([biu](?:8|16|32|64|96|128|256|512))"
DECODERS = {
    re.compile(rf"buffer_(load|store)(_d16(?:_hi)?)?_{_ITEM}"): buffer_access,
    re.compile(rf"global_(load|store)(_d16(?:_hi)?)?_{_ITEM}"): global_access,
    re.compile(r"scratch_(load|store)_b(?:32|64|96|128)"): spill,
    re.compile(rf"s_load_{_ITEM}"): scalar_load,
    re.compile(rf"ds_(load|store)(_2addr)?(_stride64)?_{_ITEM}(_d16(?:_hi)?)?"): lds_access,
    re.compile(r"ds_add_u32"): lds_add,
    re.compile(r"ds_bpermute_b32"): lds_permute,
    re.compile(r"ds_swizzle_b32"): lds_swizzle,
}
