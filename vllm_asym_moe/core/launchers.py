"""One function for each kernel: its grid, its constants and its compiler options.

A count that may pass 65,535 goes on the first axis of a grid: gfx12 keeps 16 bits of the others.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton

from vllm_asym_moe.core.activation import Activation
from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.kernels.amd import EXTERN_LIBS
from vllm_asym_moe.core.kernels.decode import decode_kernel
from vllm_asym_moe.core.kernels.grouped import grouped_kernel
from vllm_asym_moe.core.kernels.rescale import rescale_kernel
from vllm_asym_moe.core.kernels.sort import sort_kernel
from vllm_asym_moe.core.kernels.topk_sum import topk_sum_kernel
from vllm_asym_moe.core.layout import PANEL_ROWS, PackedMatrix
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.heuristic import run_depth
from vllm_asym_moe.core.tiling.plan import DecodeTiles, GroupedTiles


@dataclass(frozen=True)
class Routing:
    """A slot is one of a token's `top_k` choices."""

    ids: torch.Tensor | None = None  # [tokens, top_k]; None for a dense layer
    expert_map: torch.Tensor | None = None
    experts: int = 1

    @property
    def arguments(self) -> dict[str, Any]:
        total = self.experts if self.expert_map is None else len(self.expert_map)
        pointers = {"ids_ptr": self.ids, "map_ptr": self.expert_map}
        return pointers | {"EXPERTS": self.experts, "GLOBAL_EXPERTS": total}


@dataclass(frozen=True)
class Product:
    """A matrix, and what follows it: an activation, routing weights, or nothing."""

    matrix: PackedMatrix
    activation: Activation | None = None
    gated: bool = False
    weights: torch.Tensor | None = None  # [tokens, top_k]

    @property
    def arguments(self) -> dict[str, Any]:
        matrix, layout = self.matrix, self.matrix.layout
        return {
            "codes_ptr": matrix.codes,
            "scale_ptr": matrix.scale,
            "zero_ptr": matrix.zero.view(torch.int16 if layout.bits == 4 else torch.int32),
            "bias_ptr": matrix.bias,
            "weights_ptr": self.weights,
            "PANELS": layout.panels,
            "COLUMNS": layout.padded_columns,
            "BITS": layout.bits,
            "GROUP_SIZE": layout.group_size,
            "ACTIVATION": self.activation and tuple(vars(self.activation).values()),
            "GATED": self.gated,
        }


@dataclass(frozen=True)
class Blocks:
    """Slots, in blocks that share an expert. See sort_kernel for the two tensors."""

    count: int
    order: torch.Tensor | None = None
    table: torch.Tensor | None = None


def decode(
    x: torch.Tensor,
    out: torch.Tensor,
    product: Product,
    routing: Routing,
    tiles: DecodeTiles,
    gpu: Gpu,
    amd: bool,
) -> None:
    """`x` and `out` each have a row for every token or for every slot."""
    layout = product.matrix.layout
    slots = max(len(x), len(out))
    dot2 = amd and layout.bits == 4 and gpu.has_dot2(x.dtype)
    decode_kernel[(layout.panels * PANEL_ROWS // tiles.rows * len(out),)](
        x.view(torch.int32),
        out,
        **product.arguments,
        **routing.arguments,
        code_mask=0x0F0F0F0F,
        OUT_WIDTH=out.shape[1],
        SLOTS_PER_INPUT=slots // len(x),
        SLOTS_PER_OUTPUT=slots // len(out),
        ROWS=tiles.rows,
        THREADS=tiles.warps * gpu.warp_size,
        DEPTH=run_depth(layout),
        AMD=amd,
        DOT2=dot2,
        num_warps=tiles.warps,
        **({"extern_libs": EXTERN_LIBS} if dot2 else {}),
    )


def grouped(
    x: torch.Tensor,
    x_factor: torch.Tensor | None,
    out: torch.Tensor,
    product: Product,
    blocks: Blocks,
    tiles: GroupedTiles,
    gpu: Gpu,
    amd: bool,
) -> None:
    """`x` is fp16, with a row for every token or for every slot. `out` has one for every slot."""
    layout = product.matrix.layout
    options: dict[str, Any] = {"extern_libs": EXTERN_LIBS} if amd else {}
    if gpu.family == "cdna":
        # The 16x16 instruction with eight columns to a lane is the operand that the kernel loads.
        options |= {"matrix_instr_nonkdim": 16, "kpack": 1 if gpu.arch == "gfx950" else 2}
    grouped_kernel[(ceil_div(layout.panels, tiles.warps) * blocks.count,)](
        x,
        x_factor,
        out,
        **product.arguments,
        exponent_ptr=product.matrix.exponent,
        order_ptr=blocks.order,
        blocks_ptr=blocks.table,
        slots=len(out),
        OUT_WIDTH=out.shape[1],
        SLOTS_PER_INPUT=len(out) // len(x),
        TOKENS=tiles.tokens,
        WARPS=tiles.warps,
        LANES=gpu.warp_size // 16,
        DEPTH=run_depth(layout, tiles.depth),
        AMD=amd,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **options,
    )


def sort(ids: torch.Tensor, routing: Routing, tokens_per_block: int) -> Blocks:
    slots = ids.numel()
    count = slots // tokens_per_block + routing.experts
    order = torch.empty(count, tokens_per_block, dtype=torch.int32, device=ids.device)
    table = torch.empty(count, dtype=torch.int32, device=ids.device)
    sort_kernel[(routing.experts,)](
        **routing.arguments,
        order_ptr=order,
        blocks_ptr=table,
        slots=slots,
        TOKENS=tokens_per_block,
        WIDTH=1024,
    )
    return Blocks(count, order, table)


def as_fp16(x: torch.Tensor, in_place: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`x` in fp16, and for bf16 the factor that each row must be multiplied by."""
    if x.dtype == torch.float16:
        return x, None
    rows, width = x.shape
    out = x.view(torch.float16) if in_place else torch.empty_like(x, dtype=torch.float16)
    factor = torch.empty(rows, dtype=torch.float32, device=x.device)
    block_width = triton.next_power_of_2(width)
    block_rows = max(1, 4096 // block_width)
    warps = 4 if block_width <= 8192 else 16
    grid = (ceil_div(rows, block_rows),)
    rescale_kernel[grid](x, out, factor, rows, width, block_rows, block_width, num_warps=warps)
    return out, factor


def topk_sum(parts: torch.Tensor, out: torch.Tensor, routing: Routing) -> None:
    (tokens, width), block_width = out.shape, 1024
    topk_sum_kernel[(ceil_div(width, block_width), tokens)](
        parts,
        out,
        **routing.arguments,
        TOP_K=len(parts) // tokens,
        WIDTH=width,
        BLOCK_WIDTH=block_width,
    )
