"""Will this checkpoint serve here? Judged from its config and safetensors headers."""

import gc
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

from vllm_asym_moe.checkpoint.description import Checkpoint, read_checkpoint
from vllm_asym_moe.checkpoint.files import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    CONFIG_LIMITS,
    MISTRAL_SHARDS,
    config_file,
    read_config,
    read_object,
    safetensors_files,
    tokenizer_faults,
)
from vllm_asym_moe.checkpoint.leftovers import check_leftovers
from vllm_asym_moe.checkpoint.locations import FileFault, Location, locate
from vllm_asym_moe.checkpoint.model_config import model_type
from vllm_asym_moe.core.text import shell_line
from vllm_asym_moe.formats import modelopt
from vllm_asym_moe.formats.base import CheckpointError
from vllm_asym_moe.formats.config import SECTION
from vllm_asym_moe.formats.detect import find_section
from vllm_asym_moe.plugin import NAME, compat, support
from vllm_asym_moe.tools.check import completeness
from vllm_asym_moe.tools.check.kv_layers import modelopt_cache
from vllm_asym_moe.tools.check.layers import add_layers
from vllm_asym_moe.tools.check.memory import (
    Wishes,
    plan_warnings,
    planner_for,
    serve_command,
    serving_cards,
    why_nothing_fits,
)
from vllm_asym_moe.tools.check.placement import Model
from vllm_asym_moe.tools.check.report import ESTIMATED, NOT_SHOWN_BY_HEADERS, Memory, Report
from vllm_asym_moe.tools.check.step import step_bytes
from vllm_asym_moe.tools.check.tensor_scales import check_tensor_scales
from vllm_asym_moe.tools.check.vllm_alone import add_vllm_alone, own_fp4_files, stays_with_vllm
from vllm_asym_moe.tools.check.weights import widened_bytes
from vllm_asym_moe.tools.machine import this_machine, versions, with_memory_in_use
from vllm_asym_moe.tools.vllm_layers.importing import AITER

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_NO_WISHES = Wishes()


def check(model: str, revision: str | None = None, wishes: Wishes = _NO_WISHES) -> Report:
    """Raises NoSuchModel. Whatever is wrong with a model that exists is in the report."""
    location = locate(model, revision)
    machine = this_machine() if wishes.vram else with_memory_in_use(this_machine())
    report = Report(model, wishes.tp or 1, machine, versions(machine))
    if reason := compat.too_old(report.machine.vllm or ""):
        report.problems.append(f"{reason}. Upgrade it, or convert the model with export-awq.")
        return report
    model = f"./{model}" if model.startswith("-") else model  # or it would be an option
    alone = ["vllm", "serve", model, *(["--revision", revision] if revision else [])]
    words = [*alone[:3], "--quantization", NAME, *alone[3:]]
    try:
        if family := own_fp4_files(read_config(location)):
            raise CheckpointError(
                f"{family}'s own FP4 files stay with vLLM, which has a method for them. "
                f"Serve them without the plugin's flag: {shell_line(alone)}"
            )
        with _without_cycle_collection():
            sizes = _examine(checkpoint := read_checkpoint(location), report)
            if sizes and report.ok:
                _add_commands(sizes, report, wishes, words)
    except (FileFault, CheckpointError) as error:
        report.problems.append(str(error))
    report.warnings += _machine_warnings(report, wishes)
    if report.ok:
        cards = [] if wishes.vram else serving_cards(machine)
        with suppress(CheckpointError):  # a top-k that is no number, which has its warning
            add_vllm_alone(checkpoint, report, cards[0].architecture if cards else None)
        _give_way(report, wishes, model, alone)
    return report


