"""SIGTERM in mid-epoch, sent to the ranks and to all their workers, as a scheduler sends it."""

import re

import numpy as np
import pytest

from tests.examples.imagenet.test_mixed_precision import among
from tests.support import photos
from tests.support.jobs import alive, family, finish, started, train, wait_until
from tests.support.weights import differing, is_statistic, weights

WORKERS = 2 * 2 * 2  # two ranks keep two for training and two for validation
ONE_THREAD = {"OMP_NUM_THREADS": 1}


@pytest.fixture
def unbroken(script, two_steps):
    """With dropout, and with enough steps for a signal to arrive before the last one."""
    flags = ["--model", photos.SMALL_MODEL[script.framework], "--batch-size", 8]
    return two_steps(script, *flags, "--steps-per-epoch", 30, "--workers", 0)


def ranks_and_workers(job):
    pythons = [each for each in family(job) if each.name().startswith(("python", "pt_"))]
    within = [each for each in pythons if {"HOROVOD_RANK", "PMIX_RANK"} & each.environ().keys()]
    ranks = [each for each in within if each.parent() not in within]
    return ranks, [worker for rank in ranks for worker in rank.children(recursive=True)]


def stop_and_resume(script, unbroken, folder, *launch_flags):
    """Returns the command lines of the processes that the ranks had started."""
    flags = [*unbroken.flags, *launch_flags, "--no-cuda", "--workers", 2, "--log-interval", 1]
    with started("run", script.path, *flags, "--output-dir", folder, env=ONE_THREAD) as job:
        next(line for line in job.stdout if b"step 2/" in line)
        ranks, workers = ranks_and_workers(job)
        commands = [" ".join(worker.cmdline()) for worker in workers]
        for process in workers + ranks:
            process.terminate()
        stopped = finish(job).fails_with("--resume")
    assert len(ranks) == 2 and int(re.search(r"Saved after step (\d+)", stopped.output)[1]) < 30
    wait_until(lambda: not alive(ranks + workers), timeout=15)

    resumed = train(script.path, folder, *unbroken.flags, "--resume", env=ONE_THREAD).ok()
    (line,) = resumed.metrics
    expected = unbroken.metrics[0] | {"images_per_second": line["images_per_second"]}
    assert line == pytest.approx(expected, rel=1e-5)
    ours, theirs = weights(script, folder), weights(script, unbroken.folder)
    for name in differing(ours, theirs):  # the statistics are averaged once more, which rounds
        assert is_statistic(name)
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-5, atol=1e-6, err_msg=name)
    return commands


@pytest.mark.ci_only_with("pytorch_imagenet")
def test_the_resumed_run_equals_an_unbroken_one(script, unbroken, tmp_path):
    commands = stop_and_resume(script, unbroken, tmp_path)
    assert len(commands) == (WORKERS if script.framework == "pytorch" else 0)


@pytest.mark.cluster
@among("pytorch")
def test_so_it_does_under_mpi_where_a_server_forks_the_workers(script, unbroken, tmp_path):
    commands = stop_and_resume(script, unbroken, tmp_path, "--mpi")
    assert sum("multiprocessing.forkserver" in command for command in commands) == 2 + WORKERS


@pytest.mark.full
@among("pytorch")
def test_a_fork_server_and_its_workers_end_with_a_killed_rank(script, unbroken, tmp_path):
    """They ignore the launcher's SIGTERM. This is a bare horovodrun, without hvdbook's clean-up."""
    command = ["horovodrun", "-np", 2, "--mpi", "python", script.path, "--output-dir", tmp_path]
    flags = [*unbroken.flags, "--workers", 2, "--log-interval", 1]
    with started("exec", "pytorch", "--", *command, *flags) as job:
        next(line for line in job.stdout if b"step 2/" in line)
        ranks, workers = ranks_and_workers(job)
        for rank in ranks:
            rank.kill()
        wait_until(lambda: not alive(workers), timeout=15)
        assert len(workers) >= 6 and finish(job, 60).status != 0
