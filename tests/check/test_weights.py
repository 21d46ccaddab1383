"""The judgement of weights and rates, on two ranks that NumPy stands for. No rank is launched."""

from dataclasses import dataclass

import numpy as np
import pytest

from hvdbook.check import rates, weights
from hvdbook.check.in_env.observer import digests
from hvdbook.check.pairs import pairs_of
from hvdbook.check.records import Layout, Rank, Step, Tensor
from hvdbook.check.verdict import Verdict

LAYOUT = Layout([Tensor("key", "weight", True)], {"key": 0}, None, [("train.py", 7, "main")])
SIZE = 600


@dataclass
class Training:
    """Each pair holds a value for rank 0, and one for rank 1."""

    starts_apart: bool = False
    averages: bool = True
    rates: tuple = (0.1, 0.1)
    decays: tuple = (0.01, 0.01)
    rounding: float = 0
    broadcasts_after: tuple = ()
    averages_weights_after: tuple = ()
    resets_after: tuple = ()

    def alarms(self, seed):
        rng = np.random.default_rng(seed)
        copies = rng.normal(size=(2, SIZE))
        if not self.starts_apart:
            copies[1] = copies[0]
        ranks = [Rank(number, optimizers={"sgd": {}}) for number in range(2)]
        for number in range(1, 21):
            gradients = rng.normal(size=(2, SIZE))
            if self.averages:
                gradients[:] = gradients.mean(0)
            gradients *= 1 + self.rounding * rng.normal(size=(2, SIZE))
            for rank, copy, gradient, rate, decay in zip(
                ranks, copies, gradients, self.rates, self.decays
            ):
                before = digests.of_each([copy])
                copy -= rate * (gradient + decay * copy)
                after, used = digests.of_each([copy]), digests.of_each([gradient])
                step = Step(number, LAYOUT, before, after, used, b"", [rate])
                rank.optimizers["sgd"][0, number] = step
            if number in self.broadcasts_after:
                copies[1] = copies[0]
            if number in self.averages_weights_after:
                copies[:] = copies.mean(0)
            if number in self.resets_after:
                copies[1, rng.integers(SIZE)] = 5
        verdict = Verdict(2)
        weights.judge(list(pairs_of(ranks)), "pytorch", verdict)
        rates.judge(list(pairs_of(ranks)), "pytorch", verdict)
        return {found.name: found.level for found in verdict.findings}


@pytest.mark.parametrize(
    ("training", "alarms"),
    [
        (Training(), {}),
        (Training(rounding=1e-7), {}),
        (Training(starts_apart=True, broadcasts_after=[1]), {}),
        (Training(averages=False, averages_weights_after=range(21)), {}),
        (Training(starts_apart=True), {"no-broadcast": "error"}),
        (Training(starts_apart=True, broadcasts_after=[9]), {"no-broadcast": "warning"}),
        (Training(resets_after=[9]), {"no-broadcast": "error"}),
        (Training(averages=False), {"not-averaged": "error"}),
        (Training(averages=False, rates=(1e-9, 1e-9)), {"not-averaged": "error"}),
        (Training(averages=False, broadcasts_after=range(21)), {"not-averaged": "error"}),
        (Training(averages=False, averages_weights_after=[5, 10]), {"not-averaged": "warning"}),
        (Training(decays=(0, 0.1)), {"not-averaged": "error"}),
        (Training(rates=(0.1, 0.2)), {"learning-rate-differs": "error"}),
        (Training(rates=(0, 0)), {"no-step": "error"}),
        (Training(decays=(np.nan, np.nan)), {"not-finite": "error"}),
        (
            Training(starts_apart=True, averages=False),
            {"no-broadcast": "error", "not-averaged": "error"},
        ),
    ],
    ids=str,
)
def test_each_cause_is_named_and_none_of_its_echoes(training, alarms):
    for seed in range(5):
        assert training.alarms(seed) == alarms, seed


@pytest.mark.parametrize("seed", range(5))
def test_a_digest_notices_one_number_and_ignores_the_layout_in_memory(seed):
    rng = np.random.default_rng(seed)
    array = rng.normal(size=rng.integers(1, 60, 3)).astype("float32")
    assert digests.of_each([array]) == digests.of_each([np.asfortranarray(array)])
    changed = array.copy()
    changed.flat[rng.integers(array.size)] += 1e-5
    assert digests.of_each([array]) != digests.of_each([changed])


def test_a_sample_is_the_same_in_any_batch_however_it_is_padded():
    short, _ = digests.of_samples([np.array([[4, 2, 0], [7, 7, 7]]), np.eye(9), np.ones(2)])[0]
    long, _ = digests.of_samples([np.array([[4, 2, 0, 0, 0]]), np.ones(1)])[0]
    assert short[:8] == long != short[8:]
