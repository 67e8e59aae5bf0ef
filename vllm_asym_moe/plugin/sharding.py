"""Which rows and columns of each projection a tensor-parallel rank holds."""

from collections.abc import Iterable, Sequence
from typing import Any

from vllm_asym_moe.checkpoint.config import WeightFormat
from vllm_asym_moe.checkpoint.experts import ExpertFormats
from vllm_asym_moe.core.layout import ExpertsLayout, plan_experts
from vllm_asym_moe.core.weight import Scheme
from vllm_asym_moe.plugin.moe.staging import Projection


def plan_shard(
    moe: Any, formats: ExpertFormats, names: Sequence[str]
) -> tuple[ExpertsLayout, dict[str, Projection]]:
    """This rank's layout, and its projections by vLLM's shard id, in the order gate, up, down.

    The layout is chosen for all experts and not only the local ones, so that load balancing can
    move any of them here.
    """
    hidden, share = moe.hidden_dim_unpadded, moe.intermediate_size_per_partition_unpadded
    intermediate, first = share * moe.tp_size, share * moe.tp_rank
    channels = range(first, first + share)
    inputs = [formats.up] if formats.gate is None else [formats.gate, formats.up]
    layout = plan_experts(
        hidden,
        share,
        formats.gate is not None,
        _schemes(each for projection in inputs for each in projection),
        _schemes(formats.down),
        channels.start,
    )
    projections = {
        ("w1", "w3")[place]: Projection(
            name=names[place],
            formats=projection,
            shape=(intermediate, hidden),
            rows=channels,
            columns=range(hidden),
            matrix="w13",
            layout=layout.gate_up,
            place=place,
            places=len(inputs),
        )
        for place, projection in enumerate(inputs)
    }
    projections["w2"] = Projection(
        name=names[-1],
        formats=formats.down,
        shape=(hidden, intermediate),
        rows=range(hidden),
        columns=channels,
        matrix="w2",
        layout=layout.down,
    )
    return layout, projections


def widening_bytes(projections: Iterable[Projection]) -> int:
    """What holding the codes at 4 or 8 bits adds to an average expert."""
    total = 0.0
    for each in projections:
        stored_bits = sum(format.bits for format in each.formats) / len(each.formats)
        total += (each.layout.bits - stored_bits) * len(each.rows) * len(each.columns) / 8
    return round(total)


def _schemes(formats: Iterable[WeightFormat]) -> set[Scheme]:
    return {Scheme(each.bits, each.group_size) for each in formats}
