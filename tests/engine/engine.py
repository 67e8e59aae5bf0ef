"""Log-probabilities from a real `vllm serve` on the CPU host.

The server lives in a network namespace of its own, so its client has to as well: `serve` runs
this module there as a program.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from examples.serve import request, running_server

ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests/fixtures/tiny-qwen3-moe"
TIMEOUT_SECONDS = 900


@dataclass
class Completion:
    tokens: list[int]  # the prompt, then what was generated
    logprobs: list[dict[int, float]]  # for each token after the first: it and the five likeliest

    @classmethod
    def from_response(cls, response):
        def token_id(token):
            return int(token.removeprefix("token_id:"))

        reported = response["choices"][0]["logprobs"]
        return cls(
            tokens=[token_id(token) for token in reported["tokens"]],
            logprobs=[
                {token_id(token): logprob for token, logprob in likeliest.items()}
                for likeliest in reported["top_logprobs"][1:]
            ],
        )


def run_on_cpu_host(arguments, *, python=sys.executable, cwd=ROOT, environment=None):
    """Run Python with the CPU host on, and return all that it printed."""
    with subprocess.Popen(
        [python, "-m", "vllm_cpu_host", python, *arguments],
        cwd=cwd,
        env={**os.environ, **(environment or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            log = process.communicate(timeout=TIMEOUT_SECONDS)[0]
        except subprocess.TimeoutExpired:
            process.terminate()  # not kill: it has a server to stop
            log = process.communicate()[0]
    if process.returncode != 0:
        raise RuntimeError(f"Exit status {process.returncode}:\n{log}")
    return log


def serve(
    model, prompts, flags, *, new_tokens=4, data_parallel_size=1, environment=None, start_on=None
):
    """Complete the prompts greedily, all at once. Returns the completions and the server's log.

    With `start_on`, the server starts on that checkpoint and then reloads its weights from `model`.
    """
    calls = []
    if start_on:
        calls = [{"method": "reload_weights", "kwargs": {"weights_path": str(model)}}]
        environment = {"VLLM_SERVER_DEV_MODE": "1", **(environment or {})}
    flags = ["--enforce-eager", "--max-model-len", "128", *flags]
    flags += ["--data-parallel-size", str(data_parallel_size), "--api-server-count", "1"]
    requests = [
        {
            "headers": {"X-data-parallel-rank": str(index % data_parallel_size)},
            "body": {
                "prompt": prompt,
                "max_tokens": new_tokens,
                "temperature": 0,
                "ignore_eos": True,
                "echo": True,
                "logprobs": 5,
                "return_tokens_as_token_ids": True,
            },
        }
        for index, prompt in enumerate(prompts)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        exchange = Path(scratch, "exchange.json")
        exchange.write_text(json.dumps([calls, requests]))
        arguments = ["-m", __name__, exchange, start_on or model, *flags]
        log = run_on_cpu_host(arguments, environment=environment)
        responses = json.loads(exchange.read_bytes())
    return [Completion.from_response(response) for response in responses], log


def main(exchange, model, *flags):
    """Replace the calls and requests in the file `exchange` by the server's responses."""
    calls, requests = json.loads(Path(exchange).read_bytes())
    with running_server(model, list(flags)) as port, ThreadPoolExecutor(len(requests)) as pool:
        for call in calls:
            request(port, "/collective_rpc", call)
        responses = list(pool.map(lambda one: request(port, "/v1/completions", **one), requests))
    Path(exchange).write_text(json.dumps(responses))


if __name__ == "__main__":
    main(*sys.argv[1:])
