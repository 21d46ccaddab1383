"""Three ranks take a text each. Some texts have no words, and the validation has empty batches."""

import pytest

from tests.support.jobs import ROOT, write
from tests.support.recipes import APART, EQUAL, distances, metrics, watch

RECIPE = "pytorch_sharded_embedding"


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedding")
    lines = (ROOT / "data/text-sample/authors.csv").read_text().splitlines()[:44]
    write(folder / "table.csv", "\n".join(lines + ["...,Doyle"] * 5))
    return watch("sharded_embedding", recipe, folder, ranks=3)


def test_the_saved_shards_match_the_table_of_a_single_process(run):
    seen = run.notes["right"][0]
    assert seen["distance"] < EQUAL and seen["dense"] < EQUAL and seen["empty_batches"]
    (line,) = metrics(run.folder / "right")
    assert line["val_loss"] == pytest.approx(seen["val_loss"], rel=EQUAL)
    assert line["table_megabytes"] == pytest.approx(334 * 16 * 8 / 1e6)


def test_the_tables_gradient_must_be_divided_by_the_ranks(run):
    assert distances(run)["sum"] > APART
