"""A layer with LoRA adapters, whose answer comes from the merged weights in float64."""

from dataclasses import dataclass, replace

import torch

from testing.oracle import assert_right
from tests.kernels.layer import Layer
from vllm_asym_moe import pack_experts
from vllm_asym_moe.core.accuracy import relative_error
from vllm_asym_moe.core.bitpack import ceil_div

ADAPTERS, RANK = 2, 4


class LoraLayer(Layer):
    """Tokens take turns: the first adapter, none, the second."""

    def __init__(self, shape, device="cpu", **options):
        super().__init__(shape, device, **options)
        self._merged = None

        def noise(rows, columns):
            size = (ADAPTERS, shape.experts, rows, columns)
            return torch.randn(size, generator=self.random, device=device) / (2 * columns) ** 0.5

        self.factors = {
            name: (noise(RANK, weight.columns), noise(weight.rows, RANK))
            for name, weight in self.weights.items()
        }

    def adapter(self, x, weights, ids, channels=slice(None)):
        """For local `ids`, on a rank that holds `channels`."""
        return TorchAdapter(self.factors, channels, x, weights, ids)

    def shard(self, channels):
        """One tensor-parallel rank's experts. The ends of `channels` are whole words."""
        down = self.weights["down"]
        per_word = 8 * down.packed.itemsize // down.bits
        words = slice(channels.start // per_word, channels.stop // per_word)
        groups = slice(channels.start // down.group_size, ceil_div(channels.stop, down.group_size))
        parts = {
            name: replace(
                weight,
                packed=weight.packed[:, channels],
                scale=weight.scale[:, channels],
                zero_point=None if weight.zero_point is None else weight.zero_point[:, words],
            )
            for name, weight in self.weights.items()
            if name != "down"
        }
        down = replace(
            down,
            packed=down.packed[..., words],
            scale=down.scale[..., groups],
            zero_point=None if down.zero_point is None else down.zero_point[..., groups],
            in_features=channels.stop - channels.start,
            first_column=channels.start,
        )
        return pack_experts(**parts, down=down)

    def project(self, name, expert, x):
        y = super().project(name, expert, x)
        if self._merged is None:
            return y
        a, b = (factor[self._merged, expert].double() for factor in self.factors[name])
        return y + x.double() @ (b @ a).T

    def exact(self, x, weights, ids):
        out = super().exact(x, weights, ids)
        for self._merged in range(ADAPTERS):
            own = adapters_of(x) == self._merged
            out[own] = super().exact(x[own], weights[own], ids[own])
        self._merged = None
        return out

    def assert_right(self, y, x, weights, ids, what=""):
        super().assert_right(y, x, weights, ids, what)
        plain, adapted = Layer.exact(self, x, weights, ids), adapters_of(x) >= 0
        assert relative_error(y[adapted], plain[adapted]) > 0.1, "the adapters change nothing"
        assert_right(y[~adapted], plain[~adapted])


def adapters_of(x):
    return (torch.arange(len(x), device=x.device) + 1) * 2 % 3 - 1


@dataclass
class TorchAdapter:
    """Never waits for the device, so a graph can capture it."""

    factors: dict
    channels: slice
    x: torch.Tensor
    weights: torch.Tensor
    ids: torch.Tensor

    def add_gate_up(self, y, tokens):
        x = self.x[tokens].repeat_interleave(self.ids.shape[1], 0)
        inputs = (factors for name, factors in self.factors.items() if name != "down")
        y += torch.cat([self._term(x, a, b[:, :, self.channels], tokens) for a, b in inputs], 1)

    def add_down(self, y, h, tokens):
        a, b = self.factors["down"]
        y += self._term(h, a[..., self.channels], b, tokens) * self.weights[tokens].reshape(-1, 1)

    def _term(self, x, a, b, tokens):
        experts = self.ids[tokens].flatten()
        adapters = adapters_of(self.x)[tokens].repeat_interleave(self.ids.shape[1])
        term = b[adapters, experts] @ (a[adapters, experts] @ x[..., None].float())
        return term[..., 0].where(adapters[:, None] >= 0, 0)
