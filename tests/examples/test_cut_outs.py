"""The tests bite: with a lesson cut from a copy of a script, the comparison must fail."""

import re

import pytest

from tests.support.equivalence import assert_same_training, train_exactly
from tests.support.jobs import SAMPLE, SCRIPTS, write

# Each pattern matches once in every script.
CUTS = {
    "broadcast": (r"hvd\.broadcast_(parameters|variables)\(.*\)$", "pass"),
    "averaging": (
        r"= hvd\.DistributedOptimizer\((\w+).*\)$|= hvd\.DistributedTrainer\((.*), compression=.*$"
        r"|= DistributedSGD\((.*)\)$",
        lambda m: (
            "= " + (m[1] or (f"Trainer({m[2]})" if m[2] else f"keras.optimizers.SGD({m[3]})"))
        ),
    ),
    "sharding": (r"\[:, rank\]", "[:, 0]"),
    "scaling": (r"args\.lr \* hvd\.size\(\)", "args.lr"),
}
IN_CI = {
    "gluon_mnist": "sharding",
    "module_mnist": "scaling",
    "pytorch_mnist": "broadcast",
    "keras_mnist": "averaging",
}
CASES = [
    pytest.param(name, cut, marks=() if IN_CI[name] == cut else pytest.mark.full)
    for name in SCRIPTS
    for cut in CUTS
]


@pytest.mark.parametrize(("script", "cut"), CASES, indirect=["script"])
def test_a_cut_is_caught(script, cut, exact_run, tmp_path):
    text, count = re.subn(*CUTS[cut], script.path.read_text(), flags=re.M)
    assert count == 1
    copy = write(tmp_path / "cut.py", text)
    run = train_exactly(copy, tmp_path / "run", "--data-dir", SAMPLE)

    if cut in ("broadcast", "averaging"):
        run.fails_with("The ranks' weights differ")
    else:
        run.ok()
    with pytest.raises(AssertionError, match="val_loss differs"):
        assert_same_training(run.metrics, exact_run(script, 1, 1).metrics)
