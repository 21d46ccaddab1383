"""Classifies one image with a checkpoint of keras_mnist or keras_imagenet. It needs no Horovod.

    python keras_predict.py runs/my-run/checkpoint-best.weights.h5 photo.jpg

The checkpoint describes its own model, so this also works after you have changed build_model.
Keep the folder hvd_utils beside this file.
"""

from __future__ import annotations

import os

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # hide TensorFlow's notices

import keras
import numpy as np

from hvd_utils.files import using
from hvd_utils.images import prediction
from hvd_utils.keras import zoo
from hvd_utils.keras.files import read_record


def main() -> None:
    args = prediction.parse_args("Classify one image with a checkpoint.")
    with using(args.checkpoint):
        saved = read_record(args.checkpoint)
        about = prediction.read_about(saved)
        model = build_model(saved.get("architecture"), about["model"])
        model.load_weights(args.checkpoint)

    images = prediction.prepare_image(args.image, about)
    if "channels" in about:  # some families of models take blue first
        images = images[..., about["channels"]]
    if len(about["mean"]) == 1:  # keras_mnist's model takes images without an axis of channels
        images = images[..., 0]
    logits = model(images, training=False)
    prediction.print_top_classes(np.asarray(logits[0], np.float32), about)


def build_model(architecture: dict | None, name: str) -> keras.Model:
    """If your model has classes of your own, return the training script's model here instead."""
    advice = "Build it in build_model of keras_predict.py"
    if not architecture:
        raise ValueError(f"its model has no config. {advice}")
    # A few families of models have layers of their own.
    family = vars(zoo.family_of(name)) if name in zoo.BUILDERS else {}
    layers = {title: each for title, each in family.items() if is_layer_class(each)}
    try:  # in safe mode, Keras refuses code that is stored in the file, such as a Lambda layer's
        return keras.saving.deserialize_keras_object(architecture, layers, safe_mode=True)
    except (TypeError, ValueError) as error:
        raise ValueError(f"its model needs code that is not part of Keras. {advice}") from error


def is_layer_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, keras.Layer)


if __name__ == "__main__":
    main()
