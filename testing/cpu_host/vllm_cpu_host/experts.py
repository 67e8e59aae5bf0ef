"""Unquantized experts, such as those of a draft layer that was left so."""

import torch.nn.functional as F


def prepack_moe_weight(weight, packed, _isa):
    packed.copy_(weight)


def cpu_fused_moe(
    output, x, gate_up, down, gate_up_bias, down_bias, weights, ids, weighted_input, activation, *_
):
    if activation != "silu" or weighted_input or gate_up_bias is not None or down_bias is not None:
        raise NotImplementedError("The CPU host's unquantized experts have only plain SiLU.")
    total = x.new_zeros(x.shape).float()
    for expert in range(len(down)):
        gate, up = F.linear(x.float(), gate_up[expert].float()).chunk(2, -1)
        share = weights.where(ids == expert, 0).sum(1, keepdim=True)
        total += share * F.linear(F.silu(gate) * up, down[expert].float())
    output.copy_(total)


OPERATORS = (prepack_moe_weight, cpu_fused_moe)
