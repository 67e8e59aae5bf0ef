"""Make an asymmetric int4 checkpoint of an MoE model with llm-compressor.

    python examples/quantize_with_llm_compressor.py Qwen/Qwen3-30B-A3B FOLDER

Run it in an environment of its own: llm-compressor and vLLM pin different libraries. It rounds
to nearest, which needs no data. AWQModifier and GPTQModifier take the same `config_groups`.
"""

import argparse
from pathlib import Path

from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.utils import load_context
from transformers import AutoModelForCausalLM, AutoTokenizer

WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 32}
# Routers are tiny and decide which experts run, so they keep full precision.
IGNORE = ["lm_head", r"re:.*\.(gate|router|shared_expert_gate)$"]


def quantize(source: str, destination: Path) -> None:
    with load_context():  # loads each expert as Linear layers, which a recipe can target
        model = AutoModelForCausalLM.from_pretrained(source)
    tokenizer = AutoTokenizer.from_pretrained(source)
    recipe = QuantizationModifier(
        config_groups={"group_0": {"targets": ["Linear"], "weights": WEIGHTS}}, ignore=IGNORE
    )
    oneshot(model=model, processor=tokenizer, recipe=recipe)
    model.save_pretrained(destination, save_compressed=True)
    tokenizer.save_pretrained(destination)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Hub id or a folder")
    parser.add_argument("folder", type=Path, help="where to write the checkpoint")
    arguments = parser.parse_args()
    if arguments.folder.exists():
        parser.error(f"{arguments.folder} exists already")
    quantize(arguments.model, arguments.folder)
