"""What a weight is made of: its code, its group's scale, and whether that has a zero point."""

from typing import Literal, NamedTuple

import torch

# An e2m1 code is a sign bit over an index into these.
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_BYTE_SCALES = {"e4m3": torch.float8_e4m3fn, "e8m0": torch.float8_e8m0fnu}


class Element(NamedTuple):
    """The kernels take it as a constant. Its methods are the torch path's decoder."""

    name: str
    bits: int
    code: Literal["int", "e2m1", "e4m3"]
    scale: Literal["float", "e4m3", "e8m0"]  # the last two are held as uint8
    has_zero: bool

    @property
    def held(self) -> "Element":
        """What the kernels read in its place: they have integers of 4 and 8 bits."""
        return self if self.code != "int" else INT4 if self.bits <= 4 else INT8

    @property
    def has_row_scale(self) -> bool:
        """e4m3 has too little range, so a float32 scales the whole tensor."""
        return self.scale == "e4m3"

    @property
    def byte_scale(self) -> torch.dtype | None:
        """torch's name for its scale, unless that is a float of the checkpoint's choice."""
        return _BYTE_SCALES.get(self.scale)

    def scale_dtype(self, float_dtype: torch.dtype) -> torch.dtype:
        return torch.uint8 if self.byte_scale else float_dtype

    def values(self, codes: torch.Tensor, zero: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """What the scales multiply. `zero` is the code that stands for 0."""
        if self.code == "int":
            return codes.to(dtype).sub_(zero)
        if self.code == "e4m3":
            return codes.view(torch.float8_e4m3fn).to(dtype)
        table = torch.tensor([*E2M1, *(-each for each in E2M1)], dtype=dtype, device=codes.device)
        return table.index_select(0, codes.flatten().int()).view(codes.shape)

    def scales(self, held: torch.Tensor) -> torch.Tensor:
        """As floats, exactly."""
        return held.view(self.byte_scale).float() if self.byte_scale else held

    def largest_scale(self, held: torch.Tensor) -> torch.Tensor:
        """In magnitude, or NaN if there is one. No float is made for each byte."""
        if self.byte_scale is None:
            return torch.maximum(held.amax(), -held.amin())
        if self.scale == "e4m3" and held.amax() > 0x7F:  # some are negative
            held = held & 0x7F
        return self.scales(held.amax())


def holds_nan(e4m3: torch.Tensor) -> bool:
    """Those are the largest byte of each sign."""
    signed, unsigned = e4m3.view(torch.int8), e4m3.view(torch.uint8)
    return e4m3.numel() > 0 and bool((signed.amax() == 0x7F) | (unsigned.amax() == 0xFF))


def integer(bits: int) -> Element:
    return Element(f"int{bits}", bits, "int", "float", has_zero=True)


INT4, INT8 = integer(4), integer(8)
NVFP4 = Element("nvfp4", 4, "e2m1", "e4m3", has_zero=False)
MXFP4 = Element("mxfp4", 4, "e2m1", "e8m0", has_zero=False)
FP8 = Element("fp8", 8, "e4m3", "float", has_zero=False)
ELEMENTS = {each.name: each for each in (INT4, INT8, NVFP4, MXFP4, FP8)}  # that the kernels read
