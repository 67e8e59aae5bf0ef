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


def completion(prompt, new_tokens=4, rank=0):
    """A request to complete `prompt` greedily."""
    return {
        "path": "/v1/completions",
        "headers": {"X-data-parallel-rank": str(rank)},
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


def call(method, **kwargs):
    """A request that each worker runs one of its methods."""
    return {"path": "/collective_rpc", "body": {"method": method, "kwargs": kwargs}}


def converse(model, flags, rounds, environment=None):
    """Send one round of requests after another. Returns each round's responses, and the log."""
    flags = ["--max-model-len", "128", "--api-server-count", "1", *flags]
    if any(not one["path"].startswith("/v1/") for each in rounds for one in each):
        environment = {"VLLM_SERVER_DEV_MODE": "1", **(environment or {})}
    with tempfile.TemporaryDirectory() as scratch:
        exchange = Path(scratch, "exchange.json")
        exchange.write_text(json.dumps(rounds))
        log = run_on_cpu_host(["-m", __name__, exchange, model, *flags], environment=environment)
        return json.loads(exchange.read_bytes()), log


def serve(
    model, prompts, flags, *, new_tokens=4, data_parallel_size=1, environment=None, start_on=None
):
    """Complete the prompts greedily, all at once. Returns the completions and the server's log.

    With `start_on`, the server starts on that checkpoint and then reloads its weights from `model`.
    """
    flags = ["--enforce-eager", *flags, "--data-parallel-size", str(data_parallel_size)]
    reloads = [call("reload_weights", weights_path=str(model))] if start_on else []
    requests = [
        completion(prompt, new_tokens, index % data_parallel_size)
        for index, prompt in enumerate(prompts)
    ]
    (_, responses), log = converse(start_on or model, flags, [reloads, requests], environment)
    return [Completion.from_response(response) for response in responses], log


def main(exchange, model, *flags):
    """Replace the requests in the file `exchange` by the server's responses."""

    def send(one):
        refused = one.pop("refused", False)
        try:
            return request(port, **one)
        except SystemExit as error:
            if refused:
                return str(error)
            raise
        except json.JSONDecodeError as error:  # /metrics answers in text, and /sleep may not at all
            return error.doc

    rounds = json.loads(Path(exchange).read_bytes())
    at_once = max(map(len, rounds))
    with running_server(model, list(flags)) as port, ThreadPoolExecutor(at_once) as pool:
        responses = [list(pool.map(send, each)) for each in rounds]
    Path(exchange).write_text(json.dumps(responses))


if __name__ == "__main__":
    main(*sys.argv[1:])
