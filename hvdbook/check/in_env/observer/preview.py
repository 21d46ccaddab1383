"""Looks ahead in a PyTorch DataLoader, in a forked process, so that the script notices nothing."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import random
import signal
from array import array
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from hvdbook.check.in_env.observer import digests
from hvdbook.check.in_env.observer.hooks import leaves
from hvdbook.check.in_env.observer.identities import Identities, index_in

MOST_SAMPLES = 20_000
MOST_SECONDS = 5
MOSTLY = 0.8


class Preview(NamedTuple):
    fingerprint: str = ""  # of a data set whose samples are known only by their indices
    epoch: tuple[bytes, ...] = ()  # the digests of the first batches of an epoch
    ignores_the_index: bool = False


def by_index(keys: Iterable) -> bytes:
    return b"".join(digests.of_bytes(b"%d" % index_in(key)) for key in keys)


def content_of(dataset: Any, key: Any) -> bytes:
    """With one seed, augmentation does the same on all ranks."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    arrays = leaves(dataset[key], (torch.Tensor, np.ndarray))
    return b"".join(digests.bytes_of(np.asarray(each)) for each in arrays)


def look(loader: Any, identities: Identities) -> Preview:
    batches = iter(loader.batch_sampler)
    first = next(batches)
    planned = [first, *itertools.islice(batches, MOST_SAMPLES // len(first))]
    dataset = loader.dataset
    contents = [content_of(dataset, index) for index in (0, len(dataset) // 2, len(dataset) - 1)]
    if len(set(contents)) == 1 and contents[0]:
        return Preview(ignores_the_index=True)
    if identities.of_batch(dataset, first):
        epoch = tuple(identities.of_batch(dataset, keys) for keys in planned)
        indices = {index_in(key) for keys in planned for key in keys}
        # Labels in words repeat, and so does the path of a file that holds many samples.
        if len(set(array("q", b"".join(epoch)))) > MOSTLY * len(indices):
            return Preview("", epoch)
    if not contents[0]:
        return Preview(ignores_the_index=True)  # for all that can be seen
    return Preview(digests.of_bytes(b"".join(contents)).hex(), tuple(map(by_index, planned)))


def in_a_fork(action: Callable[[], Preview]) -> Preview:
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(MOST_SECONDS)
            os.environ["HVDBOOK_PREVIEW"] = "1"
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
            with open(writing, "wb") as pipe:
                pickle.dump(action(), pipe)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    with contextlib.suppress(ChildProcessError):
        os.waitpid(child, 0)
    try:
        return pickle.loads(answer)
    except (EOFError, pickle.UnpicklingError):  # this loader cannot be read in this way
        return Preview()
