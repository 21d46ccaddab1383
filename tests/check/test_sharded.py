"""Where ranks are meant to differ, a fault is still found. test_examples.py has them unedited."""

import pytest

from benchmarks.edits import Copy
from tests.check.running import check
from tests.support import recipes
from tests.support.jobs import RECIPES

FLAGS = "--no-cuda", "--epochs", 2, "--steps", 20


def check_copy(name, folder, edit):
    path = recipes.edited(RECIPES[name], folder, edit(Copy(RECIPES[name].path))).path
    return check(path, *FLAGS, cwd=folder)


@pytest.mark.full
def test_slices_that_are_never_gathered(pytorch, tmp_path):
    report = check_copy(
        "pytorch_sharded_optimizer",
        tmp_path,
        lambda copy: copy.remove("ShardedAdamW: hvd.allgather"),
    )
    report.gives({"not-averaged": "error"})


def test_a_plain_optimizer_beside_a_sharded_table(pytorch, tmp_path):
    report = check_copy(
        "pytorch_sharded_embedding", tmp_path, lambda copy: copy.remove("hvd.DistributedOptimizer")
    )
    cause = report.gives({"not-averaged": "error"}).cause("not-averaged")
    assert "dense.0.weight" in cause and "table" not in cause
    assert "shards" in report.names("not_checked")


@pytest.mark.full
def test_groups_of_one_rank_are_checked_with_four_ranks(pytorch, tmp_path):
    same = "rank, size = 0, self.group.size()"
    report = check_copy(
        "pytorch_process_sets", tmp_path, lambda copy: copy.replace("rank, size = ", same)
    )
    assert report.gives({"same-data": "error"}).content["ranks"] == 4
