"""The decoder of FP4's codes: a sign, two bits of exponent and one of mantissa.

Under an fp16's sign and the last two bits of its exponent, a code is that number times 2**-14, with
no arithmetic. 0.5 is then subnormal. So a byte holds its first code where an fp16's high byte does,
and its second around that:

    bit     7   6   5   4   3   2   1   0
    first   s               e   e   m
    second      e   e   m               s   of the byte below, or of the word's last

The first codes of a word's bytes are columns 0, 4, 1 and 5, and the second ones 2, 6, 3 and 7.
"""

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core.element import E2M1
from vllm_asym_moe.core.kernels import amd, hopper
from vllm_asym_moe.core.kernels.unpack import half_of, halves

UNIT = tl.constexpr(2.0**-14)  # what the value 1 decodes to in a dot product
LIFT = tl.constexpr(2.0**10)  # makes a normal number of any subnormal fp16
_SIGNS = tl.constexpr(0x80808080 - 2**32)

# The eight magnitudes in bf16: times UNIT, with their low bytes in two words and then their high
# bytes; and times 16, in pairs. With less, the first pair would be an inline constant, on whose
# meaning for 16-bit integers LLVM and AMD's manual disagree.
_sizes = torch.tensor(E2M1, dtype=torch.bfloat16, device="cpu")
_bytes = (_sizes * UNIT.value).view(torch.uint8).view(8, 2)
_TABLE = tl.constexpr(tuple(_bytes.T.flatten().view(torch.int32).tolist()))
_PAIRS = tl.constexpr(tuple((16 * _sizes).view(torch.int32).tolist()))
_LOW_BYTES, _HIGH_BYTES = tl.constexpr(0x06040200), tl.constexpr(0x07050301)


@triton.jit
def _rotated(word: tl.tensor) -> tl.tensor:
    """By one bit to the right, which brings the second codes' signs to the top of their bytes."""
    return (word.to(tl.uint32) >> 1).to(tl.int32) | word << 31


@triton.jit
def _fp16_pair(word: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    """Columns 2 * PAIR and 2 * PAIR + 1, times UNIT."""
    if PAIR % 2:
        word = _rotated(word) & _SIGNS | word >> 3 & ~_SIGNS
    if PAIR < 2:
        word <<= 8
    return word & (0x8E008E00 - 2**32)


@triton.jit
def _bf16_pair(word: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    """Likewise at the bottom of bf16: times 2**-126, with e e m in bits 8 to 6."""
    SHIFT: tl.constexpr = (5, 2, -3, -6)[PAIR]
    sizes = word << SHIFT if SHIFT > 0 else word >> -SHIFT
    signs = (_rotated(word) if PAIR % 2 else word) << (8 if PAIR < 2 else 0)
    return signs & (0x80008000 - 2**32) | sizes & 0x01C001C0


@triton.jit
def _looked_up(word: tl.tensor, table: tl.tuple, FENCE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """All four pairs in bf16, with the magnitudes of a table like _TABLE.

    First and second codes take turns, which the fence keeps, so RDNA waits for no recent result.
    """
    rotated = _rotated(word)
    first, second = rotated & 0x07070707, word >> 4 & 0x07070707
    high1 = amd.pick_bytes(table[2], table[3], first)
    high2 = amd.pick_bytes(table[2], table[3], second)
    low1 = amd.pick_bytes(table[0], table[1], first)
    low2 = amd.pick_bytes(table[0], table[1], second)
    high1, high2 = high1 | word & _SIGNS, high2 | rotated & _SIGNS
    if FENCE:
        amd.fence()
    pairs = ()
    for odd in tl.static_range(2):
        order = _word(0x07030501 if odd else 0x06020400)
        pairs += amd.pick_bytes(low1, high1, order), amd.pick_bytes(low2, high2, order)  # type: ignore
    return pairs


@triton.jit
def _scaled_table(scale: tl.tensor) -> tuple[tl.tensor, ...]:
    """The magnitudes times 2**-126 times a power of two in bf16, by lowering their exponents."""
    step = ((127 + 126 + 4) << 7) - scale.to(tl.uint16, bitcast=True)
    pairs = [amd.lower2(_word(_PAIRS[i]), step) for i in (0, 1, 2, 3)]
    low, high = _word(_LOW_BYTES), _word(_HIGH_BYTES)
    return (
        amd.pick_bytes(pairs[0], pairs[1], low),
        amd.pick_bytes(pairs[2], pairs[3], low),
        amd.pick_bytes(pairs[0], pairs[1], high),
        amd.pick_bytes(pairs[2], pairs[3], high),
    )


@triton.jit
def _word(VALUE: tl.constexpr) -> tl.tensor:
    return tl.full([], VALUE, tl.int32)


@triton.jit
def _in_float32(word: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return half_of(_fp16_pair(word, COLUMN // 2), COLUMN % 2, tl.float16).to(tl.float32)


@triton.jit
def value(word: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return _in_float32(word, COLUMN) * (1 / UNIT)


@triton.jit
def run_by_dot2(words: tl.tuple, x: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """sum(code * x) * UNIT"""
    dot = tl.zeros(words[0].shape, tl.float32)
    for w in tl.static_range(len(words)):
        if dtype == tl.bfloat16:  # a dot product with `_bf16_pair` would underflow
            pairs = _looked_up(words[w], [_word(_TABLE[i]) for i in (0, 1, 2, 3)], FENCE=True)
        for i in tl.static_range(4):
            codes = pairs[i] if dtype == tl.bfloat16 else _fp16_pair(words[w], i)
            dot = amd.dot2(codes, x[4 * w + i][:, None], dot, dtype)
    return dot


@triton.jit
def run_in_float32(words: tl.tuple, x: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """sum(code * x) * UNIT"""
    dot = tl.zeros(words[0].shape, tl.float32)
    for k in tl.static_range(2 * len(x)):
        factor = half_of(x[k // 2], k % 2, dtype).to(tl.float32)
        dot = tl.fma(_in_float32(words[k // 8], k % 8), factor[:, None], dot)
    return dot


@triton.jit
def scaled_pair(
    word: tl.tensor,
    scale: tl.tensor,
    PAIR: tl.constexpr,
    FLUSHES: tl.constexpr,
    TARGET: tl.constexpr,
) -> tl.tensor:
    """code * scale * the smallest normal number of the scale's dtype. With FLUSHES, times LIFT."""
    dtype: tl.constexpr = scale.dtype
    pair = _bf16_pair(word, PAIR) if dtype == tl.bfloat16 else _fp16_pair(word, PAIR)
    if TARGET.variant == "amd" and dtype == tl.bfloat16:  # which has no product in bf16
        return halves(_looked_up(word, _scaled_table(scale), FENCE=False)[PAIR], dtype)
    elif TARGET.variant == "amd":
        if FLUSHES:
            pair = amd.multiply2(pair, tl.full([], LIFT, dtype))
        return halves(amd.multiply2(pair, scale), dtype)
    elif TARGET.variant == "hopper":
        return halves(hopper.multiply2(pair, scale), dtype)
    else:
        return halves(pair, dtype) * (LIFT if FLUSHES else 1.0) * tl.join(scale, scale)
