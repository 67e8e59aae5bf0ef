"""Small checkpoints packed by compressed-tensors, and their answers in float64."""

import math

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from testing import oracle

PREFIX = "model.layers.0.mlp.experts"
GATED = ("gate_proj", "up_proj", "down_proj")


def group(bits=4, size=32, symmetric=False, targets=("Linear",), **weights):
    """One entry of config_groups."""
    strategy = "group" if size else "channel"
    arguments = dict(num_bits=bits, type="int", symmetric=symmetric, strategy=strategy)
    return {"targets": list(targets), "weights": arguments | {"group_size": size} | weights}


def section(*groups, **others):
    """A quantization_config."""
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {f"group_{i}": each for i, each in enumerate(groups or [group()])},
        "ignore": ["lm_head"],
    } | others


def pack_by_hand(values, bits, padded_words):
    """Either packing along the last axis. The installed compressed-tensors writes only one."""
    per_word, rows = 32 // bits, []
    starts = [
        i // per_word * 32 + i % per_word * bits if padded_words else i * bits
        for i in range(values.shape[1])
    ]
    size = 4 * math.ceil((starts[-1] + bits) / 32)
    for row in (values.int() + 2 ** (bits - 1)).tolist():
        number = sum(code << start for code, start in zip(row, starts, strict=True))
        rows.append(torch.frombuffer(bytearray(number.to_bytes(size, "little")), dtype=torch.int32))
    return torch.stack(rows)


class Weight:
    """Random integers and scales for one [rows, columns] weight."""

    def __init__(
        self, rows, columns, bits=4, size=32, symmetric=False, dtype=torch.float16, order=None
    ):
        """`order` seeds a shuffle of the columns among the groups."""
        half, self.size = 2 ** (bits - 1), size or columns
        groups = math.ceil(columns / self.size)
        self.bits, self.symmetric = bits, symmetric
        self.codes = torch.randint(-half, half, (rows, columns), dtype=torch.int8)
        self.zero = torch.randint(-half, half, (rows, groups), dtype=torch.int8) * (not symmetric)
        self.scale = ((torch.rand(rows, groups) + 0.5) / (half * columns**0.5)).to(dtype)
        self.reordered, self.group_index = order is not None, torch.arange(columns) // self.size
        if self.reordered:
            shuffle = torch.randperm(columns, generator=torch.Generator().manual_seed(order))
            self.group_index = self.group_index[shuffle]

    @classmethod
    def fused(cls, gate, up, interleaved=False):
        weight = object.__new__(cls)
        vars(weight).update(vars(gate))
        for name in ("codes", "zero", "scale"):
            pair = [getattr(gate, name), getattr(up, name)]
            setattr(weight, name, torch.stack(pair, int(interleaved)).flatten(0, 1).clone())
        return weight

    def values(self):
        return oracle.dequantize(self.codes, self.zero, self.scale, self.group_index)

    def tensors(self, packed_zeros=True, pack=pack_to_int32, writer=None):
        if writer:
            return writer.tensors(self)
        tensors = {
            "weight_packed": pack(self.codes, self.bits),
            "weight_scale": self.scale,
            "weight_shape": torch.tensor(self.codes.shape),
        }
        if not self.symmetric:
            packed = pack(self.zero.T, self.bits).T
            tensors["weight_zero_point"] = packed if packed_zeros else self.zero
        if self.reordered:
            tensors["weight_g_idx"] = self.group_index.int()
        # As from a file, each tensor has memory of its own.
        return {k: t.clone(memory_format=torch.contiguous_format) for k, t in tensors.items()}


class Experts:
    """A layer's experts. `form_of(expert, projection)` overrides `form`, Weight's keywords."""

    def __init__(
        self,
        count=3,
        hidden=128,
        intermediate=128,
        names=GATED,
        bias=False,
        form_of=lambda expert, name: {},
        seed=0,
        weight=Weight,
        **form,
    ):
        torch.manual_seed(seed)
        self.count, self.hidden, self.intermediate, self.names = count, hidden, intermediate, names
        self.weights, self.biases = {}, {}
        for expert in range(count):
            for name in names:
                shape = (hidden, intermediate) if name == names[-1] else (intermediate, hidden)
                self.weights[expert, name] = weight(*shape, **form | form_of(expert, name))
                if bias:
                    self.biases[expert, name] = torch.randn(shape[0]).half()

    def tensors(self, **storage):
        """By their names below the experts' module."""
        tensors = {f"{expert}.{name}.bias": bias for (expert, name), bias in self.biases.items()}
        for (expert, name), weight in self.weights.items():
            tensors |= {f"{expert}.{name}.{k}": t for k, t in weight.tensors(**storage).items()}
        return tensors

    def gate_up(self, expert, interleaved=False, **storage):
        """The tensors of an expert's gate and up, stored as one weight."""
        keys = [(expert, name) for name in self.names[:2]]
        tensors = Weight.fused(*map(self.weights.get, keys), interleaved).tensors(**storage)
        if self.biases:
            pair = [self.biases[key] for key in keys]
            tensors["bias"] = torch.stack(pair, int(interleaved)).flatten().clone()
        return tensors

    def stacked(self, separator, **storage):
        """3-D tensors, with `separator` between a module and its kind of tensor."""
        tensors = {}
        for name in ("gate_up_proj", "down_proj"):
            each = [
                self.weights[expert, name].tensors(**storage)
                if name == "down_proj"
                else self.gate_up(expert, **storage)
                for expert in range(self.count)
            ]
            for suffix in each[0]:
                tensor = torch.stack([one[suffix] for one in each])
                if suffix == "weight_shape":
                    tensor = torch.tensor([self.count, *tensor[0]])
                tensors[name + separator + suffix.removeprefix("weight_")] = tensor
        return tensors

    def inputs(self, tokens=5, top_k=2, dtype=torch.float32):
        weights, ids = torch.rand(tokens, self.count).topk(top_k)
        return torch.randn(tokens, self.hidden).to(dtype), weights, ids.int()

    def answer(self, x, weights, ids, activation=None):
        """`activation` takes gate and up, or only up."""

        def project(name, expert, inputs):
            bias = self.biases.get((expert, name), torch.zeros(()))
            return inputs @ self.weights[expert, name].values().T + bias.double()

        return oracle.moe(project, self.names, self.count, x, weights, ids, activation)
