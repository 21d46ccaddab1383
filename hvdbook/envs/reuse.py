"""What a set-up takes from earlier ones: their packages, and Horovod's compiled parts."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path

from hvdbook.envs.environments import Environment, compiled_home, read_record

RELEASE = "horovod-0.28.1"


@dataclass(frozen=True)
class Reuse:
    packages: Path | None = None  # a ready environment with the same Python and pins
    compiled: Path | None = None  # a folder that keep_compiled() has filled


def find(environment: Environment) -> Reuse:
    if not environment.spec.module:
        return Reuse()
    wanted = environment.record()
    alike = [
        path for path in environment.siblings() if read_record(path).packages == wanted.packages
    ]
    newest = max(alike, key=lambda path: (path / "ready").stat().st_mtime, default=None)
    compiled = compiled_home() / wanted.compiled
    return Reuse(newest, compiled if compiled.is_dir() else None)


def keep_compiled(environment: Environment, scratch: Path) -> None:
    """Caches the release's archive, and its compiled libraries under lib/."""
    draft = scratch / "compiled"
    draft.mkdir()
    shutil.move(scratch / f"{RELEASE}.tar.gz", draft)
    packages = environment.site_packages
    for path in [*packages.glob("horovod/**/*.so"), packages / "horovod/metadata.json"]:
        copy = draft / "lib" / path.relative_to(packages)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    compiled_home().mkdir(exist_ok=True)
    folder = compiled_home() / environment.record().compiled
    if folder.exists():
        drop_compiled(folder)
    draft.rename(folder)


def compiled_for(name: str) -> list[Path]:
    return sorted(compiled_home().glob(f"{name}-{'[0-9a-f]' * 8}"))


def drop_compiled_of_others(environment: Environment) -> None:
    """After a forced set-up: the compiler or the wheels may have changed since they were made."""
    for folder in compiled_for(environment.spec.name):
        if folder.name != environment.record().compiled:
            drop_compiled(folder)


def drop_compiled(folder: Path) -> None:
    """Renames the folder first, so that an interruption cannot leave a partial cache in use."""
    aside = folder.with_name(f".{folder.name}")
    shutil.rmtree(aside, ignore_errors=True)
    shutil.rmtree(folder.rename(aside))
