"""The baselines (peers) for our scripts: copies of the scripts, with a few statements changed.

Model, data and batch size therefore stay the same. The textbook baseline has none of our tuning,
and the DDP baseline has all of it. A script that has no tuning is its own textbook baseline.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from benchmarks.edits import Copy
from hvdbook.content import catalog

WRAP_IN_DDP = """\
import torch.distributed as dist
store = f"file://{args.output_dir.absolute()}/store"
args.output_dir.mkdir(parents=True, exist_ok=True)
dist.init_process_group("gloo", store, rank=hvd.rank(), world_size=hvd.size())
options = {"gradient_as_bucket_view": True, "broadcast_buffers": False}
model = nn.parallel.DistributedDataParallel(model, **options)
"""


def example(name: str) -> Copy:
    return Copy(catalog.find_example(name).path)


def with_the_fast_model(copy: Copy) -> Copy:
    place = "build_model: return"
    return copy.replace(place, example("pytorch_fast_mnist").statement(place))


def without_groups(copy: Copy) -> Copy:
    return copy.drop_keyword("hvd.DistributedOptimizer", "groups").remove("DISABLE_GROUP_FUSION")


def averaged_by_ddp(copy: Copy) -> Copy:
    """Horovod still sums the metrics and looks for SIGTERM. Its thread sleeps in between."""
    return copy.replace("hvd.DistributedOptimizer", WRAP_IN_DDP)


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
    ("pytorch_imagenet", "textbook"): ("pytorch_imagenet", without_groups),
    ("pytorch_imagenet", "ddp"): ("pytorch_imagenet", averaged_by_ddp),
}


def write(name: str, peer: str, folder: Path) -> catalog.Script:
    original, edit = EDITS[name, peer]
    path = edit(example(original)).save(folder / f"{name}_{peer}.py")
    return catalog.Script(path, catalog.find_example(original).framework)
