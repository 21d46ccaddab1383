"""Batches of 200 a worker, a commit every three steps, and a weight decay that would show."""

import itertools
import os
import re
import signal

import pytest

from tests.support import mlp
from tests.support.elastic import committed_steps, follow, of_kind
from tests.support.jobs import alive, family, finish, started, train, wait_until, write
from tests.support.recipes import CLOSE, assert_identical, assert_metrics, metrics, without

RECIPE = "pytorch_elastic"
FLAGS = "--epochs", 2, "--batch-size", 200, "--commit-interval", 3, "--wd", 0.05
# With two workers rank 0 dies in the fifth step. A worker is added. Then the first survivor dies,
# before the newcomer has made a commit of its own. Another is added, and dies as rank 1.
PLAN = {"0:1600:2": 0, "0:2400:1": "127.0.0.01", "0:3400:2": 0, "0:4200:1": "127.0.0.001"}
PLAN |= {"1:1600:2": 1}


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    return follow_the_plan(recipe, tmp_path_factory.mktemp("elastic"))


def follow_the_plan(recipe, folder, *flags, plan=PLAN):
    return follow("elastic", recipe, folder, plan, *FLAGS, *flags)


def test_each_change_of_workers_goes_on_from_the_last_commit(run):
    begins = [(e["at"], e["size"]) for e in of_kind(run, "begin") if e["rank"] == 0]
    places = [(0, 0), (0, 1200), (0, 3000), (0, 3000), (0, 4800), (1, 1200)]
    assert begins == list(zip(places, [2, 1, 2, 1, 2, 1]))
    assert run.output.count("exit with status code 137") == 3
    assert not (run.folder / "pwned").exists()


def test_no_committed_sample_is_lost_or_repeated(run):
    for epoch in (0, 1):
        samples = [s for at, _, step in committed_steps(run) if at[0] == epoch for s in step]
        assert sorted(samples) == list(range(6001))


def test_an_added_worker_holds_the_same_weights_and_momentum(run):
    for place in [(0, 3000), (0, 4800)]:
        begins = [event for event in of_kind(run, "begin") if event["at"] == place]
        assert len(begins[0]["momentum"]) == 4
        assert_identical(event["weights"] + event["momentum"] for event in begins)


def test_the_whole_job_matches_a_single_process(run):
    (first,) = [e for e in of_kind(run, "begin") if (e["at"], e["rank"]) == ((0, 0), 0)]
    network = mlp.Network(first["start"])
    epochs = itertools.groupby(committed_steps(run), lambda step: step[0][0])
    for line, (_, steps) in zip(metrics(run.folder / "run"), epochs, strict=True):
        for _, size, samples in steps:
            network.step(network.gradients(samples, divisor=200 * size), 0.02 * size, wd=0.05)
        assert_metrics(line, network, 6001)
    end = of_kind(run, "end")[-1]
    assert network.distance(end["weights"]) < CLOSE


@pytest.mark.full
def test_without_the_first_save_a_newcomer_falls_back_to_what_it_was_sent(recipe, tmp_path):
    """Only a stock Horovod needs that line: there it falls back to its random weights."""
    run = follow_the_plan(without(recipe, tmp_path, "state.save()"), tmp_path)
    test_the_whole_job_matches_a_single_process(run)


@pytest.mark.full
def test_a_host_is_replaced_while_the_job_waits_for_its_minimum(recipe, tmp_path):
    run = follow_the_plan(recipe, tmp_path, "--min-np", 2, plan={"0:1600:2": "-127.0.0.1"})
    begins = [(event["at"], event["size"]) for event in of_kind(run, "begin")]
    assert begins == [((0, 0), 2)] * 2 + [((0, 2400), 2)] * 2
    test_no_committed_sample_is_lost_or_repeated(run)
    test_the_whole_job_matches_a_single_process(run)


@pytest.mark.full
@pytest.mark.parametrize("victim", [0, 1])
def test_the_plain_command_outlives_a_kill(recipe, tmp_path, victim):
    launch = ["run", RECIPE, "--no-cuda", "--epochs", 6, "--output-dir", tmp_path / "run"]
    with (log := tmp_path / "log").open("wb") as file, started(*launch, stdout=file) as process:
        wait_until(lambda: "epoch 1 " in log.read_text() or process.poll() is not None)
        pid = int(re.search(rf"Process (\d+) is rank {victim} of 2", log.read_text())[1])
        assert pid in [member.pid for member in family(process)]
        os.kill(pid, signal.SIGKILL)
        assert process.wait(200) == 0, log.read_text()
    lines = metrics(tmp_path / "run")
    assert [line["epoch"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert [lines[0]["world_size"], lines[-1]["world_size"]] == [2, 1]
    assert lines[-1]["val_accuracy"] > 0.88 and (tmp_path / "run/model.pt").exists()


@pytest.mark.full
def test_sigterm_ends_all_workers(recipe, tmp_path):
    with started("run", RECIPE, "--no-cuda", "--output-dir", tmp_path) as process:
        wait_until((tmp_path / "metrics.jsonl").exists)
        processes = family(process)
        process.terminate()
        assert finish(process).fails_with("SIGTERM").status == -signal.SIGTERM
    assert not alive(processes)


@pytest.mark.full
def test_a_fault_of_the_job_ends_all_workers(recipe, tmp_path):
    train(recipe.path, tmp_path / "wild", "--lr", 1e30).fails_with("The loss is not finite")
    path = write(tmp_path / "metrics.jsonl", "mine")
    train(recipe.path, tmp_path).fails_with("holds a run already")
    assert path.read_text() == "mine"
