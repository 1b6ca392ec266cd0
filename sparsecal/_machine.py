"""The memory and the cores that this process may use. In a container, the host has more."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

_GROUPS = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")
# The names of the limit, the usage and the page cache, in versions 2 and 1 of Linux's cgroups.
_MEMORY_NAMES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_NOT_SET = OSError, ValueError  # the file is missing, or says "max"


def free_memory() -> int:
    """In bytes. Files that are only cached count as free, since the kernel drops them."""
    rooms = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        for limit, usage, total in _MEMORY_NAMES:
            with suppress(*_NOT_SET):
                room = int((group / limit).read_text()) - int((group / usage).read_text())
                rooms.append(room + _cached(group, total))
    return max(min(rooms), 0)


@cache
def cpu_quota() -> int | None:
    """How many cores the process may keep busy, if a quota allows fewer than it can run on.

    More threads than that use up the quota early in each period, and then all stand still.
    """
    quotas = []
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(*_NOT_SET):
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                quotas += [math.ceil(quota / period)] if quota > 0 else []
    if not quotas:
        return None
    cores = min(psutil.cpu_count(logical=False) or math.inf, len(psutil.Process().cpu_affinity()))
    return min(quotas) if min(quotas) < cores else None


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of all above it, since each may set a limit."""
    with suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)  # version 2 names no controllers
            if not controllers or controller in controllers.split(","):
                own = Path(name.lstrip("/"))
                yield from (_GROUPS / controllers / each for each in (own, *own.parents))


def _cached(group: Path, total: str) -> int:
    with suppress(*_NOT_SET):
        figures = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
        return sum(int(figures.get(f"{total}{kind}_file", 0)) for kind in ("active", "inactive"))
    return 0
