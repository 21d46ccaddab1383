"""A cgroup's CPU quota counts, in the command as in the scripts."""

import contextlib
import math
import os
from pathlib import Path

import pytest

from hvdbook.envs import cores
from tests.support.jobs import ROOT, write
from tests.support.sources import definitions

V2 = [
    ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
    ("0::/\n", {"cpu.max": "400000 100000\n"}, 4),
    ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
    ("0::/a/b\n", {"a/cpu.max": "650000 100000\n", "a/b/cpu.max": "max 100000\n"}, 6),
    ("0::/a/b\n", {"a/cpu.max": "800000 100000\n", "a/b/cpu.max": "30000 10000\n"}, 3),
    ("0::/a\n", {"other/cpu.max": "100000 100000\n"}, 64),
    ("0::/\n", {"cpu.max": "9900000 100000\n"}, 64),
]


def v1(quota):
    files = {"cpu.cfs_quota_us": f"{quota}\n", "cpu.cfs_period_us": "100000\n"}
    return "3:cpu,cpuacct:/docker/a\n0::/\n", {f"cpu,cpuacct/{n}": t for n, t in files.items()}


@pytest.fixture(autouse=True)
def large_host(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))


def lay_out(root, membership, files):
    write(root / "proc/self/cgroup", membership)
    for name, text in files.items():
        write(root / "sys/fs/cgroup" / name, text)


@pytest.mark.parametrize(("membership", "files", "usable"), [*V2, (*v1(200000), 2), (*v1(-1), 64)])
def test_the_commands_cores(tmp_path, monkeypatch, membership, files, usable):
    lay_out(tmp_path, membership, files)
    monkeypatch.setattr(cores, "MEMBERSHIP", tmp_path / "proc/self/cgroup")
    monkeypatch.setattr(cores, "CGROUPS", tmp_path / "sys/fs/cgroup")
    assert cores.usable_cores() == usable


@pytest.mark.parametrize(("membership", "files", "usable"), V2)
def test_a_ranks_share_in_the_scripts(tmp_path, membership, files, usable):
    lay_out(tmp_path, membership, files)
    source = definitions((ROOT / "scripts/support/ranks.py").read_text())
    code = source["cpu_quota"].replace('Path("/', f'Path("{tmp_path}/')
    names = {"Path": Path, "contextlib": contextlib, "math": math, "os": os}
    exec(f"{code}\n{source['share_of_cores']}", names)
    assert [names["share_of_cores"](ranks) for ranks in (1, 2)] == [usable, max(usable // 2, 1)]
