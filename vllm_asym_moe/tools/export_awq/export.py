"""Write the AutoAWQ checkpoint, one weight at a time, verifying each."""

import errno
import json
import shutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import safe_open

from vllm_asym_moe.checkpoint.config import CheckpointError
from vllm_asym_moe.checkpoint.reader import CONFIG_FILE, INDEX_FILE, TensorEntry
from vllm_asym_moe.checkpoint.tensor_rules import PACKED
from vllm_asym_moe.tools.export_awq import gemm
from vllm_asym_moe.tools.export_awq.plan import Conversion, Plan, plan_export
from vllm_asym_moe.tools.export_awq.source import Source, open_source
from vllm_asym_moe.tools.export_awq.staging import check_folders, staged_folder
from vllm_asym_moe.tools.export_awq.tensor_files import ShardWriter, new_entry, read_tensor
from vllm_asym_moe.tools.export_awq.weights import WeightReader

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
    kept: list[str] = field(default_factory=list)
    entries: dict[str, TensorEntry] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries.values())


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
    destination = destination.resolve()
    source = open_source(source_folder, follow_links)
    plan = plan_export(source)
    reader = WeightReader(source, round_tiny_scales)
    rounded = reader.check_scales(plan.conversions)
    shards = _lay_out_shards(source, plan)
    other_sizes = {name: (source.folder / name).stat().st_size for name in source.other_files}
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
            _write_shard(reader, staged, name, shard, plan.group_size, advance)
        for name, size in other_sizes.items():
            shutil.copyfile(source.folder / name, staged / name)
            advance(size)
        _write_json(staged / CONFIG_FILE, plan.config)
        if source.shards.indexed:
            _write_json(staged / INDEX_FILE, _index(shards, set(source.shards.files)))
    return Exported(
        converted_weights=len(plan.conversions),
        kept_tensors=len(plan.kept_tensors),
        copied_files=len(other_sizes),
        group_size=plan.group_size,
        nbytes=total,
        rounded_scales=rounded,
        notes=plan.notes,
    )


def _lay_out_shards(source: Source, plan: Plan) -> dict[str, _Shard]:
    """A weight's three tensors go where its codes were, wherever its scales were."""
    shards: dict[str, _Shard] = defaultdict(_Shard)
    for name in plan.kept_tensors:
        entry = source.tensors[name]
        shards[entry.file].kept.append(name)
        shards[entry.file].entries[name] = entry
    for conversion in plan.conversions:
        file = conversion.module.tensors[PACKED].file
        shards[file].conversions.append(conversion)
        specs = gemm.gemm_specs(len(conversion.rows), conversion.rules.in_features, plan.group_size)
        for suffix, (dtype, shape) in specs.items():
            if (name := f"{conversion.name}.{suffix}") in source.tensors:
                raise CheckpointError(f"{name} is in the source already, beside a {PACKED}.")
            shards[file].entries[name] = new_entry(file, dtype, shape)
    return dict(sorted(shards.items()))


def _write_shard(
    reader: WeightReader,
    staged: Path,
    file_name: str,
    shard: _Shard,
    group_size: int,
    advance: Callable[[int], None],
) -> None:
    with open(staged / file_name, "xb") as file:
        writer = ShardWriter(file, shard.entries.items())
        for conversion in shard.conversions:
            weight = reader.read(conversion)
            names = [f"{conversion.name}.{suffix}" for suffix in gemm.GemmWeight._fields]
            for name, tensor in zip(names, gemm.to_gemm(weight, group_size), strict=True):
                writer.write(name, tensor)
            written = gemm.GemmWeight(*(read_tensor(staged, writer.entries[n]) for n in names))
            if not gemm.holds_same_weight(written, weight):
                raise CheckpointError(f"{names[0]}, read back, differs from the source's weight.")
            advance(sum(tensor.nbytes for tensor in written))
        for name in shard.kept:
            writer.copy(name, reader.source.folder, reader.source.tensors[name], advance)
    with safe_open(staged / file_name, "numpy"):  # The library that engines use accepts the file.
        pass


def _index(shards: dict[str, _Shard], indexed_files: set[str]) -> dict[str, Any]:
    indexed = {file: shard for file, shard in shards.items() if file in indexed_files}
    weight_map = {name: file for file, shard in indexed.items() for name in shard.entries}
    total_size = sum(shard.nbytes for shard in indexed.values())
    return {"metadata": {"total_size": total_size}, "weight_map": dict(sorted(weight_map.items()))}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
