"""The source is never changed, and the destination appears whole or not at all."""

import multiprocessing
import os
import resource
import shutil
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoint.builder import INDEX, Checkpoint, check, moe_checkpoint, run
from vllm_asym_moe.tools.export_awq import export
from vllm_asym_moe.tools.export_awq.destination import BadDestination


@pytest.fixture
def source(tmp_path):
    """Fails the test if anything in the source changes."""
    folder = moe_checkpoint().save(tmp_path / "model", shards=3)
    before = contents(folder)
    yield folder
    assert contents(folder) == before


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def exit_status_in_child(prepare, *arguments):
    """Forked, so that the child need not import torch again."""

    def child():
        torch.set_num_threads(1)
        prepare()
        sys.exit(run(*arguments).exit_code)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    return process.exitcode


def signal_after_first_shard(number):
    write_shard = export._write_shard

    def write_then_signal(*arguments):
        write_shard(*arguments)
        os.kill(os.getpid(), number)

    return lambda: setattr(export, "_write_shard", write_then_signal)


def test_other_files_come_along(tmp_path):
    source = moe_checkpoint().save(tmp_path / "model", shards=2)
    for name in ("preprocessor_config.json", "modeling_x.py", "code/x.py", ".git/HEAD", ".cache/x"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    draft = Checkpoint({})
    draft.quantize("mtp.layers.0.self_attn.q_proj", 16, 32)
    draft.plain("mtp.fc", 16, 32)
    save_file(draft.tensors, source / "mtp.safetensors")

    destination = tmp_path / "new" / "awq"
    assert run("export-awq", source, destination).exit_code == 0

    written = contents(destination)
    assert written.keys() == {name for name in contents(source) if not name.startswith(".")}
    assert written["code/x.py"] == b"code/x.py"
    assert "mtp.layers.0.self_attn.q_proj.qweight" in load_file(destination / "mtp.safetensors")
    assert b'"mtp.fc"' in written["config.json"]
    assert b"mtp" not in written[INDEX]
    assert os.listdir(destination.parent) == ["awq"]


def test_shards_in_a_subfolder_stay_there(tmp_path):
    source = moe_checkpoint().save(tmp_path / "model", shards=2)
    (source / "w").mkdir()
    (source / "part-0.safetensors").rename(source / "w" / "part-0.safetensors")
    (source / INDEX).write_text((source / INDEX).read_text().replace("part-0", "./w/part-0"))
    assert run("export-awq", source, tmp_path / "awq").exit_code == 0
    assert contents(tmp_path / "awq").keys() == contents(source).keys()


def test_a_stale_copy_of_the_weights_is_refused(tmp_path):
    checkpoint = moe_checkpoint()
    source = checkpoint.save(tmp_path / "model", shards=2)
    save_file({k: v.contiguous() for k, v in checkpoint.tensors.items()}, source / "x.safetensors")
    result = run("export-awq", source, tmp_path / "awq")
    assert result.exit_code == 1
    assert "x.safetensors is not among" in result.stderr


@pytest.mark.parametrize("store", ["models--a--b/blobs", "blobs/0f"])
def test_the_hub_caches_links_work(source, tmp_path, store):
    snapshot = tmp_path / "models--a--b" / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    blobs = shutil.copytree(source, tmp_path / store)
    for number, path in enumerate(list(blobs.iterdir())):
        path.rename(blobs / str(number))
        (snapshot / path.name).symlink_to(f"../../../{store}/{number}")

    assert check(snapshot)[0] == 0
    assert run("export-awq", snapshot, tmp_path / "from-cache").exit_code == 0
    assert run("export-awq", source, tmp_path / "from-folder").exit_code == 0
    assert contents(tmp_path / "from-cache") == contents(tmp_path / "from-folder")
    assert not any(path.is_symlink() for path in (tmp_path / "from-cache").iterdir())


@pytest.mark.parametrize("target", ["blobs", "blobs/key"])
def test_another_link_is_followed_only_on_request(tmp_path, target):
    source = moe_checkpoint().save(tmp_path / "model")
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs" / "key").write_text("secret")
    (source / "notes").symlink_to(tmp_path / target)

    refused = run("export-awq", source, tmp_path / "awq")
    assert refused.exit_code == 1
    assert "notes is a link" in refused.stderr
    assert run("export-awq", source, tmp_path / "awq", "--follow-links").exit_code == 0
    assert b"secret" in contents(tmp_path / "awq").values()


@pytest.mark.parametrize(
    "make", [os.mkfifo, lambda path: path.symlink_to("."), lambda path: path.symlink_to("gone")]
)
def test_what_cannot_be_copied_is_named(tmp_path, make):
    source = moe_checkpoint().save(tmp_path / "model")
    make(source / "strange")
    result = run("export-awq", source, tmp_path / "awq")
    assert result.exit_code == 1
    assert "strange is a" in result.stderr


@pytest.mark.parametrize("make", [os.mkdir, lambda p: p.touch(), lambda p: p.symlink_to("gone")])
def test_an_existing_destination_is_never_overwritten(source, tmp_path, make):
    make(destination := tmp_path / "awq")
    before = destination.lstat()
    result = run("export-awq", source, destination)
    assert result.exit_code == 2
    assert "exists" in result.stderr
    assert destination.lstat() == before
    assert sorted(os.listdir(tmp_path)) == ["awq", "model"]


def test_nor_is_one_that_appears_meanwhile(source, tmp_path):
    destination = tmp_path / "awq"
    with pytest.raises(BadDestination, match="exists"):
        export.export_awq(source, destination, progress=lambda *_: destination.mkdir(exist_ok=True))
    assert os.listdir(destination) == []


@pytest.mark.parametrize("name", ["model", "model/awq", "alias/awq", "gone/../model"])
def test_the_destination_cannot_be_in_the_source(source, tmp_path, name):
    (tmp_path / "alias").symlink_to(source)
    assert run("export-awq", source, tmp_path / name).exit_code == 2
    assert all(path.is_file() for path in source.iterdir())


def test_a_second_export_does_not_disturb_a_running_one(source, tmp_path):
    destination, refusals = tmp_path / "awq", []

    def start_another(done, total):
        if not refusals:
            refusals.append(run("export-awq", source, destination).stderr)

    export.export_awq(source, destination, progress=start_another)
    assert "Another export" in refusals[0]
    assert contents(destination).keys() == contents(source).keys()


def test_a_kill_leaves_no_destination_and_the_next_run_clears_up(source, tmp_path):
    arguments = ("export-awq", source, destination := tmp_path / "awq")
    killed = exit_status_in_child(signal_after_first_shard(signal.SIGKILL), *arguments)
    assert killed == -signal.SIGKILL
    assert not destination.exists()
    assert run(*arguments).exit_code == 0
    assert sorted(os.listdir(tmp_path)) == ["awq", "model"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_request_to_stop_leaves_nothing(source, tmp_path, number):
    def prepare():  # The suite itself may run in the background, with these signals ignored.
        usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        signal.signal(number, usual)
        signal_after_first_shard(number)()

    assert exit_status_in_child(prepare, "export-awq", source, tmp_path / "awq") == 128 + number
    assert os.listdir(tmp_path) == ["model"]


def test_under_nohup_a_closed_terminal_stops_nothing(source, tmp_path):
    def prepare():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal_after_first_shard(signal.SIGHUP)()

    assert exit_status_in_child(prepare, "export-awq", source, tmp_path / "awq") == 0


def test_a_write_that_fails_half_way_leaves_nothing(source, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    assert exit_status_in_child(limit_files, "export-awq", source, tmp_path / "awq") == 1
    assert os.listdir(tmp_path) == ["model"]


def test_a_disk_without_room_is_refused_before_writing(source, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    result = run("export-awq", source, tmp_path / "awq")
    assert result.exit_code == 1
    assert "1,000 free" in result.stderr
    assert os.listdir(tmp_path) == ["model"]
