"""The baseline that is read from vLLM's source. Its compiled steps cannot run here, so their
schemas are read from the installed libraries.
"""

import mmap
import os
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from benchmarks import vllm_steps
from benchmarks.vllm_layer import VllmLayer, VllmMatrix, vllm_matrices
from benchmarks.vllm_source import installed_folder, load_libraries, read_vllm
from tests.gpu.layer import FP16, Layer
from vllm_asym_moe import Activation
from vllm_asym_moe.tools.bench.cases import LayerShape
from vllm_asym_moe.tools.vllm_layers.importing import VllmNotFoundError, import_vllm

SHAPE = LayerShape(4, 2, 128, 64, dtype=FP16)


def installed_schema(name):
    for path in sorted(installed_folder().glob("_*C*.so"), key=lambda path: "moe" not in path.name):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if (start := data.find(f"\0{name}(Tensor".encode()) + 1) > 0:
                return data[start : data.find(b"\0", start)].decode()
    raise AssertionError(f"the installed vLLM has no kernel {name}")


@pytest.fixture
def define():
    """Define one of vLLM's kernels for the CPU. It gets its arguments by their names there."""
    library = torch.library.Library("stand_in", "DEF")

    def define(name, function):
        library.define(installed_schema(name))
        op = getattr(torch.ops.stand_in, name)
        names = [argument.name for argument in op.default._schema.arguments]
        library.impl(name, lambda *given: function(**dict(zip(names, given, strict=False))), "CPU")
        return op

    yield define
    library._destroy()


def align(topk_ids, num_experts, block_size, sorted_token_ids, experts_ids, **rest):
    slots, owners = [], []
    for expert in range(num_experts):
        mine = (topk_ids.flatten() == expert).nonzero()[:, 0].tolist()
        slots += mine + [topk_ids.numel()] * (-len(mine) % block_size)
        owners += [expert] * (len(slots) // block_size - len(owners))
    sorted_token_ids[: len(slots)] = torch.tensor(slots)
    experts_ids[: len(owners)] = torch.tensor(owners)
    rest["num_tokens_post_pad"][0] = len(slots)


def silu_and_mul(result, input):
    gate, up = input.chunk(2, -1)
    result.copy_(F.silu(gate) * up)


def moe_sum(input, output):
    output.copy_(input.sum(1))


@pytest.mark.interpreter
def test_the_compiled_steps_through_vllms_schemas(define):
    layer = Layer(SHAPE)
    ops = SimpleNamespace(
        _C=SimpleNamespace(silu_and_mul=define("silu_and_mul", silu_and_mul)),
        _moe_C=SimpleNamespace(
            moe_align_block_size=define("moe_align_block_size", align),
            moe_sum=define("moe_sum", moe_sum),
        ),
    )
    steps = vllm_steps.Steps(**vllm_steps.compiled_steps(ops, Activation(), gated=True))
    x, weights, ids = layer.inputs(3)
    y = VllmLayer(read_vllm()).moe(x, *vllm_matrices(layer.weights), weights, ids, steps)
    layer.assert_right(y, x, weights, ids)

    del ops._C.silu_and_mul
    assert set(vllm_steps.compiled_steps(ops, Activation(), gated=True)) == {"sort", "total"}


def test_vllm_takes_the_tile_table_of_the_card(tmp_path, monkeypatch):
    def meta(rows, columns):
        codes = torch.empty(128, rows, columns // 2, device="meta")
        return VllmMatrix(codes, codes, codes, bits=4, group_size=32)

    table = tmp_path / "E=128,N=768,device_name=Some_Card,dtype=int4_w4a16.json"
    table.write_text('{"1": {"BLOCK_SIZE_M": 48}}')
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path))
    for card, rows in (("Some Card", 48), ("Another Card", 16)):
        tiles = VllmLayer(read_vllm(device_name=card)).tiles(
            meta(1536, 2048), meta(2048, 768), 1, 8
        )
        assert tiles["BLOCK_SIZE_M"] == rows


def test_a_library_that_does_not_load_is_named(tmp_path):
    (tmp_path / "_moe_C.abi3.so").write_text("not a library")
    (fault,) = load_libraries(tmp_path)
    assert fault.startswith("_moe_C.abi3.so does not load")


@pytest.mark.parametrize("load", [import_vllm, read_vllm])
def test_a_folder_that_is_not_vllms(tmp_path, monkeypatch, load):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with pytest.raises(VllmNotFoundError, match=re.escape(str(tmp_path))):
        load(tmp_path)
