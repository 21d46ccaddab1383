"""Observes PyTorch's DataLoader: which samples it hands out, and what each worker has read."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from hvdbook.check.in_env.observer import digests
from hvdbook.check.in_env.observer.hooks import leaves
from hvdbook.check.in_env.observer.identities import Identities
from hvdbook.check.in_env.observer.preview import Preview, by_index, in_a_fork, look
from hvdbook.check.in_env.observer.recorder import INPUTS, Recorder, Samples, as_text
from hvdbook.wrapping import around

BATCHES_OF_WORKERS = 200  # at the start of the first epoch, in which the workers are compared


@dataclass
class Delivery:
    loader: DataLoader
    keys: Any
    worker: int
    contents: Samples | None  # if the workers are still being compared

    @property
    def origin(self) -> str:
        samplers = self.loader.sampler, getattr(self.loader.batch_sampler, "sampler", None)
        is_sharded = any(getattr(sampler, "num_replicas", 1) > 1 for sampler in samplers)
        return "shard" if is_sharded else "loader"


class Loaders:
    def __init__(self, recorder: Recorder, as_array: Callable[[Any], np.ndarray | None]) -> None:
        self.recorder = recorder
        self.as_array = as_array
        self.identities = Identities(as_array, torch.Tensor)
        self.latest: Delivery | None = None
        self.previews: dict[int, tuple[Any, Preview]] = {}  # with the data set, to keep its id
        around(_BaseDataLoaderIter, "__init__", self.create)
        around(_BaseDataLoaderIter, "_next_index", self.next_index)
        around(_BaseDataLoaderIter, "__next__", self.next_batch)
        around(_BaseDataLoaderIter, "_reset", self.reset)

    def take(self) -> Delivery | None:
        latest, self.latest = self.latest, None
        return latest

    def create(self, original: Callable, iterator: Any, loader: Any, *args: Any) -> None:
        # A copy, as a loader with persistent workers holds its iterator, and must be freed.
        iterator._observed_loader = object.__new__(DataLoader)
        vars(iterator._observed_loader).update(vars(loader), _iterator=None)
        iterator._ordered_batches = deque()  # the keys that its workers have been asked for
        original(iterator, loader, *args)

    def reset(self, original: Callable, iterator: Any, *args: Any, **kwargs: Any) -> Any:
        iterator._ordered_batches.clear()
        return original(iterator, *args, **kwargs)

    def next_index(self, original: Callable, iterator: Any) -> Any:
        keys = original(iterator)
        iterator._ordered_batches.append(keys)
        return keys

    def next_batch(self, original: Callable, iterator: Any) -> Any:
        batch = original(iterator)
        with self.recorder.carefully(INPUTS):
            self.note_batch(iterator, batch)
        return batch

    def note_batch(self, iterator: Any, batch: Any) -> None:
        self.recorder.emit_once("loader")
        loader, ordered = iterator._observed_loader, iterator._ordered_batches
        keys = ordered.popleft() if ordered else None
        if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
            keys = None
        number = iterator._num_yielded - 1
        contents = None
        is_in_the_first_epoch = number >= self.recorder.number
        if loader.num_workers > 1 and is_in_the_first_epoch and number < BATCHES_OF_WORKERS:
            arrays = [self.as_array(each) for each in leaves(batch, torch.Tensor)]
            groups = digests.of_samples([each for each in arrays if each is not None]).values()
            contents = max(groups, key=lambda group: group.width, default=None)
        self.latest = Delivery(loader, keys, number % max(loader.num_workers, 1), contents)

    def is_for_training(self, delivery: Delivery) -> bool:
        return id(delivery.loader.dataset) in self.previews

    def preview_of(self, loader: DataLoader) -> Preview:
        if not self.previews:  # of one data set only, as a script may make a new one for each step
            preview = in_a_fork(lambda: look(loader, self.identities))
            self.previews[id(loader.dataset)] = loader.dataset, preview
            epoch = list(map(as_text, preview.epoch))
            self.recorder.emit("preview", epoch=epoch)
        return self.previews.get(id(loader.dataset), (None, Preview()))[1]

    def note_training(self, delivery: Delivery, callers: Sequence) -> None:
        if delivery.contents:
            self.recorder.add_samples(f"worker/{delivery.worker}", delivery.contents, callers)
        if delivery.keys is None:
            return
        preview = self.preview_of(delivery.loader)
        if preview.ignores_the_index:
            return
        if preview.fingerprint:
            with contextlib.suppress(LookupError):
                samples = Samples(by_index(delivery.keys))
                self.recorder.add_samples(f"loader/{preview.fingerprint}", samples, callers)
        elif identities := self.identities.of_batch(delivery.loader.dataset, delivery.keys):
            self.recorder.add_samples("loader/", Samples(identities), callers)
