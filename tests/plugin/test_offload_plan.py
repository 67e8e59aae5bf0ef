"""The arithmetic that the server and `check` share, and the host's memory as Linux reports it."""

import random

import pytest

from vllm_asym_moe.plugin import host_memory
from vllm_asym_moe.plugin.offload_plan import Layer, offload_to_fit, plan_offload

GIB = 2**30


def test_drawn_plans_free_what_was_asked_within_what_the_host_has():
    draw, cached = random.Random(0), 0
    for _ in range(2000):
        forms = [draw.randint(1, 1000) for _ in range(draw.randint(1, 3))]
        layers = [
            Layer(size, draw.choice([0, 7, 8, 8, 8]), size)
            for size in draw.choices(forms, k=draw.randint(1, 12))
        ]
        total = sum(layer.nbytes for layer in layers)
        wanted, room = draw.randint(0, total * 5 // 4), draw.randint(0, 2 * total)
        plan = plan_offload(layers, wanted, room)
        chosen = [layers[index] for index in plan.on_host]
        pools = sum(size * capacity for size, capacity in plan.capacities.items())
        freed = sum(layer.nbytes for layer in chosen) - pools
        assert (plan.host_bytes, plan.pool_bytes) == (freed + pools, pools)
        assert plan.rest == max(0, wanted - total)
        assert freed + plan.rest >= wanted
        if plan.capacities:
            cached += 1
            assert plan.host_bytes <= room
            assert freed < wanted + sum(set(forms))
            assert all(plan.capacities[layer.form] >= layer.experts for layer in chosen)
            # The server plans again for these layers alone, once it has read their scales.
            assert plan_offload(chosen, wanted, plan.host_bytes).capacities == plan.capacities
        else:
            assert freed <= wanted + max(layer.nbytes for layer in layers)
    assert cached > 300


@pytest.mark.parametrize(
    ("weights", "usable", "value"), [(18.6, 13.5, 9.5), (75, 29, 52), (100, 90, 22), (8, 16, 0)]
)
def test_the_value_to_pass(weights, usable, value):
    assert offload_to_fit(int(weights * GIB), int(usable * GIB)) == value


V2 = {"memory.max": 8 * GIB, "memory.current": 7 * GIB}
V2["memory.stat"] = f"anon {4 * GIB}\nfile {3 * GIB}\nshmem {GIB}\ninactive_file {2 * GIB}"
V1 = {"memory.limit_in_bytes": 8 * GIB, "memory.usage_in_bytes": 7 * GIB}
V1["memory.stat"] = f"inactive_file 0\ntotal_inactive_file {GIB}\ntotal_active_file {GIB}"


@pytest.mark.parametrize(
    ("membership", "folders", "gib"),
    [
        (None, {}, 20),
        ("0::/", {".": V2 | {"memory.max": "max"}}, 20),
        ("0::/", {".": V2}, 3),
        ("0::/pod/box", {"pod": V2, "pod/box": V2 | {"memory.max": "max"}}, 3),
        ("0::/", {".": V2 | {"memory.max": 64 * GIB}}, 20),
        ("5:cpu:/other\n4:memory:/docker/box", {"memory/docker/box": V1}, 3),
        ("4:memory:/docker/box", {"memory": V1}, 3),  # a container sees its own group as the root
    ],
)
def test_available_memory(tmp_path, monkeypatch, membership, folders, gib):
    (proc := tmp_path / "proc").joinpath("self").mkdir(parents=True)
    (proc / "meminfo").write_text(f"MemFree: 1 kB\nMemAvailable: {20 * 2**20} kB\n")
    if membership:
        (proc / "self/cgroup").write_text(membership)
    for name, files in folders.items():
        (folder := tmp_path / "cgroup" / name).mkdir(parents=True, exist_ok=True)
        for file, content in files.items():
            (folder / file).write_text(f"{content}\n")
    monkeypatch.setattr(host_memory, "_PROC", proc)
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path / "cgroup")
    assert host_memory.available_bytes() == gib * GIB
