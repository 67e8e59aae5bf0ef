"""What the benchmarks of accuracy share: their text, the rounding, and the comparison."""

import inspect
from dataclasses import replace
from importlib import import_module
from pydoc_data.topics import topics

import torch

from vllm_asym_moe.core.reference import pieces
from vllm_asym_moe.core.rounding import GROUP_SIZE, int8_layout, pack_rounded

MODULES = ("argparse", "dataclasses", "difflib", "pickle", "statistics", "tarfile", "threading")


def prose_and_code():
    """Python's language reference, and some of its library. Each comes with Python."""
    code = (inspect.getsource(import_module(name)) for name in MODULES)
    return "\n".join(dict.fromkeys(topics.values())), "\n".join(code)


def rounded(weight, group_size=GROUP_SIZE):
    """In float32, what the plugin's kernels multiply by in place of a bf16 weight."""
    rows, columns = weight.shape
    layout = replace(int8_layout(rows, columns), group_size=group_size)
    matrix = pack_rounded(weight.bfloat16(), layout)
    return torch.cat([piece.dequantize()[0] for piece in pieces(matrix, 0)])[:rows, :columns]


def compare(exact, logits):
    """At each position, the KL divergence in nats, and 1 where the top token is the same."""
    p, q = exact.double().log_softmax(-1), logits.double().log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1), (p.argmax(-1) == q.argmax(-1)).double()


def mean_and_error(values):
    """The mean of independent values, and its standard error."""
    return float(values.mean()), float(values.std() / len(values) ** 0.5)
