"""Start `vllm serve --quantization asym_moe` on loopback, ask one question, and stop it.

    python examples/serve.py [--log FILE] MODEL [flags for vllm serve ...]

The answer goes to standard output, and the server's log to FILE or else to standard error.
"""

import argparse
import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

HOST = "127.0.0.1"
QUESTION = "What is the capital of France?"


def request(port: int, path: str, body: dict | None = None, headers: dict | None = None) -> dict:
    """GET, or POST if there is a body."""
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=600)) as connection:
        connection.request(
            "POST" if body else "GET",
            path,
            json.dumps(body) if body else None,
            {"Content-Type": "application/json", **(headers or {})},
        )
        response = connection.getresponse()
        content = response.read()
    if response.status != 200:
        sys.exit(f"{path} answered {response.status}: {content.decode()}")
    return json.loads(content)


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def wait_until_ready(server: subprocess.Popen, port: int, log: TextIO) -> None:
    while server.poll() is None:
        with contextlib.suppress(ConnectionError):
            request(port, "/v1/models")
            return
        time.sleep(0.25)
    sys.exit(f"vllm serve stopped with status {server.returncode}. The log in {log.name} says why.")


def stop(server: subprocess.Popen) -> None:
    server.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.wait(timeout=30)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)  # any worker that it left behind
    server.wait()


@contextlib.contextmanager
def running_server(model: str, flags: list[str], log: TextIO | None = None) -> Iterator[int]:
    """Yield the port of a server that is ready."""
    port = free_port()
    vllm = [sys.executable, "-m", "vllm.entrypoints.cli.main"]  # `vllm`, from this environment
    command = ["serve", model, "--quantization", "asym_moe", "--host", HOST, "--port", str(port)]
    print("$ vllm", *command, *flags, file=sys.stderr, flush=True)
    log = log or sys.stderr
    for ending in (signal.SIGTERM, signal.SIGHUP):  # leave through `finally`, as Ctrl-C does
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    server = subprocess.Popen(
        [*vllm, *command, *flags],
        env={**os.environ, "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": HOST},
        stdout=log,
        stderr=log,
        start_new_session=True,
    )
    try:
        wait_until_ready(server, port, log)
        yield port
    finally:
        stop(server)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--log", type=Path, help="write the server's log to this file")
    parser.add_argument("model")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="for vllm serve")
    given = parser.parse_args()
    chat = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 24}
    with (
        given.log.open("w") if given.log else contextlib.nullcontext() as log,
        running_server(given.model, given.flags, log) as port,
    ):
        if log:
            lines = given.log.read_text(errors="replace")
            print(*re.findall("asym_moe is on.*", lines), sep="\n", flush=True)
        reply = request(port, "/v1/chat/completions", chat)
    print(f"\nQuestion: {QUESTION}\nAnswer: {reply['choices'][0]['message']['content']}")


if __name__ == "__main__":
    main()
