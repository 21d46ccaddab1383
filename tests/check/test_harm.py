"""A check leaves all files as they were, and no process, however it ends."""

import signal
import sys

import psutil
import pytest

from tests.check.kernels import LANDLOCK, UNSHARE, furnish, lacking, skip_unless, snapshot
from tests.check.running import SCRIPTS, check, edited, place_of
from tests.support.jobs import SCRIPTS as SCRIPTS_BY_NAME
from tests.support.jobs import alive, as_in_a_terminal, family, hvdbook, started, wait_until, write

HVDBOOK = [sys.executable, "-m", "hvdbook"]
# Each change must also work, as the script would notice if it did not.
VANDAL = """
import os, pathlib, shutil, sqlite3, subprocess, sys, tempfile
from safetensors.torch import load_file, save_file
for folder in [".", sys.argv[1]] if hvd.rank() == 0 else ():
    os.chdir(folder)
    save_file(model.state_dict(), "model.safetensors")
    assert load_file("model.safetensors").keys() == model.state_dict().keys()
    os.link("linked", "hard link")
    open("hard link", "w").write("new")
    subprocess.run(["/bin/sh", "-c", "echo new > large"], env={}, check=True)
    shutil.rmtree("best")
    os.symlink("ckpt-500", "best")
    assert open("best/model.pt").read() == "ckpt-500/model.pt"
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


def scene(tmp_path, missing_calls, *edits):
    """The script, its words, and the options that keep all of its files under tmp_path."""
    here, elsewhere = furnish(tmp_path / "here"), furnish(tmp_path / "elsewhere, é")
    (tmp_path / "tmp").mkdir()
    path = edited(SCRIPTS / "line.py", here, ("# before", VANDAL), *edits)
    variables = {"TMPDIR": tmp_path / "tmp", "CC": "no-such-compiler"}
    command = [*lacking(*missing_calls), *HVDBOOK]
    return [path, elsewhere], {"cwd": here, "env": variables, "command": command}


@pytest.mark.parametrize("missing_calls", [[], [UNSHARE]], ids=["overlays", "Landlock"])
def test_no_file_is_changed_added_or_lost(pytorch, tmp_path, missing_calls):
    words, options = scene(tmp_path, missing_calls)
    before = snapshot(tmp_path)
    report = check(*words, **options).gives({})
    assert snapshot(tmp_path) == before
    assert "write-refused" not in report.names("findings")
    assert ("overlays" in report.content["protection"]) == (not missing_calls)


@pytest.mark.parametrize(
    ("signum", "missing_calls"),
    [(signal.SIGINT, []), (signal.SIGKILL, [UNSHARE])],
    ids=["Ctrl-C", "SIGKILL"],
)
def test_nor_when_the_check_is_stopped(pytorch, tmp_path, signum, missing_calls):
    stubborn = (
        "import signal, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: torch.save({}, 'checkpoint.pt'))\n"
        "subprocess.Popen(['sleep', '4321'], start_new_session=True)\n"
        "time.sleep(1000)"
    )
    words, options = scene(tmp_path, missing_calls, ("# after", stubborn))
    before = snapshot(tmp_path)
    with started("check", *words, preexec_fn=as_in_a_terminal, **options) as process:
        wait_until(lambda: "sleep" in names_of(family(process)))
        members = family(process)
        assert snapshot(tmp_path / "here").items() <= before.items()  # not even for a while
        newer = write(tmp_path / "here/checkpoint.pt", "from a job that is running meanwhile")
        before[newer] = snapshot(tmp_path / "here")[newer]
        process.send_signal(signum)
        assert process.wait(30) == -signum
        wait_until(lambda: not alive(members), timeout=30)
    assert snapshot(tmp_path) == before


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


@pytest.mark.parametrize("no_overlays", ["", 1])
def test_ranks_that_save_to_one_path_are_seen_in_any_language(pytorch, tmp_path, no_overlays):
    code = "from safetensors.torch import save_file\nsave_file(model.state_dict(), 'a.safetensors')"
    code += "\ntorch.save(model.state_dict(), 'b.pt')"
    path = edited(SCRIPTS / "line.py", tmp_path, ("# after", code))
    report = check(path.name, cwd=tmp_path, env={"HVDBOOK_NO_OVERLAYS": no_overlays})
    cause = report.gives({"shared-file": "error"}).cause("shared-file")
    first, second = place_of(path, "a.safetensors"), place_of(path, "b.pt")
    assert f"2 file(s): a.safetensors at {first}, b.pt at {second}." in cause


@pytest.mark.parametrize(
    ("place", "alarms", "status"), [("# after", {}, 0), ("# before", {"write-refused": "error"}, 2)]
)
def test_a_refused_write_is_named_and_the_steps_are_judged(
    pytorch, tmp_path, place, alarms, status
):
    model = write(tmp_path / "model.pt", "mine")
    code = f"hvd.rank() or torch.save({{}}, {str(model)!r})\nhvd.barrier()"
    path = edited(SCRIPTS / "line.py", tmp_path, (place, code))
    report = check(path, cwd=tmp_path, env={"HVDBOOK_NO_OVERLAYS": 1}).gives(alarms, status)
    assert f"model.pt at {place_of(path, 'torch.save')}" in report.cause("write-refused")
    assert ("not-averaged" in report.names("checked")) == (status == 0)
    assert model.read_text() == "mine"


def test_with_no_protection_it_starts_only_when_told_to(any_framework, tmp_path):
    words = [write(tmp_path / "a.py", "open('ran', 'a')"), "--framework", any_framework]
    options = {"cwd": tmp_path, "command": [*lacking(UNSHARE, LANDLOCK), *HVDBOOK]}
    assert hvdbook("check", *words, **options).fails_with("--unprotected").status == 2
    assert not (tmp_path / "ran").exists()
    assert "were not protected" in hvdbook("check", *words, "--unprotected", **options).output
    assert (tmp_path / "ran").exists()


def test_a_full_tmpdir_is_not_blamed_on_the_script(pytorch, tmp_path):
    skip_unless("unshare", "-rm", "true")
    (tmp_path / "tmp").mkdir()
    code = "hvd.rank() or torch.save(torch.zeros(10**7), 'large.pt')"
    path = edited(SCRIPTS / "line.py", tmp_path, ("# after", code))
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=9m none tmp && exec "$@"', "-"]
    report = check(path, cwd=tmp_path, env={"TMPDIR": tmp_path / "tmp"}, command=small + HVDBOOK)
    assert f"TMPDIR ({tmp_path}/tmp) is full" in report.gives({"failed": "error"}, 2).cause(
        "failed"
    )


@pytest.mark.parametrize("script", SCRIPTS_BY_NAME.keys() & {"keras_mnist"}, indirect=True)
def test_the_check_does_not_make_two_writers_of_an_hdf5_file_crash(script, tmp_path):
    report = check(SCRIPTS / "hdf5_clash.py", cwd=tmp_path)
    assert "0.h5 at" in report.cause("shared-file") and "crashed" not in report.alarms
