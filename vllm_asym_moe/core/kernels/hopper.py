"""What the kernels say in PTX, because Triton does not form it."""

import triton
import triton.language as tl

_DEQUANTIZE = tl.constexpr("""{
    .reg .b32 codes, zero, scale;
    lop3.b32 codes, $1, $2, $3, 0xEA;
    mov.b32 zero, {$4, $4};
    mov.b32 scale, {$5, $5};
    sub.rn.TYPE codes, codes, zero;
    mul.rn.TYPE $0, codes, scale;
}""")
_MULTIPLY = tl.constexpr("""{
    .reg .b32 scale;
    mov.b32 scale, {$2, $2};
    mul.rn.TYPE $0, $1, scale;
}""")


@triton.constexpr_function
def _typed(ptx: str, dtype: tl.dtype) -> str:
    return ptx.replace("TYPE", "bf16x2" if dtype == tl.bfloat16 else "f16x2")


@triton.jit
def dequantize2(
    word: tl.tensor, MASK: tl.constexpr, BIAS: tl.constexpr, zero: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """((word & MASK | BIAS) - zero) * scale, on both 16-bit floats of a word."""
    PTX: tl.constexpr = _typed(_DEQUANTIZE, scale.dtype)
    operands = [word, tl.full([], MASK, tl.int32), tl.full([], BIAS, tl.int32), zero, scale]
    return tl.inline_asm_elementwise(PTX, "=r,r,r,r,h,h", operands, tl.int32, True, 1)


@triton.jit
def multiply2(pair: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """pair * scale, likewise. It keeps subnormals."""
    PTX: tl.constexpr = _typed(_MULTIPLY, scale.dtype)
    return tl.inline_asm_elementwise(PTX, "=r,r,h", [pair, scale], tl.int32, True, 1)


@triton.jit
def finished(total: tl.tensor) -> tl.tensor:
    """The same values, at the price of a wait for the products that make them.

    A step must end with this. Triton lets wgmma run on into the next one, where ptxas may reuse
    registers that still hold operand A.
    """
    return tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, False, 1)
