import re

import pytest

from benchmarks.edits import Copy
from tests.support import mlp
from tests.support.jobs import hvdbook, train, write
from tests.support.recipes import CLOSE, edited, global_batches, watch, words

RECIPE = "pytorch_prepare_once"


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    env = {"HOROVOD_STALL_CHECK_TIME_SECONDS": 2}
    return watch("prepare_once", recipe, tmp_path_factory.mktemp("once"), ranks=3, env=env)


def test_three_ranks_and_two_runs_prepare_once(run):
    assert re.findall(r"Rank (\d) prepares", run.output) == ["0"]
    assert [path.name for path in (run.folder / "cache").iterdir()] == ["digits.pt"]


@pytest.mark.parametrize("name", ["first", "second"])
def test_every_rank_trains_on_the_whole_file(run, name):
    ranks = run.notes[name]
    network, steps = mlp.Network(ranks[0]["start"]), global_batches(r["batches"] for r in ranks)
    assert len({sample for step in steps for sample in step}) == 6000
    for samples in steps:
        network.step(network.gradients(samples), lr=0.06)
    assert all(network.distance(rank["end"]) < CLOSE for rank in ranks)


def test_a_slow_rank_is_named_and_the_job_goes_on(run):
    assert re.search(r"Missing ranks:\n.*:0: \[barrier", run.output), run.output


@pytest.mark.parametrize("fault", ["full", pytest.param("killed", marks=pytest.mark.full)])
def test_a_failure_half_way_ends_the_job_and_leaves_no_half_file(recipe, tmp_path, fault):
    run = hvdbook(*words("prepare_once", recipe, tmp_path, fault), timeout=120)
    assert run.status != 0 and "epoch" not in run.output
    assert not (tmp_path / "cache/digits.pt").exists()
    if fault == "full":
        assert re.search("Rank 0 could not prepare .* No space left", run.output)
        assert not list((tmp_path / "cache").iterdir())


@pytest.mark.full
def test_two_hosts_that_share_a_disk_both_prepare_and_do_no_harm(recipe, tmp_path):
    run = train(recipe.path, tmp_path, "-H", "localhost:2,127.0.0.1:1", "--delay", 2, ranks=3).ok()
    assert sorted(re.findall(r"Rank (\d) prepares", run.output)) == ["0", "2"]
    assert run.metrics[-1]["val_accuracy"] > 0.88


@pytest.mark.full
def test_a_mistake_in_the_preparation_shows_its_traceback(recipe, tmp_path):
    copy = Copy(recipe.path).after("time.sleep", "open('no-such-file')")
    run = train(edited(recipe, tmp_path, copy).path, tmp_path / "run")
    assert run.status and ", in prepare\n" in run.output and "FileNotFoundError" in run.output


@pytest.mark.full
def test_a_damaged_cache_is_named(recipe, tmp_path):
    path = write(tmp_path / "digits.pt", "cut off")
    train(recipe.path, tmp_path).fails_with(f"Cannot read {path}", "Delete it")
