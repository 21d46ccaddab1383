"""A scratch view of the file system, for the folders that no overlay covers.

The view of /a/b is ROOT/a/b. It starts as a stand-in, a symbolic link to the real file or folder.
Before a change, a stand-in is replaced: by a copy of the file, or by a folder of stand-ins.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

STAND_IN = "/./"  # starts the target of a stand-in, and of no link that a script would make
OF_THE_KERNEL = [Path("/proc"), Path("/sys")]
SHARED_MEMORY = Path("/dev/shm")
# Links behave a little differently from what they stand for, so small things are replaced early.
SMALL_FOLDER, EARLY_ENTRIES = 2_000, 20_000
SMALL_FILE, EARLY_BYTES = 2**20, 2**26


def is_in(path: Path, folders: list[Path]) -> bool:
    return any(map(path.is_relative_to, folders))


def is_a_device(path: Path) -> bool:
    return is_in(path, [Path("/dev"), *OF_THE_KERNEL]) and not path.is_relative_to(SHARED_MEMORY)


def set_times(path: Path, facts: os.stat_result) -> None:
    os.utime(path, ns=(facts.st_atime_ns, facts.st_mtime_ns))


@contextlib.contextmanager
def replacing(stand_in: Path) -> Iterator[Path]:
    """Yields a draft to fill. No time changes, since a script may look for its newest run."""
    of_the_original, of_the_parent = stand_in.stat(), stand_in.parent.stat()
    draft = stand_in.with_name(".hvdbook-draft")
    yield draft
    if draft.is_dir():
        stand_in.unlink()
    draft.replace(stand_in)
    set_times(stand_in, of_the_original)
    set_times(stand_in.parent, of_the_parent)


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
        return None if is_in(original, [*OF_THE_KERNEL, self.root.parent]) else original

    def link_for(self, entry: str) -> str:
        """The target of an entry's stand-in. A link stays a link, to the view of its target."""
        if not os.path.islink(entry):
            return STAND_IN + entry.lstrip("/")
        target = os.readlink(entry)
        return f"{self.root}{target}" if os.path.isabs(target) else target

    def replace_folder(self, path: Path, original: Path, needed: str = "") -> None:
        names = os.listdir(original) if os.access(original, os.R_OK) else []
        if needed not in ("", "..") and os.path.lexists(original / needed):
            names.append(needed)  # the folder may be closed to listing, or mount on demand
        with replacing(path) as draft:
            draft.mkdir()
            for name in set(names):
                os.symlink(self.link_for(os.path.join(original, name)), os.path.join(draft, name))
        if is_in(original, self.searched):  # a search would not follow links to the sub-folders
            for name in next(os.walk(original), ("", [], []))[1]:
                if inner := self.original_of(path / name):
                    self.replace_folder(path / name, inner)

    def replace_file(self, path: Path, original: Path, with_content: bool) -> None:
        with replacing(path) as draft:
            shutil.copyfile(original if with_content else os.devnull, draft)
            shutil.copystat(original, draft)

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
