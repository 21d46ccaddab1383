"""An elastic job: it starts alone, adds a worker to its file of hosts, and then loses the first."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import horovod.tensorflow.keras as hvd
import numpy as np
import tensorflow as tf
from horovod.tensorflow import allgather_object

hvd.init()
is_the_first = hvd.size() == 1
rows = np.random.default_rng().normal(size=(6, 3)).astype("float32")
model = tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Dense(1)])
optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.Adam(0.1), backward_passes_per_step=2)
model.compile(optimizer, "mse")


def values():
    return [variable.numpy().tolist() for variable in [*model.weights, *optimizer.variables]]


@hvd.elastic.run
def train(state):
    if state.together == 3:
        print(json.dumps({"restored": values()}), flush=True)
        return
    while True:
        if hvd.size() == 1:
            Path(sys.argv[1]).write_text("localhost:1\n127.0.0.1:1\n")
            time.sleep(0.5)
        model.fit(rows, np.ones((6, 1)), batch_size=2, verbose=0)
        state.together += hvd.size() == 2
        if state.together == 4:  # the other has taken steps that are not committed
            if is_the_first:
                os.kill(os.getpid(), signal.SIGKILL)
            model.fit(rows, np.ones((6, 1)), batch_size=2, verbose=0)
        state.commit()
        if hvd.size() == 2:
            print(json.dumps({"committed": allgather_object(values())}), flush=True)


train(hvd.elastic.KerasState(model, together=0))
