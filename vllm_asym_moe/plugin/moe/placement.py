"""Where one model's experts lie on this rank: on the GPU, or in host memory behind a cache.

The plan needs all layers, and vLLM builds and offloads one at a time. So under --cpu-offload-gb our
layers are built without memory, vLLM's offloader is held back, and `settle` places them all before
the first weight is read. So are the last layers on a GPU that is nearly full, to be weighed first.
"""

import logging
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.core.cache import ExpertCache
from vllm_asym_moe.core.log import logger
from vllm_asym_moe.core.selfcheck import KernelCheckError
from vllm_asym_moe.plugin import compat, host_memory, offload_compat
from vllm_asym_moe.plugin.card_memory import CardMemory
from vllm_asym_moe.plugin.hit_rate import HitRate
from vllm_asym_moe.plugin.moe.host import HostExperts, host_of
from vllm_asym_moe.plugin.offload_plan import Layer, OffloadPlan, plan_offload, size_text

if TYPE_CHECKING:
    from vllm_asym_moe.plugin.config import AsymMoEConfig

_IGNORED = (
    "this vLLM's model runner ignores --cpu-offload-gb, so at most asym_moe's experts are "
    "offloaded. VLLM_USE_V2_MODEL_RUNNER=0 chooses one that obeys it"
)
# Not an attribute of the config, which vLLM copies and pickles.
_PLACEMENTS: "weakref.WeakKeyDictionary[AsymMoEConfig, Placement]" = weakref.WeakKeyDictionary()


def placement_of(config: "AsymMoEConfig") -> "Placement":
    """For the model that is being built. A draft may be given its target's config."""
    if config not in _PLACEMENTS or _PLACEMENTS[config].is_settled:
        _PLACEMENTS[config] = Placement(config, get_current_vllm_config())
    return _PLACEMENTS[config]


