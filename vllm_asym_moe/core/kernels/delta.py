"""Read an adapter's terms in the order of the matrix's rows."""

import triton
import triton.language as tl


@triton.jit
def load_delta(
    delta_ptr: tl.tensor,  # [slots, PLACES * CHANNELS]
    slot: tl.tensor,  # [N], or -1 for zeros
    first_row: tl.tensor,  # one for all, or [N, 1]
    ROWS: tl.constexpr,
    DELTA: tl.constexpr,  # see core/adapter.py
) -> tl.tensor:
    """float32 [N, ROWS]"""
    PLACES: tl.constexpr = DELTA[0]
    LEAD: tl.constexpr = DELTA[1]
    CHANNELS: tl.constexpr = DELTA[2]
    channel = first_row // PLACES - LEAD + tl.arange(0, ROWS // PLACES)[None, :]
    inside = (slot >= 0)[:, None] & (channel >= 0) & (channel < CHANNELS)
    offset = (slot * (PLACES * CHANNELS))[:, None] + channel
    delta = tl.load(delta_ptr + offset, inside, 0.0)
    if PLACES == 2:
        delta = tl.interleave(delta, tl.load(delta_ptr + CHANNELS + offset, inside, 0.0))
    return delta.to(tl.float32)
