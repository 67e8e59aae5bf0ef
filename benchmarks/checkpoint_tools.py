"""Time `check` on 100,000 and 1,000,000 tensors, and measure `export-awq`'s peak memory.

    python benchmarks/checkpoint_tools.py [check | fp4 | export]

The checkpoints are synthetic and go to the temporary folder: about 7 GiB for `export`. Fails
unless ten times the tensors take at most twelve times as long, not counting imports. `fp4` times
`check` on 61 layers of 384 experts in NVFP4 and MXFP4, and fails above 1.5 times the time of int4.
"""

import argparse
import json
import math
import os
import random
import struct
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ELEMENT_BYTES = {"I64": 8, "I32": 4, "BF16": 2, "F32": 4, "U8": 1, "F8_E4M3": 1}
HIDDEN, INTERMEDIATE, GROUP = 2048, 768, 32  # Qwen3-30B-A3B's experts
HEAD = 32
FLOAT4 = {
    "nvfp4": {"type": "float", "symmetric": True, "strategy": "tensor_group", "group_size": 16},
    "mxfp4": {"type": "float", "symmetric": True},
}
PROJECTIONS = {
    "gate_proj": (INTERMEDIATE, HIDDEN),
    "up_proj": (INTERMEDIATE, HIDDEN),
    "down_proj": (HIDDEN, INTERMEDIATE),
}


def plain_shapes(layer: int, experts: int) -> dict[str, list[int]]:
    """A Qwen3-MoE with one small attention head."""
    own = {
        **{f"self_attn.{name}_proj": [HEAD, HIDDEN] for name in "qkv"},
        "self_attn.o_proj": [HIDDEN, HEAD],
        **{f"self_attn.{name}_norm": [HEAD] for name in "qk"},
        **{f"{name}_layernorm": [HIDDEN] for name in ("input", "post_attention")},
        "mlp.gate": [experts, HIDDEN],
    }
    ends = {"model.embed_tokens": [16, HIDDEN], "lm_head": [16, HIDDEN], "model.norm": [HIDDEN]}
    return {f"model.layers.{layer}.{name}": shape for name, shape in own.items()} | (
        {} if layer else ends
    )


