"""The data sets of images, the threaded loader, and what --evaluate and prediction share."""

import json
import threading
from argparse import Namespace

import numpy as np
import pytest
from PIL import Image

from hvd_utils.images import prediction
from hvd_utils.images.crops import centre_crop
from hvd_utils.images.datasets import Transforms, load_images
from hvd_utils.images.loader import ThreadedLoader
from hvd_utils.images.weights import log_evaluation, matching_weights
from tests.support.photos import noise, save


def random_pixels(image, side, rng):
    return Image.fromarray(rng.integers(256, size=(side, side, 3), dtype=np.uint8))


def load(train_dir, val_dir=None):
    args = Namespace(train_dir=train_dir, val_dir=val_dir or train_dir, synthetic=False)
    vars(args).update(image_size=8, seed=7)
    return load_images(args, [], Transforms(random_pixels, centre_crop, white=1)), args


def test_a_crop_is_seeded_by_seed_epoch_and_index_with_any_number_of_workers(tmp_path):
    for name in "abc":
        save(tmp_path / name / "1.png")
    data, _ = load(tmp_path)
    seeds = [[7, 5, index, 1] for index in (2, 0, 1)]
    expected = [random_pixels(None, 8, np.random.default_rng(seed)) for seed in seeds]
    for workers in (0, 2):
        first, second = ThreadedLoader(data.training, [[(2, 5), (0, 5)], [(1, 5)]], workers)
        assert np.array_equal([*first.images, *second.images], expected)
        assert [*first.labels, *second.labels] == [2, 0, 1]


def test_the_loader_reads_only_a_little_ahead(tmp_path):
    paths = [save(tmp_path / f"a/{number:02}.png") for number in range(40)]
    data, _ = load(tmp_path)
    batches = iter(ThreadedLoader(data.validation, np.arange(40).reshape(40, 1), workers=2))
    next(batches)
    for path in paths[8:]:
        save(path, Image.new("RGB", (8, 8), "blue"))
    assert [int(images[0, 0, 0, 2]) for images, _ in batches] == [0] * 7 + [255] * 32


def test_a_loop_that_is_left_early_waits_for_no_thread():
    may_read = threading.Event()
    outcomes = []

    class Slow:
        def __getitem__(self, index):
            if index:
                outcomes.append(may_read.wait(10))
            return np.zeros(1), index

    batches = iter(ThreadedLoader(Slow(), [[0], [1], [2]], workers=2))
    next(batches)
    batches.close()
    assert not outcomes
    may_read.set()


def test_a_deeper_model_does_not_pass_for_its_first_layers():
    with pytest.raises(ValueError, match="more does not fit"):
        matching_weights({"a": (3, 3)}, {"a": (3, 3), "more": (3, 3)}, 3, Namespace(model="net"))


def test_scores_join_other_scores_but_never_a_run(tmp_path):
    for loss in (1.0, 2.0):
        log_evaluation(tmp_path, {"val_loss": loss}.copy)
    (tmp_path / "checkpoint.pt").touch()
    with pytest.raises(SystemExit, match=r"holds a training run.*--output-dir"):
        log_evaluation(tmp_path, {"val_loss": 3.0}.copy)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line) for line in lines] == [{"val_loss": 1}, {"val_loss": 2}]


def test_a_loss_that_is_not_finite_is_no_score(tmp_path):
    with pytest.raises(SystemExit, match="The loss is nan"):
        log_evaluation(tmp_path, lambda: {"val_loss": float("nan")})


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"fc.weight": 0}, "not a checkpoint"),
        ({"format": 2, "classes": ["a", "b"]}, "does not record its deviation, image_size, mean"),
        ({"format": 99}, "its format is 99"),
    ],
)
def test_prediction_needs_the_record_of_format_3(saved, message):
    with pytest.raises(ValueError, match=message):
        prediction.read_about(saved)


def test_prediction_makes_any_image_fit_a_greyscale_model_or_names_it(tmp_path):
    about = {"image_size": 28, "mean": [0.1], "deviation": [0.5]}
    path = save(tmp_path / "grey.png", Image.new("RGB", (90, 70), (51, 51, 51)))
    assert prediction.prepare_image(path, about) == pytest.approx(np.full((1, 28, 28, 1), 0.2))
    path.write_bytes(save(path, noise(64, 64)).read_bytes()[:200])
    with pytest.raises(SystemExit, match=f"^Cannot read {path}: "):
        prediction.prepare_image(path, about)
