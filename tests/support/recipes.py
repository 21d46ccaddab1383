"""Launches the programs in tests/recipes/ranks, which watch a recipe from inside each rank."""

import dataclasses
import itertools
import json
import pickle

import numpy as np
import pytest

from tests.support.jobs import ROOT, hvdbook, write

# Of the distance that the weights have come. One ReLU that float32 tips the other way costs 1e-4.
CLOSE = 1e-3


def words(program, recipe, folder, *flags, ranks=2):
    path = ROOT / "tests/recipes/ranks" / f"{program}.py"
    return ["run", path, "--framework", recipe.framework, "-np", ranks, recipe.path, folder, *flags]


def notes(folder):
    """What each rank has noted, by the name of the run, in the order of the ranks."""
    found = {}
    for path in sorted(folder.glob("*.pickle")):
        found.setdefault(path.stem.rpartition("-")[0], []).append(pickle.loads(path.read_bytes()))
    return found


def watch(program, recipe, folder, *flags, ranks=2, **options):
    run = hvdbook(*words(program, recipe, folder, *flags, ranks=ranks), **options).ok()
    run.notes, run.folder = notes(folder), folder
    return run


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def global_batches(batches_of_ranks):
    """The samples of each step, over all ranks that took it."""
    steps = itertools.zip_longest(*batches_of_ranks, fillvalue=())
    return [list(itertools.chain(*step)) for step in steps]


def assert_identical(replicas):
    first, *rest = replicas
    assert first and rest
    for other in rest:
        assert len(other) == len(first) and all(map(np.array_equal, first, other))


def assert_metrics(line, network, samples):
    """One epoch's line against the reference, which has just trained on so many samples."""
    loss, accuracy = network.score()
    assert line["train_loss"] == pytest.approx(np.mean(network.losses[-samples:]), rel=1e-4)
    assert line["val_loss"] == pytest.approx(loss, rel=1e-4)
    assert line["val_accuracy"] == pytest.approx(accuracy, abs=1e-6)


def without(recipe, folder, line, replacement="pass"):
    """A copy of the recipe with one line cut out, and the sample where it finds it."""
    source = recipe.path.read_text()
    assert source.count(line) == 1
    path = write(folder / recipe.path.name, source.replace(line, replacement))
    (folder / "data").symlink_to(ROOT / "data")
    return dataclasses.replace(recipe, path=path)
