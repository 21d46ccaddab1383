"""Fine-tuning a timm model on images, with mixup, label smoothing, an EMA and TensorBoard.

    python3 -m hvdbook run pytorch_finetune_images --no-cuda

Expect about 97% on the shipped digits. The first run installs timm, and downloads a model of 47 MB.
For your own images, pass --train-dir and --val-dir, each with one folder per class. It needs
Python 3.10. The pattern is in main.
"""

from __future__ import annotations

import math
import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from functools import partial
from pathlib import Path

import horovod.torch as hvd
import numpy as np
import timm
import torch
from PIL.Image import Image
from timm.data import Mixup
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

from hvd_utils import flags
from hvd_utils.images import checks
from hvd_utils.images.crops import centre_crop
from hvd_utils.images.datasets import ImageData, Transforms, load_images
from hvd_utils.images.decoding import exit_if_unreadable
from hvd_utils.images.digits import load_digit_images
from hvd_utils.metrics import Sums
from hvd_utils.pytorch import finetuning
from hvd_utils.pytorch.images import loader_options
from hvd_utils.pytorch.recipes import pin_device
from hvd_utils.pytorch.run import Run
from hvd_utils.pytorch.training import model_tensors
from hvd_utils.pytorch.transforms import RandomResizedCrop


def main() -> None:
    args = parse_args()
    hvd.init()  # Horovod 1/5: init.
    device = pin_device(hvd.local_rank(), args.no_cuda)  # Horovod 2/5: pin the device.
    data = load_data(args)
    checks.check_data(data, args)  # exits if the hosts' images differ
    steps = len(shard(len(data.training), 0, args))
    new_loader = partial(DataLoader, **loader_options(args))
    my_share = range(hvd.rank(), len(data.validation), hvd.size())  # Horovod: each image once
    val_loader = new_loader(data.validation, args.batch_size, sampler=my_share)
    checks.check_images(val_loader)  # find a corrupt image now, not after an epoch

    torch.manual_seed(args.seed + hvd.rank())
    model = build_model(args.model, len(data.classes))
    # Horovod: only rank 0 downloads or reads the weights. If that fails, all ranks exit.
    finetuning.load_pretrained(model, len(data.classes), args)
    model.to(device)
    ema = ModelEmaV3(model, decay=args.ema_decay, use_warmup=True)
    mixup = Mixup(args.mixup, label_smoothing=args.smoothing, num_classes=len(data.classes))
    mixup.mixup_enabled = args.mixup > 0

    # The learning rate is not scaled by the ranks: pretrained models rarely tolerate that.
    optimizer = create_optimizer_v2(model, "adamw", args.lr, weight_decay=args.wd)
    # Horovod 4/5: average gradients.
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    schedule = LambdaLR(optimizer, lambda step: lr_factor((step + 0.5) / (steps * args.epochs)))

    # Horovod: name the EMA here, as a module. It follows this rank's own BatchNorm statistics, and
    # Run averages those of each module. Otherwise the ranks would validate different models.
    state = {"model": model, "ema": ema.module, "optimizer": optimizer, "schedule": schedule}
    about = finetuning.about_model(args.model, model) | data.about
    run = Run(args, state, steps, about, monitor="val_loss", mode="min")

    # Horovod 5/5: broadcast. Run has already sent rank 0's EMA.
    hvd.broadcast_parameters(model_tensors(model), root_rank=0)

    for epoch in range(run.epoch, args.epochs):
        batches = shard(len(data.training), epoch, args)[run.step :]
        train(model, ema, mixup, schedule, new_loader(data.training, batch_sampler=batches), run)
        training = run.end_training()  # Horovod: this averages the statistics, so validate after it
        metrics = training | evaluate(ema.module, val_loader)
        if hvd.rank() == 0:  # Horovod: one writer, or TensorBoard would draw each point N times
            finetuning.log_to_tensorboard(run, metrics)
        run.end_epoch(metrics)
    run.finish()


# ---- Model ----
def build_model(name: str, classes: int) -> nn.Module:
    """Add timm's options here, such as drop_path_rate."""
    return timm.create_model(name, num_classes=classes)


# ---- Data ----
WHITE = 1  # the value of white in all images of floats or 32-bit integers


