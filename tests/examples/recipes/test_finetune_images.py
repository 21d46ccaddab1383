"""Two ranks, two epochs of five steps, on a folder per class."""

import pytest

from tests.support.jobs import train
from tests.support.recipes import metrics, watch, with_its_extras

RECIPE = "pytorch_finetune_images"


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    no_hub = {"HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": folder / "empty"}
    return watch("finetune_images", with_its_extras(recipe), folder, env=no_hub)


def losses(run, name, key="val_loss"):
    return [line[key] for line in metrics(run.folder / name)]


def test_the_logged_loss_is_that_of_the_saved_ema(run):
    seen = run.notes["right"][0]
    assert seen["last"] == pytest.approx(losses(run, "right")[-1], rel=1e-5)
    assert seen["best"] == pytest.approx(min(losses(run, "right")), rel=1e-5)
    assert losses(run, "right", "val_samples") == [13, 13]


def test_it_is_not_if_each_ranks_ema_keeps_its_own_statistics(run):
    """The images' errors in the loss have either sign, and their mean can be small by chance."""
    right, own = (
        [rank["statistics"] for rank in run.notes[name]] for name in ("right", "own-statistics")
    )
    assert right[0] == right[1] and own[0] != pytest.approx(own[1], abs=1e-2)
    saved = run.notes["own-statistics"][0]["last"]
    assert saved != pytest.approx(losses(run, "own-statistics")[-1], rel=1e-5)
    assert losses(run, "own-statistics", "train_loss") == losses(run, "right", "train_loss")


def test_a_run_that_got_sigterm_resumes_to_the_same_ema(run):
    assert run.notes["resumed-exit"] == [{"code": 143}] * 2
    assert "Saved after step 2 of epoch 2" in run.output
    for key in ("train_loss", "val_loss", "lr"):
        assert losses(run, "resumed", key) == pytest.approx(losses(run, "right", key), rel=1e-5)


def test_tensorboard_has_each_epoch_once(run):
    epochs, values = zip(*run.notes["resumed"][0]["board"])
    assert epochs == (1, 2) and values == pytest.approx(losses(run, "resumed"))
    assert len(list((run.folder / "right/tensorboard").iterdir())) == 2, "a file for each epoch"


def test_only_rank_0_reads_the_weights(run):
    assert [rank["is_pretrained"] for rank in run.notes["right"]] == [True, False]


def test_a_failed_download_is_explained_on_every_rank(run):
    first, second = (rank["code"] for rank in run.notes["no-network-exit"])
    assert first == second and first.startswith("Cannot use test_resnet.r160_in1k")
    assert "pass their file as --weights" in first


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model resnet18.nothing", "there is no --model"),
        ("--batch-size 3", "must be even"),
        ("--train-dir .", "give both"),
    ],
)
def test_bad_flags_are_refused(recipe, tmp_path, flags, cause):
    train(with_its_extras(recipe).path, tmp_path, *flags.split(), ranks=1).fails_with(cause)


@pytest.mark.full
def test_a_model_that_cannot_run_shows_where_it_failed_and_names_the_flags(recipe, tmp_path):
    run = train(with_its_extras(recipe).path, tmp_path, "--model", "vit_tiny_patch16_224", ranks=1)
    assert run.status and "Traceback" in run.output and "at --image-size 32" in run.output
