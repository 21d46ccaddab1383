"""A mount namespace in which every disk is read-only, with overlays on some folders.

An overlay shows its folder as it is, but the changes go to a scratch folder.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
import struct
from collections.abc import Iterable
from pathlib import Path

from hvdbook.check.in_env.sandbox.libc import call

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000
MOUNT_SETATTR, AT_RECURSIVE, READ_ONLY = 442, 0x8000, 1


def mount(source: str | Path, target: Path, kind: str, flags: int, options: str = "") -> None:
    call("mount", *map(os.fsencode, (source, target, kind)), flags, options.encode())


def set_attributes(point: Path, flags: int, add: int = 0, remove: int = 0) -> None:
    attributes = struct.pack("4Q", add, remove, 0, 0)
    call("syscall", MOUNT_SETATTR, 0, bytes(point), flags, attributes, len(attributes))


def enter_a_namespace(scratch: Path) -> None:
    user, group = os.geteuid(), os.getegid()
    if user == 0:
        call("unshare", CLONE_NEWNS)
    else:
        call("unshare", CLONE_NEWUSER | CLONE_NEWNS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    mount("none", Path("/"), "", MS_REC | MS_PRIVATE)  # no later mount may come in, or go out
    mount(scratch, scratch, "", MS_BIND)
    set_attributes(Path("/"), AT_RECURSIVE, add=READ_ONLY)
    set_attributes(scratch, 0, remove=READ_ONLY)
    for point in ("/proc", "/dev/shm"):
        with contextlib.suppress(OSError):  # it was read-only before, or is not a mount
            set_attributes(Path(point), 0, remove=READ_ONLY)


def make_all_read_only_but(scratch: Path) -> bool:
    """Tries in a child first, because Ubuntu lets users enter a namespace but gives no rights."""
    child = os.fork()
    if child == 0:
        with contextlib.suppress(OSError):
            enter_a_namespace(scratch)
            os._exit(0)
        os._exit(1)
    _, status = os.waitpid(child, 0)
    if status == 0:
        enter_a_namespace(scratch)
    return status == 0


def mount_points() -> set[Path]:
    points = set()
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        escaped = line.split()[4]
        point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), escaped)
        points.add(Path(os.fsdecode(point)))
    return points


def may_copy_up(folder: Path) -> bool:
    """In a user's namespace, an overlay cannot change what has another owner or group."""
    facts = folder.stat()
    is_ours = (facts.st_uid, facts.st_gid) == (os.geteuid(), os.getegid())
    is_for_all = bool(facts.st_mode & stat.S_ISVTX)  # as /tmp is
    return os.geteuid() == 0 or is_ours or is_for_all


def widest_around(folder: Path, mounts: set[Path]) -> Path | None:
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
    mount("overlay", folder, "overlay", 0, ",".join(options))


def cover_all(folders: Iterable[Path], scratch: Path) -> list[Path]:
    """Returns the folders that have got an overlay."""
    mounts = mount_points() - {scratch}
    widest = {widest_around(folder, mounts) for folder in folders}
    real_scratch = by_descriptor(scratch)
    covered = []
    for number, folder in enumerate(sorted(filter(None, widest))):
        with contextlib.suppress(OSError):  # for example, the file system does not support overlays
            cover(folder, Path(real_scratch, "layers", str(number)))
            covered.append(folder)
    mount(real_scratch, scratch, "", MS_BIND)  # the ranks' reports must come out
    return covered
