"""The layers to measure for a folder or a Hub id: by its headers, or else by its config."""

from vllm_asym_moe.checkpoint.description import describe
from vllm_asym_moe.checkpoint.expert_layers import MAX_EXPERTS
from vllm_asym_moe.checkpoint.files import read_config, read_shards
from vllm_asym_moe.checkpoint.locations import FileFault, Location
from vllm_asym_moe.checkpoint.model_config import KEYS
from vllm_asym_moe.formats.base import CheckpointError
from vllm_asym_moe.formats.detect import find_section, parse_section
from vllm_asym_moe.tools.bench.config_dense import configured_model
from vllm_asym_moe.tools.bench.dense_cases import Model
from vllm_asym_moe.tools.bench.stored_model import stored_model

MAX_SIDE = 2**20  # rows or columns of a matrix


def read_model(location: Location) -> tuple[Model, list[str]]:
    """And notes on it. Raises FileFault or CheckpointError."""
    config = read_config(location)
    try:
        shards = read_shards(location)
        faults = shards.faults
    except FileFault as fault:
        faults = [str(fault)]
    if faults:
        model = configured_model(config)
        why = f" {faults[0]}" * location.has_near_top("*.safetensors")
        notes = [f"Shapes and schemes are inferred from config.json, without the weights.{why}"]
    else:
        checkpoint = describe(location, config, parse_section(find_section(config)), shards)
        model, notes = stored_model(checkpoint), []
    _check_sizes(model)
    return model, notes


def _check_sizes(model: Model) -> None:
    experts = model.experts
    if not experts.top_k:
        keys = ", ".join(KEYS["top_k"])
        raise CheckpointError(f"config.json gives no single number for any of {keys}.")
    weights = [*model.dense_weights.values(), *(each.weight for each in model.plain)]
    dense = (max(sum(each.parts), each.columns) for each in weights)
    longest = max(experts.hidden, experts.intermediate, *dense)
    if longest > MAX_SIDE or experts.experts > MAX_EXPERTS:
        raise CheckpointError(
            f"The model is past the limit of {MAX_EXPERTS:,} experts, "
            f"or of {MAX_SIDE:,} rows or columns in a matrix."
        )
