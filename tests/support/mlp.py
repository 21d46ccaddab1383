"""The recipes' network and its training on one process, in plain NumPy."""

import functools

import numpy as np

from tests.support import idx


@functools.cache
def digits(split="train"):
    arrays = idx.sample()
    images = arrays[f"{split}-images-idx3-ubyte"].reshape(-1, 784) / 255
    return images, arrays[f"{split}-labels-idx1-ubyte"]


@functools.cache
def numbers():
    return {np.rint(row * 255).astype(np.uint8).tobytes(): n for n, row in enumerate(digits()[0])}


def identify(images):
    """Which training samples these are. Padding and validation images are left out."""
    keys = (row.tobytes() for row in np.rint(np.asarray(images) * 255).astype(np.uint8))
    return [numbers()[key] for key in keys if key in numbers()]


def distance(ours, theirs, start=None):
    """Between two lists of arrays, relative to how far the second has come from the start."""
    a, b = (np.concatenate([np.ravel(x) for x in arrays]) for arrays in (ours, theirs))
    origin = 0 if start is None else np.concatenate([np.ravel(x) for x in start])
    return np.linalg.norm(a - b) / np.linalg.norm(b - origin)


class Network:
    """Weights are outputs by inputs. The optimizer is PyTorch's SGD, with a momentum of 0.9."""

    def __init__(self, weights):
        self.start = [np.array(weight, float) for weight in weights]
        self.weights = [weight.copy() for weight in self.start]
        self.momentum = [np.zeros_like(weight) for weight in self.start]
        self.losses = []  # of each sample that it has trained on

    def forward(self, images, labels):
        w1, b1, w2, b2 = self.weights
        hidden = np.maximum(images @ w1.T + b1, 0)
        odds = np.exp(hidden @ w2.T + b2)
        chances = odds / odds.sum(1, keepdims=True)
        return hidden, chances, -np.log(chances[np.arange(len(labels)), labels])

    def gradients(self, samples, divisor=None):
        """Of the mean loss, or of the summed loss over the divisor."""
        images, labels = (array[list(samples)] for array in digits())
        hidden, chances, losses = self.forward(images, labels)
        self.losses += list(losses)
        outer = (chances - np.eye(10)[labels]) / (divisor or len(labels))
        inner = outer @ self.weights[2] * (hidden > 0)
        return [inner.T @ images, inner.sum(0), outer.T @ hidden, outer.sum(0)]

    def step(self, gradients, lr, clip=np.inf, wd=0):
        """Returns the gradient's norm before the clipping."""
        norm = np.sqrt(sum(np.square(gradient).sum() for gradient in gradients))
        for weight, momentum, gradient in zip(self.weights, self.momentum, gradients):
            momentum[...] = 0.9 * momentum + gradient * min(1, clip / norm) + wd * weight
            weight -= lr * momentum
        return norm

    def score(self):
        images, labels = digits("t10k")
        _, chances, losses = self.forward(images, labels)
        return losses.mean(), (chances.argmax(1) == labels).mean()

    def distance(self, weights):
        return distance(weights, self.weights, self.start)
