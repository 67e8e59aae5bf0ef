"""What each arithmetic instruction computes.

A signature lists the kinds of the results and of the sources, in the order of the assembly text.
`kind@register` is an operand that the text leaves out, and `@0` is the destination read again.
"""

# ruff: noqa: E501  (a table: one instruction a line)

import itertools
import operator

import numpy as np

OPERATIONS = {}
_SHORTHAND = {"scc": "u32@scc", "exec": "u32@exec_lo"}


def define(opcodes, signature, function):
    results, sources = (
        [_SHORTHAND.get(kind, kind) for kind in side.split()] for side in signature.split("<-")
    )
    for opcode in opcodes.split():
        OPERATIONS[opcode] = results, sources, function


def wide(a):
    return a.astype(np.int64)


def identity(a):
    return a


def fma(a, b, c):
    return a.astype(np.float64) * b + c


def _amount(a, by):
    return (by & 8 * a.itemsize - 1).astype(a.dtype)


def left(a, by):
    return a << _amount(a, by)


def right(a, by):
    return a >> _amount(a, by)


def low24(a):
    return a << 8 >> 8


def bit_field(a, start, width):
    spare = (8 * a.itemsize - np.minimum(width, 8 * a.itemsize)).astype(a.dtype)
    return np.where(width == 0, 0, right(a, start) << spare >> spare)


def permute_bytes(high, low, selectors):
    both, result = high.astype(np.uint64) << 32 | low, 0
    for shift in (0, 8, 16, 24):
        selector = selectors >> shift & 255
        byte = both >> selector * 8 & 255
        if (selector > 7).any():
            sign = (both >> (selector & 3) * 16 + 15 & 1) * 255
            constant = (selector > 12) * np.uint64(255)
            byte = np.where(selector < 8, byte, np.where(selector < 12, sign, constant))
        result = result | byte << shift
    return result


def truncate(a, dtype):
    limits = np.iinfo(dtype)
    return np.clip(np.nan_to_num(a.astype(np.float64)), limits.min, limits.max).astype(dtype)


def is_in_class(a, classes):
    size = np.abs(a)
    rank = (size > 0).astype(np.uint32) + (size >= 2.0**-126) + np.isinf(size)
    return classes >> np.where(np.isnan(a), 1, np.where(np.signbit(a), 5 - rank, 6 + rank)) & 1 > 0


def with_carry(total):
    return total, total >> 32 != 0


def with_overflow(total):
    return total, total != total.astype(np.int32)


def with_nonzero(function):
    return lambda *sources: (result := function(*sources), result != 0)


def reverse(function):
    return lambda a, b: function(b, a)


LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "and_not1": lambda a, b: a & ~b,
    "or_not1": lambda a, b: a | ~b,
    "xnor": lambda a, b: ~(a ^ b),
}
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
COMPARISONS |= {"lg": lambda a, b: (a < b) | (a > b), "o": lambda a, b: (a == a) & (b == b)}
COMPARISONS |= {
    "u" if name == "o" else f"n{name}": lambda a, b, test=test: ~test(a, b)
    for name, test in COMPARISONS.items()
}
ARITHMETIC = {"add": operator.add, "sub": operator.sub, "subrev": reverse(operator.sub)}
NARROW_KINDS = ("i16", "u16", "f16", "i32", "u32", "f32")
EXTREMES = {"min": np.fmin, "max": np.fmax}

# fmt: off
# Scalar integers
for name, function in LOGIC.items():
    define(f"s_{name}_b32", "u32 scc <- u32 u32", with_nonzero(function))
    define(f"s_{name}_b64", "u64 scc <- u64 u64", with_nonzero(function))
    define(f"s_{name}_saveexec_b32", "u32 exec scc <- u32 exec",
           lambda a, old, function=function: (old, *with_nonzero(function)(a, old)))
