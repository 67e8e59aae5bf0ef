"""What `check` found. `--json` prints these fields under these names."""

from dataclasses import dataclass, field
from typing import Literal

from vllm_asym_moe.tools.machine import Machine

NOT_SHOWN_BY_HEADERS = (
    "the tensors' values: a scale that is not finite, or too large for float16, stops the server",
    "whether this vLLM knows the architecture, and needs the same tensors as transformers does",
    "whether the kernels compile and give right results on this GPU, which is tested at startup",
)
NOT_PLANNED = "memory for the KV cache and the activations"
ESTIMATED = "memory for activations and graphs is an estimate. If short, pass --max-model-len auto"


@dataclass
class VllmKernel:
    name: str | None  # None: vLLM refuses the layer
    is_hip: bool = False
    refusal: str | None = None
    is_emulation: bool = False


@dataclass
class VllmAlone:
    """The worst that vLLM does with any of the floats."""

    outcome: Literal["kernel", "emulation", "refusal"]
    card: str | None  # its architecture. None: any of AMD's without native FP4
    is_native: bool = False  # the card multiplies this FP4 itself


@dataclass
class ExpertGroup:
    """MoE layers that are alike."""

    experts: int
    hidden_size: int
    intermediate_size: int
    gated: bool
    formats: list[str]  # empty for unquantized experts
    served_by: str  # "asym_moe", "vllm" or "nobody"
    layers: list[str] = field(default_factory=list)
    without_plugin: VllmKernel | None = None  # None: vLLM was not asked


@dataclass
class Memory:
    """Weights on the fullest rank."""

    our_experts_bytes: int = 0
    other_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return self.our_experts_bytes + self.other_bytes


@dataclass
class StepBytes:
    """The weights that the fullest rank reads in one request's decode step."""

    total: int
    experts: int
    total_with_int8_dense: int

    @property
    def saved(self) -> int:
        return self.total - self.total_with_int8_dense


@dataclass
class HostMemory:
    """For all ranks together, with their processes and any n-gram table."""

    least_bytes: int
    full_cache_bytes: int | None  # None: no cache, however much there is
    table_bytes: int
    available_bytes: int | None
    is_shared_with_gpu: bool  # then `least_bytes` counts the GPU's needs too


@dataclass
class Plan:
    gpus: list[int]
    tensor_parallel_size: int
    pipeline_parallel_size: int
    layer_partition: list[int] | None  # here and below, None leaves it to vLLM
    max_model_len: int
    default_max_model_len: int | None
    max_num_seqs: int | None
    gpu_memory_utilization: float | None
    cpu_offload_gb: float
    offloaded_bytes: int  # from all cards together
    # On the tightest card, where weights, overhead and KV cache add up to what is usable.
    usable_bytes: int
    weight_bytes: int
    expert_cache_bytes: int  # which `weight_bytes` includes
    host_expert_bytes: int
    overhead_bytes: int
    kv_cache_bytes: int
    kv_cache_tokens: int
    host: HostMemory


@dataclass
class Report:
    model: str
    tp: int
    machine: Machine
    versions: dict[str, str | None]
    method: str | None = None
    formats: list[str] = field(default_factory=list)
    tensors: int = 0
    shards: int = 0
    expert_groups: list[ExpertGroup] = field(default_factory=list)
    dense_layers: dict[str, int] = field(default_factory=dict)  # counted by format
    dense_without_plugin: dict[str, VllmKernel | None] = field(default_factory=dict)  # of floats
    quantizes_activations: bool = False  # which the plugin keeps in 16 bits
    vllm_alone: VllmAlone | None = None  # for floats
    memory_per_rank: Memory | None = None
    step_bytes: StepBytes | None = None
    widened_bytes: int = 0
    plan: Plan | None = None
    int8_plan: Plan | None = None
    serve_command: str | None = None
    plugin_command: str | None = None  # where `serve_command` leaves the model to vLLM
    int8_command: str | None = None  # where int8 dense layers save enough
    bench_command: str | None = None  # where vLLM's own kernel may be the faster
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    not_checked: tuple[str, ...] = (*NOT_SHOWN_BY_HEADERS, NOT_PLANNED)

    @property
    def ok(self) -> bool:
        return not self.problems
