"""FP4 weights with every code under every scale, and a call whose result is those weights."""

import torch

from tests.kernels.layer import FP4_FORMS, values
from vllm_asym_moe import QuantizedWeight, pack_experts

SIZE = 64  # rows and columns
SPAN = 24  # of e8m0's exponents in a row, as docs/python-api.md allows


def _weight(codes, octets, tensor_scale):
    packed = (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)
    scale = octets.to(torch.uint8)
    scale = scale if tensor_scale is None else scale.view(torch.float8_e4m3fn)
    return QuantizedWeight(
        packed, scale, None, 4, SIZE // scale.shape[2], tensor_scale=tensor_scale
    )


def every_code(form, device="cpu", dead=False):
    """The weight, and for each expert a power of two that brings it into fp16's range."""
    index = torch.arange(SIZE, device=device)
    if form.startswith("nvfp4"):
        numbers = index.new_tensor([octet for octet in range(256) if octet & 0x7F != 0x7F])
        octets = numbers[torch.arange(2 * SIZE * 4, device=device) % 254].view(2, SIZE, 4)
        tensor_scale = torch.tensor([[1.0], [-1.5]], device=device) * 2.0 ** (index % 3 - 1)
        gains = [1.0, 1.0]
    elif dead:  # every smaller scale beside 1 / 2, in either order
        small = torch.stack([index, 126 - index])
        octets = torch.stack([small, torch.full_like(small, 126)], 2)
        octets[:, ::2] = octets[:, ::2].flip(2)
        tensor_scale, gains = None, [2.0**60] * 2
    else:  # each expert has some of the bytes, and some rows have both ends of those
        firsts, within = [*range(0, 254 - SPAN, SPAN), 254 - SPAN], index % (SPAN + 1)
        octets = index.new_tensor(firsts)[:, None, None] + torch.stack([within, SPAN - within], 1)
        tensor_scale, gains = None, [2.0 ** (127 - first - SPAN // 2) for first in firsts]
    assert len(octets.unique()) == (127 if dead else 255 if tensor_scale is None else 254)
    codes = (index[:, None] + 3 * index) % 16  # all of them in each group, and in each column
    return _weight(codes.expand(len(octets), -1, -1), octets, tensor_scale), gains


def assert_exact(form, run, device="cpu", dead=False):
    """`run` is like `fused_moe`. Up passes on a token's one input, and down's column comes out."""
    down, gains = every_code(form, device, dead)
    count, dtype, eye = len(gains), FP4_FORMS[form]["dtype"], torch.eye(SIZE, device=device)
    ones = None if down.tensor_scale is None else torch.ones(count, device=device)
    octets = torch.full(down.scale.shape, 127 if ones is None else 0x38, device=device)
    up = _weight(2 * eye.int().expand(count, -1, -1), octets, ones)

    # An intermediate of 1 / 16 keeps the largest weight's product in float32.
    x, ids = eye.repeat(count, 1) / 4, torch.arange(count * SIZE, device=device)[:, None] // SIZE
    weights = 16 * torch.tensor(gains, device=device)[ids]
    y = run(x.to(dtype), pack_experts(up=up, down=down), weights, ids.int(), activation="relu2")
    expected = torch.cat([values(down, expert).T * gain for expert, gain in enumerate(gains)])
    wrong = (y.double() != expected).nonzero().tolist()
    assert not wrong, f"{len(wrong)} weights differ, the first at {wrong[0]}"
