"""What the elastic callbacks do. Their public classes add Keras's base class."""

from __future__ import annotations

import weakref
from typing import Any

from horovod._keras import _resuming
from horovod._keras.callbacks import Callback

# For each state, the callbacks that count its batches and epochs in the current fit().
counters: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()


class CommitStateCallbackImpl(Callback):
    """The counters go first, wherever they are in the list, so that a commit holds its position."""

    def __init__(self, backend: Any, state: Any, batches_per_commit: int) -> None:
        super().__init__()
        self.state = state
        self.batches_per_commit = batches_per_commit
        self._batches = 0

    def on_train_begin(self, logs: dict | None = None) -> None:
        self._batches = 0  # as on a worker that has just arrived

    def on_batch_end(self, batch: int, logs: dict | None = None) -> None:
        self._batches += 1
        if self._batches == self.batches_per_commit:
            self._batches = 0
            for counter in self._counters():
                counter._count_batch(batch)
            self.commit()

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        for counter in self._counters():
            counter._count_epoch(epoch)
        self.commit()

    def _counters(self) -> list[Counter]:
        """The callbacks of one fit() share its `params`."""
        return [each for each in counters.get(self.state, ()) if each.params is self.params]

    def commit(self) -> None:
        self.state.commit()


class Counter(Callback):
    """Counting the same batch or epoch twice changes nothing."""

    def __init__(self, backend: Any, state: Any) -> None:
        super().__init__()
        self.state = state
        self._is_first_epoch = True

    def on_train_begin(self, logs: dict | None = None) -> None:
        counters.setdefault(self.state, weakref.WeakSet()).add(self)
        self._is_first_epoch = True

    def on_epoch_begin(self, epoch: int, logs: dict | None = None) -> None:
        if self._is_first_epoch:
            self._resume(epoch)
        self._is_first_epoch = False

    def on_batch_end(self, batch: int, logs: dict | None = None) -> None:
        self._count_batch(batch)

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        self._count_epoch(epoch)

    def _resume(self, epoch: int) -> None:
        raise NotImplementedError

    def _count_batch(self, batch: int) -> None:
        pass

    def _count_epoch(self, epoch: int) -> None:
        raise NotImplementedError


class UpdateBatchStateCallbackImpl(Counter):
    def _resume(self, epoch: int) -> None:
        steps = self.params.get("steps")
        if steps and self.state.batch:
            _resuming.start_epoch_at(self.model, int(self.state.batch), steps)

    def _count_batch(self, batch: int) -> None:
        self.state.batch = batch + 1

    def _count_epoch(self, epoch: int) -> None:
        self.state.batch = 0


class UpdateEpochStateCallbackImpl(Counter):
    _earlier_epochs = 0

    def _resume(self, epoch: int) -> None:
        """fit() counts from 0 again after a reset, unless it is given initial_epoch."""
        self._earlier_epochs = max(self.state.epoch - epoch, 0)

    def _count_epoch(self, epoch: int) -> None:
        self.state.epoch = self._earlier_epochs + epoch + 1
