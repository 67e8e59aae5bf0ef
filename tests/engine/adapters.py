"""LoRA adapters as PEFT saves them, and a real server's answers as they come and go.

As in engine.py, the client runs as a program inside the server's network namespace.
"""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import torch
from safetensors.torch import save_file

from examples.serve import HOST, request, running_server
from tests.engine.engine import Completion, run_on_cpu_host


def weights_of(model):
    """Views of transformers' weights, by the module names that adapters use."""
    for name, weight in model.named_parameters():
        module, leaf = name.rsplit(".", 1)
        if weight.ndim == 2:
            yield module, weight.data
        elif weight.ndim == 3:
            parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
            for index, expert in enumerate(weight.data):
                for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                    yield f"{module}.{index}.{part}", rows


def save_and_merge(folder, model, pattern, rank, alpha):
    """Save a random adapter for the modules that match, and merge it into `model`."""
    generator, tensors, targets = torch.Generator().manual_seed(rank), {}, set()
    for module, weight in weights_of(model):
        if re.search(pattern, module):
            a, b = (
                (torch.randn(size, generator=generator) * 0.1).half()
                for size in ((rank, weight.shape[1]), (len(weight), rank))
            )
            weight += alpha / rank * b.float() @ a.float()
            tensors |= {
                f"base_model.model.{module}.lora_{side}.weight": factor
                for side, factor in zip("AB", (a, b), strict=True)
            }
            targets.add(module.rsplit(".", 1)[1])
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": [*targets]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return model


def serve_in_steps(model, flags, steps, scratch, environment):
    """A step is (path, body) to post, or {served name: prompt} to complete all at once.

    Returns the completions of each such batch by name, the server's metrics, and its log.
    """
    exchange = scratch / "exchange.json"
    exchange.write_text(json.dumps(steps))
    flags = ["--enforce-eager", "--max-model-len", "128", "--served-model-name", "base", *flags]
    log = run_on_cpu_host(["-m", __name__, exchange, model, *flags], environment=environment)
    batches, metrics = json.loads(exchange.read_bytes())
    completions = [{n: Completion.from_response(r) for n, r in each.items()} for each in batches]
    return completions, metrics, log


def text(port, path, body=None):
    data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    with build_opener(ProxyHandler({})).open(
        Request(f"http://{HOST}:{port}{path}", data, headers)
    ) as response:
        return response.read().decode()


def main(exchange, model, *flags):
    def complete(name, prompt):
        asked = {"max_tokens": 3, "temperature": 0, "ignore_eos": True, "echo": True, "logprobs": 5}
        body = {"model": name, "prompt": prompt, "return_tokens_as_token_ids": True, **asked}
        return name, request(port, "/v1/completions", body)

    batches = []
    with running_server(model, list(flags)) as port, ThreadPoolExecutor(8) as pool:
        for step in json.loads(Path(exchange).read_bytes()):
            if isinstance(step, dict):
                batches.append(dict(pool.map(complete, step, step.values())))
            else:
                text(port, *step)
        Path(exchange).write_text(json.dumps([batches, text(port, "/metrics")]))


if __name__ == "__main__":
    main(*sys.argv[1:])
