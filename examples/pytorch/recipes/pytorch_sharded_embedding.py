"""A sharded embedding: the table is split over the ranks, and the dense layers are replicated.

    python3 -m hvdbook run pytorch_sharded_embedding --no-cuda

Expect about 78% at telling three authors apart, by their words and pairs of words. For your own
texts, pass --data FILE.csv. It needs Python 3.10 and chardet 7. The pattern is in ShardedEmbedding
and main.
"""

from __future__ import annotations

import math
import re
import sys
import zlib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import horovod.torch as hvd
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Optimizer

from hvd_utils import flags, guards, ranks, recipes
from hvd_utils.files import using
from hvd_utils.metrics import Sums, means
from hvd_utils.pytorch.files import save_torch
from hvd_utils.pytorch.recipes import pin_device
from hvd_utils.pytorch.training import weights_of
from hvd_utils.texts.tables import TABLE_ADVICE, hold_out, read_table

WIDTH = 16  # the embedding dimension
FEATURES = 128  # the maximum number of ids per text
NO_ID = -1  # pads shorter texts
MOST_TEXTS = 1_000_000  # their ids are sent as one object, which must stay below 2 GiB


def main() -> None:
    args = parse_args()
    hvd.init()  # Horovod 1/5: init.
    device = pin_device(hvd.local_rank(), args.no_cuda)  # Horovod 2/5: pin the device.
    folder = recipes.open_folder(args.output_dir)
    path = args.data or flags.find_sample(__file__, "text-sample") / "authors.csv"
    data = ranks.on_rank_0(partial(load_data, path, args.rows), "table")
    training, validation = hold_out(len(data.targets))
    torch.manual_seed(hvd.rank())
    model = Classifier(args.rows, len(data.classes)).to(device)

    # Horovod 3/5: scale the learning rate.
    dense_optimizer = SGD(model.dense.parameters(), lr=args.lr * hvd.size(), momentum=0.9)
    table_optimizer = SGD(model.table.parameters(), lr=args.table_lr * hvd.size())
    # Horovod 4/5: average gradients. Only the dense layers are replicated. Averaging or
    # broadcasting the table would mix unrelated rows.
    dense_optimizer = hvd.DistributedOptimizer(dense_optimizer, model.dense.named_parameters())
    optimizers = [dense_optimizer, table_optimizer]
    # Horovod 5/5: broadcast.
    hvd.broadcast_parameters(model.dense.state_dict(), root_rank=0)

    for epoch in range(args.epochs):
        losses = []
        for batch in shard(len(training), args.batch_size, epoch):
            losses.append(take_step(model, optimizers, *data.batch(training[batch], device)))
        train_loss = hvd.allreduce(torch.stack(losses).mean(), name="loss").item()
        scores = evaluate(model, data, validation, args.batch_size)
        if hvd.rank() == 0:
            metrics = {"epoch": epoch + 1, "world_size": hvd.size(), "train_loss": train_loss}
            megabytes = model.table.shard.weight.nbytes / 1e6
            recipes.log_epoch(folder, metrics | scores | {"table_megabytes": megabytes})
    guards.check_replicas(weights_of(model.dense))
    save_shards(model, data.classes, folder)


