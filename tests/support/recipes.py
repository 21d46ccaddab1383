"""Launches the programs that watch a recipe from inside each rank."""

import dataclasses
import itertools
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.edits import Copy
from hvdbook.envs import extras, install
from hvdbook.envs.specs import FRAMEWORKS
from tests.support.jobs import ROOT, hvdbook

# Of the distance that the weights have come. One ReLU that float32 tips the other way costs 1e-4.
CLOSE = 1e-3
# The same in float64, and the least that a trap must cost.
EQUAL, APART = 1e-6, 0.01
# It has an address besides loopback, for a server to prefer, and no way out.
OWN_NETWORK = """
ip link set lo up && ip link add near type veth peer name far && ip link set far up &&
ip address add 10.77.0.1/24 dev near && ip link set near up && exec "$@"
"""
IN_ITS_OWN_NETWORK = ["unshare", "-rn", "sh", "-c", OWN_NETWORK, "-"]


def words(program, recipe, folder, *flags, ranks=2):
    path = ROOT / "tests/examples/recipes/ranks" / f"{program}.py"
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


def edited(recipe, folder, copy):
    """The recipe as this copy has it, with the sample where it finds it."""
    path = copy.save(folder / recipe.path.name)
    (folder / "data").symlink_to(ROOT / "data")
    return dataclasses.replace(recipe, path=path)


def without(recipe, folder, code):
    """The recipe without the one statement that holds this code."""
    return edited(recipe, folder, Copy(recipe.path).remove(code))


def with_its_extras(recipe):
    """Installed now, so that it does not count against a job's timeout."""
    environment = install.ensure(FRAMEWORKS[recipe.framework])
    extras.provide(recipe.source.sure_imports, recipe.path, environment)
    return recipe


def without_a_network(recipe, if_unable=pytest.skip):
    """Options for a launch. Ray asks the clouds' metadata services where it is."""
    if "pyspark" in recipe.source.packages and not shutil.which("java"):
        if_unable("needs Java")
    if subprocess.run([*IN_ITS_OWN_NETWORK, "true"]).returncode:
        if_unable("needs network namespaces")
    with_its_extras(recipe)
    return {"command": [*IN_ITS_OWN_NETWORK, sys.executable, "-m", "hvdbook"]}


def distances(run):
    """Of each variant's weights from those of one process, on the rank where that is greatest."""
    return {name: max(rank["distance"] for rank in ranks) for name, ranks in run.notes.items()}
