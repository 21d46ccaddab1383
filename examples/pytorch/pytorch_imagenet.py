"""ImageNet in PyTorch: ResNet-50 on many GPUs, following Goyal et al. (2017).

    python3 -m hvdbook run pytorch_imagenet --synthetic --no-cuda --epochs 1 --batch-size 4
    horovodrun -np 8 python pytorch_imagenet.py --train-dir train --val-dir val  # on eight GPUs

The paper reports 76.4% top-1 after 90 epochs. That run has never been made with this script.
The data is one folder of images per class. Keep the folder hvd_utils beside this file.
"""

from __future__ import annotations

import math
import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

import horovod.torch as hvd
import numpy as np
import torch
import torchvision
from PIL import Image
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.utils.data import DataLoader
from torchvision import transforms

from hvd_utils import cores, devices, flags, guards
from hvd_utils.images import checks
from hvd_utils.images.datasets import DEVIATION, MEAN, ImageData, Transforms, load_images
from hvd_utils.images.decoding import exit_if_unreadable
from hvd_utils.images.weights import classes_to_score, log_evaluation
from hvd_utils.metrics import Sums
from hvd_utils.pytorch.images import Run, loader_options, precision_of
from hvd_utils.pytorch.prefetch import prefetch
from hvd_utils.pytorch.schedulers import step_scheduler
from hvd_utils.pytorch.training import averaged_gradients, model_tensors
from hvd_utils.pytorch.transforms import RandomResizedCrop, centre_crop, normalise
from hvd_utils.pytorch.weights import load_weights, read_model


def main() -> None:
    args = parse_args()

    # Horovod 1/5: init. Every process runs this whole file, and gets its rank here.
    hvd.init()

    # Horovod 2/5: pin the device. Otherwise every rank on a host would use GPU 0.
    gpus = torch.cuda.device_count() if hvd.cuda_built() and not args.no_cuda else 0
    gpu = devices.choose_gpu(gpus, hvd.local_rank())
    if gpu is not None:
        torch.cuda.set_device(gpu)
        torch.backends.cudnn.benchmark = True
    device = "cpu" if gpu is None else "cuda"
    torch.set_num_threads(cores.thread_count(hvd.local_size()))
    guards.check_launch(gpu)  # exits if the ranks are not connected, or share a GPU
    devices.log_devices(gpu, torch.get_num_threads(), args.no_cuda)
    args.precision = precision_of(args, gpu)

    data = load_data(args)
    checks.check_data(data, args)  # exits if the hosts' images differ
    options = loader_options(args)
    val_batches = val_shard(len(data.validation), args.val_batch_size)
    val_loader = DataLoader(data.validation, batch_sampler=val_batches, **options)
    torch.manual_seed(args.seed + hvd.rank())
    model = build_model(args.model, len(data.classes)).to(device)
    blank_image = torch.zeros(1, args.image_size, args.image_size, 3, device=device)
    with checks.check_model(args), torch.no_grad():
        forward(model.eval(), blank_image, torch.float32)
    if args.weights:
        load_weights(model, len(data.classes), args)
    if args.compile:
        model.compile()  # in place, so the weights keep their names in a checkpoint
    if args.evaluate:
        evaluate_only(model, val_loader, args)
        return
    samples_per_step = args.batch_size * args.batches_per_allreduce
    sampler = ShardSampler(len(data.training), samples_per_step, args.seed, args.steps_per_epoch)
    train_loader = DataLoader(data.training, batch_sampler=sampler, **options)

    # Horovod 3/5: scale the learning rate. An N times larger batch means N times fewer steps, so
    # each must be N times as large. That is unstable early in training, so a warm-up comes first.
    optimizer = build_optimizer(model, args.lr * hvd.size() * args.batches_per_allreduce, args)

    # Horovod 4/5: average gradients. Every rank then applies the update for the whole global batch.
    optimizer = hvd.DistributedOptimizer(
        optimizer,
        model.named_parameters(),
        compression=hvd.Compression.fp16 if args.fp16_allreduce else hvd.Compression.none,
        backward_passes_per_step=args.batches_per_allreduce,
    )
    scheduler = build_scheduler(optimizer, data, args)
    schedule = LambdaLR(optimizer, lambda step: lr_factor(step / len(sampler), args))
    scaler = GradScaler(device, enabled=args.precision == torch.float16)  # bfloat16 needs none

    # Whatever `state` names is saved after each epoch and on SIGTERM, and restored by --resume.
    state = {
        "model": model,
        "optimizer": optimizer,
        "schedule": schedule,
        "scheduler": scheduler,
        "scaler": scaler,
    }
    about = {"model": args.model, "mean": MEAN, "deviation": DEVIATION, **data.about}
    run = Run(args, state, len(sampler), about, monitor="val_accuracy", mode="max")

    # Horovod 5/5: broadcast. The ranks apply the same updates, so they need the same start.
    hvd.broadcast_parameters(model_tensors(model), root_rank=0)

    checks.check_images(val_loader)  # find a corrupt image now, not after an epoch
    for epoch in range(run.epoch, args.epochs):
        sampler.set_epoch(epoch, first_step=run.step)
        training = train(model, optimizer, schedule, scaler, train_loader, run, args)
        validation = evaluate(model, val_loader, args)
        step_scheduler(scheduler, schedule, validation["val_loss"])
        run.end_epoch(training | validation)
    run.finish()  # exits if the ranks' weights differ


