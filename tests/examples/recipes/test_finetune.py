import shutil

import pytest

from tests.support.jobs import ROOT, train, write
from tests.support.recipes import APART, CLOSE, distances, metrics, watch, with_its_extras

RECIPE = "pytorch_finetune"
OFFLINE = {"HF_HUB_OFFLINE": 1}


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    lines = (ROOT / "data/text-sample/authors.csv").read_text().splitlines()[:54]
    write(folder / "table.csv", "\n".join(lines))
    return watch("finetune", with_its_extras(recipe), folder, env=OFFLINE)


def test_the_saved_model_matches_a_single_process_with_a_frozen_epoch(run):
    seen = run.notes["right"][0]
    assert seen["distance"] < CLOSE and seen["labels"] == ["Austen", "Carroll", "Doyle"]
    assert metrics(run.folder / "right")[1]["val_loss"] == pytest.approx(seen["val_loss"], rel=1e-4)


@pytest.mark.parametrize("trap", ["no-broadcast", "plain-body"])
def test_each_trap_gives_another_model(run, trap):
    assert distances(run)[trap] > APART


@pytest.mark.full
def test_a_model_that_is_not_there_is_named_on_every_rank(recipe, tmp_path):
    run = train(RECIPE, tmp_path, "--model", tmp_path / "nothing", env=OFFLINE)
    assert run.fails_with("nothing").output.count("--model takes") == 2


@pytest.mark.full
def test_a_model_without_its_tokenizer_is_refused(recipe, run, tmp_path):
    without = shutil.ignore_patterns("tokenizer*", "vocab*")
    folder = shutil.copytree(run.folder / "pretrained-0", tmp_path / "model", ignore=without)
    refused = train(RECIPE, tmp_path / "run", "--model", folder, ranks=1, env=OFFLINE)
    refused.fails_with("its tokenizer's files are missing")
