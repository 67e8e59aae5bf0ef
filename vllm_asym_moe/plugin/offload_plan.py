"""Which of a rank's experts `--cpu-offload-gb` moves to the host, and how large their caches are.

`check` asks too, so vLLM is not imported.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from vllm_asym_moe.core.cache import MAX_CAPACITY


class Layer(NamedTuple):
    form: Hashable  # layers of one form share a cache
    experts: int
    expert_bytes: int

    @property
    def nbytes(self) -> int:
        return self.experts * self.expert_bytes


class OffloadPlan(NamedTuple):
    on_host: tuple[int, ...]  # the layers' indices
    capacities: dict[Hashable, int]  # by form; without one, the kernels read the host's memory
    host_bytes: int
    pool_bytes: int
    rest: int  # what the experts cannot give


def plan_offload(layers: Sequence[Layer], offload_bytes: int, host_bytes: int) -> OffloadPlan:
    """Take at least `offload_bytes` off the GPU, and pin at most `host_bytes` for a cache."""
    return _with_caches(layers, offload_bytes, host_bytes) or _in_place(layers, offload_bytes)


def free_margin(on_rocm: bool) -> int:
    """What vLLM's extensible KV cache leaves free of a card, at the least."""
    return (2 if on_rocm else 1) * 2**30


def offload_to_fit(weights: int, usable: int) -> float:
    """A value for the flag, rounded up to two digits. It leaves room for the KV cache and the
    activations, of which vLLM's default batch has more on a larger card."""
    gib = (weights - usable + min(usable // 2, 3 * 2**30 + usable // 10)) / 2**30
    if gib <= 0:
        return 0
    digits = max(0, 1 - math.floor(math.log10(gib)))
    return math.ceil(gib * 10**digits) / 10**digits


def size_text(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.1f} MiB"


def _with_caches(layers: Sequence[Layer], offload_bytes: int, room: int) -> OffloadPlan | None:
    """The more layers take part, the larger the share of them that the pools hold."""
    by_form: dict[Hashable, list[int]] = defaultdict(list)
    for index, layer in enumerate(layers):
        if 0 < layer.nbytes <= room:
            by_form[layer.form].append(index)
            room -= layer.nbytes
    # A pool holds at least a whole layer, so a form with only one would free nothing.
    on_host = sorted(index for each in by_form.values() if len(each) > 1 for index in each)
    groups = {form: [layers[i] for i in each] for form, each in by_form.items() if len(each) > 1}
    least = {form: max(layer.experts for layer in group) for form, group in groups.items()}
    sizes = {form: group[0].expert_bytes for form, group in groups.items()}
    pinned = sum(layers[index].nbytes for index in on_host)
    most_freed = pinned - sum(least[form] * sizes[form] for form in groups)
    if not 0 < offload_bytes <= most_freed:
        return None
    capacities = {}
    for form, group in groups.items():
        beyond = sum(layer.experts for layer in group) - least[form]
        spare = beyond * (most_freed - offload_bytes) // most_freed
        capacities[form] = min(least[form] + spare, MAX_CAPACITY)
    pools = sum(capacities[form] * sizes[form] for form in groups)
    return OffloadPlan(tuple(on_host), capacities, pinned, pools, 0)


def _in_place(layers: Sequence[Layer], offload_bytes: int) -> OffloadPlan:
    """Just enough layers, which is about what vLLM's offloader would pin."""
    on_host, pinned = [], 0
    for index, layer in enumerate(layers):
        if pinned < offload_bytes and layer.nbytes:
            on_host.append(index)
            pinned += layer.nbytes
    return OffloadPlan(tuple(on_host), {}, pinned, 0, max(0, offload_bytes - pinned))
