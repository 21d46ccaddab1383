"""Our changes to Horovod's source: patches, and an overlay of whole files."""

from __future__ import annotations

import re
from pathlib import Path

from hvdbook.errors import UserError
from hvdbook.files import PACKAGE

PATCHES = PACKAGE / "engine" / "patches"
OVERLAY = PACKAGE / "engine" / "overlay"
START_OF_A_FILE = re.compile(rb"(?m)^--- .*\n\+\+\+ (?:b/)?(\S+).*\n")


def patches() -> list[Path]:
    return sorted(PATCHES.glob("*.patch"))


def is_cache_or_backup(path: Path) -> bool:
    """Python and editors leave such files."""
    hidden = any(part.startswith((".", "#")) or part == "__pycache__" for part in path.parts)
    return hidden or path.name.endswith("~")


def overlay() -> dict[str, Path]:
    """Each file of ours, by its path in Horovod's source."""
    places = {path.relative_to(OVERLAY): path for path in sorted(OVERLAY.rglob("*"))}
    return {
        str(place): path
        for place, path in places.items()
        if path.is_file() and not is_cache_or_backup(place)
    }


def sections(patch: Path) -> list[tuple[str, bytes]]:
    """Each file that a patch changes, with its hunks. The reason at the top is left out."""
    _reason, *parts = START_OF_A_FILE.split(patch.read_bytes())
    return [(target.decode(), hunks) for target, hunks in zip(parts[::2], parts[1::2])]


def is_python(target: str) -> bool:
    """Whether it is one of Horovod's modules. setup.py is not: it controls the build."""
    return target.startswith("horovod/") and target.endswith(".py")


def for_the_compiler() -> list[tuple[str, bytes]]:
    """The changes that could alter Horovod's compiled parts."""
    changes = [section for patch in patches() for section in sections(patch)]
    changes += [(target, path.read_bytes()) for target, path in overlay().items()]
    return [(target, text) for target, text in changes if not is_python(target)]


def check_no_patch_is_covered() -> None:
    """The overlay is applied last, so a patch to the same file would be silently lost."""
    covered = overlay()
    for patch in patches():
        for target, _ in sections(patch):
            if target in covered:
                raise UserError(
                    f"{patch.name} changes {target}, which {covered[target]} replaces. "
                    "Make the change in that file, and take it out of the patch."
                )
