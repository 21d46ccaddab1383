"""Tests a build of Horovod on two ranks: a sum, and then a training step. Runs in an environment.

An import is not enough, because horovod.torch only warns when its compiled part is missing. A sum
is not enough either, because the optimizers rest on private parts of the frameworks.

In the step, a weight w = 0 has the loss (w - x)^2 / 2, with x = 1 on rank 0 and x = 3 on rank 1.
"""

from __future__ import annotations

import importlib
import math
import os
import sys
import traceback
from typing import Any

LEARNING_RATE = 0.1
WEIGHT_AFTER_THE_STEP = 0.2


def step_in_mxnet(mx: Any, hvd: Any, target: float) -> float:
    weight = mx.gluon.Parameter("weight", shape=1, init="zeros")
    weight.initialize()
    trainer = hvd.DistributedTrainer([weight], "sgd", {"learning_rate": LEARNING_RATE})
    with mx.autograd.record():
        loss = (weight.data() - target) ** 2 / 2
    loss.backward()
    trainer.step(1)
    return float(weight.data().asscalar())


def step_in_pytorch(torch: Any, hvd: Any, target: float) -> float:
    weight = torch.nn.Parameter(torch.zeros(()))
    sgd = torch.optim.SGD([weight], lr=LEARNING_RATE)
    optimizer = hvd.DistributedOptimizer(sgd, named_parameters=[("weight", weight)])
    loss = (weight - target) ** 2 / 2
    loss.backward()
    optimizer.step()
    return weight.item()


def step_in_keras(tf: Any, _hvd: Any, target: float) -> float:
    hvd = importlib.import_module("horovod.tensorflow.keras")
    layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = tf.keras.Sequential([tf.keras.Input((1,)), layer])
    optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(LEARNING_RATE))
    model.compile(optimizer, loss=lambda wanted, got: (got - wanted) ** 2 / 2)
    model.train_on_batch(tf.ones((1, 1)), tf.constant([[target]]))
    return model.get_weights()[0].item()


STEPS = {"mxnet": step_in_mxnet, "torch": step_in_pytorch, "tensorflow": step_in_keras}


def check_a_sum(module: str, framework: Any, hvd: Any) -> None:
    mine = [hvd.rank() + 1.0]
    if module == "mxnet":
        total = hvd.allreduce(framework.nd.array(mine), op=hvd.Sum).asscalar()
    else:
        tensor = framework.tensor if module == "torch" else framework.constant
        total = float(hvd.allreduce(tensor(mine), op=hvd.Sum)[0])
    if (hvd.size(), total) != (2, 3):
        sys.exit(f"Error: expected a sum of 3 on 2 ranks, and got {total} on {hvd.size()}")
    print(f"rank {hvd.rank()} of 2: 1 + 2 = {total:g}")


def check_a_step(module: str, framework: Any, hvd: Any) -> None:
    # Set-up finds the fix by these words, and shows the log's first error.
    failure = f"Error: Horovod's optimizer does not work with {module} {framework.__version__}"
    try:
        weight = STEPS[module](framework, hvd, target=1.0 + 2 * hvd.rank())
    except Exception as error:
        sys.exit(f"{failure}: {error!r}\n{traceback.format_exc()}")
    if not math.isclose(weight, WEIGHT_AFTER_THE_STEP, rel_tol=1e-5):
        sys.exit(f"{failure}: a step gave the weight {weight:g}, not {WEIGHT_AFTER_THE_STEP}")
    print(f"rank {hvd.rank()} of 2: a step gave the weight {weight:g}")


def main(module: str, *parts: str) -> None:
    """Horovod must have been built with the given parts, such as nccl. The test runs on the CPU."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    framework = importlib.import_module(module)
    hvd = importlib.import_module(f"horovod.{module}")
    hvd.init()
    if missing := [part for part in parts if not getattr(hvd, f"{part}_built")()]:
        sys.exit(f"Error: Horovod was built without {missing}")
    check_a_sum(module, framework, hvd)
    check_a_step(module, framework, hvd)


if __name__ == "__main__":
    main(*sys.argv[1:])
