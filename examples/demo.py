"""What `make demo` runs: quantize a real MoE, serve it, ask it a question.

python -m examples.demo [--cpu-host]
"""

import argparse
import os
import sys
from pathlib import Path

from examples import serve
from examples.quantize_granite import MODEL, download, quantize_granite

CHECKPOINT = Path(__file__).parents[1] / ".demo/granite-int4"
LOG = CHECKPOINT.with_name("server.log")
# The model needs 1 GB. vLLM by default wants nearly all of a card, and stops if a desktop has some.
FLAGS = ["--max-model-len", "256", "--enforce-eager", "--gpu-memory-utilization", "0.5"]


def granite_checkpoint(scheme: str = "int4") -> Path:
    """The quantized model, made on the first call."""
    if not (checkpoint := CHECKPOINT.with_name(f"granite-{scheme}")).exists():
        print(f"==> Downloading {MODEL} (2.7 GB)", flush=True)
        source = download()
        print(f"==> Quantizing its experts to {scheme}", flush=True)
        quantize_granite(source, checkpoint, scheme)
    return checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cpu-host", action="store_true", help="serve without a GPU")
    host = [sys.executable, "-m", "vllm_cpu_host"] if parser.parse_args().cpu_host else []
    checkpoint = granite_checkpoint()
    print(f"==> Starting the server. Its log is in {os.path.relpath(LOG)}", flush=True)
    arguments = ["--log", os.path.relpath(LOG), os.path.relpath(checkpoint), *FLAGS]
    os.execv(sys.executable, [*host, sys.executable, serve.__file__, *arguments])


if __name__ == "__main__":
    main()
