"""The comparison that the examples' promise rests on."""

import pytest

from tests.support.jobs import train

GLOBAL_BATCH = 600  # ten steps an epoch, with one sample left over
# Without a warm-up, five times this rate overshoots, and blows rounding errors up to a percent.
GLOBAL_RATE = 0.012


def exact_flags(ranks):
    """The same global batch and rate, whatever the number of ranks."""
    share = ["--batch-size", GLOBAL_BATCH // ranks, "--lr", GLOBAL_RATE / ranks]
    return [*share, "--warmup-epochs", 0]


def train_exactly(path, folder, *flags, ranks=2, epochs=1, **options):
    flags = *exact_flags(ranks), "--epochs", epochs, *flags
    return train(path, folder, *flags, ranks=ranks, **options)


def assert_same_training(ours, theirs, rel=1e-4):
    assert len(ours) == len(theirs) > 0
    for a, b in zip(ours, theirs):
        assert a["val_loss"] == pytest.approx(b["val_loss"], rel=rel), "val_loss differs"
        assert a["train_loss"] == pytest.approx(b["train_loss"], rel=rel)
        assert a["lr"] == pytest.approx(b["lr"], rel=1e-6)
        assert (a["epoch"], a["step"], a["val_samples"]) == (b["epoch"], b["step"], 1001)
