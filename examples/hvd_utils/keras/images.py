"""Takes batches of images from the loader to a Keras model."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import keras
import tensorflow as tf

from hvd_utils import devices
from hvd_utils.images.loader import Batch, ThreadedLoader


def as_dataset(loader: ThreadedLoader, args: Namespace) -> tf.data.Dataset:
    """The training batches, with the fixed shapes that XLA needs."""
    samples = args.batch_size * args.batches_per_allreduce
    signature = Batch(
        images=tf.TensorSpec((samples, args.image_size, args.image_size, 3), "uint8"),
        labels=tf.TensorSpec((samples,), "int64"),
    )
    batches = tf.data.Dataset.from_generator(loader.__iter__, output_signature=signature)
    options = tf.data.Options()
    options.autotune.enabled = False  # it has nothing to tune, and can delay fit's end by a minute
    return batches.prefetch(1).with_options(options)


def mixed_policy() -> str:
    capability = None
    for gpu in tf.config.get_visible_devices("GPU"):
        capability = tf.config.experimental.get_device_details(gpu)["compute_capability"]
    return f"mixed_{devices.choose_half_precision(capability)}"


class PixelModel(keras.Model):
    """Predicts from uint8 images, which are a quarter of the size to copy to the GPU.

    It is saved as an ordinary model, so that the file opens in plain Keras.
    """

    @classmethod
    def of(cls, model: keras.Model, args: Namespace) -> Any:
        if hasattr(model, "inputs"):  # reuse its layers, so that its weights files still load
            wrapped = cls(model.inputs[0], model.outputs[0])
        else:
            images = keras.Input((args.image_size, args.image_size, 3))
            wrapped = cls(images, model(images))
        wrapped.preprocess = getattr(model, "preprocess", tf.identity)
        wrapped.args = args
        return wrapped

    def predict_step(self, data: Any, training: bool = False) -> tf.Tensor:
        images, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        inputs = self.preprocess(tf.cast(images, "float32"))
        return tf.cast(self(inputs, training=training), "float32")

    def save(self, *arguments: Any, **options: Any) -> None:
        keras.Model(self.input, self.output).save(*arguments, **options)

    def to_json(self, **options: Any) -> str:
        return keras.Model(self.input, self.output).to_json(**options)