# ---- Model ----
def build_model(name: str, classes: int) -> nn.Module:
    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        sys.exit(f"There is no --model {name}. Choose from: {', '.join(known)}.")
    options = {}
    if "resne" in name:  # ResNet, ResNeXt and wide ResNet: each block's last gamma starts at zero
        options = {"zero_init_residual": True}
    if name in ("googlenet", "inception_v3"):  # their published weights need transform_input
        options = {"aux_logits": False, "init_weights": True, "transform_input": True}
    model = torchvision.models.get_model(name, num_classes=classes, **options)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 0.1  # as in ResNet. Some models use 0.01, and validation lags
    return model


def forward(model: nn.Module, images: Tensor, precision: torch.dtype) -> Tensor:
    """Compute logits from uint8 images, which are a quarter of the size to copy to the GPU."""
    with torch.autocast(images.device.type, precision, enabled=precision != torch.float32):
        logits = model(normalise(images, MEAN, DEVIATION))
    return logits.float()


def build_optimizer(model: nn.Module, lr: float, args: Namespace) -> Optimizer:
    """Use any optimizer, even with a learning rate per group. The warm-up rises to those values."""
    decayed = [weight for weight in model.parameters() if weight.ndim > 1]
    others = [weight for weight in model.parameters() if weight.ndim <= 1]  # BatchNorm and biases
    groups = [{"params": decayed, "weight_decay": args.wd}, {"params": others, "weight_decay": 0}]
    return SGD(groups, lr=lr, momentum=args.momentum)


def build_scheduler(optimizer: Optimizer, data: ImageData, args: Namespace) -> LRScheduler | None:
    """Return a scheduler here, such as StepLR or ReduceLROnPlateau. It steps after each epoch.

    It applies on top of --lr-mode, so pass --lr-mode constant.
    """
    return None


# ---- Data ----
WHITE = 1  # the value of white in all images of floats or 32-bit integers


def load_data(args: Namespace) -> ImageData:
    """Rank 0 lists the files and shares the list. An image is read only when a batch needs it."""
    classes = classes_to_score(args, read_model)
    return load_images(args, classes, Transforms(random_crop, centre_crop, WHITE))


def random_crop(image: Image.Image, side: int, rng: np.random.Generator) -> Image.Image:
    """The training augmentation. Add your own transforms to the list."""
    augment = transforms.Compose(
        [
            RandomResizedCrop(side),  # torchvision's crop, which is fastest as the first step
            transforms.RandomHorizontalFlip(),
        ]
    )
    with torch.random.fork_rng(devices=[]):  # leave dropout's random stream untouched
        torch.default_generator.manual_seed(int(rng.integers(2**32)))
        return augment(image)


