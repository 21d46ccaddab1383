"""Names, by which the ranks match their collectives.

MXNet's engine starts a collective as soon as its input is ready. Two that share a name could
therefore start in a different order on each rank, so the second one waits for the first.
"""

from __future__ import annotations

import contextlib
from collections import Counter, OrderedDict
from collections.abc import Iterator

from horovod.common.process_sets import ProcessSet
from mxnet.ndarray import NDArray

MOST_IN_FLIGHT = 4096
uses: Counter[tuple] = Counter()
# For each name, an array that is ready once the last collective of that name has finished.
in_flight: OrderedDict[tuple, NDArray] = OrderedDict()


def numbered(name: str, process_set: ProcessSet) -> str:
    """Each process set counts for itself, because a rank outside it skips its collectives."""
    key = name, *process_set.ranks
    uses[key] += 1
    return f"{name}.{uses[key]}"


def wait_for(kind: str, name: str, process_set: ProcessSet, target: NDArray | None = None) -> None:
    """The engine already keeps the order of collectives that write into the same `target`."""
    earlier = in_flight.pop((kind, name, process_set.process_set_id), None)
    if earlier is not None and earlier is not target:
        earlier.wait_to_read()


def note(kind: str, name: str, process_set: ProcessSet, result: NDArray) -> None:
    in_flight[kind, name, process_set.process_set_id] = result
    if len(in_flight) > MOST_IN_FLIGHT:
        _, oldest = in_flight.popitem(last=False)
        oldest.wait_to_read()


@contextlib.contextmanager
def reserved(kind: str, name: str, process_set: ProcessSet, target: NDArray) -> Iterator[None]:
    """For a block that sends a collective, and writes its result into `target`."""
    wait_for(kind, name, process_set, target)
    yield
    note(kind, name, process_set, target)
