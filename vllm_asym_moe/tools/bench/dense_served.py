"""Which dense layers are worth tuning, asked of the layers that the plugin builds."""

from collections.abc import Sequence

from vllm_asym_moe.tools import MAX_TOKENS
from vllm_asym_moe.tools.bench.baselines import installed_vllm
from vllm_asym_moe.tools.bench.dense_cases import DenseShard
from vllm_asym_moe.tools.bench.workload import workload_of


def served_by_us(dense: Sequence[DenseShard]) -> tuple[list[DenseShard], list[str]]:
    """The distinct layers that the plugin gives our kernel, and a note on each of the others."""
    if not dense:
        return [], []
    ours, notes = {}, []
    with installed_vllm(None, MAX_TOKENS) as vllm:
        for shard in dense:
            if kernel := vllm.offer(workload_of(shard)).left_to:
                notes.append(f"Skipped the {shard.name} projection: vLLM's {kernel} runs it.")
            else:
                ours[shard.shape, shard.window] = shard
    return list(ours.values()), notes
