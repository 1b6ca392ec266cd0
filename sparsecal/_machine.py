"""Finds out how much memory and how many cores this process may use.

Inside a container, psutil reports the figures of the host. So this module also reads the limits of
Linux's control groups (cgroups), in both of their versions.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_PROCESS_CGROUPS = Path("/proc/self/cgroup")
# Each row has the file of a limit, the file of the usage, and the prefix of the page cache's keys
# in memory.stat. The first two rows are for cgroups version 2, and the last is for version 1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
# The file of a limit that is not set is either missing or holds the word "max".
_UNSET_LIMIT_ERRORS = OSError, ValueError


def free_memory() -> int:
    """Return how many more bytes of memory this process can allocate.

    The page cache counts as free, because the kernel drops it when memory runs short.
    """
    free_bytes = [psutil.virtual_memory().available]
    for group in _cgroup_folders("memory"):
        for limit, usage, prefix in _MEMORY_FILES:
            with suppress(*_UNSET_LIMIT_ERRORS):
                unused = int((group / limit).read_text()) - int((group / usage).read_text())
                free_bytes.append(unused + _page_cache_bytes(group, prefix))
    return max(min(free_bytes), 0)


@cache
def cpu_quota() -> int | None:
    """Return how many cores a cgroup's quota lets this process keep busy.

    With more threads than that, the process uses up its quota early in each period, and then all
    of its threads are paused until the next period.

    Returns:
        The number of cores, or None if no quota allows fewer than the process can run on.
    """
    quotas = []
    for group in _cgroup_folders("cpu"):
        # Version 2 has the quota and the period in one file, and version 1 has them in two.
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(*_UNSET_LIMIT_ERRORS):
                text = " ".join((group / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    if not quotas:
        return None
    cores = min(psutil.cpu_count(logical=False) or math.inf, len(psutil.Process().cpu_affinity()))
    return min(quotas) if min(quotas) < cores else None


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, as each may set a limit."""
    with suppress(OSError):
        for line in _PROCESS_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            # In version 2, the list of controllers is empty.
            if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                yield from (_CGROUP_ROOT / controllers / path for path in (group, *group.parents))


def _page_cache_bytes(group: Path, prefix: str) -> int:
    with suppress(*_UNSET_LIMIT_ERRORS):
        stats = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
        return sum(int(stats.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
    return 0
