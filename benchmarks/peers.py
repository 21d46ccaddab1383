"""What our scripts are measured against: copies of them, with a few lines changed.

So model, data and batch stay the same. The textbook has none of our tunings, and DDP has them all.
"""

from __future__ import annotations

import re
from pathlib import Path

from hvdbook import catalog
from hvdbook.errors import UserError

WRAP_IN_DDP = """\
    import torch.distributed as dist
    store = f"file://{args.output_dir.absolute()}/store"
    args.output_dir.mkdir(parents=True, exist_ok=True)
    dist.init_process_group("gloo", store, rank=hvd.rank(), world_size=hvd.size())
    options = {"gradient_as_bucket_view": True, "broadcast_buffers": False}
    model = nn.parallel.DistributedDataParallel(model, **options)
    optimizer = SGD([decayed, spared], lr=args.lr, momentum=args.momentum)
"""
# For a script and a peer: the example to copy, and patterns that must match once in it.
EDITS: dict[tuple[str, str], tuple[str, dict[str, str]]] = {
    ("pytorch_mnist", "textbook"): ("pytorch_mnist", {", groups=1": ""}),
    ("pytorch_mnist", "ddp"): ("pytorch_ddp_mnist", {}),
    ("pytorch_fast_mnist", "ddp"): (
        "pytorch_ddp_mnist",
        {r"(?s)def build_model.*?\n\n\n": "BUILD_MODEL"},
    ),
    # Alone, Horovod's wrappers skip the allreduce. These two scripts would still call it.
    ("pytorch_fast_mnist", "limit"): (
        "pytorch_fast_mnist",
        {r"hvd\.allreduce_\(sent, .*?\)": "sent"},
    ),
    ("keras_mnist", "limit"): (
        "keras_mnist",
        {r"hvd\.grouped_allreduce\(present, .*?\)": "present"},
    ),
    ("gluon_mnist", "textbook"): ("gluon_mnist", {", num_groups=1": ""}),
    ("module_mnist", "textbook"): (
        "module_mnist",
        {", num_groups=1": "", r"    sgd\.aggregate_num = .*\n": ""},
    ),
    # Under Keras 3, hvd.DistributedOptimizer averages nothing. This is what it did before.
    ("keras_mnist", "textbook"): (
        "keras_mnist",
        {
            r"os\.environ\.setdefault\(.TF_ENABLE_ONEDNN_OPTS.*\n": "",
            r"iter\(hvd\.grouped_allreduce\(present, .*": "map(hvd.allreduce, present)",
        },
    ),
    ("pytorch_imagenet", "textbook"): (
        "pytorch_imagenet",
        {r" +groups=.*\n": "", r".*HOROVOD_DISABLE_GROUP_FUSION.*\n": ""},
    ),
    # Horovod still sums the metrics, once an epoch, and its thread sleeps in between.
    ("pytorch_imagenet", "ddp"): (
        "pytorch_imagenet",
        {
            r"(?s)    optimizer = hvd\.DistributedOptimizer\(.*?\n    \)\n": WRAP_IN_DDP,
            r"optimizer\.synchronize\(\)\n +with optimizer\.skip_synchronize\(\):\n +": "",
        },
    ),
}


def write(name: str, peer: str, folder: Path) -> catalog.Script:
    original, edits = EDITS[name, peer]
    source = catalog.find_example(original)
    text, ours = source.path.read_text(), catalog.find_example(name).path.read_text()
    for pattern, replacement in edits.items():
        if replacement == "BUILD_MODEL":
            (replacement,) = re.findall(pattern, ours)
        text, count = re.subn(pattern, replacement, text)
        if count != 1:
            raise UserError(f"{pattern!r} matches {count} times in {original}. Mend peers.py.")
    (path := folder / f"{name}_{peer}.py").write_text(text)
    return catalog.Script(path, source.framework)
