"""A whole vLLM engine with and without the plugin: load time, tokens a second, first token.

    python -m benchmarks.engine MODEL
    python -m benchmarks.engine --random-layers 48 --engines plugin,stock,marlin --side-by-side
    python -m benchmarks.engine MODEL --engines plugin,uncached --options '{"cpu_offload_gb": 9}'

Each engine has a process of its own. docs/benchmarks.md says what the figures mean.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from importlib.metadata import entry_points
from pathlib import Path

from benchmarks.engine_process import DECODE_PROMPT, LOGPROB_PROMPT
from benchmarks.engine_table import as_markdown

PLUGIN, STOCK, ENTRY_POINT = "plugin", "stock", "asym_moe"
UNCACHED = "uncached"  # the plugin's kernels, with vLLM's own offload
OURS = (PLUGIN, UNCACHED)
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")])
    ),
}


class Engine:
    """Starts at once, and is timed when it is told to."""

    def __init__(self, name: str, arguments: argparse.Namespace, scratch: Path) -> None:
        self.name, self._result = name, scratch / f"{name}.result.json"
        self._log = (arguments.logs or scratch) / f"{name}.log"
        shared = ("requests", "prompt_lengths", "new_tokens", "repeats", "load_only")
        job = {key: getattr(arguments, key) for key in shared} | {
            "model": str(arguments.model),
            "options": engine_options(name, arguments),
            "plugin": name in OURS,
            "result": str(self._result),
        }
        (path := scratch / f"{name}.job.json").write_text(json.dumps(job))
        environment = os.environ | ENVIRONMENT
        if name not in OURS:  # on ROCm it would take the checkpoint unasked
            environment["VLLM_PLUGINS"] = ",".join(set(plugins()) - {ENTRY_POINT})
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.engine_process", path],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )

    def wait_until_ready(self) -> None:
        while not self._result.exists() and self._process.poll() is None:
            time.sleep(0.1)

    def measure(self) -> dict:
        self._process.communicate(b"go\n")
        result = json.loads(self._result.read_text()) if self._result.exists() else {}
        if status := self._process.returncode:
            # The first error is the cause: those after it only say that a process has died.
            log = self._log.read_text(errors="replace")
            cause = re.search(
                r"^(?:\(.*?\) )?(?:ERROR .*?\] |\[rank\d+\]: )?([\w.]+Error\b.*)", log, re.M
            )
            result["error"] = cause[1] if cause else f"exit status {status}"
            print(log[-4000:], file=sys.stderr)
        return result

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()


def plugins() -> list[str]:
    if (allowed := os.environ.get("VLLM_PLUGINS")) is not None:
        return allowed.split(",")
    groups = ("vllm.general_plugins", "vllm.platform_plugins")
    return [entry.name for group in groups for entry in entry_points(group=group)]


def engine_options(name: str, arguments: argparse.Namespace) -> dict:
    longest = max(*arguments.prompt_lengths, LOGPROB_PROMPT, DECODE_PROMPT + arguments.new_tokens)
    options = {
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": longest + 1,
        "max_num_seqs": max(arguments.requests),
        "max_num_batched_tokens": max(longest + 1, DECODE_PROMPT * max(arguments.requests)),
        "compilation_config": {"cudagraph_capture_sizes": arguments.requests},
        "enforce_eager": arguments.load_only,
    }
    if arguments.side_by_side:  # vLLM cannot measure the free memory while others take it
        options |= {"kv_cache_memory_bytes": 2**31, "gpu_memory_utilization": 0.05}
    options |= arguments.options
    if name == UNCACHED:
        given = options.get("additional_config", {})
        settings = given.get(ENTRY_POINT, {}) | {"offload": "vllm"}
        options["additional_config"] = given | {ENTRY_POINT: settings}
    if name in OURS:
        return options | {"quantization": ENTRY_POINT}
    return options if name == STOCK else options | {"moe_backend": name}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def counts(text: str) -> list[int]:
    return sorted(set(map(positive, text.split(","))))


def names(text: str) -> list[str]:
    if not re.fullmatch(r"\w+(,\w+)*", text):
        raise ValueError(text)
    return list(dict.fromkeys(text.split(",")))


def json_object(text: str) -> dict:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("model", nargs="?", type=Path, help="a folder")
    add("--random-layers", type=positive, help="write a random Qwen3-30B-A3B, into MODEL if given")
    add("--format", help="of those layers, as for benchmarks.random_checkpoint")
    add("--engines", type=names, default="plugin,stock", help="also uncached, or a moe_backend")
    add("--options", type=json_object, default={}, help="more keywords for vllm.LLM, as JSON")
    add("--requests", type=counts, default="1,4,16,64", help="requests at once")
    add("--prompt-lengths", type=counts, default="128,512,4096", help="for the first token")
    add("--new-tokens", type=positive, default=64, help="for each request")
    add("--repeats", type=positive, default=3, help="of which the fastest counts")
    add("--side-by-side", action="store_true", help="start all at once, and time one at a time")
    add("--load-only", action="store_true", help="no graphs, no torch.compile and no requests")
    add("--json", type=Path, help="also write the results here, after each engine")
    add("--logs", type=Path, help="keep each engine's log in this folder")
    arguments = parser.parse_args()
    if not arguments.random_layers and not (arguments.model and arguments.model.is_dir()):
        parser.error(f"{arguments.model or 'MODEL'} is no folder. Give one, or --random-layers")
    if arguments.format and not arguments.random_layers:
        parser.error("--format needs --random-layers")
    if arguments.new_tokens < 2:
        parser.error("--new-tokens must be at least 2")
    if UNCACHED in arguments.engines and not arguments.options.get("cpu_offload_gb"):
        parser.error(f"""{UNCACHED} needs --options '{{"cpu_offload_gb": N}}'""")
    if set(OURS) & set(arguments.engines) and ENTRY_POINT not in plugins():
        parser.error("vllm-asym-moe is not installed, or VLLM_PLUGINS leaves it out")
    for folder in filter(None, [arguments.logs, arguments.json and arguments.json.parent]):
        folder.mkdir(parents=True, exist_ok=True)
    return arguments


def main() -> int:
    arguments, results = parse_arguments(), {}
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if arguments.random_layers:  # in a process of its own, which gives the GPU's memory back
            arguments.model = arguments.model or scratch / "model"
            write = ["benchmarks.random_checkpoint", arguments.model, str(arguments.random_layers)]
            write += [f"--format={arguments.format}"] if arguments.format else []
            if status := subprocess.call(
                [sys.executable, "-m", *write], env=os.environ | ENVIRONMENT
            ):
                return status
        for path in arguments.model.glob("*.safetensors"):  # or only the first waits for the disk
            with path.open("rb") as file:
                while file.read(2**24):
                    pass

        at_once = [arguments.engines] if arguments.side_by_side else zip(arguments.engines)
        for group in at_once:
            engines = [Engine(name, arguments, scratch) for name in group]
            for engine in engines:
                stack.callback(engine.stop)
            for engine in engines:
                engine.wait_until_ready()
            for engine in engines:
                results[engine.name] = engine.measure()
                print(engine.name, json.dumps(results[engine.name]), file=sys.stderr, flush=True)
                if arguments.json:
                    arguments.json.write_text(json.dumps(results, indent=2))
    print(as_markdown(results, arguments.side_by_side))
    # That vLLM refuses a checkpoint without the plugin is a result.
    failed = {name for name, result in results.items() if "error" in result}
    return int(bool(failed & set(OURS)) or failed == set(results))


if __name__ == "__main__":
    sys.exit(main())
