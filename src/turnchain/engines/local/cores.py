"""How many cores this process can keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def usable_cores() -> int:
    """Physical cores, as far as this process may use them: more threads than that slow llama.cpp down."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = min(psutil.cpu_count(logical=False) or 4, allowed or 4)
    # Rounded down, because threads that outrun the quota are all frozen for the rest of its period.
    return max(int(min(cores, cpu_quota())), 1)


def cpu_quota(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> float:
    """The cores' worth of time that Linux's control groups allow, as with `docker run --cpus`. Infinite if any."""
    return min((_quota_of(folder) for folder in _groups(membership, root)), default=math.inf)


def _groups(membership: Path, root: Path) -> Iterator[Path]:
    """This process's groups and those above them. In a container, its own group is often mounted as the top one."""
    with suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                top, group = root / "cpu" if controllers else root, Path(name.lstrip("/"))
                yield from (top / folder for folder in (group, *group.parents))


def _quota_of(folder: Path) -> float:
    # Version 2, then version 1. They write "no limit" as max and as -1.
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            if quota > 0 and period > 0:
                return quota / period
    return math.inf
