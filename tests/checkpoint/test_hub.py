"""`check` on a Hub id, against a Hub of our own on loopback."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from tests.checkpoint.builder import check, moe_checkpoint, run

COMMIT = "a" * 40
REPOSITORIES = ("good", "cut", "incomplete", "unknown", "gated")
# huggingface_hub reads its endpoint at import, so one other process runs every case.
CHECK_EACH = """
import json, sys
from typer.testing import CliRunner
from vllm_asym_moe.cli import app
runner = CliRunner()
results = [runner.invoke(app, ["check", m, "--json"], catch_exceptions=False) for m in sys.argv[1:]]
print(json.dumps([(result.exit_code, result.stdout, result.stderr) for result in results]))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        route = re.fullmatch(r"(?:/api/models)?/org/(\w+)/(tree|resolve)/\w+/?(.*)", path)
        if not route or not (folder := self.server.root / route[1]).exists():
            gated = route and route[1] == "gated"
            return self.reply(401, b"", {"X-Error-Code": "GatedRepo" if gated else "RepoNotFound"})
        if route[2] == "tree":
            files = [(path.name, path.stat().st_size) for path in folder.iterdir()]
            tree = [
                {"type": "file", "path": name, "size": size, "oid": "0"} for name, size in files
            ]
            return self.reply(200, json.dumps(tree).encode(), {})
        data = (folder / route[3]).read_bytes()
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            data = data[int(span[1]) : int(span[2]) + 1]
        if self.command == "GET" and route[1] == "good":
            self.server.sent.append(len(data))
        return self.reply(206 if span else 200, data, headers)

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    checkpoint = moe_checkpoint()
    checkpoint.plain("model.embed_tokens", 20_000, 128)
    checkpoint.plain("lm_head", 20_000, 128)
    checkpoint.config["vocab_size"] = 20_000
    good = checkpoint.save(root / "good", shards=3)
    cut = shutil.copytree(good, root / "cut") / "part-0.safetensors"
    os.truncate(cut, cut.stat().st_size - 1)
    (shutil.copytree(good, root / "incomplete") / "part-1.safetensors").unlink()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.sent = root, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(root / "home"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", CHECK_EACH, *(f"org/{name}" for name in REPOSITORIES)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    server.results = dict(zip(REPOSITORIES, json.loads(done.stdout), strict=True))
    return server


def test_a_repository_gets_the_folders_report_without_a_download(hub):
    status, stdout, _ = hub.results["good"]
    local = check(hub.root / "good")[1]
    serve = "vllm serve org/good --quantization asym_moe"
    assert status == 0
    int8 = local["int8_command"].replace(local["serve_command"], serve)
    named = {"model": "org/good", "serve_command": serve, "int8_command": int8}
    assert json.loads(stdout) == local | named
    assert sum(hub.sent) < sum(path.stat().st_size for path in (hub.root / "good").iterdir()) / 10


@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [
        ("cut", 1, "part-0.safetensors is cut off"),
        ("incomplete", 1, "part-1.safetensors is missing"),
        ("unknown", 2, "neither a folder here nor a Hub repository"),
        ("gated", 2, "is gated"),
    ],
)
def test_the_cause_is_named(hub, name, status, cause):
    found, stdout, stderr = hub.results[name]
    assert found == status
    assert cause in stdout + stderr


def test_offline_mode_reads_the_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--org--cached"
    moe_checkpoint().save(repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert check("org/cached")[0] == 0
    assert run("check", "org/other").exit_code == 2
