"""Makes an installation into the user's environment reversible."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from hvdbook.envs.into.target import Target
from hvdbook.processes import undisturbed


def places_of(target: Target, wheels: Sequence[Path]) -> set[Path]:
    """What the wheels put at the top of site-packages, and the rest of an earlier Horovod."""
    site = Path(target.installs_to)
    places = {*site.glob("horovod-*-info"), target.path / "bin/horovodrun"}
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            places |= {site / Path(name).parts[0] for name in archive.namelist()}
    return places


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def put_back(kept: Path, place: Path) -> None:
    remove(place)
    shutil.move(kept, place)


@contextlib.contextmanager
def rolled_back_on_failure(target: Target, wheels: Sequence[Path]) -> Iterator[None]:
    """Moves aside what the wheels will replace. If the block fails, everything is restored."""
    earlier_programs = set(target.path.glob("bin/*"))

    def remove_new_programs() -> None:
        for program in set(target.path.glob("bin/*")) - earlier_programs:
            program.unlink()

    aside = Path(tempfile.mkdtemp(prefix=".hvdbook-", dir=target.installs_to))
    undo = contextlib.ExitStack()
    try:
        with undisturbed():
            undo.callback(remove_new_programs)
            for place in places_of(target, wheels):
                if place.exists():
                    shutil.move(place, aside / place.name)
                    undo.callback(put_back, aside / place.name, place)
                else:
                    undo.callback(remove, place)
        yield
        undo.pop_all()
    finally:
        with undisturbed():
            undo.close()
            shutil.rmtree(aside)
