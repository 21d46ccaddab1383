"""Objects, in any framework. The module that imports these has the fixture `horovod`."""

import pickle
import random
import threading

import pytest
from horovod.common import _objects
from horovod.common.elastic import ObjectState


@pytest.mark.parametrize("chunk_bytes", [97, 1000, _objects.CHUNK_BYTES])
def test_objects_of_any_type_and_length_need_no_name(horovod, chunk_bytes, monkeypatch):
    monkeypatch.setattr(_objects, "CHUNK_BYTES", chunk_bytes)
    rank = horovod.rank()
    everyones = [None, *(random.Random(n).randbytes(999 * n) for n in range(1, horovod.size()))]
    assert horovod.allgather_object(everyones[rank]) == everyones
    for root, expected in enumerate(everyones):
        assert horovod.broadcast_object(everyones[rank], root) == expected


def test_what_cannot_be_pickled_raises_on_every_rank(horovod):
    mine = None if horovod.rank() else threading.Lock()
    for collective in (horovod.broadcast_object, horovod.allgather_object):
        with pytest.raises((TypeError, pickle.PicklingError), match="cannot pickle"):
            collective(mine)


def test_an_elastic_state_of_plain_objects_restores_and_syncs_in_place(horovod):
    losses = [horovod.rank()]
    state = ObjectState(horovod.broadcast_object, horovod.rank, losses=losses)
    losses.append("lost")
    state.restore()
    assert losses == [horovod.rank()]
    losses.append("kept")
    state.sync()
    assert losses == [0, "kept"] and state.losses is losses
