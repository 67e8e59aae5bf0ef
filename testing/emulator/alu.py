"""Turn arithmetic and cross-lane instructions into functions of `Waves`."""

import re
from dataclasses import replace

import numpy as np

from testing.emulator.assembly import EmulatorError, parse_operand
from testing.emulator.operations import OPERATIONS, fma
from testing.emulator.waves import LANES, widen

_COLUMN = LANES % 16
_DPP_SOURCE_COLUMN = {
    "quad_perm": lambda order: _COLUMN & 12 | np.array(order)[_COLUMN & 3],
    "row_shl": lambda n: _COLUMN + n,
    "row_shr": lambda n: _COLUMN - n,
    "row_ror": lambda n: (_COLUMN - n) % 16,
    "row_xmask": lambda n: _COLUMN ^ n,
    "row_share": lambda n: np.full(32, n),
}


def table_operation(instruction):
    opcode = instruction.opcode
    if f"{opcode}+clamp" in OPERATIONS and instruction.modifiers.pop("clamp", False):
        opcode += "+clamp"
    entry = OPERATIONS.get(opcode) or OPERATIONS.get(opcode.replace("v_dual_", "v_"))
    if entry is None:
        raise EmulatorError("unknown opcode")
    result_kinds, source_kinds, function = entry
    written = list(instruction.operands)

    def bind(kind):
        kind, _, implied = kind.partition("@")
        if not implied:
            return written.pop(0), kind
        return results[0][0] if implied == "0" else parse_operand(implied), kind

    results = [bind(kind) for kind in result_kinds]
    sources = [bind(kind) for kind in source_kinds]
    if written:
        raise EmulatorError("too many operands")
    if any(kind[1:] == "16" for _, kind in sources):
        selects = instruction.modifiers.pop("op_sel", [0] * 4)
        sources = [_select_half(*pair) for pair in zip(sources, [*selects, 0], strict=False)]
        results[0] = _select_half(results[0], selects[-1] * (len(selects) > len(sources)))
    shuffle = _dpp(instruction.modifiers)

    def run(waves):
        values, enabled = [waves.read(*source) for source in sources], True
        if shuffle:
            values[0], enabled = shuffle(waves, values[0])
        outputs = function(*values)
        # Copies, because an output may be a view of a register that another output overwrites.
        outputs = [outputs] if len(results) == 1 else [output.copy() for output in outputs]
        for result, output in zip(results, outputs, strict=True):
            waves.write(*result, output, enabled)

    return run


def _select_half(bound, high):
    operand, kind = bound
    return replace(operand, half=1) if high else operand, kind


