"""What the kernels are asked to compute, and how they are cut into tiles."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, get_args

import torch

from vllm_asym_moe.core.layout import MatrixLayout, PackedExperts, PackedMatrix

Variant = Literal["amd", "hopper", "portable"]
FILLS = (0, 1, 2, 4, 8, 16)
MEBIBYTES = (16, 32, 64, 128)


def tails(block: int) -> tuple[int, ...]:
    return tuple(width for width in (0, 16, 32, 64) if width < block)


@dataclass(frozen=True)
class Problem:
    """All that the choice of tiles depends on, besides the GPU and the token count."""

    matrices: tuple[MatrixLayout, ...]  # gate_up and down, or a dense layer's one
    dtype: torch.dtype
    local_experts: int = 1
    global_experts: int = 1
    top_k: int = 1

    @classmethod
    def of_experts(
        cls,
        experts: PackedExperts,
        dtype: torch.dtype,
        top_k: int,
        expert_map: torch.Tensor | None = None,
    ) -> "Problem":
        local = experts.num_experts
        total = local if expert_map is None else len(expert_map)
        return cls((experts.layout.gate_up, experts.layout.down), dtype, local, total, top_k)

    @classmethod
    def of_linear(cls, matrix: PackedMatrix, dtype: torch.dtype) -> "Problem":
        return cls((matrix.layout,), dtype)

    @property
    def dense(self) -> bool:
        return len(self.matrices) == 1

    def summed_slots(self, index: int) -> int:
        """Slots whose results for `matrices[index]` add up to one output."""
        return self.top_k if index == 1 else 1

    @property
    def key(self) -> str:
        """The problem's name in tuning files."""
        matrices = (f"{m.rows}x{m.columns}-{m.element.name}-g{m.group_size}" for m in self.matrices)
        routing = f"E{self.local_experts}of{self.global_experts}-top{self.top_k}"
        return "_".join([routing, *matrices, str(self.dtype).removeprefix("torch.")])


@dataclass(frozen=True)
class DecodeTiles:
    """A program computes `rows` outputs of a token; its other threads split the columns."""

    kernel: ClassVar[str] = "decode"
    block: ClassVar[int] = 0  # slots are not sorted into blocks

    rows: int
    warps: int
    depth: int = 32  # columns that a thread takes at each step, as far as the group size allows
    tokens: int = 1  # that share each load of weights; more than one only in a dense layer
    stream: bool = False  # load the weights past the caches, since nothing else will read them

    def __post_init__(self) -> None:
        _require("depth", self.depth, (16, 32))
        _require("tokens", self.tokens, (1, 2, 4))
        _require("stream", self.stream, (False, True))
        _require("rows", self.rows, (4, 8, 16, 32, 64))
        _require("warps", self.warps, (1, 2, 4, 8, 16))


@dataclass(frozen=True)
class GroupedTiles:
    """A program computes `tokens` tokens of one expert, on 64 rows for each warp (Hopper: 32)."""

    kernel: ClassVar[str] = "grouped"

    tokens: int
    warps: int
    depth: int  # as in decode
    stages: int = 1  # as far as shared memory allows
    tail: int = 0  # a block with no more tokens than this is multiplied at this width
    fill: int = 0  # K is split until each compute unit has this many programs
    stream: bool = False  # as in decode
    registers: int = 0  # on Hopper, a limit for each thread, so that more programs fit an SM
    warps_split_k: bool = False  # the warps take the same 64 rows, and add up their sums

    def __post_init__(self) -> None:
        _require("tokens", self.tokens, (8, 16, 32, 64, 128))
        _require("tail", self.tail, tails(self.tokens))
        _require("stream", self.stream, (False, True))
        _require("registers", self.registers, (0, *range(64, 256, 8)))
        _require("warps_split_k", self.warps_split_k, (False, True))
        _require("fill", self.fill, FILLS)
        _require("warps", self.warps, (1, 2, 4, 8))
        _require("depth", self.depth, (16, 32, 64))
        _require("stages", self.stages, (1, 2, 3, 4))

    @property
    def block(self) -> int:
        return self.tokens


@dataclass(frozen=True)
class DequantizeTiles:
    """A dense layer's weights are written out in 16 bits, a piece at a time, for torch's GEMM."""

    kernel: ClassVar[str] = "dequantize"
    block: ClassVar[int] = 0
    tokens: ClassVar[int] = 1  # the kernel sees none

    mebibytes: int = 64  # of scratch memory

    def __post_init__(self) -> None:
        _require("mebibytes", self.mebibytes, MEBIBYTES)


Tiles = DecodeTiles | GroupedTiles | DequantizeTiles
TILES: dict[str, type[Tiles]] = {kind.kernel: kind for kind in get_args(Tiles)}


@dataclass(frozen=True)
class Step:
    """The tiles of each matrix, for batches of `min_tokens` and more."""

    min_tokens: int
    tiles: tuple[Tiles, ...]

    def __post_init__(self) -> None:
        for tiles in self.tiles:
            _require("kernel", getattr(tiles, "kernel", None), tuple(TILES))
        # Both matrices read one sorted list of slots.
        if len({(tiles.kernel, tiles.block) for tiles in self.tiles}) != 1:
            raise ValueError(f"a step's tiles must agree in kernel and tokens, got {self.tiles}")

    @property
    def kernel(self) -> str:
        return self.tiles[0].kernel

    @property
    def block(self) -> int:
        """Slots of one expert that a program takes together."""
        return self.tiles[0].block


@dataclass(frozen=True)
class Plan:
    variant: Variant
    steps: tuple[Step, ...]

    def __post_init__(self) -> None:
        _require("variant", self.variant, get_args(Variant))
        starts = [step.min_tokens for step in self.steps]
        if set(map(type, starts)) != {int} or starts[0] != 1 or starts != sorted(set(starts)):
            raise ValueError(f"steps must start at 1 token and ascend, got {starts}")

    @cached_property
    def splits(self) -> bool:
        """Whether any step splits K."""
        return any(getattr(tiles, "fill", 0) for step in self.steps for tiles in step.tiles)

    def step_for(self, tokens: int) -> Step:
        return next(step for step in reversed(self.steps) if step.min_tokens <= tokens)


def _require(name: str, value: object, allowed: tuple[object, ...]) -> None:
    if value not in allowed or type(value) is not type(allowed[0]):
        raise ValueError(f"{name} must be one of {allowed}, got {value!r}")
