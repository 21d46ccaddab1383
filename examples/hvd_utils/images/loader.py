"""A data loader for Keras and MXNet."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from hvd_utils.images.datasets import ImageDataset
from hvd_utils.images.decoding import UnreadableImageError


class Batch(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


class ThreadedLoader:
    """Prefetches in threads: decoding releases the GIL, and a thread cannot outlive its rank."""

    def __init__(self, dataset: ImageDataset, batch_sampler: Iterable[Iterable], workers: int):
        self.dataset = dataset
        self.batch_sampler = batch_sampler
        self.workers = workers

    def __iter__(self) -> Iterator[Batch]:
        ahead: deque[Future] = deque()
        pool = ThreadPoolExecutor(max(self.workers, 1))
        try:
            for keys in self.batch_sampler:
                ahead.append(pool.submit(self.read_batch, keys))
                if len(ahead) > self.workers:
                    yield ahead.popleft().result()
            for future in ahead:
                yield future.result()
        except UnreadableImageError as error:
            print(error, file=sys.stderr, flush=True)
            os._exit(1)  # exit now: the framework would hide an exception, or wait for other work
        finally:
            # The garbage collector may end an unfinished loop in any thread, and a wait can hang.
            pool.shutdown(wait=False, cancel_futures=True)

    def read_batch(self, keys: Iterable) -> Batch:
        images, labels = zip(*(self.dataset[key] for key in keys))
        return Batch(np.stack(images), np.array(labels))
