"""What the cache of experts needs of vLLM's offloader, worker and ranks, private names included."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.distributed import parallel_state
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.offloader import NoopOffloader, UVAOffloader, get_offloader
from vllm.utils import torch_utils

from vllm_asym_moe.plugin.compat import callers

_TAKE = "_maybe_offload_to_cpu"  # the offloader's method for one module


class Budget:
    """What is left of --cpu-offload-gb. vLLM's offloader keeps the count, for a draft too."""

    def __init__(self, vllm_config: Any) -> None:
        self._offloader: Any = get_offloader()
        options = vllm_config.offload_config
        nbytes = int(options.uva.cpu_offload_gb * 2**30)
        # As by the V2 runner of 0.27. A stand-in then keeps the count, and sees only our layers.
        self.is_ignored = isinstance(self._offloader, NoopOffloader) and nbytes > 0
        if self.is_ignored:
            stand_in = UVAOffloader(nbytes, options.uva.cpu_offload_params)
            self._offloader = vars(options).setdefault("asym_moe_offloader", stand_in)
        self.is_first = isinstance(self._offloader, UVAOffloader) and not hasattr(
            self._offloader, "asym_moe_has_asked"
        )
        self._offloader.asym_moe_has_asked = True

    @property
    def left(self) -> int:
        offloader = self._offloader
        if not isinstance(offloader, UVAOffloader):
            return 0
        return max(0, offloader.cpu_offload_max_bytes - offloader.cpu_offload_bytes)

    @property
    def total(self) -> int:
        """With what vLLM has taken beyond it."""
        counts = "cpu_offload_max_bytes", "cpu_offload_bytes"
        return max(getattr(self._offloader, name, 0) for name in counts)

    def spend(self, nbytes: int) -> None:
        self._offloader.cpu_offload_bytes += nbytes

    def hold(self, keep: Callable[..., torch.nn.Module]) -> None:
        """Each module that vLLM would offload goes to `keep`, with the arguments for `offload`."""
        setattr(self._offloader, _TAKE, keep)

    def release(self) -> None:
        vars(self._offloader).pop(_TAKE, None)

    def offload(self, module: torch.nn.Module, *arguments: Any, sparing: int = 0) -> None:
        """vLLM's own way, until only `sparing` bytes are left."""
        self.spend(sparing)
        getattr(UVAOffloader, _TAKE)(self._offloader, module, *arguments)
        self.spend(-sparing)

    def obstacle(self, vllm_config: Any, device: torch.device) -> str | None:
        """Why no cache can work under these options. It is the same on every rank."""
        offloader, parallel = self._offloader, vllm_config.parallel_config
        transfer = getattr(vllm_config.weight_transfer_config, "backend", "")
        partition = envs.VLLM_PP_LAYER_PARTITION or "1"
        reasons = {
            "this vLLM's offloader is not as we know it": not hasattr(offloader, _TAKE),
            "--cpu-offload-params names more than `experts`": offloader.cpu_offload_params
            - {"experts"},
            "UVA or pinned memory is turned off": not offloader.uva_offloading
            or not (offloader.pin_memory or device.type == "cpu"),
            "--enable-elastic-ep moves experts": parallel.enable_elastic_ep,
            "--enable-eplb moves experts": parallel.enable_eplb,
            "micro-batches overlap, and a cache serves one at a time": parallel.use_ubatching,
            "sparse updates write to the weights unseen": "sparse" in str(transfer),
            "other processes share the weights": getattr(vllm_config, "model_share_config", None),
            "a KV connector may need the host's memory": kv_bytes_on_host(vllm_config) is None,
            # It would not come to `from_every_rank`.
            "a pipeline stage has no layers": 0 in map(int, partition.split(",")),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)


def kv_bytes_on_host(vllm_config: Any) -> int | None:
    """What all ranks' KV connector will take after the load. None: it does not say."""
    if gib := vllm_config.cache_config.kv_offloading_size:
        return int(gib * 2**30)
    if not getattr(transfer := vllm_config.kv_transfer_config, "kv_connector", None):
        return 0
    nbytes = transfer.kv_connector_extra_config.get("cpu_bytes_to_use")
    return int(nbytes) if nbytes else None


def device_view(tensor: torch.Tensor) -> torch.Tensor:
    """Pinned memory, as a tensor of the GPU."""
    return torch_utils.get_accelerator_view_from_cpu_tensor(tensor)


def forget_reloads(layer: torch.nn.Module) -> None:
    """After a layerwise update, vLLM's record of a layer keeps it alive for good."""
    layerwise.LAYERWISE_INFO.pop(layer, None)


def usable_share(vllm_config: Any) -> float | None:
    """Of the GPU's memory, where vLLM does not start unless it leaves room for a KV cache."""
    cache = vllm_config.cache_config
    is_given = cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override
    if is_given or vllm_config.model_config.runner_type != "generate":
        return None
    return getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization)


def may_tie_later(model_config: Any) -> bool:
    """Whether vLLM frees the head if it turns out to equal the embedding."""
    return getattr(model_config, "word_embeddings_untied_by_checkpoint", False)


def from_every_rank(value: Any) -> list[Any]:
    """Waits for all of them: tensor, pipeline and data parallel."""
    world = parallel_state._WORLD
    if world is None or world.world_size == 1:
        return [value]
    values = [None] * world.world_size
    torch.distributed.all_gather_object(values, value, group=world.cpu_group)
    return values


def after_warm_up(callback: Callable[[], None]) -> None:
    """Of the worker that is loading a model now, if any. vLLM tells a model nothing of it."""
    from vllm.v1.worker.worker_base import WorkerBase

    if (found := next((each for each in callers() if isinstance(each, WorkerBase)), None)) is None:
        return
    worker: Any = weakref.proxy(found)

    def warm_up(*args: Any, **kwargs: Any) -> Any:
        del worker.compile_or_warm_up_model
        result = worker.compile_or_warm_up_model(*args, **kwargs)
        callback()
        return result

    worker.compile_or_warm_up_model = warm_up
