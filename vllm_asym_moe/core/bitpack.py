"""Unsigned codes in int32 words, low bits first, as compressed-tensors stores them.

Widths 3, 5, 6 and 7 have two packings: up to compressed-tensors 0.17 each word holds whole codes
and is padded; from 0.18 the codes run across words.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def packed_widths(count: int, bits: int) -> tuple[int, int]:
    """Words that `count` codes take: running across words, and with each word padded."""
    return ceil_div(count * bits, 32), ceil_div(count, 32 // bits)


def has_padded_words(width: int, bits: int, count: int) -> bool | None:
    """Which packing puts `count` codes in `width` words; None if both do, and differently."""
    running, padded = packed_widths(count, bits)
    if width not in (running, padded):
        raise ValueError(f"{count} codes of {bits} bits take {running} words, not {width}")
    if running == padded and 32 % bits and width > 1:
        return None
    return width != running


def unpack_codes(
    words: torch.Tensor, bits: int, count: int, padded_words: bool | None = None
) -> torch.Tensor:
    """int32 [..., words] -> uint8 [..., count]. By default the width tells the packing."""
    if padded_words is None:
        padded_words = has_padded_words(words.shape[-1], bits, count)
    if padded_words is None:
        raise ValueError(
            f"{count} codes of {bits} bits take {words.shape[-1]} words in both of "
            "compressed-tensors' packings, so their order cannot be told"
        )
    # Flattened first: a last axis of size 1 may have any stride, which view() refuses.
    octets = words.contiguous().view(-1).view(torch.uint8)
    octets = octets.view(*words.shape[:-1], words.shape[-1] * 4)
    mask = 2**bits - 1
    if 8 % bits == 0:
        parts = [(octets >> shift) & mask for shift in range(0, 8, bits)]
        return torch.stack(parts, -1).flatten(-2)[..., :count]

    index = torch.arange(count, device=words.device)
    per_word = 32 // bits
    start = index // per_word * 32 + index % per_word * bits if padded_words else index * bits
    first = start // 8
    second = (first + 1).clamp(max=octets.shape[-1] - 1)
    window = octets[..., first].short() | (octets[..., second].short() << 8)
    return ((window >> (start % 8).short()) & mask).to(torch.uint8)


def as_words(octets: torch.Tensor) -> torch.Tensor:
    """uint8 [..., count] -> int32 [..., words]: the same codes, if none runs across bytes."""
    if octets.shape[-1] % 4 or octets.storage_offset() % 4 or octets.data_ptr() % 4:
        octets = F.pad(octets, (0, -octets.shape[-1] % 4))
    return octets.reshape(-1).view(torch.int32).view(*octets.shape[:-1], octets.shape[-1] // 4)


def as_unsigned(signed: torch.Tensor, bits: int) -> torch.Tensor:
    """int8 -> uint8: plain zero points, with the offset that packed ones carry."""
    return (signed.short() + 2 ** (bits - 1)).to(torch.uint8)


def pack_codes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """uint8 [..., count] -> int32 [..., words]. Codes of odd widths run across words."""
    if 8 % bits:  # eight of them fill `bits` bytes
        count, shifts = codes.shape[-1], torch.arange(8, device=codes.device) * bits
        eights = F.pad(codes, (0, -count % 32)).unflatten(-1, (-1, 8))
        octets = (eights.long() << shifts).sum(-1).contiguous()[..., None].view(torch.uint8)
        words = octets[..., :bits].flatten(-2).contiguous().view(torch.int32)
        return words[..., : ceil_div(count * bits, 32)]
    codes = F.pad(codes, (0, -codes.shape[-1] % (32 // bits))).unflatten(-1, (-1, 8 // bits))
    octets = codes[..., 0].clone(memory_format=torch.contiguous_format)
    for place in range(1, 8 // bits):
        octets |= codes[..., place] << (place * bits)
    return octets.view(torch.int32)


def swap_bits(words: torch.Tensor, swaps: Iterable[tuple[int, int]]) -> torch.Tensor:
    """In place. For each (shift, mask), the masked bits and those `shift` above change places."""
    moved = torch.empty_like(words)
    for shift, mask in swaps:
        torch.bitwise_right_shift(words, shift, out=moved)
        words ^= moved.bitwise_xor_(words).bitwise_and_(mask)
        words ^= moved.bitwise_left_shift_(shift)
    return words


def move_bits(words: torch.Tensor, moves: Iterable[tuple[int, int]], back: bool) -> torch.Tensor:
    """For each (shift, mask), the masked bits are rotated left. The masks cover a word."""
    result = torch.zeros_like(words)
    for shift, mask in moves:
        if back:
            shift, mask = -shift % 32, (mask << shift | mask >> 32 - shift) % 2**32
        if stays := mask % 2 ** (32 - shift):
            result |= (words & _as_int32(stays)).bitwise_left_shift_(shift)
        if wraps := mask >> 32 - shift:
            result |= (words >> 32 - shift).bitwise_and_(wraps)
    return result


def _as_int32(mask: int) -> int:
    return (mask ^ 2**31) - 2**31


def transpose_squares(words: torch.Tensor, bits: int) -> torch.Tensor:
    """In place, on contiguous int32 [any, 32 / bits, n]: code i of word j becomes code j of word i.

    Each round exchanges halves of the square, so that it moves whole runs of memory.
    """
    spare = words.new_empty(words.numel() // 2)
    for shift, mask in ((16, 0x0000FFFF), (8, 0x00FF00FF), (4, 0x0F0F0F0F)):
        if shift >= bits:
            first, second = words.view(-1, 2, shift // bits * words.shape[2]).unbind(1)
            moved = torch.bitwise_right_shift(first, shift, out=spare.view(first.shape))
            second ^= moved.bitwise_xor_(second).bitwise_and_(mask)
            first ^= moved.bitwise_left_shift_(shift)
    return words
