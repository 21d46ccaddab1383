"""The tests bite: with a lesson cut from a copy of a script, the comparison must fail."""

import pytest

from benchmarks.edits import Copy
from tests.support.equivalence import assert_same_training, train_exactly
from tests.support.jobs import ALL_SCRIPTS, SAMPLE, SCRIPTS

WRAPPER = "hvd.DistributedOptimizer"
TRAINER = "hvd.DistributedTrainer"


def without_averaging(copy):
    if copy.name == "gluon_mnist.py":
        return copy.replace_call(TRAINER, TRAINER, "mx.gluon.Trainer({0}, {1})")
    return copy.replace_call(WRAPPER, WRAPPER, "{0}")


CUTS = {
    "broadcast": lambda copy: copy.remove("main: hvd.broadcast_"),
    "averaging": without_averaging,
    "sharding": lambda copy: copy.replace_call("ShardSampler: hvd.rank()", "hvd.rank", "0"),
    "scaling": lambda copy: copy.replace_call("main: args.lr * hvd.size()", "hvd.size", "1"),
}
IN_CI = {
    "gluon_mnist": "sharding",
    "module_mnist": "scaling",
    "pytorch_mnist": "broadcast",
    "keras_mnist": "averaging",
}
LEFT_OVER = {cut for name, cut in IN_CI.items() if name not in SCRIPTS}


def is_in_ci(name, cut):
    """The first script takes the cuts of those that FRAMEWORKS leaves out."""
    return IN_CI[name] == cut or (cut in LEFT_OVER and name == next(iter(SCRIPTS)))


CASES = [
    pytest.param(name, cut, marks=pytest.mark.core if is_in_ci(name, cut) else pytest.mark.full)
    for name in SCRIPTS
    for cut in CUTS
]


@pytest.mark.parametrize("name", ALL_SCRIPTS)
@pytest.mark.parametrize("cut", CUTS)
def test_every_cut_can_be_made(name, cut):
    path = ALL_SCRIPTS[name].path
    text = CUTS[cut](Copy(path)).text
    assert compile(text, name, "exec") and text != path.read_text()


@pytest.mark.parametrize(("script", "cut"), CASES, indirect=["script"])
def test_a_cut_is_caught(script, cut, exact_run, tmp_path):
    copy = CUTS[cut](Copy(script.path)).save(tmp_path / "cut.py")
    run = train_exactly(copy, tmp_path / "run", "--data-dir", SAMPLE)

    if cut in ("broadcast", "averaging"):
        run.fails_with("The ranks' weights differ")
    else:
        run.ok()
    with pytest.raises(AssertionError, match="val_loss differs"):
        assert_same_training(run.metrics, exact_run(script, 1, 1).metrics)