# ---- Model ----
class ShardedEmbedding(nn.Module):
    """With N ranks, rank i % N holds row i, so neighbouring ids go to different ranks."""

    def __init__(self, rows: int):
        super().__init__()
        my_rows = len(range(hvd.rank(), rows, hvd.size()))
        zeros = torch.zeros(my_rows, WIDTH)  # so a word that training never saw adds nothing
        self.shard = nn.Embedding.from_pretrained(zeros, freeze=False, sparse=True)

    def forward(self, ids: Tensor) -> Tensor:
        """Look up a row for each id. Horovod: every rank must call this, even with no ids."""
        wanted, places = ids.unique(return_inverse=True)  # ask for each row once
        owners = wanted % hvd.size()
        by_owner = owners.argsort()
        counts = owners.bincount(minlength=hvd.size()).tolist()

        # Horovod: send each id to the rank that owns it. The counts differ, so splits are uneven.
        asked, asked_counts = hvd.alltoall(wanted[by_owner], counts, name="ids")
        rows = self.shard(asked // hvd.size())
        # Horovod: return the rows with the splits just received. Gradients flow the opposite way.
        answers, _ = hvd.alltoall(rows, asked_counts, name="rows")

        # Horovod: a row receives the sum of all ranks' gradients. Divide, to get their mean.
        if rows.requires_grad:
            rows.register_hook(lambda gradient: gradient / hvd.size())
        in_order = answers[by_owner.argsort()]
        return in_order[places]


class Classifier(nn.Module):
    """Adds up a text's rows, and classifies the sum."""

    def __init__(self, rows: int, classes: int):
        super().__init__()
        self.table = ShardedEmbedding(rows)
        self.dense = nn.Sequential(nn.Linear(WIDTH, 32), nn.Tanh(), nn.Linear(32, classes))

    def forward(self, ids: Tensor) -> Tensor:
        texts, positions = (ids != NO_ID).nonzero(as_tuple=True)
        rows = self.table(ids[texts, positions])
        sums = rows.new_zeros(len(ids), WIDTH).index_add(0, texts, rows)
        return self.dense(sums)


# ---- Data ----
class Data(NamedTuple):
    ids: np.ndarray  # a row for each text
    targets: np.ndarray
    classes: list[str]

    def batch(self, texts: np.ndarray, device: torch.device) -> list[Tensor]:
        return [torch.from_numpy(array[texts]).to(device) for array in (self.ids, self.targets)]


def load_data(path: Path, rows: int) -> Data:
    with using(path, TABLE_ADVICE):
        texts, labels = read_table(path)
        if len(texts) > MOST_TEXTS:
            raise ValueError(f"it has more than {MOST_TEXTS:,} rows")
    ids = np.full((len(texts), FEATURES), NO_ID)
    for number, text in enumerate(texts):
        words = re.findall(r"\w+", text.lower())[: FEATURES // 2]
        features = words + [f"{first} {second}" for first, second in zip(words, words[1:])]
        # Horovod: do not use hash(), whose result differs between processes.
        ids[number, : len(features)] = [zlib.crc32(each.encode()) % rows for each in features]
    classes, targets = np.unique(labels, return_inverse=True)
    return Data(ids, targets, classes.tolist())


def shard(count: int, batch_size: int, epoch: int) -> np.ndarray:
    """The indices of this rank's samples in one epoch, with a row for each step."""
    whole = hvd.size() * batch_size
    steps = count // whole
    if steps == 0:
        sys.exit(f"A global batch of {whole} is more than all {count} samples. Lower --batch-size.")
    order = np.random.default_rng(epoch).permutation(count)  # Horovod: same on all ranks
    global_batches = order[: steps * whole].reshape(steps, hvd.size(), batch_size)
    return global_batches[:, hvd.rank()]


# ---- Training ----
def take_step(
    model: nn.Module, optimizers: list[Optimizer], ids: Tensor, targets: Tensor
) -> Tensor:
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss = cross_entropy(model(ids), targets)
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    return loss.detach()


@torch.no_grad()
def evaluate(model: nn.Module, data: Data, validation: np.ndarray, batch_size: int) -> dict:
    """Horovod: a lookup is a collective, so all ranks run equally many batches, even empty ones."""
    device = next(model.parameters()).device
    batches = math.ceil(len(validation) / (hvd.size() * batch_size))
    sums = Sums()
    for batch in np.array_split(validation[hvd.rank() :: hvd.size()], batches):
        ids, targets = data.batch(batch, device)
        logits = model(ids)
        sums.add(
            val_loss=cross_entropy(logits, targets, reduction="sum"),
            val_accuracy=(logits.argmax(1) == targets).sum(),
            texts=len(targets),
        )
    return means(sums.over_ranks(), "texts")


def save_shards(model: Classifier, classes: list[str], folder: Path) -> None:
    """Horovod: the table may not fit on one rank, so each rank saves its shard to its own file."""
    with using(folder, "Check --output-dir."):
        folder.mkdir(parents=True, exist_ok=True)  # on each host
    save_torch(model.table.shard.state_dict(), folder / f"table-{hvd.rank()}-of-{hvd.size()}.pt")
    hvd.barrier()  # model.pt is written last, so it shows that all shards are saved
    if hvd.rank() == 0:
        content = {"dense": model.dense.state_dict(), "classes": classes, "shards": hvd.size()}
        save_torch(content, folder / "model.pt")


# ---- Flags ----
def parse_args() -> Namespace:
    run = flags.new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, help="a CSV file with text and label columns; None uses the sample")
    add("--rows", type=int, default=1_000_003, help="rows in the whole embedding table")
    add("--table-lr", type=float, default=0.5, help="the table's learning rate for one process")
    add("--output-dir", type=Path, default=run, help="folder for metrics, the model and its table")
    add("--epochs", type=int, default=8, help="passes over the data")
    add("--batch-size", type=int, default=16, help="samples per process in a batch")
    add("--lr", type=float, default=0.005, help="the dense layers' learning rate for one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    flags.check_flags(parser, args)
    flags.require_positive(parser, args, "table_lr", "rows")
    recipes.require_new_folder(parser, args, "model.pt", "table-*-of-*.pt")
    return args


if __name__ == "__main__":
    main()
