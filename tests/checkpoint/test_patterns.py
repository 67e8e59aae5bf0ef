"""A config's patterns match as Python's `re` has them, at a cost that is bounded."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import count, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.checkpoint.builder import check, group, moe_checkpoint
from vllm_asym_moe.formats import patterns as module
from vllm_asym_moe.formats.base import CheckpointError
from vllm_asym_moe.formats.patterns import Patterns

NAME = "model.layers.{}.mlp.experts.{}.down_proj"
ATOMS = st.sampled_from(["a", "b", "A", "ab", "1", ".", r"\.", r"\d", "[ab]", "[^a]", ".*", "$"])
FORMS = ["{}{}", "{}{}", "{}|{}", "({}){}", "(?:{})?{}", "(?:{})+{}", "(?!{}){}", "(?i:{}){}"]
PATTERNS = st.recursive(
    ATOMS, lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner), max_leaves=8
)
TEXTS = ["".join(letters) for n in range(5) for letters in product("abA1.", repeat=n)][::7]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(PATTERNS, max_size=12, unique=True))
def test_every_match_is_found_in_the_order_of_the_list(sources):
    patterns = Patterns([f"re:{each}" for each in sources], in_order=True)
    for text in TEXTS:
        expected = [f"re:{each}" for each in sources if re.match(each, text)]
        assert list(patterns.matches(text)) == expected


@pytest.mark.parametrize("entry", [r"re:(a)\1", "re:(?i)AA", "re:(?P<n>a)(?P=n)", "re:(?x) a a"])
def test_flags_and_back_references_hold_for_their_own_pattern(entry):
    patterns = Patterns(["re:(0)1", "re:AX", entry])
    assert (patterns.match("aa"), patterns.match("ax")) == (entry, None)


@pytest.mark.parametrize(
    "rule",
    [
        r".*model\.layers\.{}\.mlp\.experts\.{}\.down_proj.*",
        r"model.layers.{}.mlp.experts.{}.down_proj$",
        r"(?i).*?(?:LAYERS\.({})\..*\.{}\.(gate|up|down)_proj)",
        r".*\.{0}\.mlp\.experts\.{1}\.up_proj|.*\.{0}\.mlp\.experts\.{1}\.down_proj",
    ],
)
def test_a_rule_for_each_expert_is_tried_on_few_names(rule, monkeypatch):
    places = list(product(range(8), range(128)))
    patterns = Patterns([f"re:{rule.format(*place)}" for place in places])
    tries, is_match = count(), Patterns._is_match
    monkeypatch.setattr(Patterns, "_is_match", lambda *args: next(tries) >= 0 and is_match(*args))
    for place in places:
        assert list(patterns.matches(NAME.format(*place))) == [f"re:{rule.format(*place)}"]
    assert next(tries) < 6 * len(places)


def with_rule(rule):
    """A reordering scheme fits the same tensors, so the rule is asked about every weight."""
    checkpoint = moe_checkpoint(layers=1)
    checkpoint.quantization["config_groups"]["other"] = group(f"re:{rule}", actorder="group")
    return checkpoint


def test_nested_repeats_as_people_write_them_pass(tmp_path):
    assert check(with_rule(r"(\w+\.?)+\.gate$").save(tmp_path / "model"))[0] == 0


def test_a_pattern_that_never_ends_is_named(tmp_path):
    (problem,) = check(with_rule(r"(.|.)*\d$").save(tmp_path / "model"))[1]["problems"]
    assert r"past the time limit for matching the pattern 're:(.|.)*\\d$'" in problem


def test_a_worker_gets_the_same_limit_in_any_thread(monkeypatch):
    monkeypatch.setattr(module, "_SECONDS_PER_STEP", 0.05)
    patterns = Patterns([r"re:(.|.)*\d$", "re:" + "a." * 5000])
    assert patterns.match("1")
    copy = pickle.loads(pickle.dumps(patterns))
    with ThreadPoolExecutor() as pool, pytest.raises(CheckpointError, match="time limit"):
        pool.submit(copy.match, NAME.format(0, 0)).result()


@pytest.mark.parametrize(("seconds", "passes"), [(1e-4, True), (0.1, False)])
def test_the_time_of_all_names_counts_together(monkeypatch, seconds, passes):
    clock = count(step=seconds)
    monkeypatch.setattr(module.time, "thread_time", lambda: next(clock))
    patterns = Patterns(["re:.*"])
    if passes:  # though they take longer than the reserve
        assert all(patterns.match("name") for _ in range(20_000))
    else:
        with pytest.raises(CheckpointError, match="time limit"):
            all(patterns.match("name") for _ in range(100))
