"""Fine-tuning a Hugging Face model: fetched once, frozen at first, and saved for transformers.

    python3 -m hvdbook run pytorch_finetune --no-cuda

Expect about 81% at telling three authors apart. The first run installs transformers, and downloads
a model of 90 MB. For your own task, pass --data FILE.csv, and --model NAME or --model FOLDER. It
needs Python 3.10 and chardet 7. The pattern is in main and share_model.
"""

from __future__ import annotations

import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import Any

import horovod.torch as hvd
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import AdamW, Optimizer
from transformers import AutoModelForSequenceClassification

from hvd_utils import flags, guards, ranks, recipes
from hvd_utils.files import using
from hvd_utils.metrics import Sums, means
from hvd_utils.pytorch.huggingface import load_classifier, save_pretrained
from hvd_utils.pytorch.recipes import pin_device
from hvd_utils.pytorch.training import model_tensors, weights_of
from hvd_utils.texts.tables import TABLE_ADVICE, hold_out, read_table


def main() -> None:
    args = parse_args()
    hvd.init()  # Horovod 1/5: init.
    device = pin_device(hvd.local_rank(), args.no_cuda)  # Horovod 2/5: pin the device.
    folder = recipes.open_folder(args.output_dir)
    path = args.data or flags.find_sample(__file__, "text-sample") / "authors.csv"
    texts, labels = ranks.on_rank_0(partial(load_table, path), "table")
    torch.manual_seed(hvd.rank())
    model, tokenizer = share_model(args.model, classes=sorted(set(labels)))
    data = Data(texts, labels, model, tokenizer, args.max_length)
    model.to(device)

    # Horovod 4/5: average gradients. Wrap the optimizers first, and freeze later. A stock Horovod
    # hooks only the weights that are trainable at this moment.
    body = dict(model.base_model.named_parameters(prefix=model.base_model_prefix))
    head = {name: weight for name, weight in model.named_parameters() if name not in body}
    body_optimizer = distribute(body, args.lr)
    head_optimizer = distribute(head, args.head_lr)

    for epoch in range(args.epochs):
        # The new head's first gradients are noise, which would damage the pretrained body.
        is_frozen = epoch < args.frozen_epochs
        model.base_model.requires_grad_(not is_frozen)
        optimizers = [head_optimizer] if is_frozen else [head_optimizer, body_optimizer]
        model.train()
        losses = []
        for batch in shard(len(data.training), args.batch_size, epoch):
            losses.append(take_step(model, optimizers, data.batch(data.training[batch])))
        train_loss = hvd.allreduce(torch.stack(losses).mean(), name="loss").item()
        scores = evaluate(model, data, args.batch_size)
        if hvd.rank() == 0:
            metrics = {"epoch": epoch + 1, "world_size": hvd.size(), "train_loss": train_loss}
            recipes.log_epoch(folder, metrics | scores)
    guards.check_replicas(weights_of(model))
    ranks.on_rank_0(partial(save_pretrained, model, tokenizer, folder / "model"), "model")


# ---- Model ----
def share_model(name: str, classes: list[str]) -> tuple[nn.Module, Any]:
    """Horovod: only rank 0 downloads or reads the model. The others need no network or disk."""
    loaded = []

    def load() -> tuple[Any, Any]:
        model, tokenizer = load_classifier(name, classes)
        loaded.append(model)
        return model.config, tokenizer

    config, tokenizer = ranks.on_rank_0(load, "pretrained")  # all ranks exit if it fails
    if hvd.rank() == 0:
        model = loaded[0]
    else:  # the same layers, with random weights
        model = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
    # Horovod 5/5: broadcast. Even a model that every rank loads needs it, as the head is random.
    hvd.broadcast_parameters(model_tensors(model), root_rank=0)
    return model, tokenizer


def distribute(weights: dict[str, nn.Parameter], lr: float) -> Optimizer:
    """The learning rate is not scaled by the ranks: pretrained models rarely tolerate that."""
    return hvd.DistributedOptimizer(AdamW(weights.values(), lr), weights.items())


# ---- Data ----
def load_table(path: Path) -> tuple[list[str], list[str]]:
    with using(path, TABLE_ADVICE):
        return read_table(path)


class Data:
    """Holds the CSV file's rows, and tokenises them in batches."""

    def __init__(self, texts: list, labels: list, model: nn.Module, tokenizer: Any, length: int):
        self.texts = texts
        self.targets = torch.tensor([model.config.label2id[label] for label in labels])
        self.training, self.validation = hold_out(len(texts))
        self.model = model
        self.tokenizer = tokenizer
        self.length = min(length, tokenizer.model_max_length)

    def batch(self, rows: np.ndarray) -> tuple[Any, Tensor]:
        inputs = self.tokenizer(
            [self.texts[row] for row in rows],
            padding=True,
            truncation=True,
            max_length=self.length,
            return_tensors="pt",
        )
        return inputs.to(self.model.device), self.targets[rows].to(self.model.device)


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
def take_step(model: nn.Module, optimizers: list[Optimizer], batch: tuple[Any, Tensor]) -> Tensor:
    inputs, targets = batch
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss = cross_entropy(model(**inputs).logits, targets)
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    return loss.detach()


@torch.no_grad()
def evaluate(model: nn.Module, data: Data, batch_size: int) -> dict:
    """Horovod: each rank evaluates its shard of the rows, and the sums are added up."""
    model.eval()
    mine = data.validation[hvd.rank() :: hvd.size()]
    sums = Sums()
    for first in range(0, len(mine), batch_size):
        inputs, targets = data.batch(mine[first : first + batch_size])
        logits = model(**inputs).logits
        loss = cross_entropy(logits, targets, reduction="sum")
        sums.add(val_loss=loss, val_accuracy=(logits.argmax(1) == targets).sum(), rows=len(targets))
    return means(sums.over_ranks(), "rows")


# ---- Flags ----
def parse_args() -> Namespace:
    run = flags.new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, help="a CSV file with text and label columns; None uses the sample")
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="Hub name or folder")
    add("--max-length", type=int, default=128, help="truncate each text to this many tokens")
    add("--frozen-epochs", type=int, default=1, help="initial epochs that train only the head")
    add("--head-lr", type=float, default=0.01, help="the head's learning rate")
    add("--output-dir", type=Path, default=run, help="folder for metrics.jsonl and the model")
    add("--epochs", type=int, default=2, help="total epochs, including the frozen ones")
    add("--batch-size", type=int, default=16, help="samples per process in a batch")
    add("--lr", type=float, default=2e-4, help="the body's learning rate")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    flags.check_flags(parser, args)
    flags.require_positive(parser, args, "head_lr", "max_length")
    flags.require_not_negative(parser, args, "frozen_epochs")
    recipes.require_new_folder(parser, args, "model", "partial-model")
    return args


if __name__ == "__main__":
    main()
