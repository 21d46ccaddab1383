"""Set-up's last step fails, with a fix, if a framework's release breaks Horovod's optimizer."""

import pytest

from hvdbook.envs import install, plans, steps
from hvdbook.envs.specs import FRAMEWORKS
from hvdbook.errors import UserError
from tests.conftest import set_up
from tests.support.jobs import write

pytestmark = pytest.mark.more
# The ranks run this in place of the smoke test. It changes the framework, as a new release might.
CHANGED = """
import runpy
{change}
runpy.run_path({smoke_test!r}, run_name="__main__")
"""
CHANGES = [
    pytest.param(
        "mxnet",
        "import mxnet; del mxnet.gluon.Parameter.list_grad",
        "AttributeError",
        id="a call is gone",
    ),
    pytest.param(
        "mxnet",
        "import mxnet; mxnet.gluon.Trainer.step = lambda self, size: None",
        "a step gave the weight 0, not 0.2",
        id="a step is lost",
    ),
    pytest.param(
        "pytorch",
        "import torch; torch.optim.SGD.step = lambda self, closure=None: None",
        "a step gave the weight 0, not 0.2",
        id="in PyTorch",
        marks=pytest.mark.full,
    ),
    pytest.param(
        "tensorflow",
        "import keras; keras.optimizers.SGD.update_step = lambda *arguments: None",
        "a step gave the weight 0, not 0.2",
        id="in Keras",
        marks=pytest.mark.full,
    ),
]


@pytest.mark.parametrize(("name", "change", "cause"), CHANGES)
def test_a_changed_framework_is_named_with_the_fix(name, change, cause, tmp_path, monkeypatch):
    environment = install.ensure(FRAMEWORKS[set_up(name)])
    program = CHANGED.format(change=change, smoke_test=str(plans.SMOKE_TEST))
    monkeypatch.setattr(plans, "SMOKE_TEST", write(tmp_path / "changed.py", program))
    variables = install.clean_variables(environment, tmp_path)
    with (tmp_path / "log").open("w") as log, pytest.raises(UserError) as failure:
        steps.Progress(1, log).run([plans.smoke_test_step(environment)], tmp_path, variables)
    title, first_error, fix = str(failure.value).splitlines()
    assert title == "this step failed: test a two-rank training step"
    assert f"does not work with {environment.spec.module} " in first_error
    assert cause in first_error and fix == steps.UNFIT_RELEASE
