"""A tiny model's config, and the reading of a report."""

WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 32}


def model_config(ignore=(), **weights):
    return {
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "hidden_size": 64,
        "moe_intermediate_size": 64,
        "num_attention_heads": 2,
        "dtype": "float16",
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "ignore": list(ignore),
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": WEIGHTS | weights}},
        },
    }


CONFIG = model_config()
SYMMETRIC = model_config(symmetric=True)  # which every release takes on ROCm


def table(markdown):
    lines = [line.split("|")[1:-1] for line in markdown.splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in line] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]
