"""`hvdbook envs`, on folders that stand for environments."""

import json
import re
import subprocess

import pytest

from hvdbook.envs.environments import Environment
from hvdbook.envs.specs import FRAMEWORKS
from tests.support.jobs import hvdbook, write

REPLACED, UNFINISHED, OTHER = "pytorch-00000001", "pytorch-00000002", "pytorch-00000003"
OUTDATED, OLD_PYTHON = "tensorflow-00000004", "pytorch-00000005"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HVDBOOK_HOME", str(tmp_path))
    return tmp_path


@pytest.fixture
def current(home):
    environment = Environment.locate(FRAMEWORKS["pytorch"])
    environment.path.mkdir()
    environment.mark_ready()
    write(home / "compiled" / environment.record().compiled / "lib.so", "")
    write(home / "compiled/pytorch-0000000a/lib.so", "")
    write(home / REPLACED / "ready", "")  # as set-up left it before it kept a record there
    write(home / UNFINISHED / "pyvenv.cfg", "")
    write(home / OTHER / "ready", json.dumps({"machine": "another"}))
    write(home / OUTDATED / "ready", "")
    write(home / OLD_PYTHON / "ready", "")
    (home / OLD_PYTHON / "lib/python3.8").mkdir(parents=True)
    for name in (REPLACED, OUTDATED):
        (home / name / f"lib/python{environment.base.version}").mkdir(parents=True)
    write(home / "pytorch-mine/notes", "")
    write(home / "pytorch-20250101/notes", "")
    return environment


def states():
    return dict(re.findall(r"(?m)^  (\S+) +[\d.]+ GB  (.*)", hvdbook("envs").ok().output))


def test_an_empty_home_is_said_to_be(home):
    assert "There is no environment" in hvdbook("envs").ok().output
    assert "nothing to remove" in hvdbook("envs", "--prune").ok().output


def test_it_prunes_only_what_is_replaced_or_unfinished(home, current):
    kept = {
        current.path.name: "current",
        OTHER: "for another Python or MPI",
        OLD_PYTHON: "for another Python or MPI",
        OUTDATED: "outdated, and not yet replaced",
    }
    assert states() == kept | {REPLACED: "replaced", UNFINISHED: "unfinished"}
    hvdbook("envs", "--prune").ok()
    assert states() == kept and len(list(home.glob("pytorch-*/notes"))) == 2
    assert [path.name for path in (home / "compiled").iterdir()] == [current.record().compiled]


@pytest.mark.parametrize("name", ["pytorch-mine", "..", "compiled", "pytorch"])
def test_it_removes_by_name_and_nothing_if_one_name_is_wrong(home, current, name):
    hvdbook("envs", "--remove", OTHER, name).fails_with(f"no environment is named {name!r}")
    assert (home / OTHER).exists()
    hvdbook("envs", "--remove", OTHER).ok()
    assert not (home / OTHER).exists()


def test_one_that_a_process_uses_stays(home, current):
    inside = {"PATH": f"/a/link/to/the/home/{REPLACED}/bin:/bin"}
    with subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, env=inside) as process:
        hvdbook("envs", "--prune").fails_with(f"{REPLACED} was not removed: process {process.pid} ")
    assert (home / REPLACED / "ready").exists() and not (home / UNFINISHED).exists()


def test_one_that_was_moved_to_another_disk_stays_whole(home, current):
    moved = (home / REPLACED).rename(home / "another disk")
    (home / REPLACED).symlink_to(moved)
    hvdbook("envs", "--prune").fails_with(f"{REPLACED} was not removed: it is a link to {moved}")
    assert (moved / "ready").exists() and not (home / UNFINISHED).exists()
