"""A loop under tf.function, for Keras 2 and 3, that broadcasts after its first step. It has token
ids in a dictionary, dropout, a frozen layer, BatchNorm, a schedule, and control flow in a layer."""

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf

IS_KERAS_2 = not hasattr(tf.keras, "ops")
layers = tf.keras.layers


class Tagger(tf.keras.Model):
    def __init__(self):
        super().__init__()
        self.words = layers.Embedding(50, 8)
        self.mixer = layers.Dense(8, trainable=False)
        self.norm = layers.BatchNormalization()
        self.dropout = layers.Dropout(0.3)
        self.head = layers.Dense(2)

    def call(self, batch, training=False):
        mean = tf.reduce_mean(self.words(batch["ids"]), 1)
        if IS_KERAS_2 and tf.reduce_max(mean) > 100:  # only Keras 2 makes graph code of an `if`
            mean = mean / 100
        return self.head(self.dropout(self.norm(self.mixer(mean)), training=training))


hvd.init()
ids = np.random.default_rng(0).integers(0, 50, (480, 12))
data = tf.data.Dataset.from_tensor_slices(({"ids": ids}, ids[:, 0] % 2))
data = data.shard(hvd.size(), hvd.rank())
model = Tagger()
model({"ids": ids[:1]})
schedule = tf.keras.optimizers.schedules.CosineDecay(0.01 * hvd.size(), 100)
optimizer = tf.keras.optimizers.Adam(schedule)


@tf.function
def step(batch, labels, is_first):
    with tf.GradientTape() as tape:
        logits = model(batch, training=True)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
    tape = hvd.DistributedGradientTape(tape)
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables))
    if is_first:
        hvd.broadcast_variables(model.weights, root_rank=0)


for epoch in range(3):
    for number, (batch, labels) in enumerate(data.shuffle(480).batch(20)):
        step(batch, labels, is_first=epoch == number == 0)
if hvd.rank() == 0:
    tf.train.Checkpoint(model=model).save("checkpoints/last")
