import itertools
import random

import numpy as np
import pytest

JUST = 1e-9


@pytest.mark.parametrize(
    ("words", "corners"),
    [
        ("", {0: 0.0125, 2.5: 0.05625, 5 - JUST: 0.1, 5: 0.1, 30 - JUST: 0.1, 30: 0.01}),
        ("", {60 - JUST: 0.01, 60: 1e-3, 80 - JUST: 1e-3, 80: 1e-4, 90 - JUST: 1e-4}),
        ("--epochs 18", {6 - JUST: 0.1, 6: 0.01, 12: 1e-3, 16 - JUST: 1e-3, 16: 1e-4}),
        ("--epochs 1 --warmup-epochs 0", {0: 0.1, 0.33: 0.1, 0.34: 0.01, 0.67: 1e-3, 0.9: 1e-4}),
        ("--lr-mode cosine --epochs 95", {0: 0.0125, 5: 0.1, 35: 0.075, 50: 0.05, 95: 0}),
        ("--lr-mode poly --epochs 95", {0: 0.0125, 5: 0.1, 50: 0.025, 86: 1e-3, 95: 0}),
        ("--lr-mode cosine --epochs 5", {0: 0.0125, 5 - JUST: 0.1, 5: 0.1}),
    ],
)
def test_corners_for_eight_batches_in_a_step(example, flags, words, corners):
    args = flags("--batches-per-allreduce", 8, *words.split())
    assert {at: 0.1 * example.lr_factor(at, args) for at in corners} == pytest.approx(corners)


@pytest.mark.parametrize("mode", ["step", "cosine", "poly"])
def test_it_rises_evenly_to_the_peak_and_never_again(example, flags, mode):
    rng = random.Random(0)
    for _ in range(30):
        warmup, steps, batches = rng.randint(0, 5), rng.randint(1, 9), rng.randint(1, 64)
        epochs = rng.randint(3 * warmup + 1, 100)
        args = flags("--lr-mode", mode, "--epochs", epochs, "--warmup-epochs", warmup)
        args.batches_per_allreduce = batches
        rates = [example.lr_factor(n / steps, args) for n in range(epochs * steps)]
        top = warmup * steps
        assert rates[: top + 1] == pytest.approx(np.linspace(1, 1 / batches, top + 1)[::-1])
        assert all(a >= b > 0 for a, b in itertools.pairwise(rates[top:]))
