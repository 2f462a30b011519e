"""The memory that is available to a run, and the memory that one process uses."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The limit file and the usage file by controller name, which is empty in cgroup version 2.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes"),
}


class Memory(NamedTuple):
    """The total and the available memory in bytes."""

    total: int
    available: int


def get_usable_memory() -> Memory:
    """Return the host's memory, reduced to the cgroup limits of a container or scheduler."""
    host = psutil.virtual_memory()
    total, available = host.total, host.available
    for limit, usage in _read_cgroup_limits():
        with suppress(OSError):
            total, available = min(total, limit), min(available, limit - _read_cgroup_usage(usage))
    return Memory(total, max(0, available))


def get_private_memory(process: psutil.Process) -> int:
    """Return the private memory of ``process`` in bytes, excluding memory-mapped files."""
    if psutil.MACOS:
        with suppress(psutil.AccessDenied):  # Only allowed for the current process.
            return int(process.memory_full_info().uss)
    memory = process.memory_info()
    return getattr(memory, "private", memory.rss - getattr(memory, "shared", 0))


@cache
def _read_cgroup_limits() -> list[tuple[int, Path]]:
    """Return the limit and the usage file of this process's cgroups and their ancestors."""
    limits = []
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        (limit, usage), group = _CGROUP_FILES[controller], Path(name.lstrip("/"))
        for directory in (_CGROUPS / controller / part for part in (group, *group.parents)):
            with suppress(OSError, ValueError):  # Hidden in a container, or "max".
                limits.append((int((directory / limit).read_text()), directory / usage))
    return [pair for pair in limits if pair[0] < psutil.virtual_memory().total]


def _read_cgroup_usage(usage: Path) -> int:
    """Return a cgroup's usage in bytes, excluding the page cache, which is reclaimable."""
    stat = dict(map(str.split, usage.with_name("memory.stat").read_text().splitlines()))
    cached = (
        stat.get(f"total_{part}", stat.get(part, 0)) for part in ("active_file", "inactive_file")
    )
    return int(usage.read_text()) - sum(map(int, cached))
