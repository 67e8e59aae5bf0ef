"""What each format's own library wrote, against that library's dequantization."""

import pytest
from safetensors.torch import load_file

from tests.checkpoint.builder import check
from tests.engine import float4
from tests.engine.engine import FIXTURE
from tests.engine.reference import decode, quantization_section
from tests.engine.test_engines import assert_matches_transformers

FOLDERS = sorted(path.parent for path in FIXTURE.parent.glob("*/dequantized.json"))
TWO_RANKS = ("--tensor-parallel-size", "2")


def with_one_wrong_code(tensors):
    name = min(name for name in tensors if ".experts.1." in name and name.endswith("qweight"))
    wrong = tensors[name].clone()
    wrong[0, 0] ^= 0b1000
    return tensors | {name: wrong}


def damage_for(folder):
    is_float4 = float4.is_for(quantization_section(folder))
    return float4.with_one_wrong_code if is_float4 else with_one_wrong_code


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_every_weight_is_the_librarys_bit_for_bit(folder):
    assert decode(load_file(folder / "model.safetensors"), folder) == []
    assert check(folder, "--tp", 2)[1]["problems"] == []


def at_release(*values):
    return pytest.param(*values, marks=pytest.mark.release)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gptq-desc-act", TWO_RANKS),
        ("awq", ()),
        ("autoround-gptq", ()),
        at_release("gptq-dynamic", (*TWO_RANKS, "--enable-expert-parallel")),
        at_release("gptq-3bit", ()),
        at_release("autoround-awq", ("--pipeline-parallel-size", "2")),
        at_release("autoround-awq-mixed", ()),
        at_release("autoround-asym", TWO_RANKS),
        ("modelopt-mixed", ()),
        at_release("modelopt-nvfp4", TWO_RANKS),
        at_release("nvfp4", (*TWO_RANKS, "--enable-expert-parallel")),
        at_release("mxfp4", TWO_RANKS),
        at_release("modelopt-blocks", TWO_RANKS),
        at_release("quark-mxfp4", ()),
        at_release("quark-mixed", ("--kv-cache-dtype", "fp8")),
        at_release("quark-int4", TWO_RANKS),
        at_release("quark-int4-sym", ()),
        at_release("quark-int4-order", ()),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(value),
)
def test_through_an_engine(name, flags):
    folder, flags = FIXTURE.parent / f"tiny-{name}", ("--quantization", "asym_moe", *flags)
    assert "asym_moe is on" in assert_matches_transformers(
        folder, *flags, damage=damage_for(folder)
    )


@pytest.mark.release
def test_reordered_experts_through_an_engine_and_the_triton_kernels():
    log = assert_matches_transformers(
        FIXTURE.parent / "tiny-gptq-desc-act",
        *("--quantization", "asym_moe"),
        dtype="float16",
        environment={"TRITON_INTERPRET": "1"},
    )
    assert "Triton variant" in log
