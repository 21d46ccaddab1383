"""Records the ranks' batches, and hands them to the one process.

A *window* is the time before a step: window 3 lies between steps 2 and 3. A script that prefetches
trains on a window's batches in a later step.
"""

from __future__ import annotations

import itertools
import json
import math
import pickle
import weakref
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdbook.check.in_env.observer.recorder import Recorder

Join = Callable[[list], Any]


@dataclass
class Reading:
    """One pass over a data set, before the first step."""

    iterator: weakref.ref
    dataset: Any
    batches: int = 0


class Batches:
    """Finds the loaders that the script trains on: those that it is reading at the first step."""

    def __init__(self, recorder: Recorder, folder: Path, pickler: type[pickle.Pickler]) -> None:
        self.recorder = recorder
        self.folder = folder
        self.pickler = pickler
        self.readings: list[Reading] = []  # the latest first
        self.training: list[Reading] = []

    @property
    def window(self) -> int:
        return self.recorder.number + 1

    def path_of(self, rank: int, window: int, loader: int, number: int | str) -> Path:
        return self.folder / f"batch-{rank}-{window}-{loader}-{number}"

    def hand_out(self, iterator: Any, dataset: Any, batch: Any, join: Join) -> Any:
        if self.window == 1:
            self.note_reading(iterator, dataset)
        for loader, reading in enumerate(self.training):
            if dataset is reading.dataset or iterator is reading.iterator():
                return self.exchange(loader, batch, join)
        return batch

    def note_reading(self, iterator: Any, dataset: Any) -> None:
        known = [each for each in self.readings if each.iterator() is iterator]
        reading = known[0] if known else Reading(weakref.ref(iterator), dataset)
        reading.batches += 1
        self.readings = [reading, *(each for each in self.readings if each is not reading)]

    def start(self) -> None:
        unfinished = [each for each in self.readings if each.iterator() is not None]
        self.training = unfinished or self.readings[:1]

    def exchange(self, loader: int, batch: Any, join: Join) -> Any:
        raise NotImplementedError

    def facts(self) -> dict[str, Any]:
        """What the judge needs to know about the step that has just been taken."""
        return {"loaders": len(self.training)}


class Recording(Batches):
    def start(self) -> None:
        super().start()
        self.counts: Counter[tuple[int, int]] = Counter()
        if self.recorder.rank == 0:
            counts = [reading.batches for reading in self.training]
            (self.folder / "first-window").write_text(json.dumps(counts))

    def exchange(self, loader: int, batch: Any, join: Join) -> Any:
        number = self.counts[self.window, loader]
        self.counts[self.window, loader] += 1
        with self.path_of(self.recorder.rank, self.window, loader, number).open("wb") as file:
            self.pickler(file).dump(batch)
        return batch


class Replay(Batches):
    """The plan names the batches for each window from the second on: a window, and its ranks."""

    def start(self) -> None:
        super().start()
        self.plan = dict(enumerate(self.recorder.settings["plan"], 2))
        self.queues: dict[tuple[int, int], deque[list[Path]]] = {}
        self.overdrawn: set[int] = set()  # the windows in which the script asked for more
        self.per_step: list[int] = []  # the batches that this script takes from each loader
        self.lag = 0  # in steps, from a batch's window to its step
        recorded = json.loads((self.folder / "first-window").read_text())
        del self.training[len(recorded) :]
        for loader, reading in enumerate(self.training):
            ranks_per_step = max(len(self.files_of(0, 2, loader)), 1)
            prefetched = recorded[loader] - ranks_per_step
            self.per_step.append(max(reading.batches - prefetched, 1))
            self.lag = max(self.lag, math.ceil(prefetched / ranks_per_step))

    def files_of(self, rank: int, window: int, loader: int) -> list[Path]:
        paths = (self.path_of(rank, window, loader, number) for number in itertools.count())
        return list(itertools.takewhile(Path.exists, paths))

    def queue_of(self, window: int, loader: int) -> deque[list[Path]]:
        """A script that accumulates more batches on one process gets fewer of them joined."""
        if (window, loader) not in self.queues:
            recorded, ranks = self.plan.get(window, (0, []))
            by_rank = [self.files_of(rank, recorded, loader) for rank in ranks]
            files = [file for row in itertools.zip_longest(*by_rank) for file in row if file]
            size = max(len(files) // self.per_step[loader], 1)
            groups = [files[start : start + size] for start in range(0, len(files), size)]
            self.queues[window, loader] = deque(groups)
        return self.queues[window, loader]

    def exchange(self, loader: int, batch: Any, join: Join) -> Any:
        queue = self.queue_of(self.window, loader)
        if not queue:
            self.overdrawn.add(self.window)
            return batch
        return join([pickle.loads(file.read_bytes()) for file in queue.popleft()])

    def was_replayed(self, window: int) -> bool:
        """Whether the script has taken all of the planned batches, and no others."""
        loaders = range(len(self.training))
        has_begun = any((window, loader) in self.queues for loader in loaders)
        has_left_some = any(self.queue_of(window, loader) for loader in loaders)
        return has_begun and not has_left_some and window not in self.overdrawn

    def facts(self) -> dict[str, Any]:
        step = self.recorder.number
        is_replayed = all(map(self.was_replayed, range(step - self.lag, step + 1)))
        return super().facts() | {"lag": self.lag, "is_replayed": is_replayed}
