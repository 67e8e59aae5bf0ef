"""Quantize the experts of a small real MoE to 4 bits with compressed-tensors.

    python examples/quantize_granite.py FOLDER [--scheme int4|nvfp4|mxfp4]

Round-to-nearest on the weight file: no calibration data, no GPU, about a minute. The int4
is asymmetric. Activations keep their precision in every scheme.
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tqdm import tqdm

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SCHEMES = {
    "int4": QuantizationScheme(
        targets=["Linear"],
        weights=QuantizationArgs(num_bits=4, symmetric=False, strategy="group", group_size=32),
    ),
    "nvfp4": preset_name_to_scheme("NVFP4A16", ["Linear"]),
    "mxfp4": preset_name_to_scheme("MXFP4A16", ["Linear"]),
}
IGNORE = ["lm_head", "re:.*self_attn.*", r"re:.*block_sparse_moe\.(router.*|gate)$"]


def format_of(scheme: QuantizationScheme) -> str:
    if scheme.weights.type == "int":
        return "pack-quantized"
    return {16: "nvfp4-pack-quantized", 32: "mxfp4-pack-quantized"}[scheme.weights.group_size]


def quantize(
    weight: torch.Tensor, scheme: QuantizationScheme, fused: torch.Tensor | None = None
) -> dict[str, torch.Tensor]:
    """The tensors that stand for one [N, K] weight in a checkpoint, by suffix.

    NVFP4's global scale is that of `fused`, if the weight is a part of one: stock vLLM wants the
    same for gate and up.
    """
    parts = {"weight": weight}
    if scheme.weights.strategy == "tensor_group":
        whole = weight if fused is None else fused
        parts["weight_global_scale"] = generate_gparam(whole.amin(), whole.amax())
    groups = weight.unflatten(1, (-1, scheme.weights.group_size or weight.shape[1]))
    parts["weight_scale"], parts["weight_zero_point"] = calculate_qparams(
        groups.amin(-1), groups.amax(-1), scheme.weights, parts.get("weight_global_scale")
    )
    return BaseCompressor.get_value_from_registry(format_of(scheme)).compress(parts, scheme)


def quantization_config(schemes: list[QuantizationScheme], ignore: list[str]) -> dict:
    """The `quantization_config` entry of config.json."""
    return QuantizationConfig(
        config_groups={f"group_{index}": scheme for index, scheme in enumerate(schemes)},
        ignore=ignore,
        format=format_of(schemes[0]),
        quantization_status="compressed",
    ).model_dump(mode="json")


def split_experts(
    name: str, stacked: torch.Tensor
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Granite stacks its experts and fuses gate with up.

    Yields each projection of each expert: its name, its weight, and the weight it is a part of.
    """
    block, kind, _ = name.rsplit(".", 2)
    projections = ("gate_proj", "up_proj") if kind == "input_linear" else ("down_proj",)
    for index, expert in enumerate(stacked):
        for projection, weight in zip(projections, expert.chunk(len(projections)), strict=True):
            yield f"{block}.experts.{index}.{projection}", weight, expert


def download() -> Path:
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))


def quantize_granite(source: Path, destination: Path, scheme: str = "int4") -> None:
    """Write the checkpoint. It appears whole or not at all, so one that exists can be reused."""
    tensors = {}
    for name, tensor in tqdm(load_file(source / "model.safetensors").items(), "Quantizing"):
        if not name.endswith(("input_linear.weight", "output_linear.weight")):
            tensors[name] = tensor
            continue
        for module, weight, fused in split_experts(name, tensor):
            for suffix, value in quantize(weight, SCHEMES[scheme], fused).items():
                tensors[f"{module}.{suffix}"] = value

    config = json.loads((source / "config.json").read_bytes())
    config["quantization_config"] = quantization_config([SCHEMES[scheme]], IGNORE)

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
    parser.add_argument("--scheme", choices=SCHEMES, default="int4", help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.folder.exists():
        parser.error(f"{arguments.folder} exists already")
    quantize_granite(download(), arguments.folder, arguments.scheme)
