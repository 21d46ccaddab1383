"""What the comparison does at each step and each batch, in any framework."""

from __future__ import annotations

import contextlib
import pickle
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hvdbook.check.in_env.comparison.batches import Join, Recording, Replay
from hvdbook.check.in_env.observer import digests
from hvdbook.check.in_env.observer.hooks import with_arguments
from hvdbook.check.in_env.observer.recorder import Recorder, Step, as_text, stack
from hvdbook.wrapping import around

BATCHES = "the batches"
# What every random number becomes, so that it does not depend on the size of a batch.
UNIFORM = 0.9  # dropout keeps a value if this is above its rate
NORMAL = 0.5
NO_LIMIT = 1e30  # for clipping, which would hide a gradient's size


def concatenated(batches: list, concatenate: Callable[[list], Any]) -> Any:
    """Joins batches of any structure along their first axis."""
    first = batches[0]
    if isinstance(first, Mapping):
        return {key: concatenated([each[key] for each in batches], concatenate) for key in first}
    if isinstance(first, (list, tuple)):
        parts = [concatenated(list(each), concatenate) for each in zip(*batches)]
        return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
    return concatenate(batches)


def unclipped(limit: str, original: Callable, *args: Any, **kwargs: Any) -> Any:
    return with_arguments(original, args, kwargs, **{limit: NO_LIMIT})


def random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


class Comparison:
    def __init__(
        self,
        recorder: Recorder,
        read: Callable[[Any], np.ndarray],
        write: Callable[[Any, np.ndarray], None],
        pickler: type[pickle.Pickler] = pickle.Pickler,
    ) -> None:
        self.recorder = recorder
        self.read = read
        self.write = write
        self.folder = Path(recorder.settings["recording"])
        self.is_a_replay = bool(recorder.settings["plan"])
        self.batches = (Replay if self.is_a_replay else Recording)(recorder, self.folder, pickler)
        self.keys: dict[str, str] = {}  # for each tensor, a key that holds in another script too
        self.shapes: Counter[tuple] = Counter()
        self.optimizers: list[str] = []
        self.is_loading = False
        self.seeded_state: bytes | None = None
        self.loader_seeds = random.Random(recorder.rank)
        around(np.random, "beta", self.fixed_share)
        recorder.listeners.append(self.after_step)
        self.seed(recorder.rank)  # so the one process draws what rank 0 has drawn

    def seed(self, number: int) -> None:
        random.seed(number)
        np.random.seed(number)

    # ---- Batches and random numbers ----

    @property
    def fixes_noise(self) -> bool:
        return self.recorder.number > 0 and not self.is_loading

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """A loader's numbers stay random, and differ by rank."""
        self.note_draws()
        if self.recorder.number:
            self.seed(self.loader_seeds.getrandbits(32))
        earlier, self.is_loading = self.is_loading, True
        try:
            yield
        finally:
            self.is_loading = earlier

    def note_draws(self) -> None:
        """NumPy and Python draw other numbers for a joined batch than for its parts."""
        if self.seeded_state not in (None, random_state()):
            self.recorder.emit_once("draws-for-a-batch")
        self.seeded_state = None

    def fixed_share(self, original: Callable, *args: Any, **kwargs: Any) -> Any:
        """Mixup's weight. A script may have seeded it again since the batch was handed out."""
        drawn = original(*args, **kwargs)
        return 0 * drawn + UNIFORM if self.fixes_noise else drawn

    def hand_out(self, iterator: Any, dataset: Any, batch: Any, join: Join) -> Any:
        if threading.current_thread() is not threading.main_thread():
            return batch  # no one can tell to which step it belongs
        with self.recorder.carefully(BATCHES):
            batch = self.batches.hand_out(iterator, dataset, batch, join)
        if self.recorder.number:
            self.seed(0)  # CutMix, say, then draws one box for all batches
            self.seeded_state = random_state()
        return batch

    def note_labels(self, arrays: list[np.ndarray]) -> None:
        """Augmentation leaves labels as they are, so they show ranks that read the same samples."""
        for array in arrays:
            if self.recorder.number and array.dtype.kind in "iu" and array.ndim == 1:
                self.recorder.emit("labels", values=array.tolist())

    def note_noise(self, draw: np.ndarray) -> None:
        digest = as_text(digests.of_bytes(draw.tobytes()))
        if draw.ndim and draw.shape not in self.shapes:  # noise for the weights must be the same
            facts = {"step": self.batches.window, "rows": len(draw), "digest": digest}
            self.recorder.emit("noise", stack=stack(), **facts)

    # ---- Steps ----

    def after_step(self, step: Step) -> None:
        if step.read_gradients is None:
            return
        if not self.optimizers:
            self.batches.start()
        if step.optimizer not in self.optimizers:
            self.optimizers.append(step.optimizer)
        used = [(entry, live) for entry, live in zip(step.tensors, step.live) if not entry.is_spare]
        are_all_pinned = all(entry.key in self.keys for entry, _ in used)
        sketches = b"".join(digests.folded(each).tobytes() for each in step.read_gradients())
        for entry, live in used:
            self.pin(entry.key, live)
        self.recorder.emit(
            "gradient",
            step=self.recorder.number,
            optimizer=self.optimizers.index(step.optimizer),
            algorithm=step.algorithm,
            settings=step.settings,
            rate=max(step.rates, default=0),
            names={self.keys[entry.key]: entry.name for entry, _ in used if entry.is_trained},
            sketches=as_text(sketches),
            inputs={name: as_text(b"".join(each)) for name, each in self.recorder.samples.items()},
            is_pinned=are_all_pinned,
            stack=step.stack,
            **self.batches.facts(),
        )

    def pin(self, key: str, tensor: Any) -> None:
        """Gives the tensor the value that it had on rank 0 when it was first seen."""
        is_new = key not in self.keys
        if is_new:
            shape = tuple(tensor.shape)
            self.shapes[shape] += 1
            self.keys[key] = f"{'x'.join(map(str, shape))}-{self.shapes[shape]}"
        path = self.folder / f"weight-{self.keys[key]}"
        if self.is_a_replay or not is_new:
            if path.exists():
                self.write(tensor, np.load(path))
        elif self.recorder.rank == 0:
            np.save(self.folder / "draft.npy", self.read(tensor))
            (self.folder / "draft.npy").rename(path)
