"""One real vLLM dense layer, as one rank of a larger job would build it."""

import re

import torch
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear

from tests.plugin.checkpoints import Weight
from tests.plugin.platforms import pretend
from tests.plugin.ranks import assert_close, job, quant_config, streamed
from vllm_asym_moe.plugin import compat

OURS = "Asym"
NAME = "model.layers.0.self_attn.o_proj"


def dense_layer(
    config, tensors, shape=(64, 128), by="row", rank=0, size=1, dtype=torch.float32, **options
):
    """Loaded from `tensors` unless they are None. Each rank's output is left unreduced.

    `options` are job's.
    """
    kind, own = {
        "row": (RowParallelLinear, {"reduce_results": False}),
        "column": (ColumnParallelLinear, {}),
    }[by]
    config = quant_config(config) if isinstance(config, dict) else config
    with job(rank, size, quant_config=config, **options):
        common = dict(params_dtype=dtype, quant_config=config, prefix=NAME, return_bias=False)
        layer = kind(shape[1], shape[0], bias=False, **common, **own)
        if tensors is not None:
            load_dense(layer, tensors)
    return layer


def load_dense(layer, *parts):
    """From the tensors of one weight, or of each that the layer fuses."""
    named = ((f"{NAME}{i or ''}.{s}", t) for i, own in enumerate(parts) for s, t in own.items())
    for name, tensor in streamed(layer, named):
        index, _, suffix = name.removeprefix(NAME).partition(".")
        parameter = getattr(layer, suffix)
        parameter.weight_loader(parameter, tensor, *[int(index or 0)] * (len(parts) > 1))
    layer.quant_method.process_weights_after_loading(layer)


def kernel_of(layer):
    return re.sub("Linear(Kernel|Method)", "", compat.dense_kernel(layer).__name__)


def assert_serves_dense(
    config, platform="rocm", by="row", ranks=1, dtype=torch.float32, packed_zeros=True, **form
):
    torch.manual_seed(0)
    weight, x = Weight(64, 128, **form), torch.randn(2, 3, 128).to(dtype)
    tensors = weight.tensors(packed_zeros)
    with pretend(platform):
        layers = [
            dense_layer(config, tensors, by=by, rank=rank, size=ranks, dtype=dtype)
            for rank in range(ranks)
        ]
        if by == "row":
            result = sum(
                layer(part) for layer, part in zip(layers, x.chunk(ranks, -1), strict=True)
            )
        else:
            result = torch.cat([layer(x) for layer in layers], -1)
    assert_close(result, x.double() @ weight.values().T)
    return layers[0]
