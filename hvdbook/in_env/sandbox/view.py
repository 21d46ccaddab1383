"""A scratch view of the file system, for the folders that no overlay covers.

The view of /a/b is ROOT/a/b. It starts as a stand-in, a symbolic link to the real file or folder.
Before a change, a stand-in is replaced: by a copy of the file, or by a folder of stand-ins.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from pathlib import Path

STAND_IN = "/./"  # starts the target of a stand-in, and of no link that a script would make
DEVICES = [Path("/dev"), Path("/proc"), Path("/sys")]
# Links behave a little differently from what they stand for, so small things are replaced early.
SMALL_FOLDER, EARLY_ENTRIES = 2_000, 20_000
SMALL_FILE, EARLY_BYTES = 2**20, 2**26


def is_in(path: Path, folders: list[Path]) -> bool:
    return any(map(path.is_relative_to, folders))


def entries_below(folder: Path, most: int) -> int:
    names = (name for _, folders, files in os.walk(folder) for name in folders + files)
    return len(list(itertools.islice(names, most)))


class View:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.searched: list[Path] = []  # the real folders in which a script may search for files
        self.spare_entries = EARLY_ENTRIES
        self.spare_bytes = EARLY_BYTES
        root.symlink_to(STAND_IN)

    def original_of(self, path: Path) -> Path | None:
        """What the path stands in for, unless that must never be copied."""
        if not (os.path.islink(path) and os.readlink(path).startswith(STAND_IN)):
            return None
        original = Path(os.readlink(path))
        return None if is_in(original, [*DEVICES, self.root.parent]) else original

    def replace_folder(self, path: Path, original: Path, needed: str = "") -> None:
        draft = path.with_name(".hvdbook-draft")
        draft.mkdir()
        names = os.listdir(original) if os.access(original, os.R_OK) else []
        if needed not in ("", "..") and os.path.lexists(original / needed):
            names.append(needed)  # the folder may be closed to listing, or mount on demand
        for name in set(names):
            entry = os.path.join(original, name)
            target = STAND_IN + entry.lstrip("/")
            if os.path.islink(entry):  # it stays a link, to the view of its target
                target = os.readlink(entry)
                target = f"{self.root}{target}" if os.path.isabs(target) else target
            os.symlink(target, os.path.join(draft, name))
        path.unlink()
        draft.rename(path)
        if is_in(original, self.searched):  # a search would not follow links to the sub-folders
            for name in next(os.walk(original), ("", [], []))[1]:
                if inner := self.original_of(path / name):
                    self.replace_folder(path / name, inner)

    def replace_file(self, path: Path, original: Path, with_content: bool) -> None:
        draft = path.with_name(".hvdbook-draft")
        shutil.copyfile(original if with_content else os.devnull, draft)
        shutil.copystat(original, draft)
        draft.replace(path)

    def resolve(self, path: Path, follows: bool = True, with_content: bool = True) -> Path:
        """Resolves links, and replaces stand-ins on the way. `follows` is for the last part."""
        here = Path("/")
        for part, following in itertools.zip_longest(path.parts[1:], path.parts[2:], fillvalue=""):
            here = here.parent if part == ".." else here / part
            original = self.original_of(here)
            if original and os.path.isdir(original):
                self.replace_folder(here, original, following)
            elif not (following or follows):
                break
            elif original and os.path.isfile(original):
                self.replace_file(here, original, with_content)
            elif here.is_symlink():
                here = self.resolve(here.parent / os.readlink(here), with_content=with_content)
        return here

    def of(self, path: Path) -> Path:
        """The view of an absolute path."""
        viewed = self.root / path.relative_to("/")
        with contextlib.suppress(PermissionError):  # the script will meet the same error
            self.resolve(viewed.parent)
        return viewed

    def replace_if_small(self, path: Path) -> None:
        """A folder is replaced whole or not at all, because a search does not follow links."""
        original = self.original_of(path)
        if not (original and os.access(original, os.R_OK)):
            return
        if original.is_dir():
            most = min(SMALL_FOLDER, self.spare_entries)
            if entries_below(original, most) < most:
                self.replace_contents(self.resolve(path))
        elif original.is_file() and original.stat().st_size < min(SMALL_FILE, self.spare_bytes):
            self.spare_bytes -= self.resolve(path).stat().st_size

    def replace_contents(self, folder: Path) -> None:
        entries = sorted(folder.iterdir())
        self.spare_entries = max(self.spare_entries - len(entries), 0)
        for entry in entries:
            self.replace_if_small(entry)
