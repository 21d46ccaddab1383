import numpy as np
import pytest


def test_top_1_and_top_5_by_hand(example):
    logits = np.log(np.tile([7, 6, 5, 4, 3, 2, 1], (7, 1)) / 28) + 1000
    batches = [(logits[:5], np.arange(5)), (logits[5:], np.array([5, 6]))]
    loss = np.mean(-np.log(np.arange(1, 8) / 28))
    expected = {"val_loss": loss, "val_accuracy": 1 / 7, "val_top5": 5 / 7, "val_samples": 7}
    assert example.score(batches) == pytest.approx(expected)


@pytest.mark.parametrize(("classes", "top5"), [(3, 1), (10, 0.5)])
def test_a_model_that_knows_nothing_scores_chance(example, classes, top5):
    scores = example.score([(np.zeros((classes, classes)), np.arange(classes))])
    assert (scores["val_accuracy"], scores["val_top5"]) == (1 / classes, top5)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_validation_loss_that_is_not_finite_ends_the_job(example):
    with pytest.raises(SystemExit, match="The loss is nan"):
        example.score([(np.full((1, 2), np.nan), np.array([0]))])
