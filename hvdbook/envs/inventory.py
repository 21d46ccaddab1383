"""The environments on the disk: which are in use, and removing those that are not."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from hvdbook.envs import reuse
from hvdbook.envs.environments import Environment, folders_of, read_record
from hvdbook.envs.install import locked
from hvdbook.envs.specs import FOR_GPUS, SPECS, Spec
from hvdbook.errors import UserError

ALL_SPECS = [*SPECS.values(), *FOR_GPUS.values()]
CURRENT = "current"
REPLACED = "replaced"
UNFINISHED = "unfinished"
OUTDATED = "outdated, and not yet replaced"
OTHER = "for another Python or MPI"


@dataclass(frozen=True)
class Entry:
    spec: Spec
    path: Path
    state: str

    @property
    def is_spare(self) -> bool:
        return self.state in (REPLACED, UNFINISHED)


def suits_this_machine(path: Path, current: Environment) -> bool:
    recorded = read_record(path).machine
    if recorded:
        return recorded == current.record().machine
    # An environment from before there were records shows only its version of Python.
    return (path / f"lib/python{current.base.version}").is_dir()


def state_of(path: Path, current: Environment | None) -> str:
    if not (path / "ready").exists():
        return UNFINISHED
    if current is None:
        return OTHER
    if path == current.path:
        return CURRENT
    if not suits_this_machine(path, current):
        return OTHER
    return REPLACED if current.ready else OUTDATED


def entries_of(spec: Spec) -> list[Entry]:
    folders = folders_of(spec.name)
    current = None
    if folders:
        with contextlib.suppress(UserError):  # this machine may lack its Python
            current = Environment.for_this_machine(spec)
    return [Entry(spec, path, state_of(path, current)) for path in folders]


def entries() -> list[Entry]:
    return [entry for spec in ALL_SPECS for entry in entries_of(spec)]


def bytes_freed(folders: Iterable[Path]) -> int:
    """The bytes freed by removing these folders. Files shared with other folders do not count."""
    links: Counter[int] = Counter()
    total = 0
    for top in folders:
        for folder, _, names in os.walk(top):
            for name in names:
                with contextlib.suppress(FileNotFoundError):  # a set-up may be at work there
                    facts = os.lstat(os.path.join(folder, name))
                    links[facts.st_ino] += 1
                    if links[facts.st_ino] == facts.st_nlink:
                        total += facts.st_blocks * 512
    return total


def users_of(path: Path) -> list[int]:
    """The processes on this machine that were started from the environment, or inside it."""
    # Match only the folder's name, because a process may reach it through a symbolic link.
    signs = {"cmdline": f"{path.name}/bin/", "environ": f"/{path.name}/bin:"}
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        for file, sign in signs.items():
            with contextlib.suppress(OSError):  # it has ended, or is another user's
                if sign.encode() in (process / file).read_bytes():
                    found.add(int(process.name))
    return sorted(found)


def remove(entry: Entry) -> None:
    """Also removes the compiled parts that no other environment was built from."""
    with locked(entry.spec):  # a set-up may be making it, or sharing its packages
        if entry not in entries_of(entry.spec):
            raise UserError(f"{entry.path.name} was not removed: a set-up has just changed it.")
        if entry.path.is_symlink():
            raise UserError(
                f"{entry.path.name} was not removed: it is a link to {entry.path.resolve()}."
            )
        users = users_of(entry.path)
        if users:
            raise UserError(f"{entry.path.name} was not removed: process {users[0]} is using it.")
        (entry.path / "ready").unlink(missing_ok=True)  # first, as this may be interrupted
        shutil.rmtree(entry.path / "lib", ignore_errors=True)  # the bulk, while it is still listed
        shutil.rmtree(entry.path)
        needed = {read_record(path).compiled for path in folders_of(entry.spec.name)}
        for folder in reuse.compiled_for(entry.spec.name):
            if folder.name not in needed:
                reuse.drop_compiled(folder)
