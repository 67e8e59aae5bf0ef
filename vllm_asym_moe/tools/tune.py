"""Search this GPU's fastest tiles for a layer, and the token counts at which they change."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import torch

from vllm_asym_moe.core.accuracy import TOLERANCE
from vllm_asym_moe.core.log import logger
from vllm_asym_moe.core.selfcheck import KernelCheckError, first_working_plan
from vllm_asym_moe.core.tiling import heuristic, space
from vllm_asym_moe.core.tiling.gpu import Gpu, current_gpu
from vllm_asym_moe.core.tiling.plan import DequantizeTiles, Plan, Problem, Step, Tiles, Variant
from vllm_asym_moe.core.tiling.tuning_file import path_in, save_plan, user_folder
from vllm_asym_moe.tools import MAX_TOKENS
from vllm_asym_moe.tools.bench.batch import Batch
from vllm_asym_moe.tools.bench.dense_cases import DenseShard
from vllm_asym_moe.tools.bench.workload import Progress, Shard, Workload, workload_of

# Each new step costs two compilations whenever a server starts, so it must gain this much.
WORTH_A_STEP = 1.03
_SKEW = 0.5  # between the benchmark's two routings
_MOST_DECODE_TOKENS = 64
_LEAST_GEMM_TOKENS = 16

Choice = tuple[Tiles, ...]  # the tiles of each matrix


@dataclass(frozen=True)
class Tuned:
    layer: str
    plan: Plan
    path: Path
    microseconds: dict[int, tuple[float, float]]  # by token count: untuned, then tuned
    rejected: int

    def as_lines(self) -> list[str]:
        lines = [f"Shape {self.layer}, {self.plan.variant} kernels"]
        lines.append("tokens  default µs    tuned µs  tile sizes")
        for tokens, (before, after) in self.microseconds.items():
            chosen = ", ".join(map(str, self.plan.step_for(tokens).tiles))
            lines.append(f"{tokens:6} {before:11.1f} {after:11.1f}  {chosen}")
        if self.rejected:
            lines.append(f"Dropped {self.rejected} candidates that were wrong or did not compile.")
        return [*lines, f"Saved in {self.path}"]


class Timings:
    """Times candidates. One that is wrong once, or does not compile, takes forever from then on."""

    def __init__(self, workload: Workload, variant: Variant) -> None:
        self.workload, self.variant = workload, variant
        self.rejected: set[Choice] = set()
        self._seconds: dict[tuple[int, Choice], float] = {}
        self._batch: Batch | None = None

    def seconds(self, tokens: int, choice: Choice) -> float:
        if choice in self.rejected:
            return math.inf
        if (tokens, choice) not in self._seconds:
            if self._batch is None or len(self._batch.x) != tokens:
                self._batch = self.workload.batch(tokens, _SKEW)
            plan = Plan(self.variant, (Step(1, choice),))
            if not self._is_right(self._batch, plan):
                self.rejected.add(choice)
                return math.inf
            self._seconds[tokens, choice] = self.workload.our_seconds(self._batch, plan)
        return self._seconds[tokens, choice]

    def _is_right(self, batch: Batch, plan: Plan) -> bool:
        try:
            return self.workload.our_error(batch, plan) < TOLERANCE[batch.x.dtype]
        except torch.OutOfMemoryError:
            raise
        except Exception:  # Triton's compilers raise many unrelated types
            logger.debug("%s failed", plan, exc_info=True)
            return False


def tune(
    shard: Shard | DenseShard,
    progress: Progress,
    max_tokens: int = MAX_TOKENS,
    candidates: int | None = None,
) -> Tuned:
    """Search and save. `candidates` limits the tiles tried in each round of a matrix's search."""
    workload, gpu = workload_of(shard), current_gpu()
    untuned = heuristic.heuristic_plan(gpu, workload.problem)
    counts = [2**power for power in range(max_tokens.bit_length())]
    _check_writable(path_in(user_folder(), gpu, workload.problem).parent)
    progress("compiling", 0, len(counts))
    untuned, timings = _working_default(workload, untuned, counts)
    planned = replace(gpu, portable=timings.variant == "portable")

    options: dict[int, list[Choice]] = {}
    for done, tokens in enumerate(counts):
        default = untuned.step_for(tokens).tiles
        options[tokens] = [default]
        for start in _starting_points(planned, workload.problem, untuned, tokens):
            best = start
            options[tokens].append(start)
            for index in range(len(start)):  # the matrices' times add up, so each is searched alone
                # A second round joins the first one's winner with another change.
                for _ in range(2):
                    found = _alternatives(planned, workload.problem, best[index], index)
                    for tried in found[:candidates]:
                        progress(f"{tokens} tokens: {tried}", done, len(counts))
                        choice = (*best[:index], tried, *best[index + 1 :])
                        options[tokens].append(choice)
                        if timings.seconds(tokens, choice) < timings.seconds(tokens, best):
                            best = choice

    progress("choosing the batch sizes at which to switch", len(counts), len(counts))
    steps, rejected = [], -1
    while len(timings.rejected) > rejected:  # again, if a winner proved wrong at another size
        rejected = len(timings.rejected)
        steps = _steps(timings, options)
    if max_tokens < MAX_TOKENS:  # larger batches were not measured, and keep the heuristic's tiles
        beyond = replace(untuned.step_for(counts[-1] + 1), min_tokens=counts[-1] + 1)
        steps += [beyond] if beyond.tiles != steps[-1].tiles else []
        steps += [step for step in untuned.steps if step.min_tokens > beyond.min_tokens]

    plan = Plan(timings.variant, tuple(steps))
    microseconds = {
        tokens: (
            1e6 * timings.seconds(tokens, untuned.step_for(tokens).tiles),
            1e6 * timings.seconds(tokens, plan.step_for(tokens).tiles),
        )
        for tokens in counts
    }
    path = save_plan(gpu, workload.problem, plan)
    return Tuned(workload.problem.key, plan, path, microseconds, rejected)


