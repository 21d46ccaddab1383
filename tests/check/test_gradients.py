"""The judgement of the ranks' gradients against those of one process, on seeded numbers."""

import random

import pytest

from hvdbook.check.equality import Evidence, outcome_of
from hvdbook.check.gradients import mean_of
from hvdbook.check.records import Gradient

pytestmark = pytest.mark.parametrize("ranks", [2, 3, 8])
RATE = 0.1


def drawn(generator):
    sizes = {"kernel": 1, "bias": 0.001}
    return {key: tuple(generator.gauss(0, size) for _ in range(251)) for key, size in sizes.items()}


def scaled(sketches, factor, keys=("kernel", "bias")):
    return sketches | {key: tuple(factor * each for each in sketches[key]) for key in keys}


def outcome(ranks, of_the_ranks, joined=lambda mean: mean, rate=1, algorithm="SGD", constant=False):
    """Both functions are given the mean of the gradients of the ranks' batches."""

    def gradient(sketches, rate=RATE):
        return Gradient(sketches, {key: key for key in sketches}, algorithm, rate, (), 1, True)

    generator = random.Random(ranks)
    turns = [drawn(generator) for _ in range(ranks)]
    mean = mean_of(turns)
    recorded = gradient(of_the_ranks(mean), rate * RATE)
    evidence = Evidence(ranks, constant)
    evidence.add(2, list(range(ranks)), recorded, gradient(joined(mean)))
    for rank, turn in enumerate(turns):
        evidence.add(2, [rank], recorded, gradient(turn))
    return outcome_of(evidence, "")


def test_rounding_passes_and_two_percent_do_not(ranks):
    assert outcome(ranks, lambda mean: scaled(mean, 1.001)).level == ""
    assert outcome(ranks, lambda mean: scaled(mean, 1.02)).level == "warning"


def test_a_sum_is_sound_only_if_the_learning_rate_makes_up_for_it(ranks):
    def summed(mean):
        return scaled(mean, ranks)

    assert outcome(ranks, summed).level == ""
    assert outcome(ranks, summed, rate=1 / ranks, constant=True).level == ""
    assert outcome(ranks, summed, constant=True).level == "error"
    assert outcome(ranks, summed, rate=ranks).level == "error"
    assert outcome(ranks, summed, rate=ranks, algorithm="Adam").level == "warning"


def test_a_small_tensor_does_not_hide_behind_a_large_one(ranks):
    found = outcome(ranks, lambda mean: scaled(mean, 1 / ranks, ["bias"]))
    assert found.level == "error" and "1 tensor(s) (bias)" in found.text


def test_a_loss_that_sums_over_the_batch_is_told_from_a_second_division(ranks):
    def of_a_sum(factor, **options):
        return outcome(
            ranks, lambda mean: scaled(mean, factor), lambda mean: scaled(mean, ranks), **options
        )

    assert of_a_sum(1, rate=ranks).level == ""
    assert of_a_sum(ranks, rate=ranks).level == "error"
    assert f"{1 / ranks:.3g} times" in of_a_sum(1 / ranks, rate=ranks).text
    assert of_a_sum(1, constant=True).level == "warning"
    assert of_a_sum(1, rate=ranks, constant=True).level == ""
    assert of_a_sum(ranks, constant=True).level == ""


def test_a_right_average_of_the_wrong_parts_is_blamed_on_the_loss(ranks):
    other = drawn(random.Random(0))
    found = outcome(ranks, lambda mean: mean, lambda mean: mean_of([mean] * 9 + [other]))
    assert found.level == "warning" and "its own tokens" in found.text
