"""The real W&B, MLflow and Comet, in a network with no way out."""

import sys

import pytest

from tests.check.kernels import skip_unless
from tests.check.running import SCRIPTS, check, edited
from tests.support.jobs import hvdbook
from tests.support.recipes import IN_ITS_OWN_NETWORK

pytestmark = pytest.mark.full
# Each rank logs to a server of its own, which the script names in the ways that overrule variables.
LOGS = """
import os, select, socket, sys
sys.path.append({packages!r})
server = socket.create_server(("127.0.0.1", 0))
url = "http://127.0.0.1:%d" % server.getsockname()[1]
os.environ.update(COMET_URL_OVERRIDE=url + "/clientlib/", WANDB_BASE_URL=url)
import comet_ml, mlflow, wandb

wandb.login(key="a" * 40, host=url)
wandb.init(project="mine", mode="online", config=dict(width=3))
wandb.log(dict(loss=1))
assert wandb.config.width == 3

mlflow.set_tracking_uri(url)
mlflow.set_experiment("mine")
with mlflow.start_run():
    mlflow.log_metric("loss", 1)
    mlflow.log_artifact(__file__)
mlflow.MlflowClient(url).create_experiment("another")

comet_ml.Experiment(api_key="key").log_metric("loss", 1)
comet_ml.ExistingExperiment(api_key="key", previous_experiment="a" * 32).end()
comet_ml.start(api_key="key", project_name="mine").log_metric("loss", 1)
assert not select.select([server], [], [], 2)[0], "a logger has connected"
"""


def test_no_logger_reaches_its_server(pytorch, tmp_path):
    skip_unless(*IN_ITS_OWN_NETWORK, "true")
    packages = str(tmp_path / "packages")
    install = ["pip", "install", "--target", packages, "wandb", "mlflow-skinny", "comet_ml"]
    hvdbook("exec", "pytorch", "--", "python", "-m", *install).ok()
    path = edited(SCRIPTS / "line.py", tmp_path, ("# before", LOGS.format(packages=packages)))
    command = [*IN_ITS_OWN_NETWORK, sys.executable, "-m", "hvdbook"]
    check(path, "--timeout", 60, cwd=tmp_path, command=command).gives({})
