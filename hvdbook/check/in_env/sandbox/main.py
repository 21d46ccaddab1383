"""Protects the real files, and then runs a command under the supervisor.

    python confine.py SETTINGS COMMAND [words]

SETTINGS is a JSON object; see hvdbook/check/sandbox.py. Before the command starts, sandbox.json in
the scratch folder gets the protection that is in use, and the script's path and flags within it.
"""

from __future__ import annotations

import json
import os
import queue
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

from hvdbook.check.in_env.sandbox import landlock, libc, mounts, syscalls
from hvdbook.check.in_env.sandbox.supervisor import Supervisor
from hvdbook.check.in_env.sandbox.view import SHARED_MEMORY, View, is_a_device, is_in
from hvdbook.processes import PR_SET_CHILD_SUBREAPER, PR_SET_PDEATHSIG, exit_status

CACHES = ("HOME", "XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME", "KERAS_HOME", "MXNET_HOME")
IN_THE_CACHES = (".cache/huggingface/hub", "huggingface/hub", "hub")
LONGEST_TMPDIR = 70  # a socket's path in it must stay below 108 bytes
NO_PROTECTION = (
    "the script was not run, because this kernel cannot protect your files from it. That takes "
    "user namespaces on Linux 5.12, or Landlock and seccomp on Linux 5.13. To run the script "
    "anyway, and let it change real files, pass --unprotected."
)


def value_of(word: str) -> str:
    """Takes the name off --name=value or name=value."""
    return re.sub(r"^[^/=]*=", "", word)


def likely_folders(words: list[str], temporary: Path) -> set[Path]:
    """Where a script is likely to write."""
    paths = [value_of(word) for word in words]
    paths += [".", "/tmp", str(temporary), *filter(None, map(os.getenv, CACHES))]
    paths += [entry.name for entry in os.scandir() if entry.is_symlink() and os.path.isdir(entry)]
    folders = set()
    for path in map(os.path.realpath, paths):
        while not os.path.isdir(path):
            path = os.path.dirname(path)
        folders.add(Path(path))
    return {folder for folder in folders if not is_a_device(folder)} | {SHARED_MEMORY}


def moved(text: str, view: View, covered: list[Path]) -> str:
    """The view of a path that no overlay covers. Any other text stays as it is."""
    first_part = text.lstrip("/").partition("/")[0]
    is_a_path = "/" in text and first_part and ":" not in first_part  # unlike a URL, or /gpu:0
    real = Path(os.path.realpath(text))
    if not is_a_path or is_a_device(real) or is_in(real, [*covered, view.root]):
        return text
    if not os.path.isabs(text) and Path.cwd().is_relative_to(view.root):
        return text
    return str(view.of(Path(text).absolute())) + "/" * text.endswith("/")


def move_variables(view: View, covered: list[Path]) -> None:
    scratch = view.root.parent
    if not is_in(scratch.parent, covered):
        folder = scratch / "tmp"
        folder.mkdir()
        short_cut = f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_PATH)}"
        os.environ["TMPDIR"] = str(folder) if len(bytes(folder)) < LONGEST_TMPDIR else short_cut
    for name in os.environ.keys() & CACHES:
        os.environ[name] = moved(os.environ[name], view, covered)
        for inner in IN_THE_CACHES:  # libraries resolve these, and a link would lead them out
            view.resolve(Path(os.environ[name], inner).absolute())


def move_into(view: View, covered: list[Path], argv: list[str]) -> list[str]:
    """Sends the job to the view wherever there is no overlay. Returns the script's new argv."""
    move_variables(view, covered)
    searched = [Path.cwd()]
    here = Path.cwd()
    if not is_in(here, covered):
        here = view.resolve(view.of(here))
        view.replace_contents(here)
    os.chdir(here)  # also into an overlay, which a process does not enter by itself
    os.environ["PWD"] = str(here)

    script, *flags = argv
    words = [moved(script, view, covered)]
    view.resolve(Path(words[0]))  # or Path(__file__).resolve() would lead out of the view
    for flag in flags:
        value = value_of(flag)
        new_value = moved(value, view, covered)
        words.append(flag.removesuffix(value) + new_value)
        if new_value != value:
            view.replace_if_small(Path(new_value))
            searched.append(Path(os.path.realpath(value)))
    view.searched = searched
    return words


def run(command: list[str]) -> int:
    # Orphans must stay our descendants, since Linux may not let us read other processes.
    libc.call("prctl", PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    launcher = subprocess.Popen(
        command, preexec_fn=lambda: libc.call("prctl", PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
    )
    signal.signal(signal.SIGTERM, lambda signum, _: os.kill(launcher.pid, signum))
    _, status = os.waitpid(launcher.pid, 0)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return exit_status(os.waitstatus_to_exitcode(status))


def main() -> None:
    settings, command = json.loads(sys.argv[1]), sys.argv[2:]
    scratch, argv = Path(settings["scratch"]), settings["argv"]
    view = View(scratch / "view")
    writable = [Path("/")]
    layers = {}
    if settings["protects"]:
        layers["read-only mounts"] = settings["mounts"] and mounts.make_all_read_only_but(scratch)
        covered = []
        if layers["read-only mounts"]:
            covered = mounts.cover_all(likely_folders(argv, scratch.parent), scratch)
        layers["overlays"] = bool(covered)
        writable = [scratch, *covered]
        layers["Landlock"] = landlock.allow_writes_only_in(writable)
        argv = move_into(view, covered, argv)

    # The supervisor's thread starts first, so that the filter does not apply to it.
    supervisor = Supervisor(scratch, view, writable)
    listeners: queue.SimpleQueue[int] = queue.SimpleQueue()
    threading.Thread(target=lambda: supervisor.serve(listeners.get()), daemon=True).start()
    listener = syscalls.listen()
    if listener is not None:
        listeners.put(listener)
    if layers and not (layers["read-only mounts"] or (layers["Landlock"] and listener)):
        sys.exit(NO_PROTECTION)

    protection = [name for name, is_in_use in layers.items() if is_in_use]
    facts = {"protection": protection, "sees_writes": listener is not None, "argv": argv}
    (scratch / "sandbox.json").write_text(json.dumps(facts))
    try:
        status = run(command)
    finally:
        supervisor.clean_up()
    os._exit(status)  # at Python's own exit, the supervisor would stop answering this thread
