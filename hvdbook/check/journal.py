"""Saves the state of paths before a job changes them, and restores it afterwards."""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Original:
    facts: os.stat_result | None  # None if the path did not exist
    link: str = ""


def facts_of(path: Path) -> os.stat_result | None:
    try:
        return path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None


def remove(path: Path) -> None:
    """Removes a folder only if it is empty, since the job did not create what is left in it."""
    if path.is_dir() and not path.is_symlink():
        with contextlib.suppress(OSError):
            path.rmdir()
    else:
        path.unlink()


class Journal:
    def __init__(self, copies: Path) -> None:
        self.copies = copies  # holds each file under its absolute path
        self.originals: dict[Path, Original] = {}

    def copy_of(self, path: Path) -> Path:
        return self.copies / path.relative_to("/")

    def remember(self, path: Path) -> None:
        """Call it before each change. Raises OSError if the path cannot be restored later."""
        if path in self.originals:
            return
        facts = facts_of(path)
        if facts and stat.S_ISREG(facts.st_mode):
            self.copy_of(path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, self.copy_of(path))
        link = os.readlink(path) if path.is_symlink() else ""
        self.originals[path] = Original(facts, link)

    def remember_as_new(self, path: Path) -> None:
        self.originals.setdefault(path, Original(None))

    def undo(self) -> list[Path]:
        """Returns the paths that could not be restored."""
        failed = []
        deepest_first = sorted(self.originals, key=lambda path: len(path.parts), reverse=True)
        for action, paths in ((self.clear, deepest_first), (self.put_back, deepest_first[::-1])):
            for path in paths:
                try:
                    action(path)
                except OSError:
                    failed.append(path)
        for path in deepest_first:
            with contextlib.suppress(OSError):  # fails on a writable file of another user
                self.put_back_its_facts(path)
        return failed

    def clear(self, path: Path) -> None:
        """Removes what has taken the original's place."""
        original, now = self.originals[path], facts_of(path)
        if not now:
            return
        if not original.facts or stat.S_IFMT(original.facts.st_mode) != stat.S_IFMT(now.st_mode):
            is_another = True
        elif original.link:
            is_another = original.link != os.readlink(path)
        else:  # a new file of that name may be a hard link, through which we must not write
            is_another = stat.S_ISREG(now.st_mode) and now.st_ino != original.facts.st_ino
        if is_another:
            remove(path)

    def put_back(self, path: Path) -> None:
        original = self.originals[path]
        if not original.facts:
            return
        is_there = os.path.lexists(path)
        if original.link and not is_there:
            path.symlink_to(original.link)
        elif stat.S_ISDIR(original.facts.st_mode) and not is_there:
            path.mkdir()
        elif stat.S_ISREG(original.facts.st_mode):
            if is_there and filecmp.cmp(self.copy_of(path), path, shallow=False):
                return
            shutil.copyfile(self.copy_of(path), path)

    def put_back_its_facts(self, path: Path) -> None:
        original = self.originals[path]
        if original.facts and not original.link:
            path.chmod(stat.S_IMODE(original.facts.st_mode))
            os.utime(path, ns=(original.facts.st_atime_ns, original.facts.st_mtime_ns))
