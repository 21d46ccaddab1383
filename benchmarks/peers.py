"""The baselines (peers) for our scripts: copies of the scripts, with a few statements changed.

Model, data and batch size therefore stay the same. The textbook baseline has none of our tuning,
and the DDP baseline has all of it. A script that has no tuning is its own textbook baseline.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from benchmarks.edits import Copy
from hvdbook.content import catalog


def example(name: str) -> Copy:
    return Copy(catalog.find_example(name).path)


def with_the_fast_model(copy: Copy) -> Copy:
    place = "build_model: return"
    return copy.replace(place, example("pytorch_fast_mnist").statement(place))


def with_channels_first(copy: Copy) -> Copy:
    inputs = "normalise(images, MEAN, DEVIATION).contiguous()"
    return copy.replace("forward: logits = model", f"logits = model({inputs})")


# For a script and a peer: the example to copy, and what to change in it.
EDITS: dict[tuple[str, str], tuple[str, Callable[[Copy], Copy]]] = {
    ("pytorch_mnist", "ddp"): ("pytorch_ddp_mnist", lambda copy: copy),
    ("pytorch_fast_mnist", "ddp"): ("pytorch_ddp_mnist", with_the_fast_model),
    # On one rank, Horovod's wrappers skip the allreduce. This script would still call it.
    ("pytorch_fast_mnist", "limit"): (
        "pytorch_fast_mnist",
        lambda copy: copy.replace_call("hvd.allreduce_", "hvd.allreduce_", "{0}"),
    ),
    ("keras_mnist", "textbook"): ("keras_mnist", lambda copy: copy.remove("TF_ENABLE_ONEDNN_OPTS")),
    ("pytorch_imagenet", "textbook"): ("pytorch_imagenet", with_channels_first),
    ("pytorch_imagenet", "ddp"): ("pytorch_ddp_imagenet", lambda copy: copy),
}


def write(name: str, peer: str, folder: Path) -> catalog.Script:
    original, edit = EDITS[name, peer]
    path = edit(example(original)).save(folder / f"{name}_{peer}.py")
    return catalog.Script(path, catalog.find_example(original).framework)
