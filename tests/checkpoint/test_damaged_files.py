"""Both commands name a damaged file, and a file saved another way never misleads them."""

import json
import os

import pytest

from tests.checkpoint.builder import EXPERT, INDEX, check, moe_checkpoint, run

SHARD = "part-1.safetensors"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


@pytest.fixture
def folder(tmp_path):
    return moe_checkpoint(layers=2).save(tmp_path / "model", shards=3)


def edit(path, change):
    path.write_bytes(change(path.read_bytes() if path.exists() else b""))


def assert_both_commands_say(folder, *words):
    destination = folder.with_name("awq")
    for result in (run("check", folder), run("export-awq", folder, destination)):
        assert result.exit_code == 1
        for word in words:
            assert word in result.output
    assert not destination.exists()


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (SHARD, lambda data: data[:-1], "cut off"),
        (SHARD, lambda data: data[:200], "cut off"),
        (SHARD, lambda data: b"", "cut off"),
        (SHARD, lambda data: data + b"\n", "too many"),
        (SHARD, lambda data: bytes(len(data)), "not a valid safetensors"),
        (SHARD, lambda data: b"<!DOCTYPE html>", "not a valid safetensors"),
        (SHARD, lambda data: data.replace(b'"BF16"', b'"F32" ', 1), "does not fit"),
        (SHARD, lambda data: LFS_POINTER, "Git LFS pointer"),
        (INDEX, lambda data: LFS_POINTER, "Git LFS pointer"),
        ("tokenizer.json", lambda data: LFS_POINTER, "Git LFS pointer"),
        (INDEX, lambda data: b"{}", "weight_map"),
        ("config.json", lambda data: b"", "line 1"),
        ("config.json", lambda data: b"[]", "one JSON object"),
        ("config.json", lambda data: data.replace(b"{", b"{ // mine", 1), "line 1, column 3"),
        ("config.json", lambda data: data.replace(b"false", b"False"), "False"),
        ("config.json", lambda data: data.replace(b"qwen3", b"caf\xe9"), "not UTF-8"),
    ],
)
def test_a_damaged_file_is_named(folder, name, change, cause):
    edit(folder / name, change)
    assert_both_commands_say(folder, name, cause)


@pytest.mark.parametrize(("name", "cause"), [(SHARD, "is missing"), ("config.json", "There is no")])
def test_a_missing_file_is_named(folder, name, cause):
    (folder / name).unlink()
    assert_both_commands_say(folder, name, cause)


def test_every_damaged_shard_is_listed_and_nothing_else(folder):
    (folder / SHARD).unlink()
    edit(folder / "part-2.safetensors", lambda data: data[:-9])
    missing, cut = check(folder)[1]["problems"]
    assert SHARD in missing
    assert "part-2.safetensors" in cut


def test_a_shard_lost_with_the_index_is_named(tmp_path):
    folder = moe_checkpoint().save(tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    assert_both_commands_say(folder, "model-00002-of-00002.safetensors", "is missing")


@pytest.mark.parametrize("name", ["../outside", "sub/../../outside", "..\\outside", "{absolute}"])
def test_an_index_cannot_lead_outside(folder, tmp_path, name):
    outside = (folder / SHARD).rename(tmp_path / "outside")
    before = outside.read_bytes()
    (folder / "sub").mkdir()
    escaping = json.dumps(name.format(absolute=outside)).encode()
    edit(folder / INDEX, lambda data: data.replace(f'"{SHARD}"'.encode(), escaping))
    assert_both_commands_say(folder, "outside the checkpoint's folder")
    assert outside.read_bytes() == before
    assert sorted(os.listdir(tmp_path)) == ["model", "outside"]


def test_windows_line_ends_and_macos_twins_change_nothing(folder):
    (folder / INDEX).unlink()
    before = check(folder)
    edit(folder / "config.json", lambda data: data.replace(b"\n", b"\r\n"))
    (folder / f"._{SHARD}").write_bytes(b"\0\5\26\7")
    assert before[0] == 0
    assert check(folder) == before


@pytest.mark.parametrize("name", ["config.json", INDEX])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_encoding_that_vllm_cannot_read_fails_check_and_exports_cleanly(folder, name, encoding):
    run("export-awq", folder, clean := folder.with_name("clean"))
    edit(folder / name, lambda data: data.decode().encode(encoding))

    status, report = check(folder)
    assert status == 1
    assert report["problems"][0].startswith(f"{name} is saved as UTF-")
    assert run("export-awq", folder, again := folder.with_name("again")).exit_code == 0
    assert (again / name).read_bytes() == (clean / name).read_bytes()


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("tokenizer.json", "problems"),
        ("tokenizer_config.json", "problems"),
        ("generation_config.json", "warnings"),
    ],
)
def test_a_byte_order_mark_is_found_in_the_other_files_that_vllm_reads(folder, name, key):
    (folder / name).write_text("{}", encoding="utf-8-sig")
    assert check(folder)[1][key][0].startswith(f"{name} is saved as UTF-8 with a byte-order mark")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"group_size": 32', '"group_size": "many"', "group_size"),
        ('"lm_head"', '"re:(lm_head"', "bad pattern"),
        ('"symmetric": false', '"symmetric": true', "the config says symmetric"),
        ('"pack-quantized"', '"packed"', "'packed'"),
        ('"group_size": 32', '"group_size": 32, "group_size": 64', "group size disagrees"),
    ],
)
def test_a_hand_edit_that_breaks_the_config_is_named(folder, old, new, cause):
    edit(folder / "config.json", lambda data: data.replace(old.encode(), new.encode()))
    assert_both_commands_say(folder, cause)


def test_an_empty_tensor_is_named(tmp_path):
    checkpoint = moe_checkpoint()
    name = f"{EXPERT}.weight_packed"
    checkpoint.tensors[name] = checkpoint.tensors[name][:0]
    assert_both_commands_say(checkpoint.save(tmp_path / "model"), name)
