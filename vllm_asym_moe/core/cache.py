"""Layers of experts in host memory, and one pool on the device that holds those in use.

The pool is at least as large as a layer, so all experts of a call fit at once. A call first copies
the absent ones into it, and the GEMMs then never miss.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace

import torch

from vllm_asym_moe.core.arguments import as_integer, check_type
from vllm_asym_moe.core.directory import MAX_CAPACITY, Directory, weight_of
from vllm_asym_moe.core.layout import PackedExperts, PackedMatrix
from vllm_asym_moe.core.pinned import pinned, pinned_empty
from vllm_asym_moe.core.reference import local_ids


def form_of(experts: PackedExperts) -> Hashable:
    """Layers of one form can share a cache."""
    matrices = experts.gate_up, experts.down
    return experts.layout, *((each.scale.dtype, each.bias is not None) for each in matrices)


class ExpertCache:
    """Holds up to `capacity` experts of `layers` on the device. `fused_moe` takes `cache[i]`.

    Args:
        layers: from `pack_experts`, in host memory and in the order in which they run. They may
            differ only in the number of experts. For a GPU, tensors that are not pinned are copied.
        capacity: at least the experts of the largest layer.
        device: by default the current GPU, or without one the CPU.

    Calls must not overlap, as they could on two streams.
    """

    def __init__(
        self,
        layers: Iterable[PackedExperts],
        capacity: int,
        device: torch.device | str | None = None,
    ) -> None:
        capacity = as_integer("capacity", capacity)
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.layers: list[PackedExperts] = []
        for layer in layers:  # one by one, so that a generator's need not be held twice
            self._check(layer, capacity)
            self.layers.append(_moved(layer, pinned) if device.type == "cuda" else layer)
        counts = [layer.num_experts for layer in self.layers]
        if not any(counts):
            raise ValueError("layers must hold at least one expert")
        self.capacity = min(capacity, sum(counts))
        if self.capacity > MAX_CAPACITY:
            raise ValueError(f"capacity must be at most {MAX_CAPACITY:,}, got {capacity:,}")

        def frames_for(tensor: torch.Tensor) -> torch.Tensor:
            return torch.empty(self.capacity, tensor.shape[1], dtype=tensor.dtype, device=device)

        with torch.inference_mode(False):  # or only calls in that mode could write to them
            self.pool = replace(_moved(self.layers[0], frames_for), order=None)
            self.directory = Directory.empty(len(counts), max(counts), self.capacity, device)
            self._mirror, self._targets = pinned_empty((2,), torch.int64), _words(self.pool)
        self._orders = [None if (o := each.order) is None else o.to(device) for each in self.layers]
        self._frames = [self.directory.frames[index, :n] for index, n in enumerate(counts)]
        self._sources = list(map(_words, self.layers))
        self.clear()

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, index: int) -> "CachedExperts":
        index, pool = range(len(self))[as_integer("index", index)], self.pool
        tables = self._orders[index], self._frames[index]
        return CachedExperts(pool.layout, pool.gate_up, pool.down, *tables, cache=self, index=index)

    @property
    def hits(self) -> int:
        """A call counts each distinct expert once. This and `misses` wait for the device."""
        return int(self.directory.counts[0])

    @property
    def misses(self) -> int:
        return int(self.directory.counts[1])

    @property
    def recent_counts(self) -> tuple[int, int]:
        """Hits and misses as of a recent call of the first layer. The device is not asked."""
        hits, misses = self._mirror.tolist()
        return hits, misses

    @property
    def nbytes(self) -> int:
        """Of the pool and its directory."""
        return self.pool.nbytes + sum(tensor.nbytes for tensor in self.directory)

    def clear(self) -> None:
        """Forget what is held, and the counts. No address changes, so graphs stay valid."""
        self.directory.clear()
        self._mirror.copy_(self.directory.counts)
        for order, layer in zip(self._orders, self.layers, strict=True):
            if order is not None and layer.order is not None and order is not layer.order:
                order.copy_(layer.order)

    def fetch(
        self, index: int, topk_ids: torch.Tensor, expert_map: torch.Tensor | None, on_triton: bool
    ) -> None:
        """Bring the experts of one call of a layer into the pool."""
        count = len(self._frames[index])
        weight = weight_of(topk_ids.numel(), count if expert_map is None else len(expert_map))
        by = self._by_kernels if on_triton else self._by_torch
        try:
            by(index, topk_ids, expert_map, weight)
        except BaseException:
            self.directory.clear()  # frames may have been given out and not filled
            raise

    def _by_kernels(
        self, index: int, topk_ids: torch.Tensor, expert_map: torch.Tensor | None, weight: float
    ) -> None:
        from vllm_asym_moe.core.kernels.admit import admit  # imports Triton
        from vllm_asym_moe.core.kernels.fetch import fetch
        from vllm_asym_moe.core.kernels.routing import Routing

        frames, table = self._frames[index], None if expert_map is None else expert_map.contiguous()
        routing = Routing(topk_ids.contiguous(), table, len(frames))
        admit(self.directory, self._mirror, index, routing, weight)
        fetch(self._sources[index], self._targets, self.directory.missed, frames)

    def _by_torch(
        self, index: int, topk_ids: torch.Tensor, expert_map: torch.Tensor | None, weight: float
    ) -> None:
        frames, ids = self._frames[index], local_ids(topk_ids, expert_map)
        for expert in self.directory.admit(index, ids[(ids >= 0) & (ids < len(frames))], weight):
            frame = int(frames[expert])
            for source, target in zip(self._sources[index], self._targets, strict=True):
                target[frame].copy_(source[expert])
        if index == 0:
            self._mirror.copy_(self.directory.counts)

    def _check(self, layer: PackedExperts, capacity: int) -> None:
        check_type(name := f"layers[{len(self.layers)}]", layer, PackedExperts)
        if layer.frames is not None:
            raise TypeError(f"{name} is in a cache already")
        if not all(t.is_contiguous() for m in (layer.gate_up, layer.down) for _, t in m.tensors()):
            raise ValueError(f"{name} must be contiguous, as pack_experts gives it")
        if self.layers and form_of(layer) != form_of(self.layers[0]):
            raise ValueError(
                f"{name} differs from layers[0] in its sizes, scheme, scales' dtype or bias. "
                "Give each kind of layer a cache of its own"
            )
        if capacity < layer.num_experts:
            raise ValueError(
                f"capacity must be at least {layer.num_experts}, since one call may need every "
                f"expert of {name}; got {capacity}"
            )


@dataclass(frozen=True, kw_only=True)
class CachedExperts(PackedExperts):
    """One layer of a cache. Its matrices are the pool's, and valid only after `cache.fetch`."""

    cache: ExpertCache = field(repr=False)
    index: int

    def resident(self) -> PackedExperts:
        """The whole layer on the device, apart from the cache."""
        whole = _moved(self.cache.layers[self.index], lambda tensor: tensor.to(self.device))
        return replace(whole, order=self.order)


def _moved(experts: PackedExperts, move: Callable[[torch.Tensor], torch.Tensor]) -> PackedExperts:
    def moved(matrix: PackedMatrix) -> PackedMatrix:
        return PackedMatrix(matrix.layout, **{name: move(t) for name, t in matrix.tensors()})

    return replace(experts, gate_up=moved(experts.gate_up), down=moved(experts.down))


def _words(experts: PackedExperts) -> tuple[torch.Tensor, ...]:
    """Every tensor of the matrices, as int32 [experts, words]."""
    matrices = experts.gate_up, experts.down
    return tuple(t.detach().view(torch.int32) for each in matrices for _, t in each.tensors())