def parts_of(format: str, rows: int, columns: int) -> dict[str, tuple[str, list[int]]]:
    if format == "int4":
        return {
            "weight_shape": ("I64", [2]),
            "weight_packed": ("I32", [rows, columns // 8]),
            "weight_zero_point": ("I32", [rows // 8, columns // GROUP]),
            "weight_scale": ("BF16", [rows, columns // GROUP]),
        }
    parts = {"weight_packed": ("U8", [rows, columns // 2])}
    if format == "mxfp4":
        return parts | {"weight_scale": ("U8", [rows, columns // GROUP])}
    scalars = dict.fromkeys(("weight_global_scale", "input_global_scale"), ("F32", [1]))
    return parts | scalars | {"weight_scale": ("F8_E4M3", [rows, columns // 16])}


def tensors_of(layer: int, experts: int, format: str) -> Iterator[tuple[str, str, list[int]]]:
    """Each tensor's name, dtype and shape."""
    for expert in range(experts):
        for projection, (rows, columns) in PROJECTIONS.items():
            for suffix, form in parts_of(format, rows, columns).items():
                yield f"model.layers.{layer}.mlp.experts.{expert}.{projection}.{suffix}", *form
    for name, shape in plain_shapes(layer, experts).items():
        yield f"{name}.weight", "BF16", shape


def write_layer(path: Path, layer: int, experts: int, with_data: bool, format: str) -> list[str]:
    """One shard. Without data it is a sparse file, which is enough for `check`."""
    header, end = {}, 0
    # The library puts the widest types first, so the tensor scales lie together.
    tensors = sorted(tensors_of(layer, experts, format), key=lambda each: each[1] != "F32")
    for name, dtype, shape in tensors:
        start, end = end, end + math.prod(shape) * ELEMENT_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        scalars = (each for each in tensors if each[1] == "F32")  # which `check` reads
        file.writelines(struct.pack("f", random.uniform(1, 1e4)) for _ in scalars)
        for name, tensor in header.items() if with_data else ():
            count = math.prod(tensor["shape"])
            if tensor["dtype"] == "I64":
                file.writelines(n.to_bytes(8, "little") for n in PROJECTIONS[name.split(".")[-2]])
            else:
                file.write(os.urandom(4 * count) if tensor["dtype"] == "I32" else b"\0<" * count)
        file.truncate(8 + len(text) + end)
    return list(header)


def write_checkpoint(
    folder: Path,
    layers: int,
    experts: int,
    with_data: bool,
    patterns: int = 0,
    format: str = "int4",
) -> int:
    folder.mkdir()
    weight_map = {}
    for layer in range(layers):
        file = f"model-{layer + 1:05}-of-{layers:05}.safetensors"
        weight_map |= dict.fromkeys(
            write_layer(folder / file, layer, experts, with_data, format), file
        )
    weights = {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": GROUP}
    weights |= FLOAT4.get(format, {})
    named = [rf"re:model\.layers\.{n}\.self_attn\..*" for n in range(patterns)]
    # A second group of the same shapes, so that each weight is looked up among the patterns.
    other = {"targets": named, "weights": weights, "input_activations": {"num_bits": 8}}
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "vocab_size": 16,
        "head_dim": HEAD,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "hidden_size": HIDDEN,
        "moe_intermediate_size": INTERMEDIATE,
        "num_experts": experts,
        "num_hidden_layers": layers,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": f"{format}-pack-quantized".removeprefix("int4-"),
            "config_groups": {"all": {"targets": ["Linear"], "weights": weights}}
            | ({"other": other} if patterns else {}),
            "ignore": ["lm_head", *named],
        },
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return len(weight_map)


def measure(label: str, *arguments: object) -> None:
    """Run the command in a process of its own, which is what its peak memory is counted over."""
    command = [sys.executable, "-m", "vllm_asym_moe.cli", *map(str, arguments)]
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    seconds, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    peak = usage.ru_maxrss / 2**10
    print(f"{label}: {seconds:.1f} s, {cpu:.1f} s of CPU, peak memory {peak:.0f} MiB", flush=True)


def seconds_in_check(folder: Path) -> float:
    """CPU seconds, best of three. Imports vary by more than a small checkpoint takes."""
    from vllm_asym_moe.tools.check.run import check

    check(str(folder.with_name("smallest")))
    return min(timeit.repeat(lambda: check(str(folder)), "gc.enable()", time.process_time, 3, 1))


def time_check(scratch: Path) -> None:
    tensors = write_checkpoint(scratch / "smallest", 1, 1, with_data=False)
    measure(f"check, {tensors} tensors", "check", scratch / "smallest")
    for patterns in (0, 2000):
        seconds = []
        for layers, experts in ((65, 128), (163, 512)):
            folder = scratch / f"headers-{layers}-{patterns}"
            tensors = write_checkpoint(folder, layers, experts, with_data=False, patterns=patterns)
            measure(f"check, {tensors:,} tensors, {patterns:,} patterns", "check", folder)
            with ProcessPoolExecutor(1) as pool:
                seconds.append(pool.submit(seconds_in_check, folder).result())
        small, large = seconds
        print(f"Without imports: {small:.1f} and {large:.1f} s of CPU, {large / small:.1f} times")
        if large > 12 * small:
            sys.exit("check's time grows faster than the number of tensors.")


def time_fp4(scratch: Path) -> None:
    if not (scratch / "smallest").exists():
        write_checkpoint(scratch / "smallest", 1, 1, with_data=False)
    seconds = {}
    for format in ("int4", *FLOAT4):
        tensors = write_checkpoint(scratch / format, 61, 384, with_data=False, format=format)
        measure(f"check, {tensors:,} tensors in {format}", "check", scratch / format)
        with ProcessPoolExecutor(1) as pool:
            seconds[format] = pool.submit(seconds_in_check, scratch / format).result()
        print(f"Without imports: {seconds[format]:.1f} s of CPU")
    if max(seconds.values()) > 1.5 * seconds["int4"]:
        sys.exit("check takes over 1.5 times as long on FP4 as on int4.")


def measure_export(scratch: Path) -> None:
    for layers, experts in ((1, 1), (1, 128), (10, 128)):
        folder = scratch / f"weights-{layers}-{experts}"
        write_checkpoint(folder, layers, experts, with_data=True)
        size = sum(path.stat().st_size for path in folder.iterdir()) / 2**20
        label = f"export-awq, {size:,.0f} MiB in {layers} shard(s)"
        measure(label, "export-awq", folder, f"{folder}-awq")


if __name__ == "__main__":
    parts = {"check": time_check, "fp4": time_fp4, "export": measure_export}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("only", nargs="?", choices=parts, help="the default is all")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as scratch:
        for name in [only] if only else parts:
            parts[name](Path(scratch))
