"""A random layer, hard batches for it, and its answer, with nothing but torch."""

from dataclasses import replace

import torch

from testing import oracle
from vllm_asym_moe import pack_experts
from vllm_asym_moe.formats.compressed_tensors.tensors import MXFP4_PACKED, NVFP4_PACKED
from vllm_asym_moe.formats.floats import Float8
from vllm_asym_moe.tools.bench.cases import (
    random_inputs,
    random_orders,
    random_projections,
)
from vllm_asym_moe.tools.layer_shape import LayerShape

FP16, BF16 = torch.float16, torch.bfloat16
FORMS = {
    "int4-fp16": {"bits": 4, "dtype": FP16},
    "int4-bf16": {"bits": 4, "dtype": BF16},
    "int8-fp16": {"bits": 8, "dtype": FP16},
    "int8-bf16": {"bits": 8, "dtype": BF16},
}
FP4 = {
    "nvfp4": {"format": NVFP4_PACKED, "group_size": 16, "symmetric": True},
    "mxfp4": {"format": MXFP4_PACKED, "group_size": 32, "symmetric": True},
}
FP4_FORMS = {
    f"{element}-{name}": {**scheme, "dtype": dtype}
    for element, scheme in FP4.items()
    for name, dtype in {"fp16": FP16, "bf16": BF16}.items()
}
FP8_FORMS = {
    f"fp8-{name}": {
        "format": Float8(),
        "bits": 8,
        "group_size": size,
        "symmetric": True,
        "dtype": dtype,
    }
    for name, size, dtype in [
        ("fp16", None, FP16),
        ("bf16", None, BF16),
        ("g128-fp16", 128, FP16),
        ("g32-bf16", 32, BF16),
    ]
}
# No size is a multiple of a panel or a group.
RAGGED = {
    "int4-g16-fp16": LayerShape(3, 3, 200, 88, True, "gelu", 4, 16, FP16),
    "int4-g128-bf16": LayerShape(3, 3, 200, 88, True, "swigluoai", 4, 128, BF16),
    "int8-channel-fp16": LayerShape(3, 3, 200, 88, False, "relu2", 8, None, FP16),
    "int8-g64-bf16": LayerShape(3, 3, 200, 88, True, "gelu_tanh", 8, 64, BF16),
}
RAGGED_FP4 = {
    form: LayerShape(3, 3, 200, 88, name != "relu2", name, **FP4_FORMS[form])
    for form, name in zip(FP4_FORMS, ["gelu", "silu", "relu2", "swigluoai"], strict=True)
}
OUTLIER_COLUMNS = (5, 6, 39, 60)


def _unpack(words, bits):
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts & 2**bits - 1).flatten(-2)


def values(weight, expert):
    """One expert's [N, K] in float64. Stored codes and zero points share their offset."""
    rows, columns = weight.rows, weight.columns
    group = torch.arange(columns, device=weight.packed.device) // (weight.group_size or columns)
    if weight.packed.dtype == torch.uint8:
        factor = 1.0 if weight.tensor_scale is None else weight.tensor_scale[expert].view(-1, 1)
        return oracle.dequantize_fp4(weight.packed[expert], weight.scale[expert], group, factor)
    if weight.packed.dtype == torch.float8_e4m3fn:
        return weight.packed[expert].double() * weight.scale[expert].double()[:, group]
    codes = _unpack(weight.packed[expert], weight.bits)[:, :columns]
    zero = _unpack(weight.zero_point[expert].T, weight.bits).T[:rows]
    return oracle.dequantize(codes, zero, weight.scale[expert], group)


def _set_to_zero_point(weight, column):
    if weight.packed.dtype == torch.uint8:
        weight.packed[..., column // 2] &= 0x8F if column % 2 else 0xF8  # of either sign
        return
    if weight.packed.dtype == torch.float8_e4m3fn:
        weight.packed.view(torch.uint8)[..., column] &= 0x80
        return
    bits = weight.bits
    zero = weight.zero_point[..., column // (weight.group_size or weight.columns)]
    word, shift = divmod(column * bits, 32)
    words = weight.packed[..., word]
    words ^= ((words >> shift ^ _unpack(zero, bits)[:, : weight.rows]) & 2**bits - 1) << shift


class Layer:
    """In OUTLIER_COLUMNS, the weights of gate and up equal their zero points."""

    def __init__(self, shape, device="cpu", bias=False, orders=0, seed=0):
        """With `orders`, gate and up are reordered: alike, or each in its own way if it is 2."""
        self.shape, self.random = shape, torch.Generator(device).manual_seed(seed)
        self.weights = random_projections(shape, self.random)
        for name, weight in self.weights.items():
            for column in OUTLIER_COLUMNS if name != "down" else ():
                _set_to_zero_point(weight, column)
            if bias:
                noise = torch.randn(weight.scale.shape[:2], generator=self.random, device=device)
                self.weights[name] = replace(weight, bias=noise.to(shape.dtype))
        self.experts = pack_experts(**self.weights)
        self.order = None
        if orders:
            self.order = random_orders(2 * shape.experts, shape.hidden, self.random)
            self.order = self.order.view(shape.experts, 2, -1)[:, :orders]
            self.experts = replace(self.experts, order=self.order)

    def inputs(self, tokens):
        return random_inputs(self.shape, tokens, self.random)

    def exact(self, x, weights, ids):
        shape = self.shape
        activation = (oracle.GATED if shape.gated else oracle.UNGATED)[shape.activation]
        return oracle.moe(self.project, self.weights, shape.experts, x, weights, ids, activation)

    def project(self, name, expert, x):
        weight = self.weights[name]
        if self.order is not None and name != "down":
            x = x[:, self.order[expert, -1 if name == "up" else 0]]
        y = x.double() @ values(weight, expert).T
        return y if weight.bias is None else y + weight.bias[expert]

    def assert_right(self, y, x, weights, ids, what=""):
        oracle.assert_right(y, self.exact(x, weights, ids), what)


def make_hard(x, weights, ids, outliers=True):
    """In place, for three tokens or more: one is skipped whole, one in part, one has outliers."""
    ids[0], ids[1, 0] = -1, -1
    x[0], weights[ids < 0] = torch.nan, torch.nan
    if outliers:
        x[2, OUTLIER_COLUMNS] = 1e4
    return x, weights, ids


def mapped(ids):
    """For RAGGED: global ids, the expert map of a rank with three of five, and the local ids."""
    expert_map = torch.tensor([-1, 2, 0, -1, 1], dtype=torch.int32, device=ids.device)
    shift = torch.arange(len(ids), device=ids.device)[:, None]
    global_ids = torch.where(ids < 0, -1, (ids + shift) % 5)
    return global_ids, expert_map, torch.where(ids < 0, -1, expert_map[global_ids])


def among_empty_experts(experts, before, zeros):
    """These experts, after `before` others. `zeros(like, size)` allocates a flat tensor."""

    def grow(matrix):
        tensors = {}
        for name, tensor in matrix.tensors():
            whole = zeros(tensor, (before + len(tensor)) * tensor[0].numel())
            tensors[name] = whole.view(-1, *tensor.shape[1:])
            tensors[name][before:] = tensor
        return replace(matrix, **tensors)

    return replace(experts, gate_up=grow(experts.gate_up), down=grow(experts.down))
