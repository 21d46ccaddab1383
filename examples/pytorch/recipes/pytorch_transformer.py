"""A small language model: samples of varied length, and a loss weighted by tokens.

    python3 -m hvdbook run pytorch_transformer --no-cuda

Expect a validation loss of about 1.7 on the shipped text, where random guessing gives 5.5. For your
own text, pass --data FILE. Continue a stopped run with --resume and its --output-dir. It needs
PyTorch 2.4, Python 3.10 and chardet 7. The pattern is in take_step.
"""

from __future__ import annotations

import contextlib
import copy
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
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.optim import AdamW, Optimizer

from hvd_utils import flags, guards, ranks, recipes
from hvd_utils.files import using, write_safely
from hvd_utils.metrics import Sums, means
from hvd_utils.pytorch.files import read_torch
from hvd_utils.pytorch.recipes import pin_device
from hvd_utils.pytorch.text_run import BEST, CHECKPOINT, TextRun
from hvd_utils.pytorch.training import averaged_gradients, weights_of
from hvd_utils.texts.decoding import read_text

CONTEXT = 128  # the maximum number of tokens in a sample. Each token is one byte
START = 256  # the token before a sample's first byte
PADDING = -100  # a target that cross_entropy leaves out
HEADS = 4


def main() -> None:
    args = parse_args()
    hvd.init()  # Horovod 1/5: init.
    device = pin_device(hvd.local_rank(), args.no_cuda)  # Horovod 2/5: pin the device.
    folder = recipes.open_folder(args.output_dir)
    path = args.data or flags.find_sample(__file__, "text-sample") / "alice.txt"
    text = ranks.on_rank_0(partial(load_text, path), "text")
    torch.manual_seed(hvd.rank())
    model = build_model(args).to(device)

    # Horovod 4/5: average gradients.
    optimizer = hvd.DistributedOptimizer(
        build_optimizer(model),
        model.named_parameters(),
        backward_passes_per_step=args.batches_per_allreduce,
    )

    # With --resume, rank 0 reads the checkpoint. Only its host needs the folder.
    run = TextRun(folder, model, optimizer, text.checksum)
    # Horovod 5/5: broadcast.
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)

    with contextlib.closing(run):
        for epoch in range(len(run.progress.history), args.epochs):
            train_epoch(model, optimizer, text.training, epoch, run, args)
            run.end_epoch(evaluate(model, text.validation, args.batch_size))
    guards.check_replicas(weights_of(model))
    ranks.on_rank_0(partial(export_the_best, model, folder), "export")


# ---- Model ----
class Block(nn.Module):
    def __init__(self, width: int, dropout: float):
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.from_heads = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.to_heads(hidden).unflatten(2, (3, HEADS, -1))
        queries, keys, values = heads.permute(2, 0, 3, 1, 4)
        # A token sees only those before it. Padding comes last, so it needs no mask.
        attended = scaled_dot_product_attention(queries, keys, values, is_causal=True)
        hidden = hidden + self.from_heads(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


class LanguageModel(nn.Module):
    """Maps tokens of shape (batch, length) to the logits of each next byte."""

    def __init__(self, width: int, layers: int, dropout: float):
        super().__init__()
        self.tokens = nn.Embedding(START + 1, width)
        self.positions = nn.Embedding(CONTEXT, width)
        nn.init.normal_(self.tokens.weight, std=0.1)
        nn.init.normal_(self.positions.weight, std=0.1)
        self.blocks = nn.Sequential(*[Block(width, dropout) for _ in range(layers)])
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.head(self.blocks(self.tokens(tokens) + self.positions(positions)))


def build_model(args: Namespace) -> nn.Module:
    return LanguageModel(args.width, args.layers, args.dropout)


def build_optimizer(model: nn.Module) -> Optimizer:
    """Weight decay applies only to matrices. train_epoch sets the learning rate."""
    matrices = [weight for weight in model.parameters() if weight.dim() > 1]
    others = [weight for weight in model.parameters() if weight.dim() <= 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0}]
    return AdamW(groups, betas=(0.9, 0.95))


# ---- Data ----
class Text(NamedTuple):
    training: list[bytes]
    validation: list[bytes]
    checksum: int  # lets a resume check that the text is the same


def load_text(path: Path) -> Text:
    """A sample is a paragraph, or a piece of a long one. The last tenth is for validation."""
    with using(path, "--data takes a text file."):
        text = read_text(path)
    samples = []
    for paragraph in re.split(r"\n\s*\n", text):
        encoded = " ".join(paragraph.split()).encode()
        samples += [encoded[first : first + CONTEXT] for first in range(0, len(encoded), CONTEXT)]
    if len(samples) < 10:
        sys.exit(f"{path} gives {len(samples)} sample(s), and at least 10 are needed.")
    held_out = len(samples) // 10
    return Text(samples[:-held_out], samples[-held_out:], zlib.crc32(b"\n".join(samples)))


def pad(samples: list[bytes], device: torch.device) -> tuple[Tensor, Tensor]:
    """The inputs and the targets, padded to the length of the longest sample."""
    shape = len(samples), max(map(len, samples))
    inputs = torch.full(shape, START)
    targets = torch.full(shape, PADDING)
    for row, sample in enumerate(samples):
        inputs[row, : len(sample)] = torch.tensor([START, *sample[:-1]])
        targets[row, : len(sample)] = torch.tensor(list(sample))
    return inputs.to(device), targets.to(device)


