"""What an expert cache holds, and what it gives up: the state, and the policy in plain torch.

The pool has a frame for each expert that it can hold. An expert's usage is the share of its layer's
calls that chose it, held or not, averaged over a few spans: some experts follow the last word, and
others the topic. A miss takes the frame of least worth from another layer.

`kernels/admit.py` does the same on the device.
"""

from functools import partial
from typing import NamedTuple

import torch

MAX_CAPACITY = 2**16  # a frame's number is the low half of its key
SPANS = (1.0, 8.0, 64.0, 512.0)  # of the moving averages, in calls
SHARES = (1 / 7, 2 / 7, 2 / 7, 2 / 7)  # of each in the usage
KEPT = 2**31 - 1  # the key of a frame that is not to be taken


class Directory(NamedTuple):
    """Pointers, inside a kernel. An entry is `layer * width + expert`."""

    frames: torch.Tensor  # int32 [layers, width]: each expert's, or -1
    owners: torch.Tensor  # int32 [capacity]: the entry in each frame, or -1
    usage: torch.Tensor  # float32 [layers, width]
    averages: torch.Tensor  # float32 [layers, spans, width]
    seen: torch.Tensor  # float32 [layers, spans]: the weight of the calls so far, up to the span
    missed: torch.Tensor  # int32 [width + 1]: from `admit_kernel`, the absent experts and then -1
    counts: torch.Tensor  # int64 [2]: hits and misses

    @classmethod
    def empty(cls, layers: int, experts: int, capacity: int, device: torch.device) -> "Directory":
        width = max(32, 1 << (experts - 1).bit_length())
        integers = partial(torch.empty, dtype=torch.int32, device=device)
        floats = partial(integers, dtype=torch.float32)
        return cls(
            frames=integers(layers, width),
            owners=integers(capacity),
            usage=floats(layers, width),
            averages=floats(layers, len(SPANS), width),
            seen=floats(layers, len(SPANS)),
            missed=integers(width + 1),
            counts=integers(2, dtype=torch.int64),
        )

    def clear(self) -> None:
        for tensor in self:
            tensor.fill_(-1 if tensor.dtype == torch.int32 else 0)

    def admit(self, layer: int, ids: torch.Tensor, weight: float) -> list[int]:
        """Give a frame to each of the local experts `ids`. Returns those that had none."""
        frames, averages, seen = self.frames[layer], self.averages[layer], self.seen[layer]
        used = torch.bincount(ids, minlength=len(frames)) > 0
        absent = (used & (frames < 0)).nonzero()[:, 0]
        self.counts[0] += used.sum() - len(absent)
        self.counts[1] += len(absent)
        seen += weight * (1 - seen / seen.new_tensor(SPANS))
        averages += (used.float() - averages) * (weight / seen)[:, None]
        self.usage[layer] = (averages * seen.new_tensor(SHARES)[:, None]).sum(0)
        if len(absent):
            victims = self._keys(layer).topk(len(absent), largest=False).indices
            evicted = self.owners[victims]
            self.frames.view(-1)[evicted[evicted >= 0]] = -1
            self.owners[victims], frames[absent] = layer * len(frames) + absent.int(), victims.int()
        return absent.tolist()

    def _keys(self, layer: int) -> torch.Tensor:
        """For each frame, its worth and then its number. The least is taken first."""
        (layers, width), owners = self.frames.shape, self.owners
        usage, since = self.usage.view(-1)[owners], (layer - owners // width) % layers
        # Of experts that nearly every call uses, those that just ran will wait the longest.
        worth = (usage + usage * usage * (since.float() * (1 / layers))).where(owners >= 0, -1.0)
        frame = torch.arange(len(owners), dtype=torch.int32, device=owners.device)
        keys = worth.view(torch.int32) & -MAX_CAPACITY | frame
        return keys.where((owners < 0) | (since > 0), KEPT)


def weight_of(slots: int, experts: int) -> float:
    """How much a call counts. A long prompt uses every expert, and so says little about any."""
    return min(1.0, experts / slots)
