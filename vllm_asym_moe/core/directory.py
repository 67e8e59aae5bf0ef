"""What an expert cache holds, and what it gives up: the state, and the policy in plain torch.

The pool has a frame for each expert that it can hold. An expert's usage is the share of its layer's
recent calls that chose it, whether it was held or not. A miss takes the frame of least worth from
another layer. `kernels/admit.py` does the same on the device.
"""

from typing import NamedTuple

import torch

MAX_CAPACITY = 2**16  # a frame's number is the low half of its key
MEMORY = 23.0  # calls; so a call's weight halves in 16
KEPT = 2**31 - 1  # the key of a frame that is not to be taken


class Directory(NamedTuple):
    """Pointers, inside a kernel. An entry is `layer * width + expert`."""

    frames: torch.Tensor  # int32 [layers, width]: each expert's, or -1
    owners: torch.Tensor  # int32 [capacity]: the entry in each frame, or -1
    usage: torch.Tensor  # float32 [layers, width]
    seen: torch.Tensor  # float32 [layers]: the weight of the calls so far, up to MEMORY
    missed: torch.Tensor  # int32 [width]: the experts that the last call lacked, then -1
    counts: torch.Tensor  # int64 [2]: hits and misses

    @classmethod
    def empty(cls, layers: int, experts: int, capacity: int, device: torch.device) -> "Directory":
        width = max(32, 1 << (experts - 1).bit_length())
        shapes = (layers, width), (capacity,), (layers, width), (layers,), (width,), (2,)
        dtypes = torch.int32, torch.int32, torch.float32, torch.float32, torch.int32, torch.int64
        pairs = zip(shapes, dtypes, strict=True)
        return cls(*(torch.empty(shape, dtype=dtype, device=device) for shape, dtype in pairs))

    def clear(self) -> None:
        for tensor in self:
            tensor.fill_(-1 if tensor.dtype == torch.int32 else 0)

    def admit(self, layer: int, ids: torch.Tensor, weight: float) -> list[int]:
        """Give a frame to each of the local experts `ids`. Returns those that had none."""
        frames, usage = self.frames[layer], self.usage[layer]
        used = torch.bincount(ids, minlength=len(frames)) > 0
        absent = (used & (frames < 0)).nonzero()[:, 0]
        self.counts[0] += used.sum() - len(absent)
        self.counts[1] += len(absent)
        self.seen[layer] += weight * (1 - self.seen[layer] / MEMORY)
        usage += (used.float() - usage) * (weight / self.seen[layer])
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
