"""What the kernels ask of a word of codes, handed to the decoder of its element.

ELEMENT is a `core.element.Element`. `zero` has the words' zero points, or is None. A decoder may
leave a power of two in its results, of which the sums are rid once, after the loop over K.
"""

import triton
import triton.language as tl

from vllm_asym_moe.core.kernels import e2m1, e4m3, integers, scales
from vllm_asym_moe.core.kernels.unpack import concatenated


@triton.jit
def value(
    word: tl.tensor,
    zero: tl.tensor,
    COLUMN: tl.constexpr,
    ELEMENT: tl.constexpr,
    TARGET: tl.constexpr,
) -> tl.tensor:
    """One column of each word, in float32."""
    if ELEMENT.code == "e2m1":
        return e2m1.value(word, COLUMN)
    elif ELEMENT.code == "e4m3":
        return e4m3.value(word, COLUMN)
    else:
        return integers.value(word, zero, COLUMN, ELEMENT.bits, TARGET)


@triton.jit
def dot(
    words: tl.tuple,  # of int32 [T, 4], all of one group
    x: tl.tuple,  # of int32 [T], with two inputs in each
    zero: tl.tensor,  # int32 [T, 4]
    code_mask: tl.tensor,
    dtype: tl.constexpr,
    TILE: tl.constexpr,
    ELEMENT: tl.constexpr,
    TARGET: tl.constexpr,
) -> tl.tensor:
    """The decode kernel's arithmetic: a quad of rows times one token's inputs, float32 [T, 4]."""
    if ELEMENT.code == "e2m1":
        if TILE.dot2:
            return e2m1.run_by_dot2(words, x, dtype)
        else:
            return e2m1.run_in_float32(words, x, dtype)
    elif ELEMENT.code == "e4m3":
        return e4m3.run(words, x, dtype, TILE)
    elif TILE.dot2:
        return integers.run_by_dot2(words, x, zero, dtype)
    else:
        return integers.run_in_float32(words, x, zero, code_mask, dtype, TARGET)


@triton.jit
def restored(total: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """The true value of a sum of `dot` times `scales.in_float32`."""
    CODE: tl.constexpr = (
        e2m1.UNIT if ELEMENT.code == "e2m1" else e4m3.UNIT if ELEMENT.code == "e4m3" else 1.0
    )
    SCALE: tl.constexpr = scales.E4M3_UNIT if ELEMENT.scale == "e4m3" else 1.0
    return total * (1 / (CODE * SCALE))


@triton.jit
def operand(
    word: tl.tensor,  # int32 [T, 4]
    zero: tl.tensor,  # int32 [T, 4]
    scale: tl.tensor,  # [T, 4], from `scales.in_16_bits`
    FLUSHES: tl.constexpr,  # no weight may be subnormal
    ELEMENT: tl.constexpr,
    TARGET: tl.constexpr,
) -> tl.tensor:
    """The grouped kernel's arithmetic: the weights in the scale's dtype, [T, 4, 32 / bits]."""
    pairs = ()  # of [T, 4, 2]
    for i in tl.static_range(16 // ELEMENT.bits):
        if ELEMENT.code == "e2m1":
            pair = e2m1.scaled_pair(word, scale, i, FLUSHES, TARGET)
        elif ELEMENT.code == "e4m3":
            pair = e4m3.scaled_pair(word, scale, i, TARGET)
        else:
            pair = integers.scaled_pair(word, zero, scale, i, ELEMENT.bits, TARGET)
        pairs += (pair,)  # type: ignore
    return concatenated(pairs)


@triton.jit
def restored_product(
    y: tl.tensor,  # float32 [M, N]
    row_factor: tl.tensor,  # float32 [N]: a row's scale, or 2 to its exponent
    FLUSHES: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> tl.tensor:
    """The true value of a product with `operand`."""
    CODE: tl.constexpr = e2m1.LIFT if ELEMENT.code == "e2m1" and FLUSHES else 1.0
    SCALE: tl.constexpr = scales.E4M3_PRODUCT_UNIT if ELEMENT.scale == "e4m3" else 1.0
    return y * (row_factor * (1 / (CODE * SCALE)))[None, :]