class ShardSampler:
    """A batch sampler. For each step of an epoch, it gives the keys of this rank's samples."""

    def __init__(self, count: int, batch_size: int, seed: int, max_steps: int | None = None):
        self.count = count
        self.seed = seed
        self.global_batch = hvd.size() * batch_size
        self.steps = min(count // self.global_batch, max_steps or count)
        if self.steps == 0:
            sys.exit(f"A global batch is more than all {count} samples. Lower --batch-size.")

    def set_epoch(self, epoch: int, first_step: int = 0) -> None:
        # Horovod: all ranks use the same shuffle, and each takes its slice of every global batch.
        order = np.random.default_rng([self.seed, epoch]).permutation(self.count)
        batches = order[: self.steps * self.global_batch].reshape(self.steps, hvd.size(), -1)
        self.batches = batches[first_step:, hvd.rank()]
        self.epoch = epoch

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        for batch in self.batches:
            yield [(index, self.epoch) for index in batch]  # the two seed the image's crop

    def __len__(self) -> int:
        return self.steps


def val_shard(count: int, batch_size: int) -> list[np.ndarray]:
    batches = np.split(np.arange(count), range(batch_size, count, batch_size))
    # Horovod: the ranks take batches in turn, so each sample counts exactly once, with no padding.
    return batches[hvd.rank() :: hvd.size()]


# ---- Training ----
def lr_factor(epoch: float, args: Namespace) -> float:
    """The share of the scaled learning rate. It rises to 1 in the warm-up, and then decays."""
    if epoch < args.warmup_epochs:
        start = 1 / (hvd.size() * args.batches_per_allreduce)
        return start + (1 - start) * epoch / args.warmup_epochs
    if args.lr_mode == "constant" or args.epochs <= args.warmup_epochs:
        return 1
    if args.lr_mode == "step":  # divide by 10 at epochs 30, 60 and 80 of 90, or in proportion
        drops = sum(epoch * 90 >= milestone * args.epochs for milestone in (30, 60, 80))
        return 1 / 10**drops
    progress = (epoch - args.warmup_epochs) / (args.epochs - args.warmup_epochs)
    if args.lr_mode == "poly":
        return (1 - progress) ** 2
    return math.cos(progress * math.pi / 2) ** 2


@exit_if_unreadable()
def train(
    model: nn.Module,
    optimizer: Optimizer,
    schedule: LambdaLR,
    scaler: GradScaler,
    loader: DataLoader,
    run: Run,
    args: Namespace,
) -> dict:
    model.train()
    device = next(model.parameters()).device
    for images, labels in run.steps(prefetch(loader, device)):
        optimizer.zero_grad()
        for inputs, targets in zip(images.split(args.batch_size), labels.split(args.batch_size)):
            loss = cross_entropy(forward(model, inputs, args.precision), targets)
            scaler.scale(loss / args.batches_per_allreduce).backward()  # gradients accumulate
            run.add(train_loss=loss)
        # Horovod: average first, so that if one rank overflows, all ranks skip the step.
        with averaged_gradients(optimizer):
            scaler.unscale_(optimizer)
            # Clip the gradients here, such as with nn.utils.clip_grad_norm_.
            scaler.step(optimizer)
        scaler.update()
        schedule.step()
    # Horovod: this averages the metrics over the ranks, and BatchNorm's statistics too.
    return run.end_training()


@exit_if_unreadable()
@torch.no_grad()
def evaluate(model: nn.Module, loader: DataLoader, args: Namespace) -> dict:
    """Whatever metrics this returns are printed and logged."""
    model.eval()
    device = next(model.parameters()).device
    sums = Sums()
    for inputs, targets in prefetch(loader, device):
        logits = forward(model, inputs, args.precision)
        best_five = logits.argsort(dim=1, descending=True, stable=True)[:, :5]
        hits = best_five == targets[:, None]
        sums.add(
            val_loss=cross_entropy(logits, targets, reduction="sum"),
            val_accuracy=hits[:, 0].sum(),
            val_top5=hits.sum(),
            val_samples=len(targets),
        )
    # Horovod: sum over the ranks, then divide. A mean of means is wrong if the shards differ.
    return sums.divided_by("val_samples")


def evaluate_only(model: nn.Module, loader: DataLoader, args: Namespace) -> None:
    # Horovod: only rank 0 has read --weights.
    hvd.broadcast_parameters(model_tensors(model), root_rank=0)
    log_evaluation(args.output_dir, lambda: evaluate(model, loader, args))


# ---- Flags ----
def parse_args() -> Namespace:
    run = flags.new_run_folder()
    workers = checks.default_workers()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--train-dir", type=Path, help="training images, one folder per class")
    add("--val-dir", type=Path, help="validation images, in the same layout")
    add("--synthetic", action="store_true", help="use random images in 1,000 classes")
    add("--model", type=str.lower, default="resnet50", help="a name from the framework's model zoo")
    add("--image-size", type=int, default=224, help="side length of the crops, in pixels")
    add("--weights", type=Path, help="a saved model to fine-tune or evaluate")
    add("--evaluate", action="store_true", help="evaluate --weights, without training")
    add("--output-dir", type=Path, default=run, help="folder for checkpoints and metrics.jsonl")
    add("--resume", action="store_true", help="resume from the checkpoint in --output-dir")
    add("--epochs", "--num-epochs", type=int, default=90, help="total epochs, across resumes")
    add("--steps-per-epoch", type=int, help="maximum number of steps in an epoch")
    add("--batch-size", type=int, default=32, help="samples per process in a batch")
    add("--val-batch-size", "--test-batch-size", type=int, default=32, help="per process")
    add("--batches-per-allreduce", type=int, default=1, help="batches to accumulate for a step")
    add("--lr", "--base-lr", type=float, default=0.0125, help="learning rate for one batch")
    add("--warmup-epochs", type=float, default=5, help="epochs to go from lr to its scaled value")
    add(
        "--lr-mode",
        choices=["step", "cosine", "poly", "constant"],
        default="step",
        help="how the learning rate decays after the warm-up",
    )
    add("--momentum", type=float, default=0.9, help="SGD momentum")
    add("--wd", type=float, default=1e-4, help="weight decay, except on BatchNorm and biases")
    add("--seed", type=int, default=42, help="random seed for the weights, data order and crops")
    add("--workers", type=int, default=workers, help="data loader workers per process")
    add("--log-interval", type=int, default=20, help="steps between progress reports")
    add("--use-mixed-precision", action="store_true", help="compute in half precision")
    add("--compile", action="store_true", help="use torch.compile, which takes minutes at first")
    add("--fp16-allreduce", action="store_true", help="send gradients in half precision")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    checks.check_flags(parser, args)
    return args


if __name__ == "__main__":
    main()
