"""What ours is measured against, whoever supplies it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from vllm_asym_moe.tools.bench.batch import Layer
from vllm_asym_moe.tools.bench.workload import Workload
from vllm_asym_moe.tools.vllm_layers.importing import VllmNotFoundError, import_vllm, one_line

STOCK = "stock"  # what vLLM builds when no back end is named


@dataclass(frozen=True)
class Baseline:
    name: str  # its column and JSON key: "stock", or the back end's name
    kernel: str
    # Holds enough loaded copies of the layer to outgrow the cache.
    copies: Callable[[], AbstractContextManager[list[Layer]]]


@dataclass
class Offer:
    """What a supplier has for one layer."""

    baselines: list[Baseline] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)  # the reason, by name
    left_to: str | None = None  # vLLM's kernel, if the plugin leaves this layer to it
    notes: list[str] = field(default_factory=list)


@dataclass
class Supplier:
    notes: list[str]
    offer: Callable[[Workload], Offer] = lambda workload: Offer()
    names: tuple[str, ...] = ()  # of every back end, whether or not it takes a layer
    version: str | None = None  # of the vLLM that was imported


@contextmanager
def installed_vllm(folder: Path | None, max_tokens: int) -> Iterator[Supplier]:
    """vLLM's own layers. Without vLLM there is no baseline, but a given `folder` must be right."""
    with ExitStack() as stack:
        try:
            version = import_vllm(folder)
            from vllm_asym_moe.tools.bench.vllm_backends import Backends
            from vllm_asym_moe.tools.vllm_layers.building import worker

            backends = Backends(stack.enter_context(worker(max_tokens)))
            notes = [f"Baselines from vLLM {version}"]
            supplier = Supplier(notes, backends.offer, backends.names, version)
        except VllmNotFoundError as error:
            if folder is not None:
                raise
            supplier = Supplier([f"No baseline: {error}."])
        except Exception as error:  # such as a vLLM that was built for another kind of GPU
            supplier = Supplier([f"No baseline: vLLM does not start here ({one_line(error)})."])
        yield supplier
