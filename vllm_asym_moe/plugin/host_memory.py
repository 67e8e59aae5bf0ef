"""How much of the host's memory the server may pin. `check` asks too, so vLLM is not imported."""

import re
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# The files of cgroup v2 and v1 for the limit and the use, and the keys of the page cache.
_V2 = "memory.max", "memory.current", ("active_file", "inactive_file")
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
_RESERVE_PER_RANK = 2 * 2**30  # for the load's buffers, the compilers, and requests
_APUS = re.compile(r"gfx(90[29c]|103[3-7]|1103|115\d)")  # in case HIP does not call them integrated


def is_shared_with(gpu: Any) -> bool:
    """As on Strix Halo. `gpu` is torch's record of its properties."""
    architecture = getattr(gpu, "gcnArchName", "").partition(":")[0]
    return bool(getattr(gpu, "is_integrated", False) or _APUS.fullmatch(architecture))


def available_bytes() -> int:
    """What is free or can be reclaimed, within every limit that this process is under."""
    return min([1024 * _table(_PROC / "meminfo")["MemAvailable:"], *_room_in_cgroups()])


def share_to_pin(available: int, ranks: int) -> int:
    """For each of the `ranks` on this host."""
    return max(0, available * 9 // 10 // ranks - _RESERVE_PER_RANK)


def host_id() -> str:
    """The same for all ranks that share memory, whichever container each is in."""
    with suppress(OSError):
        return (_PROC / "sys/kernel/random/boot_id").read_text()
    return socket.gethostname()


def _room_in_cgroups() -> Iterator[int]:
    groups = _PROC / "self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, (limit, used, cached) = (_CGROUPS / "memory", _V1) if controllers else (_CGROUPS, _V2)
        own = Path(path.lstrip("/"))
        for folder in (root / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # hidden from a container, or "max"
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                counts = _table(folder / "memory.stat")
                yield max(0, room + sum(counts.get(key, 0) for key in cached))


def _table(file: Path) -> dict[str, int]:
    return {key: int(value) for key, value, *_ in map(str.split, file.read_text().splitlines())}
