"""A cgroup's CPU quota limits the cores that the command counts on."""

import os

import pytest

from hvdbook.envs import cores
from tests.support.jobs import write


def v1(group, quota):
    return {f"{group}/cpu.cfs_quota_us": f"{quota}\n", f"{group}/cpu.cfs_period_us": "100000\n"}


V1 = [
    # A container sees its own group at the top, whatever /proc calls it.
    ("3:cpu,cpuacct:/docker/a\n0::/\n", v1("cpu,cpuacct", 200000), 2),
    ("3:cpu,cpuacct:/docker/a\n0::/\n", v1("cpu,cpuacct", -1), 64),
    ("4:cpu:/job/step\n2:memory:/other\n", v1("cpu/job", 500000) | v1("cpu/job/step", -1), 5),
    ("4:cpu:/job\n2:memory:/other\n", v1("cpu/other", 100000), 64),
]
V2 = [
    ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
    ("0::/\n", {"cpu.max": "400000 100000\n"}, 4),
    ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
    ("0::/a/b\n", {"a/cpu.max": "650000 100000\n", "a/b/cpu.max": "max 100000\n"}, 6),
    ("0::/a/b\n", {"a/cpu.max": "800000 100000\n", "a/b/cpu.max": "30000 10000\n"}, 3),
    ("0::/a\n", {"other/cpu.max": "100000 100000\n"}, 64),
    ("0::/\n", {"cpu.max": "9900000 100000\n"}, 64),
]


@pytest.mark.parametrize(("membership", "files", "usable"), V1 + V2)
def test_usable_cores_on_a_host_with_64(tmp_path, monkeypatch, membership, files, usable):
    for name, text in files.items():
        write(tmp_path / "cgroup" / name, text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    monkeypatch.setattr(cores, "MEMBERSHIP", write(tmp_path / "membership", membership))
    monkeypatch.setattr(cores, "CGROUPS", tmp_path / "cgroup")
    assert cores.usable_cores() == usable