# ---- Training ----
def take_step(
    model: nn.Module, optimizer: Optimizer, samples: list[bytes], args: Namespace
) -> tuple[float, int]:
    """Take one optimizer step. Return the loss and the token count, summed over all ranks."""
    device = next(model.parameters()).device
    my_tokens = sum(map(len, samples))
    tokens = int(hvd.allreduce(torch.tensor(my_tokens), op=hvd.Sum, name="tokens"))
    # Horovod: every token must have the same weight, whichever rank and batch it is in. The
    # optimizer averages over the ranks, so each rank divides by the mean token count per rank.
    divisor = tokens / hvd.size()

    optimizer.zero_grad()
    my_loss = torch.zeros((), device=device)
    for first in range(0, len(samples), args.batch_size):
        inputs, targets = pad(samples[first : first + args.batch_size], device)
        with torch.autocast(device.type, torch.bfloat16, enabled=args.bfloat16):
            loss = summed_loss(model(inputs), targets)
        (loss / divisor).backward()  # gradients accumulate over the step's batches
        my_loss += loss.detach()
    with averaged_gradients(optimizer):  # Horovod: clip the average, and not each rank's part
        nn.utils.clip_grad_norm_(model.parameters(), args.clip)
        optimizer.step()
    return hvd.allreduce(my_loss, op=hvd.Sum, name="loss").item(), tokens


def train_epoch(
    model: nn.Module,
    optimizer: Optimizer,
    samples: list[bytes],
    epoch: int,
    run: TextRun,
    args: Namespace,
) -> None:
    """Train an epoch, or what remains of it after a resume. An incomplete last step is dropped."""
    progress = run.progress
    step_size = hvd.size() * args.batches_per_allreduce * args.batch_size
    if step_size > len(samples):
        sys.exit(f"A step takes {step_size} samples, of only {len(samples)}. Lower --batch-size.")
    order = np.random.default_rng(epoch).permutation(len(samples))  # Horovod: same on all ranks

    model.train()
    for first in range(progress.samples, len(samples) - step_size + 1, step_size):
        mine = order[first + hvd.rank() : first + step_size : hvd.size()]
        rate = learning_rate(epoch + (first + step_size / 2) / len(samples), args)
        for group in optimizer.param_groups:
            group["lr"] = rate
        # Dropout must differ by rank, and be the same after a resume.
        seed = np.random.default_rng([0, progress.steps, hvd.rank(), 2]).integers(2**31)
        torch.manual_seed(int(seed))
        loss, tokens = take_step(model, optimizer, [samples[index] for index in mine], args)
        run.add_step(step_size, loss, tokens, rate)
        if progress.steps % args.save_interval == 0:
            run.save()


def learning_rate(epochs_done: float, args: Namespace) -> float:
    """Linear warm-up, then cosine decay to 0. It counts epochs, as steps depend on -np."""
    share = epochs_done / args.epochs
    if share < args.warmup:
        return args.lr * share / args.warmup
    decayed = (share - args.warmup) / (1 - args.warmup)
    return args.lr * (1 + math.cos(math.pi * decayed)) / 2


@torch.no_grad()
def evaluate(model: nn.Module, samples: list[bytes], batch_size: int) -> dict:
    """Per-token metrics. Horovod: each rank evaluates its shard, and the sums are added up."""
    device = next(model.parameters()).device
    model.eval()
    mine = samples[hvd.rank() :: hvd.size()]
    sums = Sums()
    for first in range(0, len(mine), batch_size):
        inputs, targets = pad(mine[first : first + batch_size], device)
        logits = model(inputs)
        sums.add(
            val_loss=summed_loss(logits, targets),
            val_accuracy=(logits.argmax(2) == targets).sum(),
            tokens=(targets != PADDING).sum(),
        )
    return means(sums.over_ranks(), "tokens")


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def export_the_best(model: nn.Module, folder: Path) -> None:
    """Export the best model with its graph, so that it runs without Horovod or this script."""
    best = copy.deepcopy(model).cpu().eval()
    with using(folder / BEST):
        best.load_state_dict(read_torch(folder / BEST))
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=CONTEXT)}
    program = torch.export.export(best, (torch.full((2, 8), START),), dynamic_shapes=[sizes])
    write_safely(folder / "model.pt2", partial(torch.export.save, program))
    ranks.log(f"The model of the best epoch is exported to {folder / 'model.pt2'}.")


# ---- Flags ----
def parse_args() -> Namespace:
    run = flags.new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, help="a text file; None uses the shipped sample")
    add("--width", type=int, default=64, help="model dimension, a multiple of 4")
    add("--layers", type=int, default=2, help="number of transformer blocks")
    add("--dropout", type=float, default=0.05, help="dropout probability")
    add("--batches-per-allreduce", type=int, default=2, help="batches to accumulate for a step")
    add("--warmup", type=float, default=0.05, help="fraction of the run spent on warm-up")
    add("--clip", type=float, default=1.0, help="maximum norm of the averaged gradient")
    add("--bfloat16", action="store_true", help="compute in bfloat16. Many CPUs are slow at it")
    add("--save-interval", type=int, default=50, help="steps between checkpoints")
    add("--resume", action="store_true", help="resume from the checkpoint in --output-dir, if any")
    add("--output-dir", type=Path, default=run, help="folder for metrics, checkpoint and models")
    add("--epochs", type=int, default=10, help="total epochs, across resumes")
    add("--batch-size", type=int, default=4, help="samples per process in one backward pass")
    add("--lr", type=float, default=0.01, help="the peak learning rate, at any number of processes")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    flags.check_flags(parser, args)
    flags.require_positive(parser, args, "width", "layers", "clip", "save_interval")
    if args.width % HEADS:
        parser.error(f"--width must be a multiple of {HEADS}")
    if not (0 <= args.warmup < 1 and 0 <= args.dropout < 1):
        parser.error("--warmup and --dropout must be at least 0, and below 1")
    recipes.require_new_folder_or_resume(parser, args, CHECKPOINT, BEST, "model.pt2")
    return args


if __name__ == "__main__":
    main()
