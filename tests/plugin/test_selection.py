"""Which checkpoints the plugin takes, through vLLM's own ModelConfig, and what it says."""

import logging.handlers
import re
from importlib.metadata import entry_points
from unittest import mock

import pytest
import vllm
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)

from tests.plugin.checkpoints import PREFIX, Experts, group, section
from tests.plugin.models import Model, model_config, save, under
from tests.plugin.platforms import pretend
from tests.plugin.ranks import Rank, quant_config
from vllm_asym_moe.core.log import logger
from vllm_asym_moe.plugin import register

OURS, STOCK = "asym_moe", "compressed-tensors"
REGISTRY = "vllm.model_executor.layers.quantization"


def test_the_entry_point_registers_and_can_run_twice():
    (entry,) = entry_points(group="vllm.general_plugins", name=OURS)
    entry.load()()
    entry.load().__wrapped__()
    assert issubclass(get_quantization_config(OURS), CompressedTensorsConfig)
    assert get_quantization_config(STOCK) is CompressedTensorsConfig
    assert quant_config().get_name() == STOCK  # model code branches on it


@pytest.mark.parametrize(
    ("platform", "symmetric", "flag", "chosen"),
    [
        ("rocm", False, None, "asym_moe_auto"),
        ("rocm", False, OURS, OURS),
        ("rocm", False, STOCK, STOCK),
        ("rocm", True, None, STOCK),
        ("rocm", True, OURS, OURS),
        *((platform, False, None, STOCK) for platform in ("cuda", "cpu")),
        *((platform, False, OURS, OURS) for platform in ("cuda", "cpu")),
    ],
)
def test_who_serves(tmp_path, platform, symmetric, flag, chosen):
    save(tmp_path, quantization_config=section(group(symmetric=symmetric)))
    with pretend(platform):
        assert model_config(tmp_path, flag).quantization == chosen


@pytest.mark.parametrize(
    "config",
    [
        None,
        {"quant_method": "fp8", "activation_scheme": "dynamic"},
        section(group(8, type="float"), format="float-quantized"),
        section(config_groups={}),
    ],
    ids=["unquantized", "fp8", "float weights", "no groups"],
)
def test_other_checkpoints_are_left_alone(tmp_path, log, config):
    chosen = model_config(save(tmp_path, quantization_config=config)).quantization
    assert chosen == (config and config["quant_method"])
    assert log() == []


@pytest.mark.parametrize("groups", [None, [], {"a": None}, {"a": {"weights": "int4"}}, {"a": {}}])
def test_a_strange_config_does_not_stop_other_models(groups):
    asked = type(quant_config()).override_quantization_method
    assert asked(section(config_groups=groups), None) is None
    assert asked(groups, None) is None


def test_the_flag_on_an_unquantized_checkpoint(tmp_path):
    with pytest.raises(ValueError, match=r"not quantized.*Serve it without --quantization"):
        Model(save(tmp_path, quantization_config=None), OURS)


def test_the_flag_on_another_format(tmp_path):
    with pytest.raises(ValueError, match="asym_moe: The checkpoint is in FP8 format"):
        Model(save(tmp_path, quantization_config={"quant_method": "fp8"}), OURS)


def test_one_line_says_that_it_is_on(tmp_path, log):
    tensors = {}
    for layer in (PREFIX, PREFIX.replace(".0.", ".1.")):
        tensors |= under(layer, Experts().tensors())
    Model(save(tmp_path, tensors, num_hidden_layers=2))
    assert log() == [
        "asym_moe is on: 2 MoE layers of int4 g32 asymmetric; architecture cpu; kernels: torch path"
    ]


def test_the_line_says_what_widening_costs(log):
    experts = Experts(2, hidden=1024, intermediate=512, bits=6, size=128)
    Rank(experts, section(group(6, 128))).load(experts.tensors())
    weights = 2 * 3 * 1024 * 512
    cost = re.search(r"widening .* costs ([\d.]+) MiB on this rank \(\+(\d+)%\)", log()[0])
    assert float(cost[1]) == pytest.approx(weights * (8 - 6) / 8 / 2**20, abs=0.06)
    assert int(cost[2]) == pytest.approx(100 * 2 / (6 + 24 / 128), abs=1)


def test_the_packages_logger_reaches_vllms_own(monkeypatch, caplog):
    """vLLM gives a handler and a level to the logger "vllm", and to no other."""
    handler = logging.handlers.BufferingHandler(capacity=1000)
    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [handler])
    with caplog.at_level(logging.INFO, "vllm"):
        logger.info("shown")
        logger.debug("hidden")
    assert [record.getMessage() for record in handler.buffer] == ["shown"]


@pytest.mark.parametrize(
    ("version", "warnings"), [("0.1.dev1", 1), ("0.25.0", 0), ("0.36.2+rocm7", 0), ("0.37.0", 1)]
)
def test_one_warning_outside_the_tested_releases(monkeypatch, log, version, warnings):
    monkeypatch.setattr(vllm, "__version__", version)
    register.cache_clear()
    register()
    register()
    assert log() == [f"asym_moe is tested on vLLM 0.25 to 0.36, and this is {version}"] * warnings


def test_below_the_range_it_stays_off(monkeypatch, log):
    monkeypatch.setattr(vllm, "__version__", "0.24.0")
    registry = mock.Mock()
    monkeypatch.setattr(f"{REGISTRY}.register_quantization_config", registry)
    register.__wrapped__()
    assert log() == ["asym_moe needs vLLM 0.25 or later, and this is 0.24.0, so the plugin is off"]
    registry.assert_not_called()


def test_a_vllm_that_we_cannot_load_into_still_starts(monkeypatch, log):
    monkeypatch.delattr(f"{REGISTRY}.register_quantization_config")
    register.__wrapped__()
    assert log() == ["asym_moe is off: it cannot be loaded into this vLLM"]