for bits in (32, 64):
    define(f"s_mov_b{bits}", f"u{bits} <- u{bits}", identity)
    define(f"s_not_b{bits}", f"u{bits} scc <- u{bits}", with_nonzero(operator.invert))
    define(f"s_cselect_b{bits}", f"u{bits} <- u{bits} u{bits} scc", lambda a, b, scc: np.where(scc, a, b))
    define(f"s_lshl_b{bits}", f"u{bits} scc <- u{bits} u32", with_nonzero(left))
    define(f"s_lshr_b{bits}", f"u{bits} scc <- u{bits} u32", with_nonzero(right))
    define(f"s_ashr_i{bits}", f"i{bits} scc <- i{bits} u32", with_nonzero(right))
for kind in ("i32", "u32"):
    define(f"s_min_{kind}", f"{kind} scc <- {kind} {kind}", lambda a, b: (np.fmin(a, b), a < b))
    define(f"s_max_{kind}", f"{kind} scc <- {kind} {kind}", lambda a, b: (np.fmax(a, b), a >= b))
    define(f"s_mul_hi_{kind} v_mul_hi_{kind}", f"{kind} <- {kind} {kind}", lambda a, b: wide(a) * b >> 32)
for kind in ("i32", "u32", "i64", "u64"):
    define(f"s_bfe_{kind}", f"{kind} scc <- {kind} u32", with_nonzero(lambda a, b: bit_field(a, b, b >> 16 & 127)))
for n in (1, 2, 3, 4):
    define(f"s_lshl{n}_add_u32", "u32 scc <- u32 u32", lambda a, b, n=n: with_carry((wide(a) << n) + b))
define("s_add_u32 s_add_co_u32", "u32 scc <- u32 u32", lambda a, b: with_carry(wide(a) + b))
define("s_sub_u32 s_sub_co_u32", "u32 scc <- u32 u32", lambda a, b: with_carry(wide(a) - b))
define("s_addc_u32 s_add_co_ci_u32", "u32 scc <- u32 u32 scc", lambda a, b, c: with_carry(wide(a) + b + c))
define("s_subb_u32 s_sub_co_ci_u32", "u32 scc <- u32 u32 scc", lambda a, b, c: with_carry(wide(a) - b - c))
define("s_add_i32 s_add_co_i32", "i32 scc <- i32 i32", lambda a, b: with_overflow(wide(a) + b))
define("s_sub_i32 s_sub_co_i32", "i32 scc <- i32 i32", lambda a, b: with_overflow(wide(a) - b))
define("s_addk_i32 s_addk_co_i32", "i32 scc <- i16 i32@0", lambda k, a: with_overflow(wide(a) + k))
define("s_mulk_i32", "i32 <- i16 i32@0", operator.mul)
define("s_movk_i32 s_sext_i32_i16", "i32 <- i16", identity)
define("s_mul_i32 v_mul_lo_u32", "u32 <- u32 u32", operator.mul)
define("s_add_nc_u64", "u64 <- u64 u64", operator.add)
define("s_sub_nc_u64", "u64 <- u64 u64", operator.sub)
define("s_mul_u64", "u64 <- u64 u64", operator.mul)
define("s_abs_i32", "i32 scc <- i32", with_nonzero(np.abs))
define("s_bitcmp0_b32", "scc <- u32 u32", lambda a, b: ~right(a, b) & 1)
define("s_bitcmp1_b32", "scc <- u32 u32", lambda a, b: right(a, b) & 1)
define("s_bitset0_b32", "u32 <- u32 u32@0", lambda bit, a: a & ~left(np.ones_like(a), bit))
define("s_bitset1_b32", "u32 <- u32 u32@0", lambda bit, a: a | left(np.ones_like(a), bit))
define("s_brev_b32 v_bfrev_b32", "u32 <- u32", lambda a: sum((a >> i & 1) << 31 - i for i in range(32)))

# Comparisons
for (name, test), kind in itertools.product(COMPARISONS.items(), (*NARROW_KINDS, "i64", "u64")):
    define(f"s_cmp_{name}_{kind}", f"scc <- {kind} {kind}", test)
    define(f"s_cmpk_{name}_{kind}", f"scc <- {kind} {kind[0]}16", test)
    define(f"v_cmp_{name}_{kind}", f"mask <- {kind} {kind}", test)
    define(f"v_cmpx_{name}_{kind}", f"mask@exec_lo <- {kind} {kind}", test)
