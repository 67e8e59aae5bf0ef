"""The demo's model and its export to AWQ, each through the plugin in an engine on the CPU host.

    .venvs/vllm-0.36.0/bin/python -m benchmarks.granite_as_awq [DTYPE ...]

Fails unless both generate the same greedy tokens.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.granite_logprobs import NEW_TOKENS, prompts_for
from examples.demo import granite_checkpoint
from tests.engine.engine import serve


def main(dtypes: list[str]) -> None:
    original = granite_checkpoint()
    prompts, failed = prompts_for(original), False
    with tempfile.TemporaryDirectory() as scratch:
        exported = Path(scratch, "awq")
        command = [sys.executable, "-m", "vllm_asym_moe.cli", "export-awq", original, exported]
        subprocess.run(command, check=True)
        for dtype in dtypes:
            flags = ["--quantization", "asym_moe", "--dtype", dtype]
            (wanted, _), (found, log) = (
                serve(model, prompts, flags, new_tokens=NEW_TOKENS)
                for model in (original, exported)
            )
            pairs = list(zip(wanted, found, strict=True))
            same = sum(one.tokens == other.tokens for one, other in pairs)
            gap = max(
                abs(a[token] - b[token])
                for one, other in pairs
                for a, b in zip(one.logprobs, other.logprobs, strict=True)
                for token in a.keys() & b.keys()
            )
            answer = AutoTokenizer.from_pretrained(exported).decode(found[0].tokens[-NEW_TOKENS:])
            print(
                f"{dtype}: {same} of {len(pairs)} answers are the same, such as {answer!r}. "
                f"The largest gap in a log-probability is {gap:.1e}."
            )
            failed |= same < len(pairs) or "asym_moe is on: 24 MoE layers" not in log
    sys.exit(failed)


if __name__ == "__main__":
    main(sys.argv[1:] or ["float32", "bfloat16"])
