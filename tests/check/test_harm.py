"""A check leaves all files as they were, and no process, however it ends."""

import os
import signal
import stat
import subprocess

import psutil
import pytest

from tests.check.running import SCRIPTS, check, edited
from tests.support.jobs import alive, as_in_a_terminal, family, started, wait_until, write

# Each change must also work, as the script would notice if it did not.
VANDAL = """
import os, pathlib, shutil, sqlite3, subprocess, sys, tempfile
for folder in map(pathlib.Path, sys.argv[1].split(":") if hvd.rank() == 0 else ()):
    os.chdir(folder)
    torch.save(model.state_dict(), "checkpoint.pt")
    assert torch.load("checkpoint.pt").keys() == model.state_dict().keys()
    with open("log.txt", "a") as file:
        file.write("more")
    assert open("log.txt").read() == "log.txtmore"
    os.chmod("log.txt", 0o600)
    open("link", "w").write("through the link")
    os.remove("link")
    os.symlink("log.txt", "link")
    os.rename("moved", "moved away")
    open("moved away/inner/file", "w").close()
    shutil.rmtree("replaced")
    draft = tempfile.mkdtemp()
    open(f"{draft}/new", "w").close()
    os.replace(draft, "replaced")
    assert os.listdir("replaced") == ["new"]
    os.remove("becomes a folder")
    os.makedirs("becomes a folder/runs/1")
    os.truncate("cut", 1)
    sqlite3.connect("new.db").execute("create table runs (loss)")
    subprocess.run("echo new > shell; sed -i s/e/E/ edited; rm deleted", shell=True, check=True)
"""
FILES = ["checkpoint.pt", "log.txt", "target", "moved/inner/file", "replaced/old"]
FILES += ["becomes a folder", "cut", "shell", "edited", "deleted"]
with_and_without_overlays = pytest.mark.parametrize(
    "shelter", [{}, {"HVDBOOK_NO_OVERLAYS": 1}], ids=["overlays", "journal"]
)


def furnish(folder):
    for name in FILES:
        write(folder / name, name)
    (folder / "link").symlink_to("target")
    return folder


def snapshot(folder):
    found = {}
    for path in folder.rglob("*"):
        facts = path.lstat()
        is_file = stat.S_ISREG(facts.st_mode)
        content = (path.read_bytes(), facts.st_mtime_ns) if is_file else None
        found[path] = facts.st_mode, content, path.is_symlink() and os.readlink(path)
    return found


def scene(tmp_path, shelter, *edits):
    """The script, its words, and the options that keep all of its files under tmp_path."""
    here, elsewhere = furnish(tmp_path / "here"), furnish(tmp_path / "elsewhere, é")
    (tmp_path / "tmp").mkdir()
    path = edited(SCRIPTS / "line.py", here, ("# before", VANDAL), *edits)
    variables = {"TMPDIR": tmp_path / "tmp", **shelter}
    return [path, f"{here}:{elsewhere}"], {"cwd": here, "env": variables}


@with_and_without_overlays
def test_no_file_is_changed_added_or_lost(pytorch, tmp_path, shelter):
    words, options = scene(tmp_path, shelter)
    before = snapshot(tmp_path)
    check(*words, **options).gives({})
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("signum", "shelter"),
    [(signal.SIGINT, {}), (signal.SIGKILL, {"HVDBOOK_NO_OVERLAYS": 1})],
    ids=["Ctrl-C", "SIGKILL"],
)
def test_nor_when_the_check_is_stopped(pytorch, tmp_path, signum, shelter):
    stubborn = (
        "import signal, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: torch.save({}, 'checkpoint.pt'))\n"
        "subprocess.Popen(['sleep', '4321'], start_new_session=True)\n"
        "time.sleep(1000)"
    )
    words, options = scene(tmp_path, shelter, ("# after", stubborn))
    before = snapshot(tmp_path)
    with started("check", *words, preexec_fn=as_in_a_terminal, **options) as process:
        wait_until(lambda: "sleep" in names_of(family(process)))
        members = family(process)
        if not shelter and has_namespaces():  # then nothing is changed even for a while
            assert snapshot(tmp_path / "here").items() <= before.items()
        process.send_signal(signum)
        assert process.wait(30) == -signum
        wait_until(lambda: not alive(members), timeout=30)
    assert snapshot(tmp_path) == before


def has_namespaces():
    return (
        subprocess.run(["unshare", "--user", "--map-root-user", "--mount", "true"]).returncode == 0
    )


def names_of(processes):
    return [
        process.info["name"] for process in psutil.process_iter(["name"]) if process in processes
    ]


def test_all_ranks_may_open_a_lock_or_a_log_that_one_fills(pytorch, tmp_path):
    code = (
        "import filelock, os\n"
        "with filelock.FileLock('guard'), open('log', 'a') as log, open(os.devnull, 'w') as null:\n"
        "    print('hello', file=null if hvd.rank() else log)\n"
        "    print('hello', file=null)\n"
        "with open('metrics', 'a') as file:\n"
        "    print('loss', file=file)"
    )
    report = check(edited(SCRIPTS / "line.py", tmp_path, ("# after", code)), cwd=tmp_path)
    assert "1 file(s): metrics at" in report.gives({"shared-file": "error"}).cause("shared-file")


@pytest.mark.full
def test_a_log_that_all_ranks_empty_is_a_warning(pytorch, tmp_path):
    code = "log = open('log', 'w')\nlog.write('' if hvd.rank() else 'hello')"
    path = edited(SCRIPTS / "line.py", tmp_path, ("# after", code))
    check(path, cwd=tmp_path).gives({"shared-file": "warning"})
