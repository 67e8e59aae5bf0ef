"""The demo's model in a server, with half of its experts in the cache."""

import re

import pytest

from tests.engine.engine import Completion, completion, converse
from tests.engine.options import CACHE_COUNTS, assert_cached, with_a_cache

pytest.importorskip("vllm_cpu_host")

PROMPTS = ["The three largest rivers of Europe are", "def fibonacci(n):\n"]


@pytest.mark.release
def test_every_token_and_log_probability_is_the_resident_models(granite):
    flags, rounds = ["--enforce-eager"], [[completion(each, new_tokens=24)] for each in PROMPTS]
    expected, _ = converse(granite, flags, rounds)
    flags += with_a_cache(granite, 0.5)
    (*answers, counts), log = converse(granite, flags, [*rounds, CACHE_COUNTS])
    print(*re.findall(r"asym_moe (?:caches|expert cache).*", log), counts, sep="\n")
    for (answer,), (resident,) in zip(answers, expected, strict=True):
        assert Completion.from_response(answer) == Completion.from_response(resident)
    assert_cached(counts)
    ((_, _, capacity, experts),) = counts[0]["results"][0]["caches"]
    assert 0.49 < capacity / experts < 0.52
