"""Stock vLLM's Triton path for zero-point experts, the baseline that we measure against.

The kernel, its launcher and its choice of tiles are read from vLLM's own `fused_moe.py` when
needed. vLLM itself is never imported, so a copy of its package folder is enough.
"""

import __future__

import ast
import functools
import importlib.util
import json
import os
import re
import runpy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core.activation import Activation
from vllm_asym_moe.core.weight import QuantizedWeight
from vllm_asym_moe.tools.bench.stock_steps import Blocks, Steps, torch_steps

_FIELDS = ("codes", "scale", "zero")
_SOURCE = Path("model_executor/layers/fused_moe/fused_moe.py")
_LAUNCH = "invoke_fused_moe_wna16_triton_kernel"
_CHOOSE_TILES = "try_get_optimal_moe_config"
_COMPUTE_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


class StockNotFoundError(Exception):
    """vLLM's files are absent, or are not as we know them."""


@dataclass(frozen=True)
class StockMatrix:
    """One projection of every expert, as stock's kernel reads it."""

    codes: torch.Tensor  # uint8 [E, N, K * bits / 8]
    scale: torch.Tensor  # [E, N, K / group_size]
    zero: torch.Tensor  # uint8 [E, N * bits / 8, K / group_size]
    bits: int
    group_size: int

    @classmethod
    def from_codes(
        cls, codes: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor, bits: int
    ) -> "StockMatrix":
        """From one unsigned byte a code: `codes` [E, N, K], `scale` and `zero` [E, N, groups]."""
        group_size = codes.shape[-1] // scale.shape[-1]
        if bits == 4:
            codes = codes[..., 0::2] | codes[..., 1::2] << 4
            zero = zero[:, 0::2] | zero[:, 1::2] << 4
        return cls(codes.contiguous(), scale.contiguous(), zero.contiguous(), bits, group_size)

    @property
    def rows(self) -> int:
        return self.scale.shape[1]


def stock_matrices(
    projections: dict[str, QuantizedWeight], form: type[StockMatrix] = StockMatrix
) -> tuple[StockMatrix, StockMatrix]:
    """Stock's two matrices from the arguments of `pack_experts`: gate above up, and down."""

    def joined(parts: Sequence[object], axis: int) -> dict[str, Any]:
        return {name: torch.cat([getattr(part, name) for part in parts], axis) for name in _FIELDS}

    def convert(*names: str) -> StockMatrix:
        weights = [projections[name] for name in names if name in projections]
        experts = []
        for index in range(weights[0].num_experts):  # one at a time, since unpacked they are large
            parts = [weight.select(slice(index, index + 1)).unpack() for weight in weights]
            experts.append(form.from_codes(**joined(parts, 1), bits=weights[0].bits))
        return replace(experts[0], **joined(experts, 0))

    return convert("gate", "up"), convert("down")


