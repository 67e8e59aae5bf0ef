"""Compile a layer through the real launch code, and count instructions for each weight."""

from dataclasses import dataclass
from unittest import mock

import torch

from testing.absent_gpu import Launch, absent_gpu
from testing.machine_code import hot_loop
from testing.machine_code.vllm_layer import VllmLayer, VllmMatrix
from testing.machine_code.vllm_source import read_vllm
from vllm_asym_moe import ExpertCache, PackedExperts, fused_moe
from vllm_asym_moe.core.layout import MatrixLayout, PackedMatrix, plan_experts
from vllm_asym_moe.core.linear import linear
from vllm_asym_moe.core.weight import Grouping
from vllm_asym_moe.tools.bench.cases import LayerShape

# A token count that reaches each kind of tile, at Qwen3-30B-A3B's shape.
TOKENS = {"decode": 1, "small batch": 16, "large batch": 512}


def meta_experts(shape: LayerShape, bias: bool = False) -> PackedExperts:
    grouping = [Grouping(shape.element, shape.group_size)]
    layout = plan_experts(shape.hidden, shape.intermediate, shape.gated, grouping, grouping)
    gate_up, down = (
        PackedMatrix.empty(matrix, shape.experts, shape.dtype, "meta", bias)
        for matrix in (layout.gate_up, layout.down)
    )
    return PackedExperts(layout, gate_up, down)


def meta_cache(shape: LayerShape, layers: int, capacity: int, bias: bool = False) -> ExpertCache:
    with mock.patch.object(ExpertCache, "clear"):  # which copies from the device
        return ExpertCache([meta_experts(shape, bias)] * layers, capacity, "meta")


def meta_inputs(shape: LayerShape, tokens: int) -> tuple[torch.Tensor, ...]:
    """x, topk_weights, topk_ids"""
    x = torch.empty(tokens, shape.hidden, dtype=shape.dtype, device="meta")
    weights = torch.empty(tokens, shape.top_k, device="meta")
    return x, weights, torch.empty_like(weights, dtype=torch.int32)


def compile_layer(
    arch: str, shape: LayerShape, tokens: int, bias=False, experts=None, **options
) -> list[Launch]:
    x, weights, ids = meta_inputs(shape, tokens)
    experts = experts or meta_experts(shape, bias)
    with absent_gpu(arch) as launches:
        fused_moe(
            x, experts, weights, ids, activation=shape.activation, backend="triton", **options
        )
    return launches


def compile_linear(
    arch: str, layout: MatrixLayout, dtype: torch.dtype, tokens: int
) -> list[Launch]:
    x = torch.empty(tokens, layout.columns, dtype=dtype, device="meta")
    with absent_gpu(arch) as launches:
        linear(x, PackedMatrix.empty(layout, 1, dtype, "meta"), backend="triton")
    return launches


@dataclass(frozen=True)
class Figures:
    listing: hot_loop.Listing
    body: list[str]  # the hot loop, or the whole kernel if it has none
    weights: float  # that a lane multiplies in one pass of `body`
    tokens: int  # that each of those weights is multiplied with

    @property
    def multiplying(self) -> list[str]:
        """The loop. Unrolled, it runs from the first wide load to the last."""
        if self.listing.loop:
            return self.body
        loads = [i for i, line in enumerate(self.body) if hot_loop.load_widths([line])[128]]
        return self.body[loads[0] : loads[-1] + 1]

    @property
    def per_weight(self) -> float:
        """Instructions of every kind. A block of more than 64 tokens is counted per 64."""
        return len(self.body) / self.weights / max(1, self.tokens / 64)


def measure(launch: Launch) -> Figures:
    """For decode_kernel, grouped_kernel, or vLLM's fused_moe_kernel_gptq_awq."""
    arguments, metadata = launch.arguments, launch.kernel.metadata
    threads = metadata.num_warps * metadata.target.warp_size
    if launch.name == "decode_kernel":
        tile = arguments["TILE"]
        tokens, step = tile.BLOCK_M, threads * 4 * tile.K_PER_THREAD
        whole = tile.BLOCK_N * arguments["MATRIX"].K * arguments["OUT"].slots_per_row
    elif launch.name == "grouped_kernel":
        tile = arguments["TILE"]
        tokens, step = tile.BLOCK_M, tile.BLOCK_N * tile.BLOCK_K
        whole = tile.BLOCK_N * arguments["MATRIX"].K
    else:
        tokens, rows = arguments["BLOCK_SIZE_M"], arguments["BLOCK_SIZE_N"]
        step, whole = rows * arguments["BLOCK_SIZE_K"], rows * arguments["K"]
    listing = hot_loop.read(launch.kernel)
    if loop := listing.loop:
        return Figures(listing, loop, step / threads, tokens)
    return Figures(listing, listing.instructions, whole / threads, tokens)


def gemms(launches: list[Launch]) -> list[Launch]:
    """The launches that multiply by weights: gate and up, then down."""
    return [launch for launch in launches if launch.name in ("decode_kernel", "grouped_kernel")]


def compile_vllm(arch: str, shape: LayerShape, tokens: int) -> list[Launch]:
    """The installed vLLM's two GEMMs, with the tiles that it would choose on ROCm."""

    def matrix(rows, columns):
        groups = (shape.experts, rows, columns // shape.group_size)
        codes = torch.empty(shape.experts, rows, columns, dtype=torch.uint8, device="meta")
        scale = torch.empty(groups, dtype=shape.dtype, device="meta")
        return VllmMatrix.from_codes(codes, scale, codes.new_empty(groups), shape.bits)

    gate_up = matrix(2 * shape.intermediate, shape.hidden)
    down = matrix(shape.hidden, shape.intermediate)
    x, weights, ids = meta_inputs(shape, tokens)
    with absent_gpu(arch) as launches:
        VllmLayer(read_vllm()).moe(x, gate_up, down, weights, ids)
    return launches
