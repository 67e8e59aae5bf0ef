"""Run one MoE layer of a checkpoint through `fused_moe`, without vLLM.

python examples/python_api.py
"""

from pathlib import Path

import torch
from safetensors.torch import load_file

from vllm_asym_moe import QuantizedWeight, fused_moe, pack_experts

# A tiny Qwen3-MoE that llm-compressor wrote: int4 in groups of 32, 4 experts, top-2 routing.
CHECKPOINT = Path(__file__).parents[1] / "tests/fixtures/tiny-qwen3-moe"
LAYER = "model.layers.0.mlp"

device = "cuda" if torch.cuda.is_available() else "cpu"
tensors = load_file(CHECKPOINT / "model.safetensors", device=device)
router = tensors[f"{LAYER}.gate.weight"]
num_experts, hidden_size = router.shape


def projection(name: str) -> QuantizedWeight:
    """One projection of every expert: the checkpoint's own tensors, stacked."""

    def stacked(suffix: str) -> torch.Tensor:
        return torch.stack(
            [tensors[f"{LAYER}.experts.{index}.{name}.{suffix}"] for index in range(num_experts)]
        )

    return QuantizedWeight(
        packed=stacked("weight_packed"),
        scale=stacked("weight_scale"),
        zero_point=stacked("weight_zero_point"),
        bits=4,
        group_size=32,
    )


# Once, at load.
experts = pack_experts(
    gate=projection("gate_proj"), up=projection("up_proj"), down=projection("down_proj")
)

# For each batch: Triton kernels on a GPU, plain torch on the CPU.
torch.manual_seed(0)
x = torch.randn(5, hidden_size, dtype=torch.bfloat16, device=device)
top_logits, topk_ids = (x.float() @ router.float().T).topk(2)
y = fused_moe(x, experts, top_logits.softmax(-1), topk_ids)
print(y)
