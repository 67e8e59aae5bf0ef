"""Write the AutoAWQ checkpoint, one weight at a time, verifying each."""

import errno
import json
import shutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.files import CONFIG_FILE
from vllm_asym_moe.checkpoint.headers import TensorEntry, read_tensor
from vllm_asym_moe.checkpoint.locations import Folder
from vllm_asym_moe.core.codes import Codes
from vllm_asym_moe.formats.awq import AwqGemm
from vllm_asym_moe.formats.base import CheckpointError
from vllm_asym_moe.tools.export_awq.destination import check_folders, staged_folder
from vllm_asym_moe.tools.export_awq.plan import Conversion, ExportPlan, plan_export
from vllm_asym_moe.tools.export_awq.scales import check_scales, with_tiny_scales_rounded
from vllm_asym_moe.tools.export_awq.source import read_source
from vllm_asym_moe.tools.export_awq.writer import ShardWriter, new_entry

_AWQ = AwqGemm()
Progress = Callable[[int, int], None]  # bytes written so far, and in all


@dataclass(frozen=True)
class Exported:
    converted_weights: int
    kept_tensors: int
    copied_files: int
    group_size: int
    nbytes: int
    rounded_scales: int
    notes: list[str]


@dataclass
class _Shard:
    """An output file, which has the name of the source's file that it replaces."""

    conversions: list[Conversion] = field(default_factory=list)
    kept: list[TensorEntry] = field(default_factory=list)
    entries: list[TensorEntry] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)


def export_awq(
    source_folder: Path,
    destination: Path,
    *,
    follow_links: bool = False,
    round_tiny_scales: bool = False,
    progress: Progress = lambda done, total: None,
) -> Exported:
    """Raises NoSuchModel, BadDestination, FileFault, CheckpointError or OSError."""
    check_folders(source_folder, destination)
    source, destination = source_folder.resolve(), destination.resolve()
    checkpoint, other_files = read_source(source, follow_links)
    plan = plan_export(checkpoint)
    rounded = check_scales(checkpoint, plan.conversions, round_tiny_scales)
    shards = _lay_out_shards(checkpoint, plan)
    other_sizes = {name: (source / name).stat().st_size for name in other_files}
    total = sum(shard.nbytes for shard in shards.values()) + sum(other_sizes.values())
    done = 0

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        progress(done, total)

    with staged_folder(destination) as staged:
        if (free := shutil.disk_usage(staged).free) < total:
            raise OSError(errno.ENOSPC, f"It needs {total:,} bytes, and the disk has {free:,} free")
        for name in (*shards, *other_sizes):
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
        for name, shard in shards.items():
            _write_shard(checkpoint, staged, name, shard, plan.group_size, advance)
        for name, size in other_sizes.items():
            shutil.copyfile(source / name, staged / name)
            advance(size)
        _write_json(staged / CONFIG_FILE, plan.config)
        if index_file := checkpoint.shards.index_file:
            _write_json(staged / index_file, _index(shards, set(checkpoint.shards.files)))
    return Exported(
        converted_weights=len(plan.conversions),
        kept_tensors=len(plan.kept),
        copied_files=len(other_sizes),
        group_size=plan.group_size,
        nbytes=total,
        rounded_scales=rounded,
        notes=plan.notes,
    )


def _lay_out_shards(checkpoint: Checkpoint, plan: ExportPlan) -> dict[str, _Shard]:
    """A weight's three tensors go where its codes were, wherever its scales were."""
    shards: dict[str, _Shard] = defaultdict(_Shard)
    for entry in plan.kept:
        shards[entry.file].kept.append(entry)
        shards[entry.file].entries.append(entry)
    for conversion in plan.conversions:
        codes, target = (
            conversion.module.tensors[conversion.spec.format.codes],
            conversion.target(plan.group_size),
        )
        shards[codes.file].conversions.append(conversion)
        for suffix in target.required:
            if (name := f"{conversion.name}.{suffix}") in checkpoint.shards.tensors:
                raise CheckpointError(f"{name} is in the source already, beside {codes.name}.")
            shards[codes.file].entries.append(new_entry(name, codes.file, target.forms(suffix)[0]))
    return dict(sorted(shards.items()))


def _write_shard(
    checkpoint: Checkpoint,
    staged: Path,
    file_name: str,
    shard: _Shard,
    group_size: int,
    advance: Callable[[int], None],
) -> None:
    with open(staged / file_name, "xb") as file:
        writer = ShardWriter(file, shard.entries)
        for conversion in shard.conversions:
            weight, written = with_tiny_scales_rounded(conversion.read(checkpoint)), {}
            for suffix, tensor in _AWQ.encode(weight.split_groups(group_size)).items():
                writer.write(name := f"{conversion.name}.{suffix}", tensor)
                written[suffix] = read_tensor(Folder(staged), writer.entries[name])
            if not _same_weight(
                _AWQ.decode(written, conversion.target(group_size), slice(None)), weight
            ):
                raise CheckpointError(
                    f"{conversion.name}, read back, differs from the source's weight."
                )
            advance(sum(tensor.nbytes for tensor in written.values()))
        for entry in shard.kept:
            writer.copy(checkpoint.location, entry, advance)
    with safe_open(staged / file_name, "numpy"):  # The library that engines use accepts the file.
        pass


def _same_weight(first: Codes, second: Codes) -> bool:
    """float32 holds the product of a 4-bit difference and a float16 scale exactly."""

    def values(weight: Codes, rows: slice) -> torch.Tensor:
        codes, scale, zero = (t[:, rows] for t in (weight.codes, weight.scale, weight.zero))
        return Codes(codes, scale, zero, weight.group_size).dequantize()

    _, height, width = first.codes.shape
    step = max(1, 2**20 // width)
    batches = (slice(start, start + step) for start in range(0, height, step))
    return all(torch.equal(values(first, rows), values(second, rows)) for rows in batches)


def _index(shards: dict[str, _Shard], indexed_files: set[str]) -> dict[str, Any]:
    indexed = {file: shard for file, shard in shards.items() if file in indexed_files}
    weight_map = {entry.name: file for file, shard in indexed.items() for entry in shard.entries}
    total_size = sum(shard.nbytes for shard in indexed.values())
    return {"metadata": {"total_size": total_size}, "weight_map": dict(sorted(weight_map.items()))}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
