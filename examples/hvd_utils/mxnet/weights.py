"""Reads --weights: a checkpoint, or a .params file from save_parameters or export."""

from __future__ import annotations

from argparse import Namespace

from mxnet.gluon import Block

from hvd_utils.images.weights import matching_weights, with_weights
from hvd_utils.mxnet.files import read_checkpoint, shapes
from hvd_utils.mxnet.state import entries_of, refresh


def load_weights(model: object, classes: int, args: Namespace, net: Block | None = None) -> None:
    """Load the weights on rank 0. The script's broadcast takes them to the other ranks.

    For a module, `net` is the block that its symbol came from.
    """

    def load() -> None:
        arrays = entries_of(model)
        names = names_by_position(model if net is None else net)
        saved = read_checkpoint(args.weights)["model"]
        saved = {names.get(name, name): array for name, array in saved.items()}
        for name in matching_weights(shapes(arrays), shapes(saved), classes, args):
            saved[name].copyto(arrays[name])
        refresh(model)

    with_weights(args, load)


def names_by_position(net: Block) -> dict[str, str]:
    """save_parameters names a weight by its position in the network, and export by its own name."""
    return {position: weight.name for position, weight in net._collect_params_with_prefix().items()}
