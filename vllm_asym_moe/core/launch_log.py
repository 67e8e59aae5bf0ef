"""A line before each kernel's first launch. A fault, a hang or an abort then stands below it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import torch

from vllm_asym_moe.core.log import logger
from vllm_asym_moe.core.tiling.plan import Problem, Step, Tiles, Variant


@dataclass
class LaunchLog:
    """The lines of one problem's check. Logging's handlers flush each line."""

    arch: str
    device: torch.device
    problem: Problem
    level: int = logging.INFO
    lines: int = 0

    @contextmanager
    def step(self, variant: Variant, step: Step, lora: bool) -> Iterator[list[dict[str, Any]]]:
        """Around one call that runs `step`. Yields a list that gets each launch's arguments."""
        from vllm_asym_moe.core.kernels.watch import before_each_launch  # imports Triton

        matrices = ["dense"] if self.problem.dense else ["gate and up", "down"]
        launches: list[dict[str, Any]] = []

        def log(kernel: str, arguments: dict[str, Any]) -> None:
            if arguments.get("first_panel"):  # a later piece of a launch that has its line
                return
            if kernel == f"{step.kernel}_kernel":
                index = int(arguments.get("topk_weights_ptr") is not None)  # only down has them
                details = [matrices[index], _changed_fields(step.tiles[index])]
            else:
                details = [f"blocks of {step.block}"] if step.block else []
            what = ", ".join(filter(None, [variant, *details, "LoRA" * lora]))
            key = self.problem.key
            logger.log(self.level, "Running %s (%s) on %s for %s", kernel, what, self.arch, key)
            self.lines += 1
            launches.append(arguments)

        with before_each_launch(self.device, log):
            yield launches

    def close(self) -> None:
        """So that nobody blames the last kernel for what fails next."""
        if self.lines:
            logger.log(self.level, "The kernels for %s have run", self.problem.key)


def _changed_fields(tiles: Tiles) -> str:
    """The fields that differ from their defaults, as a tuning file names them."""
    values = ((field, getattr(tiles, field.name)) for field in fields(tiles))
    return " ".join(f"{field.name}={value}" for field, value in values if value != field.default)