def _check_writable(folder: Path) -> None:
    """Fail now, and not after the search."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        advice = "Set XDG_CACHE_HOME to a folder that you can write to."
        raise OSError(
            f"Cannot save the tuning file in {folder}: {error.strerror}. {advice}"
        ) from error


def _working_default(workload: Workload, untuned: Plan, counts: list[int]) -> tuple[Plan, Timings]:
    timings: dict[Variant, Timings] = {}

    def fault_of(plan: Plan) -> str | None:
        tried = timings.setdefault(plan.variant, Timings(workload, plan.variant))
        for tokens in counts:
            if tried.seconds(tokens, plan.step_for(tokens).tiles) == math.inf:
                return f"the {plan.variant} variant is wrong or does not compile at {tokens} tokens"
        return None

    try:
        plan = first_working_plan(current_gpu(), workload.problem, untuned, fault_of)
    except KernelCheckError as error:
        advice = "So nothing was saved. `vllm-asym-moe bench` shows the fault."
        raise KernelCheckError(f"{error} {advice}") from None
    return plan, timings[plan.variant]


def _starting_points(gpu: Gpu, problem: Problem, untuned: Plan, tokens: int) -> Iterator[Choice]:
    """The heuristic's tiles for each kernel and block size that could win at `tokens`."""
    matrices = range(len(problem.matrices))
    if tokens <= _MOST_DECODE_TOKENS:
        decode = Plan(untuned.variant, tuple(s for s in untuned.steps if s.kernel == "decode"))
        yield decode.step_for(tokens).tiles
    if tokens >= _LEAST_GEMM_TOKENS and space.can_dequantize(gpu, problem):
        yield (DequantizeTiles(),)
    blocks = space.blocks(gpu)
    slots_each = tokens * problem.top_k / problem.global_experts
    wanted = min(max(slots_each, blocks[0] / 4), blocks[-1])
    for block in blocks:
        if wanted / 4 <= block <= wanted * 4:
            yield tuple(heuristic.grouped_tiles(gpu, problem, i, tokens, block) for i in matrices)


def _alternatives(gpu: Gpu, problem: Problem, start: Tiles, index: int) -> list[Tiles]:
    """Candidates for one matrix, those most like `start` first."""
    found = space.candidates(gpu, problem, index, start)

    def distance(other: Tiles) -> float:
        pairs = zip(astuple(start), astuple(other), strict=True)
        return sum(abs(math.log2((a or 0.5) / (b or 0.5))) for a, b in pairs)

    return sorted(found, key=distance)


def _steps(timings: Timings, options: dict[int, list[Choice]]) -> list[Step]:
    steps: list[Step] = []
    for tokens, choices in options.items():
        times = {choice: timings.seconds(tokens, choice) for choice in choices}
        best = min(times, key=times.__getitem__)
        if times[best] == math.inf:
            raise KernelCheckError(f"No candidate is right at {tokens} tokens; nothing was saved.")
        if not steps:
            steps.append(Step(1, best))
        elif timings.seconds(tokens, steps[-1].tiles) > WORTH_A_STEP * times[best]:
            steps.append(Step(_crossover(timings, steps[-1].tiles, best, tokens), best))
    return steps


def _crossover(timings: Timings, earlier: Choice, later: Choice, tokens: int) -> int:
    """About the fewest tokens at which `later` wins. It lost at half of `tokens`."""
    low, high = tokens // 2, tokens
    while high - low > max(1, low // 8):
        middle = (low + high) // 2
        if timings.seconds(middle, later) < timings.seconds(middle, earlier):
            high = middle
        else:
            low = middle
    return high