class Stock:
    """`folder` is vLLM's package folder, by default the installed one. `device_name` selects
    among the tile tables that vLLM ships, such as "Radeon 8060S Graphics"."""

    def __init__(self, folder: Path | None = None, device_name: str = "") -> None:
        self.folder = folder or installed_folder()
        self._functions = _read_functions(self.folder / _SOURCE, device_name)

    @property
    def version(self) -> str:
        path = self.folder / "_version.py"
        return runpy.run_path(str(path))["__version__"] if path.exists() else "of unknown version"

    def tiles(
        self, gate_up: StockMatrix, down: StockMatrix, tokens: int, top_k: int
    ) -> dict[str, int]:
        return self._functions[_CHOOSE_TILES](
            gate_up.codes.shape,
            down.codes.shape,
            top_k,
            f"int{down.bits}_w{down.bits}a16",
            tokens,
            block_shape=[0, down.group_size],
        )

    def matmul(
        self,
        x: torch.Tensor,
        matrix: StockMatrix,
        out: torch.Tensor,
        blocks: Blocks,
        tiles: dict[str, int],
        topk_weights: torch.Tensor | None = None,
    ) -> None:
        """Fill `out` [tokens, top_k, N] from `x`, which has a row for each token or each slot."""
        self._functions[_LAUNCH](
            x,
            matrix.codes,
            out,
            matrix.scale,
            matrix.zero,
            topk_weights,
            *blocks,
            mul_routed_weight=topk_weights is not None,
            top_k=out.shape[0] * out.shape[1] // len(x),
            config=tiles,
            compute_type=_COMPUTE_TYPES[x.dtype],
            use_int8_w8a16=matrix.bits == 8,
            use_int4_w4a16=matrix.bits == 4,
            block_shape=[0, matrix.group_size],
        )

    def moe(
        self,
        x: torch.Tensor,
        gate_up: StockMatrix,
        down: StockMatrix,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        steps: Steps | None = None,
    ) -> torch.Tensor:
        """The layer: two products, and `steps` around them, by default in torch and gated SiLU."""
        sort, activate, total = steps or torch_steps(Activation(), gated=True)
        tokens, top_k = topk_ids.shape
        tiles = self.tiles(gate_up, down, tokens, top_k)
        blocks = sort(topk_ids, tiles["BLOCK_SIZE_M"], len(down.codes))
        projected = x.new_empty(tokens, top_k, gate_up.rows)
        self.matmul(x, gate_up, projected, blocks, tiles)
        weighted = x.new_empty(tokens, top_k, down.rows)
        self.matmul(activate(projected.flatten(0, 1)), down, weighted, blocks, tiles, topk_weights)
        return total(weighted)


def installed_folder() -> Path:
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        raise StockNotFoundError("vLLM is not installed")
    return Path(spec.origin).parent


class _DropImports(ast.NodeTransformer):
    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.Pass:
        return ast.copy_location(ast.Pass(), node)


@functools.cache
def _read_functions(source: Path, device_name: str) -> dict[str, Any]:
    """Define the functions that we need, among stand-ins for what they import from vLLM."""
    if not source.is_file():
        raise StockNotFoundError(f"{source} does not exist: expected vLLM's package folder")
    module = ast.parse(source.read_bytes())
    functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    needed = [_LAUNCH, _CHOOSE_TILES]
    for name in needed:  # grows by the functions that each one calls
        if name not in functions:
            raise StockNotFoundError(f"{source} does not define {name}")
        used = {node.id for node in ast.walk(functions[name]) if isinstance(node, ast.Name)}
        needed += used & functions.keys() - set(needed)
    module.body = [_DropImports().visit(functions[name]) for name in needed]
    namespace = {"__name__": "stock_fused_moe", "__file__": str(source), **_stand_ins(device_name)}
    # Under the file's own name, because Triton reads a kernel's source from there.
    flags = __future__.annotations.compiler_flag
    exec(compile(module, source, "exec", flags), namespace)
    return namespace


def _stand_ins(device_name: str) -> dict[str, Any]:
    """A ROCm platform with default settings, whatever card is present."""

    def nothing(*args: Any, **kwargs: Any) -> None:
        return None

    return {
        "functools": functools,
        "json": json,
        "os": os,
        "torch": torch,
        "triton": triton,
        "tl": tl,
        "envs": SimpleNamespace(
            VLLM_BATCH_INVARIANT=False,
            VLLM_TUNED_CONFIG_FOLDER=os.environ.get("VLLM_TUNED_CONFIG_FOLDER"),
        ),
        "logger": SimpleNamespace(info_once=nothing, warning_once=nothing),
        "current_platform": SimpleNamespace(is_rocm=lambda: True, is_cuda=lambda: False),
        "get_device_name_as_file_name": lambda: re.sub(r"[\s/]+", "_", device_name),
        "get_config": nothing,
        "resolve_moe_use_td": lambda: False,
    }
