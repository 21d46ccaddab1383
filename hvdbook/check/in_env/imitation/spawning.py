"""Stands in for torch.multiprocessing.spawn, in a job whose ranks exist already.

Rank 0 is the parent, and then the first child. The other ranks wait for what it spawns, so the
parent's code runs only once. If it spawns nothing that can be sent, they run the script themselves.
"""

from __future__ import annotations

import contextlib
import multiprocessing.spawn
import os
import pickle
import sys
import time
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from hvdbook.check.in_env.observer.hooks import after_import
from hvdbook.check.in_env.observer.recorder import Recorder
from hvdbook.wrapping import around


class Spawning:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.path = recorder.folder / "spawned"
        self.variables = dict(os.environ)
        after_import("torch", self.change)

    def change(self, torch: ModuleType) -> None:
        for owner in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
            around(owner, "spawn", self.spawn)
        around(torch.distributed, "init_process_group", self.init_process_group)

    def release_the_others(self, task: bytes = b"") -> None:
        if self.recorder.rank == 0 and not self.path.exists():
            self.path.with_suffix(".part").write_bytes(task)
            self.path.with_suffix(".part").rename(self.path)

    def init_process_group(self, original: Callable, *args: Any, **kwargs: Any) -> Any:
        self.release_the_others()
        return original(*args, **kwargs)

    def spawn(
        self, _original: Callable, fn: Callable, args: Any = (), nprocs: int = 1, *_: Any, **__: Any
    ) -> Any:
        ranks = self.recorder.ranks
        if nprocs != ranks:
            sys.exit(f"The script spawns {nprocs} ranks, and the check has {ranks}. Set -np.")
        with contextlib.suppress(pickle.PicklingError, RuntimeError, TypeError, AttributeError):
            changed = dict(os.environ.items() - self.variables.items())
            call = pickle.dumps((fn, args))  # fails on a queue, for example
            self.release_the_others(pickle.dumps((changed, os.getcwd(), sys.path, call)))
        self.release_the_others()
        self.recorder.note_collective("spawn")
        self.run(fn, args)
        if self.recorder.rank:
            sys.exit()
        return SimpleNamespace(join=lambda *_: True)

    def run(self, function: Callable, args: Any) -> None:
        function(self.recorder.rank, *args)
        self.recorder.note_collective("spawn")
        self.recorder.wait_for_the_others("the end of the spawned function")

    def be_a_child(self, script: str) -> bool:
        """Returns False if this rank must run the script itself."""
        if self.recorder.rank == 0:
            return False
        while not self.path.exists():
            time.sleep(0.05)
        if not (task := self.path.read_bytes()):
            return False
        variables, folder, sys.path[:], call = pickle.loads(task)
        os.environ.update(variables)
        os.chdir(folder)
        self.recorder.note_collective("spawn")
        multiprocessing.spawn.import_main_path(script)
        self.run(*pickle.loads(call))
        return True
