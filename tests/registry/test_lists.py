"""Every architecture that can have experts is either built or listed, and the manual says which."""

import re
from collections import Counter
from pathlib import Path

from tests.registry import unbuilt
from tests.registry.architectures import BUILT, REFUSED, REFUSED_ON_THE_OLDEST
from tests.registry.discovery import moe_architectures

MANUAL = Path(__file__).parents[2] / "docs/models.md"
LISTED = [*BUILT, *unbuilt.names(unbuilt.NOTHING_NEW, unbuilt.UNTESTED)]


def test_someone_has_looked_at_each_architecture():
    found = moe_architectures()
    assert {"MixtralForCausalLM", "Step3VLForConditionalGeneration"} <= found
    assert "LlamaForCausalLM" not in found
    new = sorted(found - set(LISTED))
    assert not new, f"Add these to architectures.py, or with a reason to unbuilt.py: {new}"


def test_none_is_listed_twice():
    assert [name for name, count in Counter(LISTED).items() if count > 1] == []


def section(title):
    return MANUAL.read_text().partition(f"### {title}\n")[2].partition("\n#")[0]


def architectures_in(text):
    return sorted(re.findall(r"`([A-Z]\w+)`", text))


def test_the_manual_lists_what_loads_and_what_is_refused():
    never = [name for name, (cases, _) in REFUSED.items() if cases == ".*"]
    assert architectures_in(section("Loaded")) == sorted(BUILT.keys() - never)
    assert architectures_in(section("Refused")) == sorted(REFUSED | REFUSED_ON_THE_OLDEST)


def test_the_manual_lists_what_is_not_tested_and_why():
    rows = re.findall(r"^\| (.*`) \| (.*) \|$", section("Not tested"), re.M)
    expected = unbuilt.UNTESTED | unbuilt.ON_THE_OLDEST
    assert {reason: architectures_in(names) for names, reason in rows} == {
        reason: sorted(names.split()) for reason, names in expected.items()
    }
