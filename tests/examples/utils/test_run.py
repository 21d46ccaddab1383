"""What every framework's Run inherits, in one process, on a model that is a single number."""

import json
import random
import signal
from argparse import Namespace

import numpy as np
import pytest

from hvd_utils import preemption, run
from hvd_utils.files import write_safely

STEPS = 5


class NumberRun(run.BaseRun):
    SUFFIX = ".json"
    weight = 0.0

    def write(self, record):
        text = json.dumps(record | {"weight": self.weight})
        write_safely(self.path, lambda path: path.write_text(text), checksum=True)

    def read(self):
        saved = content(self.path)
        self.check_saved(saved)
        return saved

    def restore(self, saved):
        self.weight = saved.get("weight", 0.0)

    def weights(self):
        return [np.array(self.weight)]

    def average_statistics(self):
        pass

    def seed(self, seed):
        self.random = random.Random(seed)

    def learning_rates(self):
        return [self.progress]


def content(path):
    return json.loads(path.read_text().splitlines()[0])


def lines_in(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line | {"images_per_second": None} for line in lines]


def train(
    folder, scores, signal_at=None, monitor="score", mode="min", validate=lambda: None, loss=0.0
):
    """`signal_at` counts steps from the start of the whole run."""
    args = Namespace(output_dir=folder, resume=True, epochs=len(scores), seed=1)
    vars(args).update(batch_size=2, log_interval=3)
    ours = NumberRun(args, STEPS, {}, monitor, mode)
    try:
        for epoch in range(ours.epoch, args.epochs):
            for step in ours.steps(range(ours.step, STEPS)):
                ours.weight += step * ours.random.random()
                ours.add(noise=ours.random.randrange(1000))
                if step % 2:
                    ours.add(odd_step=step)
                if ours.updates == signal_at:
                    signal.raise_signal(signal.SIGTERM)
            training = ours.end_training()
            validate()
            validation = {"score": scores[epoch], "weight": ours.weight, "loss": loss}
            ours.end_epoch(training | validation)
    finally:
        ours.finish()


@pytest.fixture(autouse=True)
def a_vote_at_each_step(monkeypatch):
    monkeypatch.setattr(preemption, "SECONDS_BETWEEN_VOTES", 0)


def test_a_run_that_is_stopped_anywhere_equals_an_unbroken_one(tmp_path):
    scores = [3, 1, 2]
    train(tmp_path / "unbroken", scores)
    rng = random.Random(0)
    for trial in range(20):
        folder = tmp_path / str(trial)
        for step in sorted(rng.sample(range(3 * STEPS), 3)):
            with pytest.raises(SystemExit, match="143"):
                train(folder, scores, signal_at=step)
            assert content(folder / "checkpoint.json")["position"]["updates"] == step + 1
        train(folder, scores)
        assert lines_in(folder) == lines_in(tmp_path / "unbroken")
        assert content(folder / "checkpoint-best.json")["weight"] == lines_in(folder)[1]["weight"]


def test_each_training_metric_is_the_mean_of_its_own_values(tmp_path):
    train(tmp_path, [1])
    assert lines_in(tmp_path)[0]["odd_step"] == 2


def test_a_signal_during_validation_stops_after_the_epoch(tmp_path):
    with pytest.raises(SystemExit, match="143"):
        train(tmp_path, [1, 2], validate=lambda: signal.raise_signal(signal.SIGTERM))
    assert len(lines_in(tmp_path)) == 1


def test_a_long_epoch_outlives_a_kill_during_validation(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "SECONDS_AT_RISK", 0)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, [1], validate=lambda: 1 / 0)
    assert content(tmp_path / "checkpoint.json")["position"]["updates"] == STEPS
    train(tmp_path, [1])
    train(tmp_path / "unbroken", [1])
    assert lines_in(tmp_path) == lines_in(tmp_path / "unbroken")


@pytest.mark.parametrize("is_killed_first", [False, True])
def test_a_long_epoch_that_fails_its_validation_is_taken_back(
    tmp_path, monkeypatch, is_killed_first
):
    monkeypatch.setattr(run, "SECONDS_AT_RISK", 0)
    train(tmp_path, [1])
    sound = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert len(sound) == 3
    if is_killed_first:
        with pytest.raises(ZeroDivisionError):
            train(tmp_path, [1, 1], validate=lambda: 1 / 0)
    with pytest.raises(SystemExit, match="The loss is nan"):
        train(tmp_path, [1, 1], loss=float("nan"))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == sound


@pytest.mark.parametrize(("mode", "epoch"), [("min", 2), ("max", 4)])
def test_the_best_epoch_is_kept_across_resumes(tmp_path, mode, epoch):
    scores = [5, 1, float("nan"), 9, 1, 9]
    for count in range(1, len(scores) + 1):
        train(tmp_path, scores[:count], mode=mode)
    assert content(tmp_path / "checkpoint-best.json")["metrics"]["epoch"] == epoch
    assert content(tmp_path / "checkpoint.json")["metrics"]["epoch"] == len(scores)


def test_a_kill_before_the_best_was_copied_is_made_good(tmp_path):
    train(tmp_path, [1])
    (tmp_path / "checkpoint-best.json").unlink()
    train(tmp_path, [1, 2])
    assert content(tmp_path / "checkpoint-best.json")["metrics"]["epoch"] == 1


def test_another_goal_replaces_the_best_only_after_an_epoch(tmp_path, capsys):
    train(tmp_path, [1, 2])
    train(tmp_path, [1, 2], mode="max")
    assert content(tmp_path / "checkpoint-best.json")["metrics"]["epoch"] == 1
    train(tmp_path, [1, 2, 0], mode="max")
    assert content(tmp_path / "checkpoint-best.json")["metrics"]["epoch"] == 3
    assert "The goal is now max score" in capsys.readouterr().out


def test_a_lone_best_checkpoint_is_not_overwritten(tmp_path):
    (tmp_path / "checkpoint-best.json").write_text("mine")
    with pytest.raises(SystemExit, match=r"checkpoint-best\.json is there"):
        train(tmp_path, [1])


def test_an_unknown_monitor_is_named_after_the_epoch_is_saved(tmp_path):
    with pytest.raises(KeyError, match="'val_loss' is none of the metrics: noise, "):
        train(tmp_path, [1], monitor="val_loss")
    assert content(tmp_path / "checkpoint.json")["metrics"]["epoch"] == 1


def test_fast_steps_share_a_vote(monkeypatch):
    monkeypatch.setattr(preemption, "SECONDS_BETWEEN_VOTES", 1000)
    vote = preemption.StopVote()
    assert not any(vote.after_step() for _ in range(1 + 2 + 4))
    signal.raise_signal(signal.SIGTERM)
    assert [vote.after_step() for _ in range(8)] == [False] * 7 + [True]
    vote.close()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
