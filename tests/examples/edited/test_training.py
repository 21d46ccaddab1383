"""Edited copies of the paired scripts train as their authors would expect."""

import re

import numpy as np
import pytest

from tests.examples.edited.conftest import BAD_DATA, LIMIT, PEAK
from tests.examples.edited.edits import STEPS
from tests.support.jobs import SCRIPTS, hvdbook

OPEN_IN_PLAIN_KERAS = """
import sys
sys.modules["horovod"] = None
import keras, numpy as np
np.savez(sys.argv[2], *keras.saving.load_model(sys.argv[1]).get_weights())
"""


def only(*apis):
    names = [name for name in SCRIPTS if name.startswith(apis)]
    return pytest.mark.parametrize("script", names, indirect=True, scope="session")


def rates(results, name):
    return [line["lr"] for line in results.metrics(name)]


def assert_equal(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_array_equal(ours[name], theirs[name], err_msg=name)


def movement(note):
    """Of all the weights, as one vector."""
    names = [name for name in note["end"] if name != "mask"]
    return np.concatenate([(note["end"][name] - note["start"][name]).ravel() for name in names])


def assert_moves_alike(results, reference, name):
    expected = movement(reference.notes(name)[0])
    for note in results.notes(name):
        assert np.linalg.norm(movement(note) - expected) < 1e-3 * np.linalg.norm(expected)


def assert_statistics_are_averaged(results, reference):
    first, second = [note["end"] for note in results.notes("noisy-once")]
    assert_equal(first, second)
    (name,) = [name for name in first if name.endswith("_mean")]
    expected = reference.notes("noisy-once")[0]["end"][name]
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(first[name], expected, rtol=1e-4, atol=1e-6)


def test_dropout_batch_norm_adam_and_a_plateau_resume_exactly(two):
    for ours, theirs in zip(two.metrics("resumed"), two.metrics("unbroken"), strict=True):
        assert ours == theirs | {"images_per_second": ours["images_per_second"]}
    for note in two.notes("resumed"):
        assert_equal(note["end"], two.notes("unbroken")[0]["end"])


def assert_same_arrays(ours, theirs):
    """A stop in mid-epoch averages BatchNorm's statistics early, which rounds differently."""
    assert ours.keys() == theirs.keys()
    for name in ours:
        rounding = 1e-6 if name.endswith(("_mean", "_var", "_variance")) else 0
        np.testing.assert_allclose(ours[name], theirs[name], rounding, rounding, err_msg=name)


def assert_same_metrics(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert a == pytest.approx(b | {"images_per_second": a["images_per_second"]}, rel=1e-6)


def test_they_resume_exactly_after_sigterm_to_one_rank(two):
    assert_same_metrics(two.metrics("preempted"), two.metrics("unbroken"))
    for note in two.notes("preempted"):
        assert note["errors"] == ["143", "143", "143", None]
        assert_same_arrays(note["end"], two.notes("unbroken")[0]["end"])


def test_a_regression_with_two_outputs_logs_its_own_metrics(script, launched):
    one, two = launched(script, 1), launched(script, 2)
    lines = two.metrics("regression")
    assert "val_accuracy" not in lines[0] and lines[-1]["val_samples"] == 57
    assert lines[-1]["val_mae"] < 0.5 * lines[0]["val_mae"]
    assert lines[-1]["val_mae"] == pytest.approx(one.metrics("regression")[-1]["val_mae"], rel=1e-4)
    assert_moves_alike(two, one, "regression")


def test_a_dictionary_as_a_batch_trains_as_a_pair_does(script, launched):
    results = launched(script, 2)
    assert_same_metrics(results.metrics("dictionary"), results.metrics("plain"))


def test_an_ema_is_the_same_on_all_ranks_and_is_resumed(script, launched):
    results = launched(script, 2)
    unbroken = results.notes("ema")[0]
    assert any((unbroken["ema"][name] != unbroken["end"][name]).any() for name in unbroken["ema"])
    for note in [results.notes("ema")[1], *results.notes("ema-resumed")]:
        assert note["error"] is None
        assert_same_arrays(note["ema"], unbroken["ema"])


def test_a_mistake_in_the_script_shows_its_traceback(script, launched):
    for note in launched(script, 2).notes("typo"):
        assert "in evaluate" in note["error"] and "NameError" in note["error"]


def test_a_plateau_lowers_the_rate_and_keeps_count_across_a_resume(two):
    assert rates(two, "resumed") == pytest.approx([PEAK] * 3 + [PEAK / 2] * 2 + [PEAK / 4])


def test_a_scheduler_acts_under_the_warm_up_and_follows_a_new_lr_after_a_resume(two):
    last_steps = np.arange(1, 6) - 1 / STEPS
    warm_up = np.minimum(0.5 + 0.5 * last_steps / 2, 1)
    peaks = PEAK * np.array([1, 1, 1, 2, 2])
    assert rates(two, "halving") == pytest.approx(peaks * warm_up * 0.5 ** np.arange(5), rel=1e-5)


@pytest.mark.parametrize("name", ["clipped", "adam"])
def test_two_ranks_move_as_one(two, one, name):
    assert_moves_alike(two, one, name)


def test_the_limit_holds_for_the_mean_gradient(paired, two):
    """With momentum, no step can be longer than the sum of the gradients so far."""
    longest = LIMIT * PEAK * sum(sum(0.9**age for age in range(step + 1)) for step in range(STEPS))
    order = np.inf if paired.path.stem.startswith("module") else 2
    clipped, plain = [
        np.linalg.norm(movement(two.notes(name)[0]), order) for name in ("clipped", "plain")
    ]
    assert longest / 4 < clipped < 1.01 * longest < plain / 2


def test_batch_norms_statistics_are_those_of_all_ranks(two, one):
    assert_statistics_are_averaged(two, one)


@pytest.mark.ci_only_with("pytorch_mnist")
def test_all_that_holds_on_a_stock_horovod(script, paired, launched, one):
    results = launched(paired, 2, on_stock=True)
    assert_moves_alike(results, one, "clipped")
    assert_moves_alike(results, one, "adam")
    assert_statistics_are_averaged(results, one)


@only("pytorch", "gluon", "module")
def test_a_group_keeps_its_own_rate(script, launched):
    results = launched(script, 2)
    note = results.notes("groups")[0]
    moved = [name for name in note["end"] if (note["end"][name] != note["start"][name]).any()]
    assert len(moved) == 1 and moved[0].endswith("weight")
    if script.framework == "pytorch":
        line = results.metrics("groups")[-1]
        assert line["lr_by_group"] == [line["lr"], 0]


def test_another_optimizer_does_not_take_the_checkpoints_state_for_its_own(two):
    for note in two.notes("other-optimizer"):
        assert re.match(r"Ada[gG]rad cannot resume a checkpoint of SGD", note["error"])


@only("pytorch")
def test_a_finished_cosine_goes_on_when_the_run_is_made_longer(two):
    expected = [PEAK * np.cos(np.pi / 2 * epoch / 4) ** 2 for epoch in (2, 3)]
    assert rates(two, "longer")[2:] == pytest.approx(expected, rel=1e-5)


@only("pytorch")
def test_a_second_scheduler_is_not_undone_in_silence(two):
    for note in two.notes("second-scheduler"):
        assert "the LambdaLR would undo that" in note["error"]


@only("pytorch")
def test_a_scheduler_that_counts_steps_can_replace_the_schedule(two):
    assert_same_metrics(two.metrics("one-cycle-preempted"), two.metrics("one-cycle"))
    assert rates(two, "one-cycle")[0] > 0.009 > 1e-6 > rates(two, "one-cycle")[-1]


@only("pytorch")
def test_a_scheduler_that_takes_the_schedules_place_keeps_its_count(two):
    assert rates(two, "moved")[-1] == pytest.approx(PEAK * 0.5 ** (2 + STEPS - 1))


@only("pytorch")
def test_a_scheduler_that_counts_nothing_itself_is_resumed(two):
    assert rates(two, "chained") == pytest.approx([PEAK, PEAK / 4, PEAK / 16])


@only("keras")
def test_a_second_softmax_is_refused(two):
    assert all("ends in a softmax" in note["error"] for note in two.notes("softmax"))


@only("keras")
def test_a_schedule_in_the_optimizer_is_honoured_and_resumed(two):
    assert rates(two, "own-schedule") == pytest.approx([PEAK, PEAK / 2, PEAK / 4])


@only("keras")
def test_callbacks_write_from_rank_0_and_stop_all_ranks(two):
    lines = two.metrics("callbacks")
    assert len(lines) == 3, "the patience began to run out before the resume"
    (folder,) = (two.folder / "callbacks").glob("rank*")
    expected = {f"{line['epoch']}-{line['val_loss']:.1f}.keras" for line in lines}
    assert folder.name == "rank0"
    assert {path.name for path in folder.iterdir()} == {*expected, "best.keras", "board"}
    assert b"epoch_accuracy" in next(folder.glob("board/validation/events.*")).read_bytes()


@only("keras")
def test_when_one_rank_stops_in_mid_epoch_all_stop_at_its_end(two):
    assert [line["step"] for line in two.metrics("lone-stop")] == [STEPS]


@only("keras")
def test_a_saved_model_opens_in_plain_keras(two, tmp_path):
    (path,) = two.folder.glob("callbacks/rank0/3-*.keras")
    out = tmp_path / "weights.npz"
    hvdbook("exec", "tensorflow", "--", "python", "-c", OPEN_IN_PLAIN_KERAS, path, out).ok()
    trained = two.notes("callbacks")[0]["end"]
    with np.load(out) as opened:
        assert_equal(dict(zip(trained, opened.values(), strict=True)), trained)


@pytest.mark.parametrize("name", BAD_DATA)
def test_bad_data_stops_every_rank_before_anything_is_written(script, launched, name):
    messages = {
        "nan": "On rank 1: The training data has NaN or infinity in sample",
    }
    results = launched(script, 2)
    for note in results.notes(name):
        assert messages.get(name, "Ranks 0 and 1 have different data") in note["error"]
    assert not (results.folder / name).exists()


def test_another_processors_rounding_is_not_other_data(script, launched):
    assert len(launched(script, 2).metrics("rounded")) == 1
