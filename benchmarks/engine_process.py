"""One engine of benchmarks/engine.py. Its argument is a file that says what to start and measure.

It writes what it knows once it has started, and is timed when a line comes on stdin.
"""

import json
import random
import sys
import time
from pathlib import Path

DECODE_PROMPT = 16
LOGPROB_PROMPT = 32


class Client:
    def __init__(self, llm, job: dict) -> None:
        self._llm, self._job = llm, job
        self._random = random.Random(0)  # so that every engine gets the same prompts
        self._vocabulary = llm.llm_engine.model_config.get_vocab_size()

    def _generate(self, requests: int, length: int, **sampling):
        from vllm import SamplingParams

        ordinary = range(self._vocabulary // 10, self._vocabulary * 9 // 10)  # no special tokens
        prompts = [
            {"prompt_token_ids": self._random.choices(ordinary, k=length)} for _ in range(requests)
        ]
        parameters = SamplingParams(ignore_eos=True, detokenize=False, **sampling)
        start = time.perf_counter()
        outputs = self._llm.generate(prompts, parameters, use_tqdm=False)
        return outputs, time.perf_counter() - start

    def _seconds(self, requests: int, length: int, new_tokens: int) -> float:
        # Sampled, since greedy requests can fall into the same loop and choose the same experts.
        runs = range(self._job["repeats"])
        return min(self._generate(requests, length, max_tokens=new_tokens)[1] for _ in runs)

    def logprobs(self) -> list[float]:
        (output,), _ = self._generate(1, LOGPROB_PROMPT, max_tokens=1, prompt_logprobs=0)
        pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
        return [known[token].logprob for token, known in pairs]

    def warm_up(self) -> None:
        for requests in self._job["requests"]:
            self._generate(requests, DECODE_PROMPT, max_tokens=4)
        for length in self._job["prompt_lengths"]:
            self._generate(1, length, max_tokens=1)

    def tokens_per_second(self, requests: int) -> float:
        """Of all requests together, after each one's first token."""
        new = self._job["new_tokens"]
        whole, first = (self._seconds(requests, DECODE_PROMPT, count) for count in (new, 1))
        return requests * (new - 1) / (whole - first)

    def first_token_ms(self, length: int) -> float:
        return 1e3 * self._seconds(1, length, 1)


def main(path: str) -> None:
    job, start = json.loads(Path(path).read_text()), time.perf_counter()
    from vllm import LLM

    def publish() -> None:
        partial = Path(job["result"] + ".partial")
        partial.write_text(json.dumps(result))
        partial.replace(job["result"])

    llm = LLM(job["model"], worker_extension_cls="benchmarks.engine_probe.Probe", **job["options"])
    result = {"start_s": time.perf_counter() - start, **llm.collective_rpc("load_facts")[0]}
    if result["plugin"] != job["plugin"]:
        kernels = ", ".join(result["experts"] + result["dense"])
        raise RuntimeError(f"the plugin is {'on' if result['plugin'] else 'off'}: {kernels}")
    if job["load_only"]:
        return publish()

    client = Client(llm, job)
    result["logprobs"] = client.logprobs()
    client.warm_up()
    publish()
    if sys.stdin.readline():
        result["tokens_per_s"] = {n: client.tokens_per_second(n) for n in job["requests"]}
        result["first_token_ms"] = {n: client.first_token_ms(n) for n in job["prompt_lengths"]}
        publish()


if __name__ == "__main__":
    main(sys.argv[1])
