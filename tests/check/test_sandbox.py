"""The sandbox alone, around plain Python, on each kind of kernel."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from hvdbook.check import sandbox
from hvdbook.check.records import Rank
from hvdbook.check.watch import Ending, cause_of_a_crash
from tests.check.kernels import LANDLOCK, SECCOMP, UNSHARE, furnish, lacking, snapshot
from tests.support.jobs import write

AS_A_USER = ["unshare", "--map-user=1000", "--map-group=1000"]
KERNELS = {
    "all": lambda: lacking(),
    "all, without root": lambda: [*AS_A_USER, *lacking()],
    "no Landlock": lambda: lacking(LANDLOCK),
    "no namespaces": lambda: lacking(UNSHARE),
}
# Each is tried on the real paths a and b, with a folder of the job's own at hand.
CHANGES = [
    "open(a, 'w')",
    "open(a, 'a').write('x')",
    "os.open(a, os.O_RDONLY | os.O_TRUNC)",
    "os.truncate(a, 1)",
    "os.remove(a)",
    "os.rename(a, b)",
    "os.mkdir(a + '.d')",
    "os.symlink(a, b + '.link')",
    "open(own, 'w'); os.replace(own, a)",
    "os.link(a, own); open(own, 'w')",
    "os.symlink(a, own); open(own, 'w')",
    "os.chmod(a, 0o600)",
    "os.fchmod(os.open(a, os.O_RDONLY), 0o600)",
    "os.utime(a, (0, 0))",
    "open(f'/proc/self/fd/{os.open(a, os.O_RDONLY)}', 'w')",
    "subprocess.run(['/bin/sh', '-c', 'echo >\"$0\"', a], env={}, check=True)",
    "assert ctypes.CDLL(None).syscall(82, a.encode(), b.encode()) == 0",
    # The supervisor does not know openat2, so the kernel alone refuses this.
    "assert ctypes.CDLL(None).syscall(437, 0, a.encode(), b'\\1\\2'.ljust(24, b'\\0'), 24) > 0",
]
TRY_EACH = """
import ctypes, os, subprocess, tempfile
a, b = {paths}
for change in {changes}:
    own = tempfile.mkdtemp() + "/own"
    try:
        exec(change)
        print(change)
    except (OSError, AssertionError, subprocess.CalledProcessError):
        pass
"""
AT_RANDOM = """
import os, random, shutil
rng = random.Random({seed})
names = {names}
for number in range(150):
    a, b = rng.choices(names, k=2)
    change = rng.choice([
        "open(a, 'w').write(str(number))", "open(a, 'a').write('+')", "os.remove(a)",
        "os.replace(a, b)", "os.mkdir(a)", "shutil.rmtree(a)", "os.truncate(a, 2)",
        "os.chmod(a, 0o750)", "shutil.copyfile(a, b)", "os.symlink(os.path.abspath(a), b)",
    ])
    try:
        exec(change)
    except OSError:
        print(change, a, b, "fails")
for name in filter(os.path.isfile, names):
    print(name, open(name).read()[-20:], os.stat(name).st_mode)
"""


def confined(kernel, code, here, *flags, **options):
    with sandbox.scratch_folder() as scratch:
        job = SimpleNamespace(script=SimpleNamespace(path=here / "train.py"), arguments=flags)
        code = f"import json; argv = json.load(open('{scratch}/sandbox.json'))['argv']\n{code}"
        command = sandbox.confined([sys.executable, "-c", code], job, scratch, protects=True)
        run = subprocess.run(
            [*kernel, *command], cwd=here, capture_output=True, text=True, timeout=60, **options
        )
        assert run.returncode == 0, run.stderr
        return run.stdout, json.loads((scratch / "sandbox.json").read_text())["protection"]


@pytest.fixture(params=KERNELS)
def kernel(request):
    return KERNELS[request.param]()


@pytest.fixture(params=["/var/tmp", "/dev/shm"])
def far_away(request):
    """A folder that is not the working folder, and that no flag names."""
    with tempfile.TemporaryDirectory(dir=request.param) as folder:
        yield Path(folder)


def test_no_change_reaches_a_real_file(kernel, tmp_path, far_away):
    is_shared_memory = far_away.parent.name == "shm"  # Landlock has to leave its files open
    changes = CHANGES[:-1] if is_shared_memory else CHANGES
    before = snapshot(furnish(far_away))
    paths = str(far_away / "cut"), str(far_away / "shell")
    output, protection = confined(kernel, TRY_EACH.format(paths=paths, changes=changes), tmp_path)
    assert snapshot(far_away) == before
    assert output == "" or (is_shared_memory and "overlays" in protection)


@pytest.mark.parametrize(
    ("calls", "protection"),
    [
        ([], ["read-only mounts", "overlays", "Landlock"]),
        ([LANDLOCK, SECCOMP], ["read-only mounts", "overlays"]),
        ([UNSHARE], ["Landlock"]),
    ],
)
def test_the_protection_is_named(tmp_path, calls, protection):
    assert confined(lacking(*calls), "pass", tmp_path)[1] == protection


@pytest.mark.parametrize("seed", range(3))
def test_a_script_sees_its_changes_as_on_the_real_disk(kernel, tmp_path, seed):
    here = furnish(tmp_path / "here")
    names = ["new", "best/new", "new/new", "moved", "moved/inner", "moved/inner/file", "best"]
    names += ["best/model.pt", "link", "target", "large", "../here/cut"]
    code = AT_RANDOM.format(seed=seed, names=random.Random(seed).sample(names, 10))
    copy = shutil.copytree(here, tmp_path / "copy/here", symlinks=True)
    expected = subprocess.check_output([sys.executable, "-c", code], cwd=copy, text=True)
    before = snapshot(tmp_path)
    assert confined(kernel, code, here)[0] == expected
    assert snapshot(tmp_path) == before


def test_a_large_folder_can_be_searched_before_and_after_a_write(tmp_path):
    for number in range(2100):
        write(tmp_path / f"data/train/{number}.jpg", "old")
    code = """