define("v_cmp_class_f32", "mask <- f32 u32", is_in_class)

# Vector integers
for bits in (16, 32):
    u, i = f"u{bits}", f"i{bits}"
    define(f"v_mov_b{bits}", f"{u} <- {u}", identity)
    define(f"v_not_b{bits}", f"{u} <- {u}", operator.invert)
    define(f"v_cndmask_b{bits}", f"{u} <- {u} {u} mask", lambda a, b, mask: np.where(mask, b, a))
    for name, function in LOGIC.items():
        define(f"v_{name}_b{bits}", f"{u} <- {u} {u}", function)
    for name, function in ARITHMETIC.items():
        define(f"v_{name}_nc_{u} v_{name}_nc_{i}", f"{u} <- {u} {u}", function)
for bits, by in ((16, "u16"), (32, "u32"), (64, "u32")):
    define(f"v_lshlrev_b{bits}", f"u{bits} <- {by} u{bits}", reverse(left))
    define(f"v_lshrrev_b{bits}", f"u{bits} <- {by} u{bits}", reverse(right))
    define(f"v_ashrrev_i{bits}", f"i{bits} <- {by} i{bits}", reverse(right))
for name, function in ARITHMETIC.items():
    carry_in = operator.add if name == "add" else operator.sub
    define(f"v_{name}_co_u32", "u32 mask <- u32 u32", lambda a, b, f=function: with_carry(f(wide(a), b)))
    define(f"v_{name}_co_ci_u32", "u32 mask <- u32 u32 mask",
           lambda a, b, c, f=function, g=carry_in: with_carry(g(f(wide(a), b), c)))
for s in "iu":
    define(f"v_mul_{s}32_{s}24", f"{s}32 <- {s}32 {s}32", lambda a, b: low24(a) * low24(b))
    define(f"v_mul_hi_{s}32_{s}24", f"{s}32 <- {s}32 {s}32", lambda a, b: wide(low24(a)) * low24(b) >> 32)
    define(f"v_mad_{s}32_{s}24", f"{s}32 <- {s}32 {s}32 {s}32", lambda a, b, c: low24(a) * low24(b) + c)
    define(f"v_mad_{s}32_{s}16", f"{s}32 <- {s}16 {s}16 {s}32", lambda a, b, c: wide(a) * b + c)
    define(f"v_mad_{s}16", f"{s}16 <- {s}16 {s}16 {s}16", lambda a, b, c: a * b + c)
    define(f"v_mad_{s}64_{s}32 v_mad_co_{s}64_{s}32", f"i64 u32 <- {s}32 {s}32 i64",
           lambda a, b, c: (wide(a) * b + c, np.full_like(a, 0x7FFF7FFF)))  # LLVM never reads the carry
    define(f"v_bfe_{s}32", f"{s}32 <- {s}32 u32 u32", lambda a, b, c: bit_field(a, b, c & 31))
define("v_dual_cndmask_b32", "u32 <- u32 u32 mask@vcc_lo", lambda a, b, mask: np.where(mask, b, a))
define("v_sub_nc_u32+clamp", "u32 <- u32 u32", lambda a, b: a - np.minimum(a, b))
define("v_sub_nc_u16+clamp", "u16 <- u16 u16", lambda a, b: a - np.minimum(a, b))
define("v_clz_i32_u32 s_clz_i32_u32", "i32 <- u32", lambda a: np.where(a, 32 - np.frexp(a)[1], -1))
define("v_mul_lo_u16", "u16 <- u16 u16", operator.mul)
define("v_bcnt_u32_b32", "u32 <- u32 u32", lambda a, b: np.bitwise_count(a) + b)
define("s_pack_ll_b32_b16 v_pack_b32_f16", "u32 <- u16 u16", lambda a, b: wide(b) << 16 | a)
for opcode, function in {
    "v_add3_u32": lambda a, b, c: a + b + c,
    "v_or3_b32": lambda a, b, c: a | b | c,
    "v_xor3_b32": lambda a, b, c: a ^ b ^ c,
    "v_and_or_b32": lambda a, b, c: a & b | c,
    "v_xad_u32": lambda a, b, c: (a ^ b) + c,
    "v_bfi_b32": lambda a, b, c: a & b | ~a & c,
    "v_lshl_add_u32": lambda a, b, c: left(a, b) + c,
    "v_lshl_or_b32": lambda a, b, c: left(a, b) | c,
    "v_add_lshl_u32": lambda a, b, c: left(a + b, c),
    "v_alignbit_b32": lambda a, b, c: (wide(a) << 32 | b) >> (c & 31),
    "v_perm_b32": permute_bytes,
}.items():
    define(opcode, "u32 <- u32 u32 u32", function)

