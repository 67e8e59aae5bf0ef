"""Input past a stated limit is refused by name, under a cap on memory."""

import json
import multiprocessing
import resource
import sys

import psutil
import pytest

from tests.checkpoint.builder import INDEX, check, moe_checkpoint, run
from vllm_asym_moe.checkpoint import files
from vllm_asym_moe.formats.patterns import Patterns

SHARD = "part-1.safetensors"


def inserted(name, text):
    return lambda folder: (folder / name).write_text(
        (folder / name).read_text().replace("{", f'{{"x": {text()},', 1)
    )


def configured(**values):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"]["ignore"] += values.pop("ignore", list)()
        (folder / "config.json").write_text(json.dumps(config | values))

    return edit


def header(text):
    def edit(folder):
        octets = text().encode()
        (folder / SHARD).write_bytes(len(octets).to_bytes(8, "little") + octets)

    return edit


def one_tensor(name="x", shape=(0,), offsets=(0, 0)):
    fields = {"dtype": "I32", "shape": shape, "data_offsets": offsets}
    return header(lambda: json.dumps({name: fields}))


def grown(name, size):
    def edit(folder):
        with open(folder / name, "r+b") as file:
            file.truncate(size)

    return edit


def renamed(old, new):
    def edit(folder):
        checkpoint = moe_checkpoint()
        checkpoint.tensors = {k.replace(old, new): t for k, t in checkpoint.tensors.items()}
        for path in checkpoint.save(folder / "other", shards=2).iterdir():
            path.replace(folder / path.name)

    return edit


CASES = {
    "a deep config": (inserted("config.json", lambda: "[" * 5000 + "]" * 5000), "64 levels"),
    "a config that parses and is too deep to copy": (
        inserted("config.json", lambda: "[" * 600 + "]" * 600),
        "64 levels",
    ),
    "a deep index": (inserted(INDEX, lambda: "[" * 5000 + "]" * 5000), "64 levels"),
    "a deep header": (header(lambda: "[" * 10**6), "64 levels"),  # Python 3.14 parses far deeper
    "a dtype that is no name": (
        header(lambda: json.dumps({"x": {"dtype": [[]], "shape": [0], "data_offsets": [0, 0]}})),
        "not a string",
    ),
    "a long number": (inserted("config.json", lambda: "9" * 5000), "thousands of digits"),
    "a wide config": (inserted("config.json", lambda: f"[{'[],' * 10**6}0]"), "1,000,000 values"),
    "a wide header": (header(lambda: f"[{'[],' * 7 * 10**6}0]"), "12,000,000 values"),
    "a huge config": (grown("config.json", 2**33), "past the limit of 67,108,864"),
    "a huge index": (grown(INDEX, 2**33), "past the limit of 268,435,456"),
    "a long name": (one_tensor("a.experts." * 200), "1,024 characters"),
    "many axes": (one_tensor(shape=[0] * 1000), "16 axes"),
    "a shape of text": (one_tensor(shape=["a", 2**40]), "not in whole numbers"),
    "a huge repeat": (configured(ignore=lambda: ["re:a{99999999999}"]), "bad pattern"),
    "nested repeats": (configured(ignore=lambda: ["re:((a{999}){999}){999}"]), "limit of 1,024"),
    "a deep pattern": (configured(ignore=lambda: ["re:" + "(" * 5000 + ")" * 5000]), "bad pattern"),
    "many patterns": (
        configured(ignore=lambda: [f"re:{n}" for n in range(100_001)]),
        "100,000 patterns",
    ),
    "a billion layers": (configured(num_hidden_layers=10**9), "Layer 2 is missing"),
    "a billion experts": (configured(num_experts=10**9), "num_experts is 1000000000"),
    "a billion vision blocks": (configured(vision_config={"depth": 10**9}), "depth is 1000000000"),
    "a huge expert number": (renamed("experts.2.", "experts.20000000."), "65,536 experts"),
    "a huge layer number": (renamed("layers.1.", "layers.999999999."), "lies after"),
}


@pytest.mark.parametrize("case", CASES)
def test_both_commands_name_the_limit(tmp_path, case):
    edit, cause = CASES[case]
    folder = moe_checkpoint().save(tmp_path / "model", shards=2)
    assert check(folder)[0] == 0  # and imports what the child needs
    edit(folder)

    def child():
        cap = psutil.Process().memory_info().vms + 2**29
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        results = run("check", folder), run("export-awq", folder, tmp_path / "awq")
        wrong = [each.output for each in results if each.exit_code != 1 or cause not in each.output]
        sys.exit(wrong[0][:1000] if wrong else 0)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [
        ("MAX_TENSORS", 100, "100 tensors"),
        ("MAX_SHARDS", 1, "1 shards"),
        ("MAX_HEADER_BYTES", 999, "999 bytes"),
    ],
)
def test_limits_on_all_shards_together(tmp_path, monkeypatch, limit, value, cause):
    monkeypatch.setattr(files, limit, value)
    (problem,) = check(moe_checkpoint().save(tmp_path / "model", shards=2))[1]["problems"]
    assert f"past the limit of {cause}" in problem


def test_patterns_are_not_consulted_where_shapes_decide(tmp_path, monkeypatch):
    checkpoint = moe_checkpoint()
    groups = checkpoint.quantization["config_groups"]
    groups["other"] = {
        "targets": ["re:other"],
        "weights": groups["group_0"]["weights"] | {"num_bits": 8},
    }
    monkeypatch.delattr(Patterns, "matches")
    assert check(checkpoint.save(tmp_path / "model"))[0] == 0
