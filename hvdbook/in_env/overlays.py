"""Mounts overlays on some folders, visible to one command only, and then executes that command.

    python overlays.py SETTINGS COMMAND [words]

The command sees the folders as they are, but its changes go to a scratch folder. SETTINGS is a
JSON object; see hvdbook/check/shelter.py. The folders that could be covered are listed in a file.
The list is empty if the kernel does not allow user namespaces.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import signal
import sys
from pathlib import Path

CLONE_NEWNS = 0x20000
CLONE_NEWUSER = 0x10000000
MS_BIND = 0x1000
MS_REC = 0x4000
MS_SLAVE = 0x80000

libc = ctypes.CDLL(None, use_errno=True)


def check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def mount(source: str, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    words = [os.fsencode(word) for word in (source, target, kind)]
    check(libc.mount(*words, ctypes.c_ulong(flags), options.encode()))


def enter_a_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    if user == 0:
        check(libc.unshare(CLONE_NEWNS))
    else:
        check(libc.unshare(CLONE_NEWUSER | CLONE_NEWNS))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    mount("none", Path("/"), flags=MS_REC | MS_SLAVE)  # our mounts must reach nobody else


def has_a_namespace() -> bool:
    """Tries in a child first, because Ubuntu lets users enter a namespace but gives no rights."""
    child = os.fork()
    if child == 0:
        with contextlib.suppress(OSError):
            enter_a_namespace()
            os._exit(0)
        os._exit(1)
    _, status = os.waitpid(child, 0)
    if status == 0:
        enter_a_namespace()
    return status == 0


def mount_points() -> list[Path]:
    points = []
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        escaped = line.split()[4]
        point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), escaped)
        points.append(Path(os.fsdecode(point)))
    return points


def may_copy_up(folder: Path) -> bool:
    """In a user's namespace, an overlay cannot change what has another owner or group."""
    facts = folder.stat()
    return os.geteuid() == 0 or (facts.st_uid, facts.st_gid) == (os.geteuid(), os.getegid())


def widest_around(folder: Path, mounts: list[Path]) -> Path | None:
    """The highest folder that one overlay can cover. It would hide any mount below it."""
    widest = None
    for candidate in [folder, *folder.parents]:
        if not may_copy_up(candidate) or any(candidate in point.parents for point in mounts):
            break
        widest = candidate
    return widest


def by_descriptor(folder: Path) -> str:
    """A path that stays valid after later mounts, and has no comma to break the mount options."""
    return f"/proc/self/fd/{os.open(folder, os.O_PATH)}"


def cover(folder: Path, layer: Path) -> None:
    upper, work = layer / "upper", layer / "work"
    upper.mkdir(parents=True)
    work.mkdir()
    upper.chmod(folder.stat().st_mode)
    parts = {"lowerdir": folder, "upperdir": upper, "workdir": work}
    options = [f"{name}={by_descriptor(path)}" for name, path in parts.items()]
    if os.geteuid() != 0:
        options.append("userxattr")
    mount("overlay", folder, "overlay", options=",".join(options))


def cover_all(folders: set[Path], scratch: Path) -> list[str]:
    real_scratch = by_descriptor(scratch)
    covered = []
    for number, folder in enumerate(sorted(folders)):
        with contextlib.suppress(OSError):  # for example, the file system does not support overlays
            cover(folder, Path(real_scratch, "layers", str(number)))
            covered.append(str(folder))
    mount(real_scratch, scratch, flags=MS_BIND)  # the ranks' reports must come out
    return covered


def main() -> None:
    settings, command = json.loads(sys.argv[1]), sys.argv[2:]
    scratch = Path(settings["scratch"])
    mounts = mount_points()
    folders = {widest_around(Path(folder), mounts) for folder in settings["folders"]}
    here = os.getcwd()
    covered = []
    if settings["folders"] and has_a_namespace():
        covered = cover_all({folder for folder in folders if folder}, scratch)
        os.chdir(here)  # into the overlay
    (scratch / "covered.json").write_text(json.dumps(covered))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvpe(command[0], command, os.environ | settings["variables"])


if __name__ == "__main__":
    main()
