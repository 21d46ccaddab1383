"""What a rank knows of itself and of its build. Each framework imports these, with `horovod`."""

import os

import pytest

from tests.support.jobs import wait_until


def test_a_rank_knows_its_place_on_one_host(horovod):
    assert horovod.is_initialized()
    rank = int(os.getenv("HOROVOD_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    assert (horovod.rank(), horovod.local_rank(), horovod.cross_rank()) == (rank, rank, 0)
    assert horovod.allgather_object(rank) == list(range(horovod.size()))
    assert (horovod.local_size(), horovod.cross_size()) == (horovod.size(), 1)
    if hasattr(horovod, "is_homogeneous"):
        assert horovod.is_homogeneous()


def test_the_build_tells_what_it_has(horovod):
    under_mpirun = "OMPI_COMM_WORLD_RANK" in os.environ
    assert (horovod.mpi_enabled(), horovod.gloo_enabled()) == (under_mpirun, not under_mpirun)
    assert horovod.gloo_built() and horovod.mpi_built() >= under_mpirun
    assert bool(horovod.cuda_built()) == bool(horovod.nccl_built())
    assert not (horovod.rocm_built() or horovod.ccl_built() or horovod.ddl_built())
    if under_mpirun:
        assert horovod.mpi_threads_supported()
    else:
        with pytest.raises(ValueError, match="MPI is not enabled"):
            horovod.mpi_threads_supported()


def test_a_timeline_holds_what_was_sent_while_it_ran(horovod, tmp_path):
    path = tmp_path / "timeline.json"
    if os.getenv("HOROVOD_TIMELINE") != "DYNAMIC":
        with pytest.raises(ValueError, match="HOROVOD_TIMELINE=DYNAMIC"):
            horovod.start_timeline(str(path))
        return
    horovod.start_timeline(str(path))
    for _ in range(3):  # it starts with a later cycle
        horovod.allgather_object(1)
    horovod.stop_timeline()
    horovod.broadcast_object(1)
    if horovod.rank() == 0:
        wait_until(lambda: "ALLGATHER" in path.read_text())  # another thread writes the file
        assert "BROADCAST" not in path.read_text()


def test_a_process_set_can_be_added_and_removed(horovod):
    everyone = horovod.global_process_set
    assert (everyone.size(), everyone.rank()) == (horovod.size(), horovod.rank())
    if not hasattr(horovod, "add_process_set"):
        return
    only_rank_1 = horovod.add_process_set(horovod.ProcessSet([1]))
    assert only_rank_1.size() == 1 and only_rank_1.included() == (horovod.rank() == 1)
    assert horovod.remove_process_set(only_rank_1)
    assert not horovod.remove_process_set(only_rank_1)