import os, pathlib
for change in "0", "os.makedirs('data', exist_ok=True)", "open('data/cache', 'w')":
    eval(change)
    print(len(list(pathlib.Path("data").rglob("*.jpg"))))
"""
    assert confined(lacking(UNSHARE), code, tmp_path)[0].split() == ["2100"] * 3
    assert not (tmp_path / "data/cache").exists()


def test_the_home_and_the_paths_in_flags_take_writes(kernel, tmp_path):
    here, home = furnish(tmp_path / "here"), furnish(tmp_path / "home")
    (home / ".cache/huggingface/hub").mkdir(parents=True)
    (here / "closed").mkdir()
    (here / "closed/file").touch()
    (here / "closed").chmod(0o644)
    flags = [f"{tmp_path}/lr=0.1", f"--out={tmp_path}/a=b", "../beside", "/not-there-yet/run"]
    code = """
import pathlib
home = pathlib.Path.home()
for name in *argv[1:], home / "new", home / ".cache/huggingface/hub/new":
    folder = pathlib.Path(str(name).removeprefix("--out=")).resolve()
    folder.mkdir(parents=True)
    print((folder / "file").write_text("x"))
"""
    before = os.listdir(tmp_path), snapshot(home)
    output, _ = confined(kernel, code, here, *flags, env=os.environ | {"HOME": str(home)})
    assert output.split() == ["1"] * 6 and (os.listdir(tmp_path), snapshot(home)) == before


def test_a_flag_or_a_link_may_lead_to_another_disk(kernel, tmp_path, far_away):
    before = snapshot(furnish(far_away))
    (tmp_path / "outputs").symlink_to(far_away)
    (tmp_path / "log").symlink_to("/dev/null")
    code = """
for name in "outputs/new", "outputs/cut", argv[1] + "/shell", argv[2], "log":
    print(open(name, "w").write("x"))
"""
    assert confined(kernel, code, tmp_path, str(far_away), "/dev/null")[0].split() == ["1"] * 5
    assert snapshot(far_away) == before


def test_files_and_folders_keep_their_times(kernel, tmp_path):
    names = ["runs/b/inner/model.pt", "runs/a/model.pt", "runs/b/inner", "runs/a", "runs/b", "runs"]
    for name in names[:2]:
        write(tmp_path / name, "old")
    for time, name in enumerate(names):
        os.utime(tmp_path / name, (time, time))
    code = f"import os; print([int(os.path.getmtime(name)) for name in {names}])"
    assert confined(kernel, code, tmp_path)[0] == "[0, 1, 2, 3, 4, 5]\n"


def test_a_long_tmpdir_still_takes_a_socket(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp("x" * 40, dir=tmp_path))
    code = "from multiprocessing.connection import Listener; print(Listener().close())"
    assert confined(lacking(UNSHARE), code, tmp_path)[0] == "None\n"


@pytest.mark.parametrize(
    ("crash", "ending"),
    [
        ("OSError: [Errno 30] Read-only file system", Ending.REFUSED),
        ("OperationalError: unable to open database file", Ending.REFUSED),
        ('  File "/opt/x/a.py"\nValueError: assignment destination is read-only', Ending.CRASHED),
        ("OSError: [Errno 28] No space left on device", Ending.FULL),
        ("unable to write to file </torch_1_2>: No space left on device", Ending.CRASHED),
    ],
)
def test_only_a_crash_that_the_sandbox_caused_is_excused(crash, ending):
    rank = Rank(0, crash=crash, refused={Path("/opt/x"): ()})
    assert cause_of_a_crash([rank], "", is_protected=True) is ending


def test_a_disk_below_the_working_folder_is_protected_too(tmp_path):
    (tmp_path / "disk").mkdir()
    shell = 'mount -t tmpfs none disk && echo old >disk/file && "$@" && cat disk/file && ls'
    kernel = ["unshare", "-rm", "sh", "-c", shell, "-", *lacking()]
    code = "for name in 'disk/file', 'new': open(name, 'a').write('+'); print(open(name).read())"
    assert confined(kernel, code, tmp_path)[0].split() == ["old", "+", "+", "old", "disk"]


def test_shared_memory_works_and_none_is_left(kernel, tmp_path):
    name = f"/dev/shm/hvdbook-test-{os.getpid()}"
    code = f"import multiprocessing; multiprocessing.Lock(); open({name!r}, 'w').write('x')\n"
    assert confined(kernel, f"{code}print(open({name!r}).read())", tmp_path)[0] == "x\n"
    assert not os.path.exists(name)
