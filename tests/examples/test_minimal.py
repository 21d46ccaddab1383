"""The four minimal scripts, as `hvdbook new` hands them out."""

import json
import re

import pytest

from tests.support import stock
from tests.support.jobs import MINIMAL, SCRIPTS, hvdbook, write

# Runs the unedited script, and then shows what each rank was left with.
WATCHER = """
import hashlib, json, runpy, sys
sys.path.insert(0, {first_on_the_path!r})
found = runpy.run_path({path!r}, run_name="__main__")
model = found["model"]
print(json.dumps(hashlib.sha256(b"".join(array.tobytes() for array in {weights})).hexdigest()))
"""
WEIGHTS = {
    "gluon": "[each.data().asnumpy() for each in model.collect_params().values()]",
    "module": "[each.asnumpy() for _, each in sorted(model.get_params()[0].items())]",
    "pytorch": "[each.detach().numpy() for each in model.parameters()]",
    "keras": "model.get_weights()",
}
RANKS_IN_CI = {"gluon_mnist": 4, "module_mnist": 3, "pytorch_mnist": 2, "keras_mnist": 2}
KERAS_2 = {"TF_USE_LEGACY_KERAS": 1}
keras_only = pytest.mark.parametrize("script", SCRIPTS.keys() & {"keras_mnist"}, indirect=True)


def launch(script, folder, ranks=2, horovod="", env=None):
    """The minimal script of a paired script's API."""
    api = script.path.stem.partition("_")[0]
    hvdbook("new", f"{api}_minimal", folder).ok()
    path = str(folder / f"{api}_minimal.py")
    text = WATCHER.format(path=path, weights=WEIGHTS[api], first_on_the_path=str(horovod))
    watcher = write(folder / "watcher.py", text)
    words = ["run", watcher, "--framework", script.framework, "-np", ranks]
    return hvdbook(*words, "--no-cuda", cwd=folder, env=env)


def assert_learns_as_one(run, ranks=2):
    report, weights = run.ok().lines(0)[-2:]
    assert float(re.fullmatch(r"accuracy (\d\d\.\d)%", report)[1]) > 90
    for rank in range(1, ranks):
        assert list(map(json.loads, run.lines(rank))) == [json.loads(weights)]


@pytest.mark.parametrize(
    ("script", "ranks"),
    [
        pytest.param(name, ranks, marks=[pytest.mark.full] * (ranks != RANKS_IN_CI[name]))
        for name in SCRIPTS
        for ranks in (1, 2, 3, 4)
    ],
    indirect=["script"],
)
def test_it_learns_and_the_ranks_end_equal(script, ranks, tmp_path):
    assert_learns_as_one(launch(script, tmp_path, ranks), ranks)


@keras_only
@pytest.mark.full
def test_it_runs_under_keras_2(script, tmp_path):
    assert_learns_as_one(launch(script, tmp_path, env=KERAS_2))


@keras_only
def test_on_a_stock_horovod_keras_3_stops_before_it_trains(script, tmp_path):
    run = launch(script, tmp_path, horovod=stock.lay_out(script.framework, tmp_path))
    run.fails_with("cannot average under Keras 3", "TF_USE_LEGACY_KERAS=1")


@pytest.mark.full
def test_it_runs_on_a_stock_horovod(script, tmp_path):
    horovod = stock.lay_out(script.framework, tmp_path)
    assert_learns_as_one(launch(script, tmp_path, horovod=horovod, env=KERAS_2))


def test_list_shows_them():
    names = [line.split()[0] for line in hvdbook("list").ok().output.splitlines()]
    assert len(MINIMAL) == 4 and MINIMAL.keys() <= set(names)
