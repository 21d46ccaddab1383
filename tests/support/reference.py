"""The examples' network in plain NumPy, as a yardstick that owes nothing to a framework."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

LAYERS = {
    "conv1": (16, 1, 5, 5),
    "conv2": (32, 16, 5, 5),
    "dense1": (128, 512),
    "dense2": (10, 128),
}


def random_weights(seed, scale=1.0):
    """Channels first, outputs before inputs."""
    rng, weights = np.random.default_rng(seed), {}
    for layer, shape in LAYERS.items():
        weights[f"{layer}_weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        weights[f"{layer}_bias"] = rng.normal(0, 0.1, shape[0])
    return {name: (scale * array).astype(np.float32) for name, array in weights.items()}


def score(weights, images, labels):
    """Mean loss and accuracy."""
    x = images[:, None]
    for layer in ("conv1", "conv2"):
        windows = sliding_window_view(x, (5, 5), axis=(2, 3))
        x = np.einsum("nchwij,ocij->nohw", windows, weights[f"{layer}_weight"], optimize=True)
        x = np.maximum(x + weights[f"{layer}_bias"][:, None, None], 0)
        count, channels, side, _ = x.shape
        x = x.reshape(count, channels, side // 2, 2, side // 2, 2).max(axis=(3, 5))
    x = np.maximum(x.reshape(len(x), -1) @ weights["dense1_weight"].T + weights["dense1_bias"], 0)
    logits = x @ weights["dense2_weight"].T + weights["dense2_bias"]
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(labels)), labels]
    return losses.mean(), (logits.argmax(1) == labels).mean()
