"""Where a plan comes from: the user's tuning file, else a shipped one, else the rule.

A tuning file is JSON and holds one plan, for one architecture and one problem, so that two runs
of the tuner never write over each other's results.
"""

import json
import os
import tempfile
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from vllm_asym_moe.core.log import logger
from vllm_asym_moe.core.tiling import heuristic as tiles
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import DecodeTiles, GroupedTiles, Plan, Problem, Step

VERSION = 1
SHIPPED = Path(__file__).parents[1] / "tuned"


def user_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vllm-asym-moe"


def path_in(folder: Path, gpu: Gpu, problem: Problem) -> Path:
    return folder / gpu.arch / f"{problem.key}.json"


@cache
def choose_plan(gpu: Gpu, problem: Problem) -> Plan:
    for folder in (user_folder(), SHIPPED):
        path = path_in(folder, gpu, problem)
        try:
            plan = _parse(json.loads(path.read_bytes()), gpu, problem)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ValueError, TypeError, KeyError) as error:
            logger.warning(
                "Ignoring the tuning file %s (%r). Delete it, or run `vllm-asym-moe tune` again.",
                path,
                error,
            )
        else:
            logger.info("Using the tiles in %s", path)
            return plan
    return tiles.rule(gpu, problem)


def save_plan(gpu: Gpu, problem: Problem, plan: Plan) -> Path:
    """Write the user's file for this problem, whole or not at all."""
    steps = [
        {"min_tokens": s.min_tokens, "kernel": s.kernel, "tiles": [asdict(t) for t in s.tiles]}
        for s in plan.steps
    ]
    content = {"version": VERSION, "variant": plan.variant, "steps": steps}
    path = path_in(user_folder(), gpu, problem)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        with draft.open("w") as file:
            json.dump(content, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    choose_plan.cache_clear()
    return path


def _parse(content: Any, gpu: Gpu, problem: Problem) -> Plan:
    if content["version"] != VERSION:
        raise ValueError(f"it has version {content['version']}, and this release reads {VERSION}")
    kinds = {"decode": DecodeTiles, "grouped": GroupedTiles}
    steps = tuple(
        Step(step["min_tokens"], tuple(kinds[step["kernel"]](**each) for each in step["tiles"]))
        for step in content["steps"]
    )
    plan = Plan(content["variant"], steps)
    tiles.check_plan(gpu, problem, plan)
    return plan
