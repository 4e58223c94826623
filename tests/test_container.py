import os

import pytest

from jaxserve.runner.memory import measure_host
from jaxserve.utils import container

GIB = 2**30


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, None),
        ("0::/", {"cpu.max": "250000 100000", "memory.max": GIB}, 3, GIB),
        (
            "0::/a/b",
            {"a/cpu.max": "5000 100000", "a/memory.max": GIB, "a/b/memory.max": "max"},
            1,
            GIB,
        ),
        (
            "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1",
            {
                "cpu/cpu.cfs_quota_us": 400000,
                "cpu/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": GIB,
            },
            4,
            GIB,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64, None),
    ],
)
def test_a_containers_limits_are_found(tmp_path, monkeypatch, membership, files, cores, memory):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(container, "_GROUPS", tmp_path)
    monkeypatch.setattr(container, "_MEMBERSHIPS", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert (container.usable_cores(), container.memory_limit()) == (cores, memory)
    assert (measure_host().total == GIB) == bool(memory)
