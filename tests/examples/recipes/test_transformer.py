"""Three ranks, with two passes of two samples each to a step."""

import itertools

import numpy as np
import pytest

from tests.support.jobs import ROOT, hvdbook, train, write
from tests.support.recipes import APART, EQUAL, distances, metrics, watch

RECIPE = "pytorch_transformer"
TEXT = (ROOT / "data/text-sample/alice.txt").read_text()[20_000:30_000]
TINY = "--width", 8, "--layers", 1, "--epochs", 1


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformer")
    write(folder / "text.txt", TEXT)
    return watch("transformer", recipe, folder, ranks=3)


def test_it_matches_a_single_process_only_if_it_counts_the_tokens_of_all(run):
    assert distances(run)["right"] < EQUAL
    assert distances(run)["own-tokens"] > APART
    assert max(run.notes["right"][0]["norms"]) > 0.3  # so the clipping counts


def test_its_metrics_are_means_over_tokens(run):
    seen = run.notes["right"][0]
    tokens = np.reshape([len(b"".join(step)) for step in seen["steps"]], (2, -1))
    means = np.average(np.reshape(seen["losses"], (2, -1)), axis=1, weights=tokens)
    lines = metrics(run.folder / "right")
    assert [line["train_loss"] for line in lines] == pytest.approx(means, rel=EQUAL)
    assert lines[-1]["val_loss"] == pytest.approx(seen["val_loss"], rel=EQUAL)


def test_an_epoch_takes_each_sample_once(run):
    seen = run.notes["right"][0]
    left = list(seen["training"])
    for sample in itertools.chain(*seen["steps"][: len(seen["steps"]) // 2]):
        left.remove(sample)
    assert len(left) < 12 and len(set(map(len, seen["training"]))) > 20


def test_a_resume_in_mid_epoch_is_exact_only_if_dropout_is_seeded(run):
    steps = len(run.notes["right"][0]["steps"])
    assert distances(run)["resumed"] == 0
    assert distances(run)["no-seed"] > APART
    assert run.notes["resumed"][0]["steps"] == steps - 4
    assert run.notes["resumed"][0]["logged"] == list(range(1, steps + 1))
    assert metrics(run.folder / "resumed") == metrics(run.folder / "resumed-unbroken")


def test_the_best_epoch_is_kept(run):
    assert distances(run)["best"] == 0


SCORE_THE_EXPORT = """
import sys
sys.modules["horovod"] = None
import torch
model = torch.export.load("run/model.pt2").module()
sample = b"Alice was beginning to get very tired"
logits = model(torch.tensor([[256, *sample[:-1]]]))[0]
print(torch.nn.functional.cross_entropy(logits, torch.tensor(list(sample))).item())
"""


@pytest.mark.full
def test_the_export_runs_without_horovod_and_scores_as_the_model_did(recipe, tmp_path):
    """The last tenth of this text is one sample."""
    text = "It was all very well.\n\n" * 18 + "Alice was beginning to get very tired"
    flags = "--data", write(tmp_path / "text.txt", text), "--batch-size", 1, *TINY
    (line,) = train(RECIPE, tmp_path / "run", *flags).ok().metrics
    loaded = hvdbook("exec", "pytorch", "--", "python", "-c", SCORE_THE_EXPORT, cwd=tmp_path).ok()
    assert float(loaded.output.split()[-1]) == pytest.approx(line["val_loss"], rel=1e-5)


@pytest.mark.full
def test_bfloat16_gives_nearly_the_same_loss(recipe, tmp_path):
    flags = "--data", write(tmp_path / "text.txt", TEXT), *TINY
    (exact,) = train(RECIPE, tmp_path / "exact", *flags).ok().metrics
    (rounded,) = train(RECIPE, tmp_path / "rounded", *flags, "--bfloat16").ok().metrics
    assert 0 < abs(rounded["val_loss"] / exact["val_loss"] - 1) < 0.01


@pytest.mark.full
def test_a_resume_takes_other_ranks_but_no_other_text(recipe, tmp_path):
    path = write(tmp_path / "text.txt", TEXT)
    train(RECIPE, tmp_path / "run", "--data", path, *TINY).ok()
    flags = "--data", path, *TINY, "--resume", "--epochs", 2
    write(path, TEXT + "!")
    train(RECIPE, tmp_path / "run", *flags).fails_with("another text")
    write(path, TEXT)
    lines = train(RECIPE, tmp_path / "run", *flags, ranks=3).ok().metrics
    assert [line["world_size"] for line in lines] == [2, 3]
    (tmp_path / "run/checkpoint.pt").unlink()
    train(RECIPE, tmp_path / "run", *flags).fails_with("holds a run already")
