"""Will this checkpoint serve here? Judged from config.json and the safetensors headers alone."""

import shlex
from collections.abc import Iterator

from vllm_asym_moe.checkpoint import stock
from vllm_asym_moe.checkpoint.config import CheckpointError, parse_quantization
from vllm_asym_moe.checkpoint.identify import compressed_tensors_section
from vllm_asym_moe.checkpoint.inventory import take_inventory
from vllm_asym_moe.checkpoint.locations import FileFault, Location, locate
from vllm_asym_moe.checkpoint.reader import encoding_faults, read_config, read_shards
from vllm_asym_moe.tools.check.examination import Examination
from vllm_asym_moe.tools.check.hand_edits import config_problems, config_warnings
from vllm_asym_moe.tools.check.machine import this_machine
from vllm_asym_moe.tools.check.report import Report


def check(model: str, tp: int = 1, revision: str | None = None) -> Report:
    """Raises NoSuchModel. Whatever is wrong with a model that exists is in the report."""
    location = locate(model, revision)
    report = Report(model, tp, this_machine())
    try:
        _examine(location, report)
    except (FileFault, CheckpointError) as error:
        report.problems.append(str(error))
    report.warnings += _machine_warnings(report)
    if report.ok:
        words = ["vllm", "serve", model, "--quantization", "asym_moe"]
        words += ["--tensor-parallel-size", str(tp)] if tp > 1 else []
        words += ["--revision", revision] if revision else []
        report.serve_command = shlex.join(words)
    return report


def _examine(location: Location, report: Report) -> None:
    config = read_config(location)
    report.problems += encoding_faults(location)
    section = compressed_tensors_section(config)
    quantization = parse_quantization(section)
    report.problems += config_problems(config, section)
    report.warnings += config_warnings(config)
    report.formats = list(dict.fromkeys(map(str, quantization.targets.values())))
    if not report.formats:
        raise CheckpointError("The checkpoint is not quantized: no config group has weights.")
    stock.check_reordering(quantization, report.machine.release)

    shards = read_shards(location)
    report.tensors, report.shards = len(shards.tensors), len(shards.files)
    if shards.faults:  # Each tensor of a damaged file would be called missing, hiding the cause.
        report.problems += shards.faults
        return
    Examination(config, quantization, take_inventory(shards.tensors), report).run()


def _machine_warnings(report: Report) -> Iterator[str]:
    machine = report.machine
    if machine.vllm is None:
        yield "vLLM is not installed in this Python environment. The verdict is for the newest."
    elif not stock.OLDEST_VLLM <= machine.release <= stock.NEWEST_VLLM:
        oldest, newest = (".".join(map(str, r)) for r in (stock.OLDEST_VLLM, stock.NEWEST_VLLM))
        yield f"The plugin is tested on vLLM {oldest} to {newest}, and this is {machine.vllm}."
    if not machine.gpus:
        yield "No GPU is visible here."
        return
    if len(machine.gpus) < report.tp:
        yield f"--tp {report.tp} needs that many GPUs, and this machine shows {len(machine.gpus)}."
    room = min(gpu.memory_bytes for gpu in machine.gpus[: report.tp])
    if report.memory_per_rank and report.memory_per_rank.total_bytes > room:
        yield f"A rank's weights do not fit in the GPU's {room / 2**30:.1f} GiB. Raise --tp."
