"""The functions of amd-*.ll, callable from a kernel."""

from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.language import core

# Triton caches a kernel by the path of this file, so its name carries a hash of its content.
# It is linked when a kernel calls a function whose name contains the key.
EXTERN_LIBS = {"asym_moe": str(next(Path(__file__).parent.glob("amd-*.ll")))}


def _call(
    name: str, arguments: list[tl.tensor], result: tl.dtype, semantic: Any, pure: bool = True
) -> tl.tensor:
    signature = {tuple(argument.dtype for argument in arguments): (f"asym_moe_{name}", result)}
    return core.extern_elementwise("", "", arguments, signature, is_pure=pure, _semantic=semantic)


@core.extern
def dot2(
    a: tl.tensor, b: tl.tensor, total: tl.tensor, dtype: tl.constexpr, _semantic: Any = None
) -> tl.tensor:
    """total + a.low * b.low + a.high * b.high, for words that hold two floats of `dtype`."""
    name = "dot2_bf16" if dtype == tl.bfloat16 else "dot2_fp16"
    return _call(name, [a, b, total], tl.float32, _semantic)


@core.extern
def dequantize2(
    pair: tl.tensor, zero: tl.tensor, scale: tl.tensor, _semantic: Any = None
) -> tl.tensor:
    """(pair - zero) * scale, for a word that holds two fp16 numbers."""
    return _call("dequantize2", [pair, zero, scale], tl.int32, _semantic)


@core.extern
def multiply2(pair: tl.tensor, scale: tl.tensor, _semantic: Any = None) -> tl.tensor:
    """pair * scale, for a word that holds two fp16 numbers. It keeps subnormals."""
    return _call("multiply2", [pair, scale], tl.int32, _semantic)


@core.extern
def lower2(pair: tl.tensor, step: tl.tensor, _semantic: Any = None) -> tl.tensor:
    """max(pair - step, 0), for a word that holds two uint16."""
    return _call("lower2", [pair, step], tl.int32, _semantic)


@core.extern
def pick_bytes(
    low: tl.tensor, high: tl.tensor, indices: tl.tensor, _semantic: Any = None
) -> tl.tensor:
    """Each byte of `indices` picks one of the eight bytes of `low` and `high`."""
    return _call("pick_bytes", [low, high, indices], tl.int32, _semantic)


@core.extern
def truncate2(low: tl.tensor, high: tl.tensor, _semantic: Any = None) -> tl.tensor:
    """A word that holds two float32 numbers, truncated to bf16."""
    return _call("truncate2", [low, high], tl.int32, _semantic)


@core.extern
def _fence(a: tl.tensor, _semantic: Any = None) -> tl.tensor:
    """The scheduler moves nothing across this call. Triton needs an argument, and gets it back."""
    return _call("fence", [a], tl.int32, _semantic, pure=False)


@triton.jit
def fence() -> None:
    """Keeps the loads above in one trip to memory. LLVM would wait between them, for registers."""
    _fence(tl.program_id(0))


@core.extern
def _pin(x: tl.tensor, _semantic: Any = None) -> tl.tensor:
    return _call("pin", [x], tl.float16, _semantic, pure=False)


@triton.jit
def pin(x: tl.tensor) -> tl.tensor:
    """The same 16-bit values, at no cost. Triton moves no change of layout across this call."""
    return _pin(x.to(tl.float16, bitcast=True)).to(x.dtype, bitcast=True)
