"""The cores and the memory that this process may use. A container may allow less than it shows."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_GROUPS, _MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for group in _groups("cpu"):
        words = _words(group, "cpu.max") or _words(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():  # No quota is "max", or -1.
            cores.append(math.ceil(int(words[0]) / int(words[1])))
    return max(min(cores), 1)


def memory_limit() -> int | None:
    files = "memory.max", "memory.limit_in_bytes"
    words = (word for group in _groups("memory") for word in _words(group, *files))
    return min((int(word) for word in words if word.isdigit()), default=None)


def _groups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in version 2 of cgroups and in version 1."""
    own = {"": "/", controller: "/"}
    with suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own |= dict.fromkeys(own.keys() & controllers.split(","), path)
    for mount, path in own.items():
        group = Path(path.lstrip("/"))
        yield from (_GROUPS / mount / above for above in (group, *group.parents))


def _words(group: Path, *files: str) -> list[str]:
    words = []
    for file in files:
        with suppress(OSError):
            words += (group / file).read_text().split()
    return words
