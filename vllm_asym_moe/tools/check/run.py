"""Will this checkpoint serve here? Judged from its config and safetensors headers."""

import gc
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase

from vllm_asym_moe.checkpoint.description import Checkpoint, read_checkpoint
from vllm_asym_moe.checkpoint.files import (
    ADAPTER_CONFIG_FILE,
    MISTRAL_SHARDS,
    config_file,
    safetensors_files,
    tokenizer_faults,
)
from vllm_asym_moe.checkpoint.leftovers import check_leftovers
from vllm_asym_moe.checkpoint.locations import FileFault, Location, locate
from vllm_asym_moe.checkpoint.model_config import model_type
from vllm_asym_moe.core.text import shell_line
from vllm_asym_moe.formats.base import CheckpointError
from vllm_asym_moe.plugin import NAME, compat, support
from vllm_asym_moe.tools.check import completeness
from vllm_asym_moe.tools.check.layers import add_layers
from vllm_asym_moe.tools.check.report import Report
from vllm_asym_moe.tools.check.vllm_kernels import add_vllm_kernels
from vllm_asym_moe.tools.machine import this_machine, versions

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_INT8_OPTION = ("--additional-config", json.dumps({NAME: {"dense": "int8"}}))


def check(model: str, tp: int = 1, revision: str | None = None) -> Report:
    """Raises NoSuchModel. Whatever is wrong with a model that exists is in the report."""
    location = locate(model, revision)
    machine = this_machine()
    report = Report(model, tp, machine, versions(machine))
    if reason := compat.too_old(report.machine.vllm or ""):
        report.problems.append(f"{reason}. Upgrade it, or convert the model with export-awq.")
        return report
    try:
        with _without_cycle_collection():
            _examine(checkpoint := read_checkpoint(location), report)
    except (FileFault, CheckpointError) as error:
        report.problems.append(str(error))
    report.warnings += _machine_warnings(report)
    if report.ok:
        model = f"./{model}" if model.startswith("-") else model  # or it would be an option
        words = ["vllm", "serve", model, "--quantization", NAME]
        words += ["--tensor-parallel-size", str(tp)] if tp > 1 else []
        words += ["--revision", revision] if revision else []
        report.serve_command = shell_line(words)
        if (step := report.step_bytes) and 5 * step.saved >= step.total > 0:
            report.int8_command = shell_line([*words, *_INT8_OPTION])
        add_vllm_kernels(checkpoint, report)
        if any(each.without_plugin and each.without_plugin.is_hip for each in report.expert_groups):
            words = ["vllm-asym-moe", "bench", model, *(["--tp", str(tp)] if tp > 1 else [])]
            report.bench_command = shell_line(words)
    return report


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


def _examine(checkpoint: Checkpoint, report: Report) -> None:
    report.method = checkpoint.quant_config.method
    report.formats = list(dict.fromkeys(map(str, checkpoint.quant_config.schemes)))
    report.tensors, report.shards = len(checkpoint.shards.tensors), len(checkpoint.shards.files)
    report.problems += _file_problems(checkpoint)
    if refusal := support.config_refusal(checkpoint.quant_config, report.machine.release):
        raise CheckpointError(refusal)
    if compat.takes_no_integer_experts(model_type(checkpoint.model_config), report.machine.release):
        raise CheckpointError("This vLLM takes no integer experts for this model on ROCm.")
    if not checkpoint.shards.faults:
        check_leftovers(checkpoint)
        was_sound = not checkpoint.problems
        add_layers(checkpoint, report)
        if was_sound:  # or each fault would be named twice
            _compare_with_model(checkpoint, report)
    report.problems += checkpoint.problems
    report.warnings += [f"Only for speculative decoding: {p}" for p in checkpoint.draft_problems]
    report.warnings += _file_warnings(checkpoint)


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


def _file_problems(checkpoint: Checkpoint) -> Iterator[str]:
    """Files that we can read, or need not, and vLLM cannot."""
    location = checkpoint.location
    names = (config_file(location), checkpoint.shards.index_file, *_TOKENIZER_FILES)
    yield from _not_plain_utf8(location, filter(None, names))
    yield from tokenizer_faults(location)


def _file_warnings(checkpoint: Checkpoint) -> Iterator[str]:
    location, shards = checkpoint.location, checkpoint.shards
    yield from _not_plain_utf8(location, ["generation_config.json"])  # vLLM goes on without it
    if shards.adapter_tensors or location.size(ADAPTER_CONFIG_FILE):
        yield "The LoRA adapter in this folder is applied only with --enable-lora --lora-modules."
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


def _machine_warnings(report: Report) -> Iterator[str]:
    machine = report.machine
    if machine.vllm is None:
        yield "vLLM is not installed in this Python environment. This assumes its newest release."
    elif warning := compat.untested(machine.vllm):
        yield f"{warning}."
    if not machine.gpus:
        yield "No GPU is visible here."
        return
    if len(machine.gpus) < report.tp:
        yield (
            f"--tensor-parallel-size {report.tp} needs that many GPUs, "
            f"and this machine shows {len(machine.gpus)}."
        )
    room = min(gpu.memory_bytes for gpu in machine.gpus[: report.tp])
    if (memory := report.memory_per_rank) and memory.total_bytes > room:
        fits = report.step_bytes and memory.total_bytes - report.step_bytes.saved <= room
        yield (
            f"The weights do not fit in the GPU's {room / 2**30:.1f} GiB. "
            "Raise --tensor-parallel-size"
            + (f", or pass {shell_line(_INT8_OPTION)}." if fits else ".")
        )
