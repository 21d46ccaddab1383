"""Reports the vocabularies and the statistics with which a rank prepares its data."""

from __future__ import annotations

import heapq
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from hvdbook.check.in_env.observer.recorder import VARIABLES, Recorder
from hvdbook.check.in_env.observer.variables import variables

MOST_ENTRIES = 2000  # of a vocabulary or a statistic
MOST_SPECIAL_TOKENS = 4  # for which a vocabulary may leave its first ids free
FEWEST_ROWS, MOST_NUMBERS = 32, 50_000_000  # of a table that is examined
EXACTLY = 1e-5  # the mean of a random part of a standardised table is far larger
# What scikit-learn's scalers and torchvision's Normalize hold.
STATISTIC = re.compile(r"\.(mean_|scale_|center_)$|(transform|dataset)\S*\.(mean|std)$")
# These may also belong to one batch, so they count only if a step leaves them as they are.
MAYBE_A_STATISTIC = re.compile(r"(^|[._])(mean|std|stdev|mu|sigma|min|max)s?$", re.IGNORECASE)
LIST_OF_TOKENS = re.compile(r"(itos|vocab|vocabulary|classes_?|(id|idx|index)(2|_to_)\w+)$")


def vocabulary(ids: Mapping[str, int]) -> dict[str, Any]:
    tokens = heapq.nsmallest(MOST_ENTRIES, ids)
    return {"kind": "vocabulary", "values": {token: ids[token] for token in tokens}}


def statistics(numbers: Any) -> dict[str, Any]:
    return {"kind": "statistics", "values": np.ravel(numbers)[:MOST_ENTRIES].astype(float).tolist()}


def is_a_vocabulary(value: Any) -> bool:
    """Whether it numbers strings consecutively."""
    if not issubclass(type(value), dict) or len(value) < 3:
        return False
    if not all(isinstance(token, str) and type(id_) is int for token, id_ in value.items()):
        return False
    ids = sorted(value.values())
    return 0 <= ids[0] <= MOST_SPECIAL_TOKENS and ids == list(range(ids[0], ids[0] + len(ids)))


def is_a_list_of_tokens(name: str, value: Any) -> bool:
    if not (LIST_OF_TOKENS.search(name) and type(value) in (list, tuple, np.ndarray)):
        return False
    are_strings = np.iterable(value) and all(isinstance(token, str) for token in value)
    return are_strings and len(set(value)) == len(value) > 1


def is_standardised(table: np.ndarray, axis: int | None) -> bool:
    deviations = np.atleast_1d(table.std(axis))
    varies = deviations > 0
    means = np.atleast_1d(table.mean(axis))[varies]
    is_centred = varies.any() and np.abs(means).max() < EXACTLY
    return bool(is_centred and np.abs(deviations[varies] - 1).max() < 0.1)


def was_standardised_by_itself(array: np.ndarray) -> bool:
    if array.dtype.kind != "f" or array.ndim < 2 or len(array) < FEWEST_ROWS:
        return False
    if not 0 < array.size <= MOST_NUMBERS or abs(array.mean(dtype=float)) >= EXACTLY:
        return False
    table = array.reshape(len(array), -1).astype(float)
    if is_standardised(table, axis=1):  # each sample by itself, which is right on any shard
        return False
    return is_standardised(table, axis=0) or is_standardised(table, axis=None)


def fitted_state(name: str, value: Any, array: np.ndarray | None) -> dict[str, Any] | None:
    if is_a_vocabulary(value):
        return vocabulary(value)
    if is_a_list_of_tokens(name, value):
        return vocabulary({str(token): id_ for id_, token in enumerate(value)})
    if STATISTIC.search(name):
        numbers = value if type(value) in (list, tuple, float) else array
        is_numeric = numbers is not None and all(map(np.isreal, np.ravel(numbers)))
        return statistics(numbers) if is_numeric else None
    if array is not None and was_standardised_by_itself(array):
        return {"kind": "table", "values": [float(np.abs(array).mean(dtype=float))]}  # in any order
    return None


class Preprocessing:
    """`as_array` gives None for all but the framework's data."""

    def __init__(self, recorder: Recorder, as_array: Callable[[Any], np.ndarray | None]) -> None:
        self.recorder = recorder
        self.as_array = as_array
        self.candidates: dict[str, dict[str, Any]] = {}

    def arrays(self) -> Iterator[tuple[str, Any, np.ndarray | None]]:
        for name, value in variables():
            is_numpys = issubclass(type(value), (np.ndarray, np.floating))
            yield name, value, np.asarray(value) if is_numpys else self.as_array(value)

    def look(self) -> None:
        """Call it at each batch."""
        if self.recorder.is_news("variables"):
            with self.recorder.carefully(VARIABLES), np.errstate(all="ignore"):
                self.look_first()
        elif self.candidates and self.recorder.number:
            with self.recorder.carefully(VARIABLES):
                self.look_again()

    def look_first(self) -> None:
        for name, value, array in self.arrays():
            if state := fitted_state(name, value, array):
                self.recorder.emit("fitted", name=name, stack=[], **state)
            elif array is not None and array.dtype.kind == "f" and MAYBE_A_STATISTIC.search(name):
                self.candidates[name] = statistics(array)

    def look_again(self) -> None:
        candidates, self.candidates = self.candidates, {}
        for name, _, array in self.arrays():
            if name in candidates and array is not None and statistics(array) == candidates[name]:
                self.recorder.emit("fitted", name=name, stack=[], **candidates[name])
