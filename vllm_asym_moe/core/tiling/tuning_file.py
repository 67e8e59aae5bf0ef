"""Where a plan comes from: the user's tuning file, else a shipped one, else the heuristic.

A tuning file is JSON and holds one plan, for one architecture and one problem, so that two runs
of the tuner never write over each other's results.
"""

import json
import os
import stat
import tempfile
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from vllm_asym_moe.core.log import logger
from vllm_asym_moe.core.tiling.gpu import Gpu, current_gpu, with_variant
from vllm_asym_moe.core.tiling.heuristic import heuristic_plan
from vllm_asym_moe.core.tiling.plan import TILES, Plan, Problem, Step
from vllm_asym_moe.core.tiling.space import check_plan

VERSION = 3  # earlier ones lack only a kind of step, and fields that have defaults
MAX_BYTES = 2**16  # the tuner writes a few thousand
SHIPPED = Path(__file__).parents[1] / "tuned"


def user_folder() -> Path:
    """Raises FileNotFoundError for a user without a home, as in many containers."""
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vllm-asym-moe"
    except RuntimeError:
        advice = "Set XDG_CACHE_HOME to a folder that you can write to."
        raise FileNotFoundError(f"There is no home folder to keep tiles in. {advice}") from None


def path_in(folder: Path, gpu: Gpu, problem: Problem) -> Path:
    return folder / gpu.arch / f"{problem.key}.json"


def plan_to_run(problem: Problem, given: Plan | None) -> tuple[Gpu, Plan]:
    """The caller's plan once it is checked, or else the chosen one, and the GPU in its variant."""
    gpu = current_gpu()
    if given:
        _check_once(gpu, problem, given)
    plan = given or choose_plan(gpu, problem)
    return with_variant(gpu, plan.variant), plan


_check_once = cache(check_plan)


@cache
def choose_plan(gpu: Gpu, problem: Problem) -> Plan:
    folders = [SHIPPED]
    with suppress(FileNotFoundError):
        folders.insert(0, user_folder())
    for folder in folders:
        path = path_in(folder, gpu, problem)
        try:
            plan = _parse(json.loads(_read(path)), gpu, problem)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
            if isinstance(error, OSError) and not os.path.lexists(path):
                _warn_of_folder(folder, error.strerror)
                continue
            logger.warning(
                "Ignoring the tuning file %s (%s: %.200s). "
                "Delete it, or run `vllm-asym-moe tune` again.",
                path,
                type(error).__name__,
                error,
            )
        else:
            logger.info("Using the tiles in %s", path)
            return plan
    return heuristic_plan(gpu, problem)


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


@cache  # once, however many shapes look there
def _warn_of_folder(folder: Path, reason: str | None) -> None:
    logger.warning("Ignoring any tuning files in %s (%s).", folder, reason)


def _read(path: Path) -> bytes:
    if not stat.S_ISREG(path.stat().st_mode):  # opening a FIFO would wait for a writer
        raise ValueError("it is not a regular file")
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // 1024} KiB")
    return content


def _parse(content: Any, gpu: Gpu, problem: Problem) -> Plan:
    if content["version"] not in range(1, VERSION + 1):
        raise ValueError(f"it has version {content['version']}, and this release ends at {VERSION}")
    steps = tuple(
        Step(step["min_tokens"], tuple(TILES[step["kernel"]](**each) for each in step["tiles"]))
        for step in content["steps"]
    )
    plan = Plan(content["variant"], steps)
    check_plan(gpu, problem, plan)
    return plan
