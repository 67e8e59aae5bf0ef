"""Quantize the experts of a small real MoE to asymmetric int4 with compressed-tensors.

    python examples/quantize_granite.py FOLDER

Round-to-nearest on the weight file: no calibration data, no GPU, about a minute.
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tqdm import tqdm

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SCHEME = QuantizationScheme(
    targets=["Linear"],
    weights=QuantizationArgs(num_bits=4, symmetric=False, strategy="group", group_size=32),
)
IGNORE = ["lm_head", "re:.*self_attn.*", r"re:.*block_sparse_moe\.(router.*|gate)$"]


def quantize(weight: torch.Tensor, scheme: QuantizationScheme) -> dict[str, torch.Tensor]:
    """The tensors that stand for one [N, K] weight in a checkpoint, by suffix."""
    groups = weight.unflatten(1, (-1, scheme.weights.group_size or weight.shape[1]))
    scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
    return PackedQuantizationCompressor.compress(
        {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}, scheme
    )


def quantization_config(schemes: list[QuantizationScheme], ignore: list[str]) -> dict:
    """The `quantization_config` entry of config.json."""
    return QuantizationConfig(
        config_groups={f"group_{index}": scheme for index, scheme in enumerate(schemes)},
        ignore=ignore,
        format="pack-quantized",
        quantization_status="compressed",
    ).model_dump(mode="json")


def split_experts(name: str, stacked: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """Granite stacks its experts and fuses gate with up; yield each projection of each expert."""
    block, kind, _ = name.rsplit(".", 2)
    projections = ("gate_proj", "up_proj") if kind == "input_linear" else ("down_proj",)
    for index, expert in enumerate(stacked):
        for projection, weight in zip(projections, expert.chunk(len(projections)), strict=True):
            yield f"{block}.experts.{index}.{projection}", weight


def download() -> Path:
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))


def quantize_granite(source: Path, destination: Path) -> None:
    """Write the checkpoint. It appears whole or not at all, so one that exists can be reused."""
    tensors = {}
    for name, tensor in tqdm(load_file(source / "model.safetensors").items(), "Quantizing"):
        if not name.endswith(("input_linear.weight", "output_linear.weight")):
            tensors[name] = tensor
            continue
        for module, weight in split_experts(name, tensor):
            for suffix, value in quantize(weight, SCHEME).items():
                tensors[f"{module}.{suffix}"] = value

    config = json.loads((source / "config.json").read_bytes())
    config["quantization_config"] = quantization_config([SCHEME], IGNORE)

    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        draft = Path(scratch, "checkpoint")
        shutil.copytree(source, draft, ignore=shutil.ignore_patterns("*.safetensors", "*.md"))
        (draft / "config.json").write_text(json.dumps(config, indent=2))
        save_file(tensors, draft / "model.safetensors", metadata={"format": "pt"})
        draft.rename(destination)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where to write the checkpoint")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists already")
    quantize_granite(download(), folder)
