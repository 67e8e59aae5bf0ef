"""Each format's tensors and config for a Weight, bit by bit from the format's definition."""

from dataclasses import dataclass, field

import torch

from tests.plugin.checkpoints import group, pack_by_hand, section
from tests.plugin.floats import QUARK_WEIGHTS, quark_section

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
THREE_BIT_WORDS = [0x24924924, 0x92492492, 0x49249249]


def run_of_bits(values, bits):
    return pack_by_hand(values, bits, padded_words=False)


class CompressedTensors:
    widths, reorders, lowest_zero = range(2, 9), True, 0

    def section(self, bits=4, size=32, symmetric=False, reordered=False):
        return section(group(bits, size, symmetric, actorder="group" if reordered else None))

    def tensors(self, weight):
        return weight.tensors(pack=run_of_bits)


@dataclass
class Flat:
    settings: dict
    widths: tuple = (2, 3, 4, 8)
    reorders: bool = False
    lowest_zero: int = 0  # as an unsigned code

    def section(self, bits=4, size=32, symmetric=False, reordered=False, **others):
        scheme = {"bits": bits, "group_size": size or -1, "sym": symmetric, "desc_act": reordered}
        return self.settings | scheme | others

    def tensors(self, weight):
        tensors = {"qweight": self.codes(weight), "qzeros": self.zeros(weight)}
        tensors["scales"] = weight.scale.T
        if self.reorders:
            tensors["g_idx"] = weight.group_index.int()
        return {k: t.clone(memory_format=torch.contiguous_format) for k, t in tensors.items()}

    def codes(self, weight):
        return run_of_bits(weight.codes, weight.bits).T

    def zeros(self, weight):
        return run_of_bits(weight.zero.T, weight.bits)


class Awq(Flat):
    def codes(self, weight, values=None):
        values = weight.codes if values is None else values
        return run_of_bits(values.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1), weight.bits)

    def zeros(self, weight):
        return self.codes(weight, weight.zero)


class LessOne(Flat):
    """Each zero point by itself, so that 0 wraps."""

    def zeros(self, weight):
        half = 2 ** (weight.bits - 1)
        return run_of_bits((weight.zero.T.int() + half - 1) % (2 * half) - half, weight.bits)


@dataclass
class GptqModel(LessOne):
    """It subtracts a constant from each word."""

    three_bit_words: list = field(default_factory=list)

    def zeros(self, weight, bits=None):
        bits = bits or weight.bits
        if bits == 3 and not self.three_bit_words:
            return super().zeros(weight)
        words = Flat.zeros(self, weight).long()
        ones = [sum(1 << i for i in range(0, 32, bits))] if bits != 3 else self.three_bit_words
        return (words - torch.tensor(ones)[torch.arange(words.shape[1]) % len(ones)]).int()


@dataclass
class Quark:
    signed: bool
    packing: str = "reorder"
    widths, reorders, lowest_zero, sizes = (4,), False, 0, (16, 32, 64, 128)

    def section(self, bits=4, size=32, symmetric=False, reordered=False):
        weight = dict(
            dtype="int4" if self.signed else "uint4", group_size=size, symmetric=symmetric
        )
        return quark_section(QUARK_WEIGHTS["uint4"] | weight, export={"pack_method": self.packing})

    def tensors(self, weight):
        def pack(values):
            order = AWQ_ORDER if self.packing == "reorder" else list(range(8))
            values = (values + 16) % 16 - 8 if self.signed else values  # two's complement
            return run_of_bits(values.T.unflatten(1, (-1, 8))[..., order].flatten(1), 4)

        codes, zero, scale = pack(weight.codes), pack(weight.zero), weight.scale.T.contiguous()
        return {"weight": codes, "weight_zero_point": zero, "weight_scale": scale}


def by_gptqmodel(release):
    return {"quant_method": "gptq", "meta": {"quantizer": [f"gptqmodel:{release}"]}}


def by_autoround(packing):
    return {"quant_method": "auto-round", "packing_format": f"auto_round{packing}"}


WRITERS = {
    "compressed-tensors": CompressedTensors(),
    "AWQ": Awq({"quant_method": "awq", "version": "gemm", "zero_point": True}, (4,)),
    "AutoGPTQ": LessOne({"quant_method": "gptq"}, reorders=True, lowest_zero=1),
    "GPTQModel": GptqModel(by_gptqmodel("7.7.0"), reorders=True),
    "GPTQModel 4": GptqModel(by_gptqmodel("4.2.5"), reorders=True, three_bit_words=THREE_BIT_WORDS),
    "GPTQ v2": Flat({"quant_method": "gptq", "checkpoint_format": "gptq_v2"}, reorders=True),
    "AutoRound": Flat(by_autoround(""), tuple(range(2, 9))),
    "AutoRound as GPTQ": LessOne(by_autoround(":auto_gptq"), tuple(range(2, 9)), lowest_zero=1),
    "AutoRound as AWQ": Awq(by_autoround(":auto_awq"), (4, 5, 6, 7)),
    "Quark uint4": Quark(signed=False),
    "Quark int4 in order": Quark(signed=True, packing="order"),
}


def fit(writer, *weights):
    """Raise the zero points that the writer cannot hold."""
    for weight in weights:
        weight.zero.clamp_(min=writer.lowest_zero - 2 ** (weight.bits - 1))
