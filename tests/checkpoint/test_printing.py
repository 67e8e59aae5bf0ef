"""Text from a checkpoint or an argument reaches the terminal as text."""

import json
import logging
import subprocess
import traceback

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from tests.checkpoint.builder import moe_checkpoint
from vllm_asym_moe.checkpoint.locations import FileFault
from vllm_asym_moe.cli import app
from vllm_asym_moe.core.log import logger
from vllm_asym_moe.core.text import printable, shell_line

# A window title, a C1 control, a bidi override, line breaks, and rich's markup.
CONTROLS = "\x1b]0;title\x07\x9b2J\u202e\r\u2028\x85"
TEXT = f"{CONTROLS}\nforged [red]line"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


def printed(*arguments):
    arguments = list(map(str, arguments))
    return CliRunner().invoke(app, arguments, color=True, catch_exceptions=False).output


def assert_stays_text(output):
    assert "forged [red]line" in " ".join(output.replace("│", "").split())
    assert "\x1b]" not in output
    assert "\nforged" not in output
    assert not set(output) & set("\x07\x9b\u202e\r\u2028\x85")


PLACES = {
    "a tensor": lambda c: c.tensors.update({f"x{TEXT}.weight_packed": torch.zeros(2, 2).int()}),
    "a foreign tensor": lambda c: c.plain(f"model.layers.0.{TEXT}", 4),
    "a group": lambda c: c.quantization.update(config_groups={TEXT: 1}),
    "a scheme's key": lambda c: c.quantization["config_groups"]["group_0"]["weights"].update(
        {TEXT: 1}
    ),
    "GPTQ's format": lambda c: c.config.update(
        quantization_config=GPTQ | {"checkpoint_format": TEXT}
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_check_spells_out_a_checkpoints_controls(tmp_path, place):
    PLACES[place](checkpoint := moe_checkpoint(layers=1))
    assert_stays_text(printed("check", checkpoint.save(tmp_path / "model")))


@pytest.mark.parametrize("command", ["export-awq", "bench", "tune"])
@pytest.mark.parametrize("place", ["a group", "a scheme's key", "GPTQ's format"])
def test_so_do_the_other_commands(tmp_path, command, place):
    PLACES[place](checkpoint := moe_checkpoint(layers=1))
    destination = [tmp_path / "awq"] * (command == "export-awq")
    assert_stays_text(printed(command, checkpoint.save(tmp_path / "model"), *destination))


def test_a_damaged_shards_name_is_spelled_out(tmp_path):
    folder = moe_checkpoint(layers=1).save(tmp_path / "model")
    (folder / f"{TEXT}.safetensors").write_bytes(b"")
    assert_stays_text(printed("check", folder))
    assert_stays_text(printed("export-awq", folder, tmp_path / "awq"))


def test_transformers_does_not_log_the_configs_text(tmp_path, caplog, monkeypatch):
    checkpoint = moe_checkpoint(layers=1)
    checkpoint.config["rope_parameters"] = {"rope_type": TEXT, "rope_theta": 1e4}
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    printed("check", checkpoint.save(tmp_path / "model"))
    assert "forged" not in caplog.text


@pytest.mark.parametrize(
    "arguments",
    [
        ["check", TEXT],
        ["check", f"./gone{TEXT}"],
        ["check", "model", TEXT],
        ["check", "model", "--revision", TEXT],
        ["export-awq", "model", f"awq{TEXT}"],
        ["export-awq", "model", TEXT],
        ["bench", f"preset{TEXT}"],
        ["bench", "--tokens", TEXT],
        [f"--{TEXT}"],
    ],
    ids=lambda arguments: " ".join(arguments).replace(TEXT, "TEXT"),
)
def test_an_arguments_controls_are_spelled_out(tmp_path, monkeypatch, arguments):
    moe_checkpoint(layers=1).save(tmp_path / "model")
    (tmp_path / TEXT).symlink_to("model")
    monkeypatch.chdir(tmp_path)
    assert_stays_text(printed(*arguments))


def test_a_folder_is_never_printed_as_an_option(tmp_path, monkeypatch):
    moe_checkpoint(layers=1).save(tmp_path / "--trust-remote-code")
    monkeypatch.chdir(tmp_path)
    report = json.loads(printed("check", "--json", "--", "--trust-remote-code"))
    assert report["serve_command"].startswith("vllm serve ./--trust-remote-code ")


@settings(derandomize=True, deadline=None, max_examples=30)
@example(["it's", f"$(echo x) '\\{TEXT}", "\x1bface!"])
@given(st.lists(st.text(st.characters(min_codepoint=1, codec="utf-8")), min_size=1))
def test_bash_takes_a_printed_command_word_for_word(words):
    line = shell_line(["printf", r"%s\0", *words])
    assert line.isprintable()
    taken = subprocess.run(["bash", "-c", line], capture_output=True, check=True).stdout
    assert taken.decode().split("\0")[:-1] == words


def test_other_scripts_stay_readable_and_a_lone_surrogate_can_be_printed():
    assert printable("模型 café\\n", "\ud800\t") == "模型 café\\n\n\\ud800\\t"


def test_log_lines_and_tracebacks_stay_text(caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    logger.warning("%s is missing", TEXT)
    assert_stays_text(caplog.text)
    assert_stays_text("".join(traceback.format_exception(FileFault(TEXT))))