# Extremes; gfx12 adds "_num" to the names of the float ones
for kind, num in itertools.product(NARROW_KINDS, ("", "_num")):
    three = f"{kind} <- {kind} {kind} {kind}"
    for name, f in EXTREMES.items():
        define(f"v_{name}{num}_{kind}", f"{kind} <- {kind} {kind}", f)
        define(f"v_{name}3{num}_{kind}", three, lambda a, b, c, f=f: f(f(a, b), c))
    define(f"v_minmax{num}_{kind}", three, lambda a, b, c: np.fmax(np.fmin(a, b), c))
    define(f"v_maxmin{num}_{kind}", three, lambda a, b, c: np.fmin(np.fmax(a, b), c))
    define(f"v_med3{num}_{kind}", three, lambda a, b, c: np.fmax(np.fmin(a, b), np.fmin(np.fmax(a, b), c)))

# Floats, which gfx11.5 and gfx12 also have as scalar instructions
for unit, f in itertools.product("sv", ("f16", "f32")):
    for name, function in (ARITHMETIC | {"mul": operator.mul}).items():
        define(f"{unit}_{name}_{f}", f"{f} <- {f} {f}", function)
    define(f"{unit}_fma_{f} {unit}_fmaak_{f} {unit}_fmamk_{f}", f"{f} <- {f} {f} {f}", fma)
    define(f"{unit}_fmac_{f}", f"{f} <- {f} {f} {f}@0", fma)
    for name, function in {"rndne": np.rint, "trunc": np.trunc, "floor": np.floor}.items():
        define(f"{unit}_{name}_{f}", f"{f} <- {f}", function)
for name, function in {"exp": np.exp2, "log": np.log2, "rcp": np.reciprocal, "rcp_iflag": np.reciprocal}.items():
    define(f"v_{name}_f32 v_s_{name}_f32", "f32 <- f32", function)
define("v_rsq_f32 v_s_rsq_f32", "f32 <- f32", lambda a: a**-0.5)
define("v_sqrt_f32", "f32 <- f32", np.sqrt)
define("v_ldexp_f32", "f32 <- f32 i32", np.ldexp)
# Division is a fixed sequence whose last step sees both operands, so that step does all of it.
define("v_div_scale_f32", "f32 u32 <- f32 f32 f32", lambda a, b, c: (a, np.zeros((1, 1))))
define("v_div_fmas_f32", "f32 <- f32 f32 f32", fma)
define("v_div_fixup_f32", "f32 <- f32 f32 f32", lambda estimate, below, above: above / below)

# Conversions
for to, source in ("f32", "f16"), ("f16", "f32"), ("f32", "i32"), ("f32", "u32"), ("f16", "i16"), ("f16", "u16"):
    define(f"v_cvt_{to}_{source} s_cvt_{to}_{source}", f"{to} <- {source}", identity)
define("v_cvt_u32_u16", "u32 <- u16", identity)
define("v_cvt_u32_f32 s_cvt_u32_f32", "u32 <- f32", lambda a: truncate(a, np.uint32))
define("v_cvt_i32_f32 s_cvt_i32_f32", "i32 <- f32", lambda a: truncate(a, np.int32))
for n in range(4):
    define(f"v_cvt_f32_ubyte{n}", "f32 <- u32", lambda a, n=n: a >> 8 * n & 255)
# fmt: on
