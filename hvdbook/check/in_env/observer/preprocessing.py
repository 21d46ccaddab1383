"""Reports the vocabularies and the statistics with which a rank prepares its data."""

from __future__ import annotations

import heapq
import re
from collections.abc import Callable, Mapping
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
    if STATISTIC.search(name):
        numbers = value if type(value) in (list, tuple, float) else array
        is_numeric = numbers is not None and all(map(np.isreal, np.ravel(numbers)))
        return statistics(numbers) if is_numeric else None
    if array is not None and was_standardised_by_itself(array):
        return {"kind": "table", "values": [float(np.abs(array).mean(dtype=float))]}  # in any order
    return None


def report_variables(recorder: Recorder, as_array: Callable[[Any], np.ndarray | None]) -> None:
    """Call it at the first batch. `as_array` gives None for all but the framework's data."""
    if not recorder.is_news("variables"):
        return
    with recorder.carefully(VARIABLES), np.errstate(all="ignore"):
        for name, value in variables():
            is_numpys = issubclass(type(value), (np.ndarray, np.floating))
            array = np.asarray(value) if is_numpys else as_array(value)
            if state := fitted_state(name, value, array):
                recorder.emit("fitted", name=name, stack=[], **state)