def load_data(args: Namespace) -> ImageData:
    transforms = Transforms(random_crop, centre_crop, WHITE)
    if args.train_dir:
        return load_images(args, [], transforms)
    return load_digit_images(flags.find_sample(__file__, "mnist-sample"), args, transforms)


def random_crop(image: Image, side: int, rng: np.random.Generator) -> Image:
    """The training augmentation. Add a flip if a mirror image keeps its class, unlike a digit."""
    with torch.random.fork_rng(devices=[]):  # leave dropout's random stream untouched
        torch.default_generator.manual_seed(int(rng.integers(2**32)))
        return RandomResizedCrop(side, scale=(0.6, 1))(image)


def shard(count: int, epoch: int, args: Namespace) -> list[list[tuple[int, int]]]:
    """For each step, the keys of this rank's samples. An index and the epoch seed a crop."""
    whole = hvd.size() * args.batch_size
    steps = count // whole
    if steps == 0:
        sys.exit(f"A global batch of {whole} is more than all {count} samples. Lower --batch-size.")
    order = np.random.default_rng([args.seed, epoch]).permutation(count)  # Horovod: same on all
    global_batches = order[: steps * whole].reshape(steps, hvd.size(), args.batch_size)
    return [[(index, epoch) for index in batch] for batch in global_batches[:, hvd.rank()]]


# ---- Training ----
def lr_factor(done: float) -> float:
    """A linear warm-up over the first tenth of the run, and then a cosine decay to 0."""
    if done < 0.1:
        return done / 0.1
    return (1 + math.cos(math.pi * (done - 0.1) / 0.9)) / 2


@exit_if_unreadable()
def train(
    model: nn.Module, ema: ModelEmaV3, mix: Mixup, schedule: LambdaLR, loader: DataLoader, run: Run
) -> None:
    model.train()
    optimizer = schedule.optimizer
    for batch in run.steps(loader):  # this seeds mixup for each rank and step
        inputs, soft_targets = mix(*finetuning.prepare_batch(batch, model))
        optimizer.zero_grad()
        loss = cross_entropy(model(inputs), soft_targets)
        loss.backward()
        optimizer.step()
        schedule.step()
        ema.update(model, step=run.updates)
        run.add(train_loss=loss)


@exit_if_unreadable()
@torch.no_grad()
def evaluate(model: nn.Module, loader: DataLoader) -> dict:
    model.eval()
    sums = Sums()
    for batch in loader:
        inputs, targets = finetuning.prepare_batch(batch, model)
        logits = model(inputs)
        sums.add(
            val_loss=cross_entropy(logits, targets, reduction="sum"),
            val_accuracy=(logits.argmax(1) == targets).sum(),
            val_samples=len(targets),
        )
    return sums.divided_by("val_samples")  # Horovod: sum over the ranks, then divide


# ---- Flags ----
def parse_args() -> Namespace:
    run = flags.new_run_folder()
    workers = checks.default_workers()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--train-dir", type=Path, help="training images, one folder per class; None uses digits")
    add("--val-dir", type=Path, help="validation images, in the same layout")
    add("--model", default="resnet18.a1_in1k", help="a name from timm.list_pretrained()")
    add("--weights", type=Path, help="a file of the model's weights; None downloads them")
    add("--image-size", type=int, help="side length of the crops; None is 224, or 32 for digits")
    add("--mixup", type=float, default=0.2, help="mixup's alpha, or 0 for no mixup")
    add("--smoothing", type=float, default=0.1, help="label smoothing")
    add("--ema-decay", type=float, default=0.999, help="the most of the EMA that a step keeps")
    add("--output-dir", type=Path, default=run, help="folder for checkpoints, metrics and logs")
    add("--resume", action="store_true", help="resume from the checkpoint in --output-dir")
    add("--epochs", type=int, default=3, help="total epochs, across resumes")
    add("--batch-size", type=int, default=64, help="samples per process in a batch, an even number")
    add("--lr", type=float, default=0.003, help="peak learning rate, at any number of processes")
    add("--wd", type=float, default=0.05, help="weight decay, except on BatchNorm and biases")
    add("--seed", type=int, default=42, help="random seed for the head, data order and crops")
    add("--workers", type=int, default=workers, help="data loader workers per process")
    add("--log-interval", type=int, default=20, help="steps between progress reports")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    finetuning.check_flags(parser, args)
    args.image_size = args.image_size or (224 if args.train_dir else 32)
    return args


if __name__ == "__main__":
    main()
