"""Loads --weights: a checkpoint, or a file of plain Keras."""

from __future__ import annotations

import warnings
from argparse import Namespace

import keras
import numpy as np

from hvd_utils.images.datasets import DEVIATION
from hvd_utils.images.weights import matching_weights, with_weights
from hvd_utils.keras.files import read_record


def load_weights(model: keras.Model, classes: int, args: Namespace) -> None:
    """Only rank 0 reads the file, so a broadcast must follow."""
    with_weights(args, lambda: load_matching(model, classes, args))


def load_matching(model: keras.Model, classes: int, args: Namespace) -> None:
    """Keras does not report skipped weights, so fill the model with NaN and see which remain."""
    fresh = model.get_weights()
    model.set_weights([np.full_like(array, np.nan) for array in fresh])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        model.load_weights(args.weights, skip_mismatch=True)
    filled = [weight for weight in model.weights if not np.isnan(weight.numpy()).any()]
    ours = {weight.path: weight.shape for weight in model.weights}
    theirs = {weight.path: weight.shape for weight in filled}
    loaded = matching_weights(ours, theirs, classes, args)
    for weight, array in zip(model.weights, fresh):
        if weight.path not in loaded:
            weight.assign(array)
    if "format" not in read_record(args.weights):  # a checkpoint has the scaling of its training
        complete_input_scaling(model)


def normalization_layers(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in model.layers if isinstance(layer, keras.layers.Normalization)]


def complete_input_scaling(model: keras.Model) -> None:
    """The published EfficientNets store ImageNet's deviation in place of its variance.

    Keras makes up for that with an extra layer, but only when it downloads the weights itself.
    """
    for layer in normalization_layers(model):
        if layer.weights and np.allclose(layer.adapt_variance.numpy(), DEVIATION):
            layer.adapt_variance.assign(np.square(DEVIATION))


def refresh_input_scaling(model: keras.Model) -> None:
    """Normalization computes with a copy of its weights, which a stock broadcast does not set."""
    for layer in normalization_layers(model):
        layer.finalize_state()
