"""The baselines (peers) for our scripts: copies of the scripts, edited at a few marks.

Model, data and batch size therefore stay the same. The textbook baseline has none of our tuning,
and the DDP baseline has all of it.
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
    return copy.replace("model", example("pytorch_fast_mnist").statement("model"))


def with_an_allreduce_for_each_gradient(copy: Copy) -> Copy:
    """As hvd.DistributedOptimizer makes them, at its defaults."""
    copy.remove("tuning")
    return copy.replace_call("allreduce", "hvd.grouped_allreduce", "map(hvd.allreduce, {0})")


def averaged_by_ddp(copy: Copy) -> Copy:
    """Horovod still sums the metrics, once an epoch, and its thread sleeps in between."""
    return copy.replace("averaging", WRAP_IN_DDP)


# For a script and a peer: the example to copy, and what to change in it.
EDITS: dict[tuple[str, str], tuple[str, Callable[[Copy], Copy]]] = {
    ("pytorch_mnist", "textbook"): (
        "pytorch_mnist",
        lambda copy: copy.drop_keyword("averaging", "groups"),
    ),
    ("pytorch_mnist", "ddp"): ("pytorch_ddp_mnist", lambda copy: copy),
    ("pytorch_fast_mnist", "ddp"): ("pytorch_ddp_mnist", with_the_fast_model),
    # On one rank, Horovod's wrappers skip the allreduce. These two scripts would still call it.
    ("pytorch_fast_mnist", "limit"): (
        "pytorch_fast_mnist",
        lambda copy: copy.replace_call("allreduce", "hvd.allreduce_", "{0}"),
    ),
    ("keras_mnist", "limit"): (
        "keras_mnist",
        lambda copy: copy.replace_call("allreduce", "hvd.grouped_allreduce", "{0}"),
    ),
    ("gluon_mnist", "textbook"): (
        "gluon_mnist",
        lambda copy: copy.drop_keyword("averaging", "num_groups"),
    ),
    ("module_mnist", "textbook"): (
        "module_mnist",
        lambda copy: copy.drop_keyword("averaging", "num_groups").remove("tuning"),
    ),
    ("keras_mnist", "textbook"): ("keras_mnist", with_an_allreduce_for_each_gradient),
    ("pytorch_imagenet", "textbook"): (
        "pytorch_imagenet",
        lambda copy: copy.drop_keyword("averaging", "groups").remove("tuning"),
    ),
    ("pytorch_imagenet", "ddp"): ("pytorch_imagenet", averaged_by_ddp),
}


def write(name: str, peer: str, folder: Path) -> catalog.Script:
    original, edit = EDITS[name, peer]
    path = folder / f"{name}_{peer}.py"
    path.write_text(edit(example(original)).text)
    return catalog.Script(path, catalog.find_example(original).framework)