def _give_way(report: Report, wishes: Wishes, model: str, words: list[str]) -> None:
    """To a kernel of vLLM's own. `words` start a server without the plugin."""
    kernels = (group.without_plugin for group in report.expert_groups)
    has_cache = report.plan and report.plan.expert_cache_bytes  # which vLLM's kernels lack
    if (alone := report.vllm_alone) and stays_with_vllm(alone):
        aiter = f"{AITER}=1 " * (alone.is_native and report.machine.rocm)
        command = aiter + serve_command(words, wishes, report.plan, report.machine.rocm)
        report.serve_command, report.plugin_command = command, report.serve_command
    elif not (alone or has_cache) and any(kernel and kernel.is_hip for kernel in kernels):
        words = ["vllm-asym-moe", "bench", model]
        report.bench_command = shell_line(words + ["--tp", str(report.tp)] * (report.tp > 1))


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """A million tensors make no cycles, and searching for them would take 40% of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _examine(checkpoint: Checkpoint, report: Report) -> Model | None:
    sizes = None
    report.method = checkpoint.quant_config.method
    report.formats = list(dict.fromkeys(map(str, checkpoint.quant_config.schemes)))
    report.quantizes_activations = bool(checkpoint.quant_config.narrow_inputs)
    report.tensors, report.shards = len(checkpoint.shards.tensors), len(checkpoint.shards.files)
    report.problems += _file_problems(checkpoint, report.machine.release)
    if refusal := support.config_refusal(checkpoint.quant_config, report.machine.release):
        raise CheckpointError(refusal)
    if compat.takes_no_quantized_experts(
        model_type(checkpoint.model_config), report.machine.release
    ):
        raise CheckpointError("This vLLM takes no quantized experts for this model on ROCm.")
    if not checkpoint.shards.faults:
        check_leftovers(checkpoint)
        check_tensor_scales(checkpoint)
        was_sound = not checkpoint.problems
        add_layers(checkpoint, report)
        groups = (group for group in report.expert_groups if group.served_by == "asym_moe")
        sizes = Model(
            checkpoint, {name for group in groups for name in group.layers}, report.machine.release
        )
        checkpoint.problems += sizes.weights(report.tp).problems
        _add_sizes(sizes, report)
        if was_sound:  # or each fault would be named twice
            _compare_with_model(checkpoint, report)
    report.problems += checkpoint.problems
    report.warnings += [f"Only for speculative decoding: {p}" for p in checkpoint.draft_problems]
    report.warnings += _file_warnings(checkpoint)
    return sizes


def _add_sizes(model: Model, report: Report) -> None:
    checkpoint, weights = model.checkpoint, model.weights(report.tp)
    ours = sum(weights.held[prefix] for prefix in weights.experts)
    report.memory_per_rank = Memory(ours, sum(weights.held.values()) - ours)
    if not checkpoint.problems:
        report.widened_bytes = widened_bytes(checkpoint)
        with suppress(CheckpointError):  # a size that is no number, which transformers judges
            report.step_bytes = step_bytes(checkpoint, weights.held, report.tp)


def _add_commands(model: Model, report: Report, wishes: Wishes, words: list[str]) -> None:
    if wishes.context and wishes.context > (limit := model.default_context or wishes.context):
        raise CheckpointError(f"--max-model-len {wishes.context} exceeds the model's {limit}.")
    command = partial(serve_command, words, wishes, on_rocm=report.machine.rocm)
    if planner := planner_for(model, report.machine, wishes):
        report.not_checked = (*NOT_SHOWN_BY_HEADERS, ESTIMATED)
        report.plan, with_int8 = planner.plan(), replace(planner, int8=True)
        if report.plan is None:
            report.problems += why_nothing_fits(planner)
            if plan := with_int8.plan():
                report.problems.append(
                    f"With int8 dense layers it fits: {command(plan, int8=True)}"
                )
            return
        report.warnings += plan_warnings(planner, report.plan)
        if report.tp != report.plan.tensor_parallel_size:
            report.tp = report.plan.tensor_parallel_size
            _add_sizes(model, report)
    report.serve_command = command(report.plan)
    if (step := report.step_bytes) and 5 * step.saved >= step.total > 0:
        report.int8_plan = with_int8.plan() if planner else None
        if report.int8_plan or not planner:
            report.int8_command = command(report.int8_plan, int8=True)


def _compare_with_model(checkpoint: Checkpoint, report: Report) -> None:
    config, found = checkpoint.model_config, completeness.compare(checkpoint)
    has_own_code = "auto_map" in config
    report.problems += found.missing
    (report.warnings if has_own_code else report.problems).extend(found.surplus)
    if not isinstance(family := config.get("model_type"), str) and not has_own_code:
        report.problems.append(f"model_type in config.json must be a string, not {family!r}.")
    elif found.config_error:
        is_final = not has_own_code and compat.reads_config_with_transformers(str(family))
        (report.problems if is_final else report.warnings).append(
            f"transformers rejects the config: {found.config_error}"
        )
    elif found.unbuilt and not found.missing:
        report.warnings.append(
            f"transformers has no class that builds this model ({found.unbuilt}), so its layers "
            "were compared only with each other. `vllm serve` will name any missing tensor."
        )


def _file_problems(checkpoint: Checkpoint, release: compat.Release) -> Iterator[str]:
    """Files that we can read, or need not, and vLLM cannot."""
    location = checkpoint.location
    names = (config_file(location), checkpoint.shards.index_file, *_TOKENIZER_FILES)
    yield from _not_plain_utf8(location, filter(None, names))
    yield from tokenizer_faults(location)
    algorithm = modelopt.nested_algorithm(find_section(checkpoint.model_config))
    if compat.rejects_modelopts_file(algorithm, release):
        own = read_object(location, CONFIG_FILE, CONFIG_LIMITS).get(SECTION)
        if not modelopt.lacks_layers(own):  # or vLLM does not open the file
            yield (
                f"This vLLM cannot read {algorithm} from {modelopt.FILE}. Copy its `quantization` "
                f'into config.json as `{SECTION}`, and add "quant_method": "modelopt" there.'
            )


def _file_warnings(checkpoint: Checkpoint) -> Iterator[str]:
    location, shards = checkpoint.location, checkpoint.shards
    yield from _not_plain_utf8(location, ["generation_config.json"])  # vLLM goes on without it
    if shards.adapter_tensors or location.size(ADAPTER_CONFIG_FILE):
        yield "The LoRA adapter in this folder is applied only with --enable-lora --lora-modules."
    if modelopt_cache(checkpoint.model_config) == "nvfp4":
        yield (
            "The config asks for an NVFP4 KV cache, which vLLM has only on NVIDIA's Blackwell. "
            "Elsewhere add --kv-cache-dtype fp8, which the plan counts."
        )
    loaded = shards.files
    if fnmatchcase(loaded[0], MISTRAL_SHARDS) and set(safetensors_files(location)) - set(loaded):
        yield f"Only {loaded[0]} was checked: vLLM loads it, and not the other weight files."


def _not_plain_utf8(location: Location, names: Iterable[str]) -> Iterator[str]:
    for name in filter(location.size, names):
        if (encoding := json.detect_encoding(location.read(name, 0, 4))) != "utf-8":
            saved_as = encoding.upper().replace("-SIG", " with a byte-order mark")
            yield (
                f"{name} is saved as {saved_as}, "
                "which vLLM cannot read. Save it as UTF-8 without a byte-order mark (BOM)."
            )


def _machine_warnings(report: Report, wishes: Wishes) -> Iterator[str]:
    machine = report.machine
    if machine.vllm is None:
        yield "vLLM is not installed in this Python environment. This assumes its newest release."
    elif warning := compat.untested(machine.vllm):
        yield f"{warning}."
    cards = len(wishes.vram) or len(serving_cards(machine))
    if not cards:
        yield "No GPU is visible here. To plan memory for a card, pass --vram GIB."
    elif cards < report.tp and len(wishes.vram) != 1:  # one size stands for every rank
        shown = "--vram gives" if wishes.vram else "this machine shows"
        yield f"--tensor-parallel-size {report.tp} needs that many GPUs, and {shown} {cards}."