class Placement:
    """Holds no strong reference to a layer, and none to a tensor."""

    def __init__(self, config: "AsymMoEConfig", vllm_config: Any) -> None:
        self.is_settled = self._is_holding = self._meets_ranks = False
        self._budget, self._summary = offload_compat.Budget(vllm_config), config.summary
        self._level = logging.WARNING if config.is_asked_for else logging.INFO
        self._layers: list[weakref.ref[Any]] = []
        self._held: list[tuple[weakref.ref[Any], tuple[Any, ...]]] = []  # back from vLLM
        self._card: CardMemory | None = None
        self._device = torch.get_default_device()
        self._deferred, self._freed = 0, 0  # bytes of our layers that have no memory
        self._waiting: weakref.WeakSet[Any] = weakref.WeakSet()  # on the host, and not yet repacked
        self._limit: str | None = None  # what keeps the caches smaller than the option allows
        source, model = config.source, vllm_config.model_config
        if model is None or source.is_separate_draft:
            return
        device = vllm_config.load_config.device or vllm_config.device_config.device
        # vLLM notes the parameters' forms before it lets us settle dummy weights.
        self._may_defer = source.load_format != "dummy"
        self._device = device = torch.device(device)
        on_gpu = device.type != "cpu"
        is_unified = on_gpu and host_memory.is_shared_with(torch.cuda.get_device_properties(device))
        if on_gpu and not (is_unified or compat.prefetches_weights()):
            self._card = CardMemory(vllm_config, device)

        stored = source.checkpoint.expert_layers.values() if source.checkpoint else None
        has_experts = model.is_moe if stored is None else any(each.schemes for each in stored)
        if has_experts and self._budget.is_ignored:
            self._summary.log_once(logging.WARNING, _IGNORED)
        if not has_experts or source.settings.offload == "vllm":
            return
        if compat.prefetches_weights():
            self.leave_to_vllm("--offload-group-size chooses its other offloader")
        elif self._budget.is_first:  # a draft comes second, and gets what its target has left
            if obstacle := self._budget.obstacle(vllm_config, device):
                self.leave_to_vllm(obstacle)
                return
            self._meets_ranks = True
            self._sleeps = model.enable_sleep_mode
            self._kv_on_host = offload_compat.kv_bytes_on_host(vllm_config) or 0
            self._read_buffers = _read_buffers(source.checkpoint, vllm_config.load_config)
            self._logs_stats = config.logs_stats and get_tensor_model_parallel_rank() == 0
            if is_unified:
                self.leave_to_vllm("this GPU shares the host's memory")
            else:
                self._hold()

    def add(self, layer: Any, nbytes: int) -> bool:
        """One of our layers, as it is built. Returns whether it is to get its memory now."""
        if torch.get_default_device().type == "meta":  # in a part that vLLM does without
            return True
        defers, card = self._is_holding or self._deferred > 0, self._card
        if card and not (self._is_holding or self._budget.left):
            defers |= self._may_defer and card.is_nearly_full(nbytes)
            if not self._freed and card.cannot_take(self._deferred + nbytes):
                used, defers = card.used, True
                for earlier in self._alive():  # so that the dense layers to come find room
                    _method(earlier).free(earlier)
                self._freed = used - card.used
        self._layers.append(weakref.ref(layer))
        self._deferred += nbytes * defers
        return not defers

    def hand_over(self) -> None:
        """A layer of quantized experts is not ours."""
        if self._is_holding and not self._layers:
            self.leave_to_vllm("its own kernels serve the experts")

    def leave_to_vllm(self, reason: str) -> None:
        line = f"asym_moe has no cache of experts, and leaves offloading to vLLM, because {reason}"
        self._summary.log_once(self._level, line)
        if self._is_holding:
            self._release()

    def settle(self) -> None:
        """Once the model is built. Raises AsymMoEError if its weights cannot fit."""
        if self.is_settled:
            return
        self.is_settled, was_holding, layers = True, self._is_holding, self._alive()
        if was_holding:
            self._release()
        room = self._host_room(layers if was_holding else []) if self._meets_ranks else 0
        if was_holding and layers:
            self._place(layers, room)
        elif layers:
            self._refuse_unless_fits(self._deferred + self._freed)
            for layer in layers:
                _method(layer).allocate(layer, self._device)

    def repacked(self, layer: Any) -> None:
        """A layer in host memory, for the first time. After the last, the forms are certain."""
        self._waiting.discard(layer)
        if self._waiting:
            return
        layers = [each for each in self._alive() if host_of(each)]
        sizes = [_method(each).size() for each in layers]
        plan = plan_offload(sizes, self._offload_bytes, sum(size.nbytes for size in sizes))
        by_form: dict[Hashable, list[Any]] = defaultdict(list)
        for index in plan.on_host if plan.capacities else ():
            by_form[sizes[index].form].append(layers[index])

        try:
            caches = [self._cache(group, plan.capacities[form]) for form, group in by_form.items()]
        except KernelCheckError as error:  # raised again below, unless the cache is to blame
            caches, plan = [], plan._replace(capacities={})
            self._limit = f"its kernels fail their check here ({error})"
        for cache, group in zip(caches, by_form.values(), strict=False):
            for index, each in enumerate(group):
                each.asym_moe_host.join(each, cache[index])
        for each in layers:
            _method(each).make_kernel(each)
        for cache in caches:
            cache.clear()  # of the self-check's calls
        self._announce(sizes, plan)
        if caches:
            seconds = envs.VLLM_LOG_STATS_INTERVAL if self._logs_stats else None
            offload_compat.after_warm_up(HitRate(caches, seconds).start)

    def let_go(self) -> None:
        """The model is gone, and its pinned memory is to go too."""
        for layer in filter(host_of, self._alive()):
            offload_compat.forget_reloads(layer)

    def _alive(self) -> list[Any]:
        return [layer for each in self._layers if (layer := each()) is not None]

    def _cache(self, layers: list[Any], capacity: int) -> ExpertCache:
        experts = (_method(each).packed(_plain(each)) for each in layers)
        cache = ExpertCache(experts, capacity, self._device)
        _method(layers[0]).checked_plan(layers[0], cache[0])
        return cache

    def _hold(self) -> None:
        self._is_holding, placement = True, weakref.ref(self)

        def on_registration(_: Any, __: str, child: Any) -> None:
            # The stack is whole. Its model may go on to take views of its weights.
            if (self := placement()) and any(held() is child for held, _ in self._held):
                self._give_the_rest()

        self._budget.hold(self._keep)
        self._hook = register_module_module_registration_hook(on_registration)

    def _keep(self, module: torch.nn.Module, *arguments: Any) -> torch.nn.Module:
        if self._card and self._card.is_nearly_full():
            self._offload(module, arguments, sparing=0)  # even without the experts
        else:
            self._held.append((weakref.ref(module), arguments))
        return module

    def _release(self) -> None:
        self._is_holding = False
        self._hook.remove()
        self._budget.release()
        self._give_the_rest()

    def _give_the_rest(self) -> None:
        """vLLM offloads what the experts cannot give."""
        held, self._held = self._held, []
        ours = sum(_method(layer).size().nbytes for layer in self._alive())
        for module, arguments in held:
            if module() is not None and self._budget.left > ours:
                self._offload(module(), arguments, sparing=ours)

    def _offload(self, module: Any, arguments: tuple[Any, ...], sparing: int) -> None:
        layers = self._alive()
        parameters = [layer._parameters for layer in layers]
        for layer in layers:  # vLLM is not to see them
            layer._parameters = {}
        try:
            self._budget.offload(module, *arguments, sparing=sparing)
        finally:
            for layer, own in zip(layers, parameters, strict=True):
                layer._parameters = own

    def _host_room(self, layers: list[Any]) -> int:
        """What this rank may pin. Every rank measures before any pins, and after all are built."""
        own = host_memory.host_id(), host_memory.available_bytes(), bool(layers)
        here = [each for each in offload_compat.from_every_rank(own) if each[0] == own[0]]
        available = min(each[1] for each in here) - self._kv_on_host
        room = host_memory.share_to_pin(available, max(1, sum(each[2] for each in here)))
        room -= self._read_buffers
        if self._sleeps:  # which pins a copy of what is on the GPU
            experts = sum(_method(layer).size().nbytes for layer in layers)
            room -= max(0, experts - self._budget.left) + (self._card.used if self._card else 0)
        return room

    def _place(self, layers: list[Any], room: int) -> None:
        sizes = [_method(layer).size() for layer in layers]
        total, self._offload_bytes = sum(size.nbytes for size in sizes), self._budget.left
        plan = plan_offload(sizes, self._offload_bytes, room)
        self._refuse_unless_fits(total - plan.host_bytes + plan.pool_bytes)
        is_short = plan != plan_offload(sizes, self._offload_bytes, total)
        self._limit = "the host has too little free memory" if is_short else None

        hosts: dict[int, HostExperts] = {}
        try:
            for index in plan.on_host:
                hosts[index] = HostExperts(_method(layers[index]).tensors("meta"), self._device)
        except MemoryError as error:
            self._limit, pinned = str(error), [sizes[index] for index in hosts]
            room = sum(size.nbytes for size in pinned) * 9 // 10  # vLLM pins buffers of its own
            plan = plan_offload(pinned, self._offload_bytes, room)
            hosts = dict(list(hosts.items())[each] for each in plan.on_host)

        self._budget.spend(plan.host_bytes - plan.pool_bytes)
        self._waiting.update(layers[index] for index in hosts)
        for index, layer in enumerate(layers):
            layer.asym_moe_host = hosts.get(index)
            _method(layer).allocate(layer, self._device)
            if index not in hosts and self._budget.left:  # vLLM pins in another way
                self._budget.offload(torch.nn.ModuleDict({"experts": layer}))
        if not hosts:
            self.leave_to_vllm(self._limit or "other layers have taken all of --cpu-offload-gb")

    def _refuse_unless_fits(self, nbytes: int) -> None:
        if self._card:
            self._card.refuse_unless_it_takes(nbytes, self._budget.total)

    def _announce(self, sizes: list[Layer], plan: OffloadPlan) -> None:
        pinned = size_text(sum(size.nbytes for size in sizes))
        layers = f"{len(sizes)} of {len(self._layers)} MoE layers"
        if plan.capacities:
            held, experts = sum(plan.capacities.values()), sum(size.experts for size in sizes)
            line = f"asym_moe caches {held:,} of {experts:,} experts in "
            line += f"{size_text(plan.pool_bytes)} on the GPU; {layers} lie in {pinned} of "
            line += "pinned host memory" + (f", since {self._limit}" if self._limit else "")
            logger.info("%s", line)
            return
        reason = self._limit or "--cpu-offload-gb leaves less than a layer of them on the GPU"
        line = "asym_moe has no cache of experts, because %s: the GPU reads %s from %s of pinned "
        logger.warning(line + "host memory", reason, layers, pinned)


def _read_buffers(checkpoint: Checkpoint | None, load_config: Any) -> int:
    """The eager loader holds a file's bytes, and its tensors beside them."""
    files: Counter[str] = Counter()
    if checkpoint and load_config.safetensors_load_strategy == "eager":
        for entry in checkpoint.shards.tensors.values():
            files[entry.file] += entry.nbytes
    return 2 * max(files.values(), default=0)


def _plain(layer: Any) -> Any:
    """Its parameters' tensors. The parameters know their cache, which so must not know them."""
    return SimpleNamespace(**{name: each.data for name, each in layer.named_parameters()})


def _method(layer: Any) -> Any:
    return layer.asym_moe_claim.method
