"""What fine-tuning a timm model needs: its flags, weights and input, and a log for TensorBoard."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

import timm
import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from hvd_utils import flags, metrics, ranks
from hvd_utils.files import using
from hvd_utils.images import checks
from hvd_utils.pytorch.run import Run
from hvd_utils.pytorch.training import to_device
from hvd_utils.pytorch.transforms import normalise
from hvd_utils.pytorch.weights import load_weights

DOWNLOAD_ADVICE = "If this host cannot download the weights, pass their file as --weights."


def check_flags(parser: ArgumentParser, args: Namespace) -> None:
    flags.check_flags(parser, args)
    flags.require_not_negative(parser, args, "mixup")
    if not (0 <= args.smoothing < 1 and 0 <= args.ema_decay < 1):
        parser.error("--smoothing and --ema-decay must be at least 0, and below 1")
    if args.batch_size % 2:
        parser.error("--batch-size must be even, because mixup takes the images in pairs")
    if bool(args.train_dir) != bool(args.val_dir):
        parser.error("give both --train-dir and --val-dir, or neither to train on the digits")
    args.model = args.model.removeprefix("timm/")
    if args.model not in [*timm.list_models(), *timm.list_pretrained()]:
        parser.error(f"there is no --model {args.model}. Choose from timm.list_pretrained()")
    # hvd_utils.images also reads these flags, which only the ImageNet scripts have.
    args.synthetic = False
    args.evaluate = False
    args.batches_per_allreduce = 1
    args.val_batch_size = args.batch_size


def load_pretrained(model: nn.Module, classes: int, args: Namespace) -> None:
    """Load all but the head on rank 0. The script's broadcast takes them to the other ranks."""
    with checks.check_model(args), torch.no_grad():
        model.eval()(torch.zeros(1, 3, args.image_size, args.image_size))

    def download() -> None:
        with using(Path(args.model), DOWNLOAD_ADVICE):
            pretrained = timm.create_model(args.model, pretrained=True, num_classes=classes)
        model.load_state_dict(pretrained.state_dict())

    if args.weights:
        load_weights(model, classes, args)
    else:
        ranks.on_rank_0(download, "download")


def about_model(name: str, model: nn.Module) -> dict:
    """For the checkpoint. The prefix keeps timm's resnet18 apart from torchvision's."""
    config = model.pretrained_cfg
    return {"model": f"timm/{name}", "mean": config["mean"], "deviation": config["std"]}


def prepare_batch(batch: list[Tensor], model: nn.Module) -> tuple[Tensor, Tensor]:
    """The images and labels on the model's device, normalised as in its pretraining."""
    images, labels = to_device(batch, next(model.parameters()).device)
    config = model.pretrained_cfg
    return normalise(images, tuple(config["mean"]), tuple(config["std"])), labels


def log_to_tensorboard(run: Run, values: dict) -> None:
    """On one rank, before run.end_epoch. purge_step hides an epoch that a resume repeats."""
    epoch = run.epoch + 1
    with SummaryWriter(run.folder / "tensorboard", purge_step=epoch) as board:
        for name, value in metrics.plain(run.rate_metrics() | values).items():
            if isinstance(value, (int, float)):
                board.add_scalar(name, value, epoch)
