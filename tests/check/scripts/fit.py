"""Keras's fit() on NumPy arrays, in the way that the first word names."""

import sys

import horovod.tensorflow.keras as hvd
import numpy as np
import tensorflow as tf

keras = tf.keras
way = sys.argv[1]
hvd.init()
if way == "mixed-precision":
    keras.mixed_precision.set_global_policy("mixed_float16")

points = np.random.default_rng(0).normal(size=(512, 6)).astype("float32")[hvd.rank() :: hvd.size()]
left, right = keras.Input((4,), name="left"), keras.Input((2,), name="right")
hidden = keras.layers.Dense(16, activation="relu")(keras.layers.Concatenate()([left, right]))
hidden = keras.layers.Dropout(0.2)(keras.layers.BatchNormalization()(hidden))
model = keras.Model({"left": left, "right": right}, keras.layers.Dense(1, dtype="float32")(hidden))

family = keras.optimizers.legacy if way == "legacy" else keras.optimizers
optimizer = hvd.DistributedOptimizer(
    family.Adam(0.001 * hvd.size()), backward_passes_per_step=2 if way == "accumulation" else 1
)
model.compile(
    optimizer,
    "mse",
    run_eagerly=way == "eager",
    steps_per_execution=4 if way == "several-steps" else 1,
)
callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
callbacks.append(hvd.callbacks.MetricAverageCallback())
callbacks.append(keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=0.1))
if hvd.rank() == 0:
    callbacks.append(keras.callbacks.ModelCheckpoint("model.keras"))
inputs = {"left": points[:, :4], "right": points[:, 4:]}
model.fit(inputs, points.sum(1), 16, epochs=4, validation_split=0.25, callbacks=callbacks)
