"""An elastic job with Keras's fit: workers leave and arrive, and each sample is used once.

    python3 -m hvdbook run keras_elastic --no-cuda -np 3

Each worker prints its process id. Kill one, and the others finish the job. Expect about 93% on the
shipped sample. It does not run on stock Horovod, whose KerasState needs Keras 2. The pattern is in
train and Progress.
"""

from __future__ import annotations

import os
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from pathlib import Path

os.environ["KERAS_BACKEND"] = "tensorflow"  # override ~/.keras: Horovod needs TensorFlow
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # hide TensorFlow's notices on every rank

import horovod.tensorflow as hvd
import keras
import numpy as np
import tensorflow as tf
from horovod.common.exceptions import HostsUpdatedInterrupt
from horovod.tensorflow.keras.elastic import KerasState

from hvd_utils import flags, guards
from hvd_utils.arrays import Split
from hvd_utils.elastic import check_workers, claim_gpu, write_results
from hvd_utils.keras.recipes import MODEL, pin_device, save_weights, score_on
from hvd_utils.keras.schedule import scale_momentum
from hvd_utils.keras.training import weights_of
from hvd_utils.recipes import load_digits


def main() -> None:
    args = parse_args()
    hvd.init()  # Horovod 1/5: init.
    pin_device(hvd.local_rank(), args.no_cuda, claim_gpu)  # Horovod 2/5: pin the device.
    keras.utils.set_random_seed(hvd.rank())
    model = build_model()
    # Horovod 4/5: average gradients.
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(args.lr, momentum=0.9))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=False)  # XLA cannot compile Horovod's ops
    model.optimizer.build(model.trainable_variables)  # a new worker needs momentum to sync into
    state = KerasState(
        model,
        history=[],  # the metrics of each finished epoch
        done=0,  # samples done in this epoch
        loss=0.0,  # the summed loss of those samples
        folder=args.output_dir,
    )
    # Horovod: call no collective before train, or new workers will deadlock.
    train(state, load_digits("train"), load_digits("t10k"), args)


# ---- Model ----
def build_model() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((784,)),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10),
        ]
    )


def save_model(state: KerasState) -> None:
    """Any worker may become rank 0, so everything that is written comes from the state."""
    save_weights(state.model, state.folder / MODEL)


# ---- Data ----
def rest_of_the_epoch(data: Split, batch_size: int, epoch: int, done: int) -> tf.data.Dataset:
    """This rank's batches. Zero-weight samples pad the last step, so that all ranks take it."""
    order = np.random.default_rng(epoch).permutation(len(data.labels))  # Horovod: same on all ranks
    rest = order[done:]
    filling = -len(rest) % (hvd.size() * batch_size)
    mine = slice(hvd.rank(), None, hvd.size())
    samples = np.pad(rest, (0, filling))[mine]
    weights = np.pad(np.ones(len(rest), np.float32), (0, filling))[mine]
    arrays = data.images[samples], data.labels[samples], weights
    return tf.data.Dataset.from_tensor_slices(arrays).batch(batch_size, drop_remainder=True)


# ---- Training ----
@hvd.elastic.run  # Horovod 5/5: broadcast. This restarts from rank 0's state if workers change.
def train(state: KerasState, data: Split, validation: Split, args: Namespace) -> None:
    # Horovod 3/5: scale the learning rate. The number of workers may have changed.
    set_learning_rate(state.model.optimizer, args.lr * hvd.size())
    check_workers(state, MODEL)  # exits if the folder holds another run
    write_results(state, save_model)  # the last rank 0 may have left after a commit, before writing

    while len(state.history) < args.epochs:
        # Horovod: the state counts samples, not steps, so it is valid for any number of workers.
        batches = rest_of_the_epoch(data, args.batch_size, len(state.history), state.done)
        progress = Progress(state, len(data.labels), args)
        state.model.fit(batches, callbacks=[progress], shuffle=False, verbose=0)
        end_epoch(state, validation)
        commit(state)
        write_results(state, save_model)
    guards.check_replicas(weights_of(state.model))


def set_learning_rate(optimizer: keras.Optimizer, learning_rate: float) -> None:
    """Keras's SGD keeps the learning rate inside its momentum, so rescale that too."""
    scale_momentum(optimizer, learning_rate / optimizer.learning_rate)
    optimizer.learning_rate = learning_rate


class Progress(keras.callbacks.Callback):
    """Counts the samples trained on, and commits. The dataset cannot count, as it prefetches."""

    def __init__(self, state: KerasState, count: int, args: Namespace):
        super().__init__()
        self.state = state
        self.count = count
        self.args = args
        self.done_before = state.done
        self.loss_before = state.loss

    def on_train_batch_end(self, batch: int, logs: dict) -> None:
        my_samples = (batch + 1) * self.args.batch_size
        done = min(self.done_before + hvd.size() * my_samples, self.count)
        if (batch + 1) % self.args.commit_interval and done < self.count:
            return
        my_loss = tf.constant(logs["loss"] * my_samples, tf.float64)  # Keras gives the mean so far
        self.state.loss = self.loss_before + float(hvd.allreduce(my_loss, op=hvd.Sum, name="loss"))
        self.state.done = done
        if done < self.count:  # train() makes the last commit of an epoch
            commit(self.state)


def commit(state: KerasState) -> None:
    """Horovod: a failure rolls back to the last commit, and new workers join at a commit."""
    try:
        state.commit()
    except HostsUpdatedInterrupt:  # always sync, as a new worker may have replaced an old one
        raise HostsUpdatedInterrupt(skip_sync=False) from None


def end_epoch(state: KerasState, validation: Split) -> None:
    metrics = {
        "epoch": len(state.history) + 1,
        "world_size": hvd.size(),
        "train_loss": state.loss / state.done,
        **score_on(state.model, *validation),
    }
    state.history = [*state.history, metrics]  # a new list: the last commit holds the old one
    state.done = 0
    state.loss = 0.0


# ---- Flags ----
def parse_args() -> Namespace:
    run = flags.new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--commit-interval", type=int, default=10, help="steps between commits")
    add("--output-dir", type=Path, default=run, help="folder for metrics.jsonl and the model")
    add("--epochs", type=int, default=30, help="passes over the data")
    add("--batch-size", type=int, default=64, help="samples per process in a batch")
    add("--lr", type=float, default=0.02, help="learning rate for one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    flags.check_flags(parser, args)
    flags.require_positive(parser, args, "commit_interval")
    return args


if __name__ == "__main__":
    main()
