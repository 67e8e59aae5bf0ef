"""The demo's model and its export to AWQ, each through the plugin in an engine on the CPU host."""

import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from tests.engine.engine import serve
from tests.granite.test_logprobs import NEW_TOKENS, prompts_for


@pytest.mark.release
def test_both_generate_the_same_tokens(granite, tmp_path):
    prompts, exported = prompts_for(granite), tmp_path / "awq"
    command = [sys.executable, "-m", "vllm_asym_moe.cli", "export-awq", granite, exported]
    subprocess.run(command, check=True)
    for dtype in ("float32", "bfloat16"):
        flags = ["--quantization", "asym_moe", "--dtype", dtype]
        (wanted, _), (found, log) = (
            serve(model, prompts, flags, new_tokens=NEW_TOKENS) for model in (granite, exported)
        )
        assert "asym_moe is on: 24 MoE layers" in log
        assert [each.tokens for each in found] == [each.tokens for each in wanted]
        gap = max(
            abs(a[token] - b[token])
            for one, other in zip(wanted, found, strict=True)
            for a, b in zip(one.logprobs, other.logprobs, strict=True)
            for token in a.keys() & b.keys()
        )
        answer = AutoTokenizer.from_pretrained(exported).decode(found[0].tokens[-NEW_TOKENS:])
        print(
            f"{dtype}: all {len(found)} answers are the same, such as {answer!r}. "
            f"The largest gap in a log-probability is {gap:.1e}."
        )