def _dpp(modifiers):
    """The first source comes from another lane of its row of 16; lanes with none may be off."""
    control = next((name for name in _DPP_SOURCE_COLUMN if name in modifiers), None)
    if control is None:
        return None
    column = _DPP_SOURCE_COLUMN[control](modifiers.pop(control))
    source, in_row = LANES & 16 | column & 15, (column >= 0) & (column < 16)
    rows, banks = modifiers.pop("row_mask"), modifiers.pop("bank_mask")
    enabled = (rows >> LANES // 16 & banks >> _COLUMN // 4 & 1).astype(bool)
    zero_fill = bool(modifiers.pop("bound_ctrl", 0))

    def shuffle(waves, value):
        valid = in_row if waves.active is True else in_row & waves.active[:, source]
        return np.where(valid, value[:, source], 0), enabled & (valid | zero_fill)

    return shuffle


def _halves(instruction, sources):
    """The 16-bit operands that feed the low result, and those that feed the high one."""

    def side(select, default, negate):
        selects = instruction.modifiers.pop(select, [default] * 3)
        negates = instruction.modifiers.pop(negate, [0] * 3)
        return [
            replace(operand, half=half, negate=bool(sign))
            for operand, half, sign in zip(sources, selects, negates, strict=False)
        ]

    return side("op_sel", 0, "neg_lo"), side("op_sel_hi", 1, "neg_hi")


def packed(instruction, name):
    target, *sources = instruction.operands
    name += "+clamp" * bool(instruction.modifiers.pop("clamp", False))
    entry = OPERATIONS.get(f"v_{name}") or OPERATIONS.get("v_" + name.replace("_", "_nc_"))
    if entry is None:
        raise EmulatorError("unknown opcode")
    (kind,), _, function = entry
    if kind != "f16" and any(type(source.value) is float for source in sources):
        raise EmulatorError("an inline float as a pair of integers is not modelled")
    sides = _halves(instruction, sources)
    targets = replace(target, half=0), replace(target, half=1)

    def run(waves):
        outputs = [function(*(waves.read(source, kind) for source in side)) for side in sides]
        for half, output in zip(targets, outputs, strict=True):
            waves.write(half, kind, output)

    return run


def dot2(instruction, kind):
    target, a, b, addend = [*instruction.operands, instruction.operands[0]][:4]
    if float in (type(a.value), type(b.value)):
        raise EmulatorError("an inline float as a pair is not modelled")
    sides = [[replace(operand, half=half) for operand in (a, b)] for half in (0, 1)]

    def run(waves):
        total = waves.read(addend, "f32")
        for side in sides:
            total = fma(*(widen(waves.read(operand, "u16"), kind) for operand in side), total)
        waves.write(target, "f32", total)

    return run


def fma_mix(instruction, half):
    target, *operands = instruction.operands
    selects = instruction.modifiers.pop("op_sel", [0] * 3)
    narrow = instruction.modifiers.pop("op_sel_hi", [0] * 3)
    sources = [
        (replace(operand, half=select), "f16") if is_narrow else (operand, "f32")
        for operand, select, is_narrow in zip(operands, selects, narrow, strict=True)
    ]
    result = (replace(target, half=int(half == "hi")), "f16") if half else (target, "f32")
    return lambda waves: waves.write(*result, fma(*(waves.read(*source) for source in sources)))


def wmma(instruction, kind):
    """D = A B + C on 16 x 16 tiles. A lane holds a row of A and a column of B, C and D."""
    d, a, b, c = instruction.operands
    gfx11 = a.count == 8

    def matrix(waves, operand):
        words = waves.v[operand.first : operand.first + operand.count].transpose(1, 2, 0)
        first, second = words[:, :16], words[:, 16:]
        if gfx11 and not np.array_equal(first, second):
            raise EmulatorError("gfx11 needs the same WMMA operand in both halves of a wave")
        words = first if gfx11 else np.concatenate([first, second], 2)
        return widen(np.ascontiguousarray(words).view(np.uint16), kind).astype(np.float64)

    def run(waves):
        if waves.active is not True:
            raise EmulatorError("WMMA needs every lane")
        product = matrix(waves, a) @ matrix(waves, b).transpose(0, 2, 1)
        if gfx11:  # the halves of a wave hold alternate rows, where gfx12's hold eight rows each
            product = product.reshape(-1, 8, 2, 16).transpose(1, 0, 2, 3)
        else:
            product = product.reshape(-1, 2, 8, 16).transpose(2, 0, 1, 3)
        addend = waves.v[c.first : c.first + 8].view(np.float32) if c.file else waves.read(c, "f32")
        waves.v[d.first : d.first + 8].view(np.float32)[:] = product.reshape(8, -1, 32) + addend

    return run


def gather_lanes(waves, operand, lanes, from_inactive=False):
    values = waves.read(operand, "u32")
    if not from_inactive:
        values = np.where(waves.active, values, 0)
    shape = waves.v.shape[1:]
    return np.take_along_axis(np.broadcast_to(values, shape), np.broadcast_to(lanes, shape), 1)


def permlane(instruction, across):
    target, source, low, high = instruction.operands
    from_inactive, zero_fill = instruction.modifiers.pop("op_sel", [0, 0])[:2]
    row = LANES & 16 ^ (16 if across else 0)

    def run(waves):
        if waves.active is not True and not (from_inactive or zero_fill):
            raise EmulatorError("reading an inactive lane is not modelled")
        selectors = np.where(LANES & 8, waves.read(high, "u32"), waves.read(low, "u32"))
        lanes = row | selectors >> LANES % 8 * 4 & 15
        waves.write(target, "u32", gather_lanes(waves, source, lanes, from_inactive))

    return run


def read_lane(instruction, first):
    target, source, *lane = instruction.operands

    def run(waves):
        if first:
            index = np.atleast_2d(waves.active).argmax(1, keepdims=True)
        else:
            index = waves.read(*lane, "u32") & 31
        waves.write(target, "u32", gather_lanes(waves, source, index, from_inactive=True))

    return run


def write_lane(instruction):
    target, source, lane = instruction.operands

    def run(waves):
        chosen = waves.read(lane, "u32") & 31 == LANES
        np.copyto(waves.v[target.first], waves.read(source, "u32"), where=chosen)

    return run


DECODERS = {
    re.compile(r"v_pk_(\w+16)"): packed,
    re.compile(r"v_(?:dual_)?dot2(?:acc)?_f32_(b?f16)"): dot2,
    re.compile(r"v_fma_mix(?:_f32|(lo|hi)_f16)"): fma_mix,
    re.compile(r"v_wmma_f32_16x16x16_(b?f16)"): wmma,
    re.compile(r"v_permlane(x?)16_b32"): permlane,
    re.compile(r"v_read(first)?lane_b32"): read_lane,
    re.compile(r"v_writelane_b32"): write_lane,
}
