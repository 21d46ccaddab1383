"""ImageNet in PyTorch: ResNet-50 on many GPUs, by the recipe of Goyal et al. (2017).

    hvdbook run pytorch_imagenet --synthetic --no-cuda --epochs 1 --batch-size 4  # on a laptop
    horovodrun -np 8 python pytorch_imagenet.py --train-dir train --val-dir val   # on eight GPUs

The paper reports 76.4% top-1 after 90 epochs. That run has not been made with this script.
Start with main, which holds the five lessons. Any folders of photos, one a class, will do as data.
A `# mark:` comment names a place for a tool, such as `hvdbook scale`. It changes no training.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import json
import math
import os
import pickle
import random
import re
import sys
import time
import unicodedata
import warnings
import zlib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path, PosixPath
from typing import Any, BinaryIO, NamedTuple

import horovod.torch as hvd
import numpy as np
import torch
import torchvision
from horovod.common.exceptions import HorovodInternalError
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchvision import transforms


def main() -> None:
    args = parse_args()

    # Horovod 1/5: init. Each process runs this whole file, and learns here which rank it is.
    # The setting has gradients summed in a fixed order, so that a run can be repeated to the bit.
    os.environ.setdefault("HOROVOD_DISABLE_GROUP_FUSION", "1")  # mark: tuning
    hvd.init()

    # Horovod 2/5: pin the device. Otherwise every rank on a host would crowd onto GPU 0.
    gpus = torch.cuda.device_count() if hvd.cuda_built() and not args.no_cuda else 0
    gpu = choose_gpu(gpus, hvd.local_rank())
    if gpu is not None:
        torch.cuda.set_device(gpu)
        torch.backends.cudnn.benchmark = True
    threads = thread_count(hvd.local_size())
    torch.set_num_threads(threads)
    check_launch(gpu)  # stops ranks that are each alone, or that share a GPU

    classes, data = load_data(args)
    check_data(data, len(classes))
    log_start(args, data, len(classes), gpu, threads)
    torch.manual_seed(args.seed + hvd.rank())
    model = build_model(args.model, len(classes)).to("cpu" if gpu is None else "cuda")
    with check_model(args), torch.no_grad():  # a blank image shows whether the size suits it
        forward(model.eval(), torch.zeros(1, args.image_size, args.image_size, 3), half=False)
    if args.weights:
        read_weights = partial(load_weights, model, len(classes), args)
        on_rank_0("weights", args.weights, read_weights)

    # Horovod 3/5: scale the learning rate. N times the samples a step make N times fewer steps,
    # so each must be N times as long. Early training cannot bear that, hence the warm-up.
    peak = args.lr * hvd.size() * args.batches_per_allreduce
    schedule = partial(learning_rate, args, peak)
    optimizer = build_optimizer(model, peak, args)

    # Horovod 4/5: average gradients. Every rank then takes the step of one global batch.
    # mark: averaging
    optimizer = hvd.DistributedOptimizer(
        optimizer,
        model.named_parameters(),
        compression=hvd.Compression.fp16 if args.fp16_allreduce else hvd.Compression.none,
        backward_passes_per_step=args.batches_per_allreduce,
        groups=allreduce_groups(model),  # drop this for sparse gradients, or if ranks skip layers
    )

    # For each step, `rates` scales the optimizer's own rates by schedule / peak.
    scheduler = build_scheduler(optimizer, data, args)
    rates = Rates(optimizer, peak, scheduler)

    # With --resume, rank 0 reads the checkpoint. It keeps the weights, and sends all the rest.
    saved = open_run(args, classes, partial(load_checkpoint, model))
    rates.load_state_dict(saved.get("rates"))
    restore_optimizer(optimizer, saved.pop("optimizer", None))

    # Horovod 5/5: broadcast. Equal steps keep the ranks equal only if they start equal.
    hvd.broadcast_parameters(model_tensors(model), root_rank=0)

    if args.evaluate:
        scores = evaluate(model, data["val"])
        on_rank_0("scores", args.output_dir, partial(log_epoch, args.output_dir, scores))
    else:
        check_photos(data["val"])  # so that a damaged one is found now, and not after an epoch
        train(model, optimizer, schedule, data, saved, args, rates)
    check_replicas(tensor.cpu().numpy() for tensor in model.state_dict().values())


# ---- Model ----
LARGE = 2**18  # a gradient of so many numbers travels alone: at once, and without a copy


def build_model(name: str, classes: int) -> nn.Module:
    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        sys.exit(f"There is no --model {name}. Choose from: {', '.join(known)}.")
    options = {}
    if "resne" in name:  # ResNet, ResNeXt and wide ResNet: each block's last gamma starts at zero
        options = {"zero_init_residual": True}
    if name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True}
    model = torchvision.models.get_model(name, num_classes=classes, **options)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 0.1  # as in ResNet; with the 0.01 of some, validation lags behind
    return model


def forward(model: nn.Module, images: Tensor, half: bool) -> Tensor:
    """From bytes to logits. Bytes are a quarter of the size to send to the GPU."""
    device = next(model.parameters()).device
    images = images.to(device, non_blocking=True)
    images = images.permute(0, 3, 1, 2).contiguous() / 255  # channels first
    with torch.autocast(device.type, torch.float16, enabled=half):
        logits = model(transforms.functional.normalize(images, MEAN, DEVIATION))
    return logits.float()


def build_optimizer(model: nn.Module, lr: float, args: Namespace) -> Optimizer:
    """Any optimizer will do, with a rate for each group too. The warm-up rises to these rates."""
    decayed = [weight for weight in model.parameters() if weight.ndim > 1]
    spared = [weight for weight in model.parameters() if weight.ndim <= 1]  # BatchNorm and biases
    groups = [{"params": decayed, "weight_decay": args.wd}, {"params": spared, "weight_decay": 0}]
    return SGD(groups, lr=lr, momentum=args.momentum)


def build_scheduler(optimizer: Optimizer, data: Data, args: Namespace) -> LRScheduler | None:
    """Return one here, such as StepLR or ReduceLROnPlateau. It steps after each epoch.

    It acts on top of --lr-mode, so set that to constant.
    """
    return None


def allreduce_groups(model: nn.Module) -> list[list[Tensor]]:
    """Horovod: the small gradients share one allreduce, and each large one has its own."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    small = [weight for weight in weights if weight.numel() < LARGE]
    large = [[weight] for weight in weights if weight.numel() >= LARGE]
    return [small, *large]


# ---- Data ----
class Batch(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


class Photos:
    """Holds names and labels, and reads a batch when asked: cropped for an epoch, or to score."""

    def __init__(self, source: Path, names: np.ndarray, labels: np.ndarray, args: Namespace):
        self.source = source
        self.names = names
        self.labels = labels
        self.args = args

    def __getitem__(self, key: tuple[np.ndarray, int | None]) -> Batch:
        indices, epoch = key
        images = [self.read(index, epoch) for index in indices]
        return Batch(np.stack(images), self.labels[indices])

    def read(self, index: int, epoch: int | None) -> np.ndarray:
        side = self.args.image_size
        if self.args.synthetic:
            return np.random.default_rng(index).integers(256, size=(side, side, 3), dtype=np.uint8)
        photo = read_photo(self.source, os.fsdecode(self.names[index]))
        if epoch is None:
            return np.asarray(centre_crop(photo, side))
        # Horovod: a seed for each photo. No two ranks crop alike, and a resumed run crops the same.
        rng = np.random.default_rng([self.args.seed, epoch, index, 1])
        return np.asarray(random_crop(photo, side, rng))


def random_crop(photo: Image.Image, side: int, rng: np.random.Generator) -> Image.Image:
    """For training. Add your own transforms to the list."""
    augment = transforms.Compose(
        [
            transforms.RandomResizedCrop(side),
            transforms.RandomHorizontalFlip(),
        ]
    )
    with torch.random.fork_rng(devices=[]):  # leaves the numbers for dropout as they were
        torch.default_generator.manual_seed(int(rng.integers(2**32)))
        return augment(photo)


def centre_crop(photo: Image.Image, side: int) -> Image.Image:
    """Resize the short side to 256 and keep the central 224, or likewise for another `side`."""
    resized = transforms.functional.resize(photo, round(side * 256 / 224))
    return transforms.functional.center_crop(resized, side)


def shard(count: int, batch_size: int, seed: int, epoch: int, rank: int, size: int) -> np.ndarray:
    """The indices of one rank's samples in one epoch, with a row for each step."""
    steps = count // (size * batch_size)
    if steps == 0:
        sys.exit(f"{size} x {batch_size} is more than all {count} samples. Lower --batch-size.")
    # Horovod: all ranks shuffle alike, and each takes its slice of every global batch.
    order = np.random.default_rng([seed, epoch]).permutation(count)
    global_batches = order[: steps * size * batch_size].reshape(steps, size, batch_size)
    return global_batches[:, rank]  # mark: sharding


def plan(photos: Photos, epoch: int) -> np.ndarray:
    """This rank's share of an epoch. A row holds all the batches of one step."""
    args = photos.args
    per_step = args.batch_size * args.batches_per_allreduce
    steps = shard(len(photos.labels), per_step, args.seed, epoch, hvd.rank(), hvd.size())
    return steps[: args.steps_per_epoch]


def val_plan(photos: Photos) -> list[np.ndarray]:
    count = len(photos.labels)
    batch_size = photos.args.val_batch_size
    batches = np.split(np.arange(count), range(batch_size, count, batch_size))
    # Horovod: the ranks take batches in turn, so each sample counts once, and none is padding.
    return batches[hvd.rank() :: hvd.size()]


# mark: data
def load(photos: Photos, batches: Iterable[np.ndarray], epoch: int | None) -> Iterator:
    """Worker processes read ahead. Each has one thread, and ends when this rank does."""
    loader = torch.utils.data.DataLoader(
        photos,
        sampler=[(batch, epoch) for batch in batches],
        batch_size=None,  # Photos makes whole batches
        collate_fn=as_tensors,
        num_workers=photos.args.workers,
        pin_memory=torch.cuda.is_initialized(),
    )
    try:
        yield from loader
    except BadPhoto as error:  # from a worker, it comes wrapped in a traceback
        sys.exit(str(error).split("BadPhoto: ", 1)[-1].strip())


def as_tensors(batch: Batch) -> list[Tensor]:
    return [torch.from_numpy(batch.images), torch.from_numpy(batch.labels)]


# ---- Training ----
def learning_rate(args: Namespace, peak: float, epoch: float) -> float:
    """The rate rises from --lr to `peak` over the warm-up, and then falls by --lr-mode."""
    if epoch < args.warmup_epochs:
        return args.lr + (peak - args.lr) * epoch / args.warmup_epochs
    if args.lr_mode == "constant":
        return peak
    if args.lr_mode == "step":  # a tenth at 30, 60 and 80 of 90 epochs, or in proportion
        drops = sum(epoch * 90 >= milestone * args.epochs for milestone in (30, 60, 80))
        return peak / 10**drops
    progress = (epoch - args.warmup_epochs) / (args.epochs - args.warmup_epochs)
    if args.lr_mode == "poly":
        return peak * (1 - progress) ** 2
    return peak * math.cos(progress * math.pi / 2) ** 2


def train(
    model: nn.Module,
    optimizer: Optimizer,
    lr: Schedule,
    data: Data,
    saved: dict,
    args: Namespace,
    rates: Rates | None = None,
) -> None:
    """Train on from the epoch that `saved` has the metrics of. `lr` is main's schedule."""
    rates = rates or Rates(optimizer)
    last = saved["metrics"]
    device = next(model.parameters()).device
    scaler = torch.amp.GradScaler(device.type, enabled=args.use_mixed_precision)
    if saved.get("scaler"):
        scaler.load_state_dict(saved["scaler"])
    for epoch in range(last["epoch"], args.epochs):
        seed_epoch(args.seed, epoch)
        batches = plan(data["train"], epoch)
        started = time.perf_counter()  # mark: epoch
        total_loss = torch.zeros((), device=device)
        model.train()
        for step, (images, labels) in enumerate(load(data["train"], batches, epoch)):
            optimizer.zero_grad()
            for inputs, targets in zip(
                images.split(args.batch_size), labels.split(args.batch_size)
            ):
                logits = forward(model, inputs, args.use_mixed_precision)
                loss = cross_entropy(logits, targets.to(device, non_blocking=True))
                loss = loss / args.batches_per_allreduce  # gradients add up, and we want their mean
                scaler.scale(loss).backward()
                total_loss += loss.detach()
            # Horovod: average first, so that all ranks see one rank's overflow, and all skip.
            with averaged_gradients(optimizer):
                scaler.unscale_(optimizer)
                # Clip the gradients here, such as with nn.utils.clip_grad_norm_.
                rates.apply(lr(epoch + step / len(batches)))  # mark: rate
                scaler.step(optimizer)
                rates.restore()  # also when the scaler has skipped the step
            scaler.update()
            if (step + 1) % args.log_interval == 0:
                log_step(epoch, step + 1, len(batches), total_loss.item() / (step + 1))
        mean_loss = total_loss.item() / len(batches)
        seconds = time.perf_counter() - started

        average_statistics(model)  # mark: statistics
        last = summarise(last, batches, seconds, rates.used, mean_loss)
        last |= evaluate(model, data["val"])
        last |= rates.group_metrics()
        rates.step_scheduler(last["val_loss"])
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]}
        run = {
            "metrics": last,
            "classes": saved["classes"],
            "scaler": scaler.state_dict(),
            "rates": rates.state_dict(),
        }
        record_epoch(args.output_dir, last, partial(save_checkpoint, args.output_dir, state, run))


# mark: untimed
@torch.no_grad()
def evaluate(model: nn.Module, photos: Photos) -> dict:
    model.eval()

    def predictions() -> Iterator[tuple]:
        for images, labels in load(photos, val_plan(photos), None):
            logits = forward(model, images, photos.args.use_mixed_precision)
            yield logits.cpu().numpy(), labels.numpy()

    return score(predictions())


def score(batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> dict:
    """From each rank's logits and labels to the validation metrics of all."""
    sums = np.zeros(4)
    for logits, labels in batches:
        true_logits = logits[range(len(labels)), labels]
        losses = np.logaddexp.reduce(logits, axis=1, dtype=float) - true_logits
        best_five = np.argsort(-logits, kind="stable")[:, :5]
        hits = best_five == labels[:, None]
        sums += [losses.sum(), hits[:, 0].sum(), hits.sum(), len(labels)]
    # Horovod: add up first, then divide. A mean of means is wrong when the shares are uneven.
    loss, top_1, top_5, samples = sum_over_ranks(sums)
    check_finite(loss)
    return {
        "val_loss": loss / samples,
        "val_accuracy": top_1 / samples,
        "val_top5": top_5 / samples,
        "val_samples": int(samples),
    }


def summarise(last: dict, batches: np.ndarray, seconds: float, lr: float, loss: float) -> dict:
    """The training metrics of the epoch after `last`, over all ranks."""
    (total_loss,) = sum_over_ranks(np.array([loss]))
    check_finite(total_loss)
    return {
        "epoch": last["epoch"] + 1,
        "step": last["step"] + len(batches),
        "world_size": hvd.size(),
        "lr": float(f"{lr:.7g}"),
        "train_loss": total_loss / hvd.size(),
        "images_per_second": round(batches.size * hvd.size() / seconds, 1),
    }


# ---- Flags ----
def parse_args() -> Namespace:
    run = new_run_folder()
    workers = min(4, len(os.sched_getaffinity(0)))
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--train-dir", type=Path, help="photos, a folder a class")
    add("--val-dir", type=Path, help="validation photos, likewise")
    add("--synthetic", action="store_true", help="noise in 1,000 classes, instead of photos")
    add("--model", type=str.lower, default="resnet50", help="a name in the framework's zoo")
    add("--image-size", type=int, default=224, help="the side of a crop")
    add("--weights", type=Path, help="a saved model, to fine-tune or to score")
    add("--evaluate", action="store_true", help="only score --weights")
    add("--output-dir", type=Path, default=run, help="for the checkpoint and metrics.jsonl")
    add("--resume", action="store_true", help="go on from the checkpoint in --output-dir")
    add("--epochs", "--num-epochs", type=int, default=90, help="in all, with those before a resume")
    add("--steps-per-epoch", type=int, help="end each epoch after so many, at the latest")
    add("--batch-size", type=int, default=32, help="per process")
    add("--val-batch-size", "--test-batch-size", type=int, default=32, help="per process")
    add("--batches-per-allreduce", type=int, default=1, help="batches that make one step")
    add("--lr", "--base-lr", type=float, default=0.0125, help="learning rate for one batch")
    add("--warmup-epochs", type=float, default=5, help="to rise from lr to the scaled rate")
    add(
        "--lr-mode",
        choices=["step", "cosine", "poly", "constant"],
        default="step",
        help="how it then falls",
    )
    add("--momentum", type=float, default=0.9, help="of SGD")
    add("--wd", type=float, default=1e-4, help="weight decay; none on BatchNorm and biases")
    add("--seed", type=int, default=42, help="for the weights, and the data's order and crops")
    add("--workers", type=int, default=workers, help="that read photos, per process")
    add("--log-interval", type=int, default=20, help="steps between reports of progress")
    add("--use-mixed-precision", action="store_true", help="compute in half precision")
    add("--fp16-allreduce", action="store_true", help="send gradients in half precision")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    check_flags(parser, args)
    return args


# ---- Support: you need not read on ----
# In the cookbook, `make examples` writes this block from scripts/support. A copy is yours to edit.

Schedule = Callable[[float], float]  # from epochs done to learning rate
LAUNCHER_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
FORMAT = 2  # of the checkpoint. Format 1 has no checksum and no rates, and still opens
CHECKSUM_LINE = b"\ncrc32 %08x\n"  # follows the framework's own file, whose readers ignore it
MEAN = (0.485, 0.456, 0.406)  # of ImageNet's red, green and blue
DEVIATION = (0.229, 0.224, 0.225)
Data = dict[str, "Photos"]  # under "train" and "val"
MAX_PIXELS = Image.MAX_IMAGE_PIXELS = 120_000_000
PHOTO = re.compile(r"(?i)\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|avif|heic|p[gp]m)$")
LITTER = (
    ".",
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
)
CHECKPOINT = "checkpoint.pt"
# Where training scripts put the weights in a checkpoint.
MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net")
# What DataParallel, torch.compile and a LightningModule put before the weights' names.
WRAPPERS = ("module.", "_orig_mod.", "model.")
# The heads that googlenet and inception_v3 use only in training. build_model leaves them out.
EXTRA_HEADS = ("aux1.", "aux2.", "AuxLogits.")


def new_run_folder() -> str:
    now = time.strftime("%Y%m%d-%H%M%S")
    return f"runs/{Path(__file__).stem}-{now}-{os.getpid()}"


def require_positive(parser: ArgumentParser, args: Namespace, *names: str) -> None:
    for name in names:
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")


def require_not_negative(parser: ArgumentParser, args: Namespace, *names: str) -> None:
    for name in names:
        if not getattr(args, name) >= 0:
            parser.error(f"--{name.replace('_', '-')} must be at least 0")


def check_common_flags(parser: ArgumentParser, args: Namespace) -> None:
    require_positive(parser, args, "epochs", "batch_size", "val_batch_size", "log_interval", "lr")
    require_not_negative(parser, args, "warmup_epochs", "momentum", "seed")
    if args.momentum >= 1:
        parser.error("--momentum must be below 1")
    if args.seed >= 2**31:
        parser.error("--seed must be below 2**31")


def thread_count(local_ranks: int) -> int:
    """Ranks on one host share its cores. A rank that is bound to some already has its share."""
    chosen = os.getenv("OMP_NUM_THREADS", "").partition(",")[0]
    if chosen:
        return int(chosen)
    share = (os.cpu_count() or 1) // local_ranks
    allowed = len(os.sched_getaffinity(0))
    return max(min(share, allowed), 1)


def choose_gpu(gpus: int, local_rank: int) -> int | None:
    """A scheduler may show each rank only its own GPU, which is then number 0 for all."""
    return local_rank % gpus if gpus else None


def rank_seed(seed: int, epoch: int) -> int:
    """For dropout and the like: another on each rank, and the same after a resume."""
    rng = np.random.default_rng([seed, epoch, hvd.rank(), 2])
    return int(rng.integers(2**31))


def on_rank_0(name: str, path: Path, task: Callable[[], Any], advice: str = "") -> Any:
    """Horovod: one rank does the task, and all get its result or its error. Use a name once."""
    result = None
    message = ""
    if hvd.rank() == 0:
        try:
            result = task()
        except SystemExit as stop:
            message = str(stop)
        except Exception as error:  # a damaged file can raise anything
            message = f"Cannot use {path}: {str(error).rstrip('.')}. {advice}".strip()
    result, message = hvd.broadcast_object((result, message), root_rank=0, name=name)
    if message:
        sys.exit(message)
    return result


def log(text: str, end: str = "\n") -> None:
    if hvd.rank() == 0:  # Horovod: one rank speaks for all
        print(text + end, end="", flush=True)  # one write, as mpirun puts a tag before each


def log_devices(samples: str, gpu: int | None, threads: int, no_cuda: bool) -> None:
    device = "CPU" if gpu is None else "GPU"
    log(f"{samples}; {hvd.size()} rank(s) on {device}, {threads} thread(s) each")
    if gpu is None and not no_cuda:
        why = "no GPU was found" if hvd.cuda_built() else "Horovod was built without CUDA"
        log(f"Using the CPU: {why}.")


def log_step(epoch: int, step: int, steps: int, loss: float) -> None:
    check_finite(loss)
    line = f"epoch {epoch + 1}  step {step}/{steps}  loss {loss:.4f}"
    if sys.stderr.isatty() or os.getenv("TTY_INTERACTIVE") == "1":  # as `hvdbook run` sets it
        bar = "#" * (20 * step // steps)
        log(f"{line}  [{bar:20}]", end="\r")
    else:
        log(line)


def check_launch(gpu: int | None) -> None:
    check_size()
    host = os.uname().nodename
    shown = os.getenv("CUDA_VISIBLE_DEVICES")
    task = os.getenv("SLURM_LOCALID") if os.getenv("SLURM_GPUS_PER_TASK") else None
    seats = hvd.allgather_object((host, shown, task, gpu))
    check_gpus(seats)


def check_size() -> None:
    started = max(int(os.getenv(name) or 1) for name in LAUNCHER_SIZES)
    if started > 1 and hvd.size() == 1:
        sys.exit(f"{started} processes were started, but Horovod sees 1. Launch with horovodrun.")


def check_gpus(seats: list[tuple]) -> None:
    """A seat is a host, what a rank is shown there, and the GPU that it chose of those."""
    for seat in seats:
        host, *_, gpu = seat
        if gpu is not None and seats.count(seat) > 1:
            sys.exit(f"{host} has more ranks than GPUs. Lower -np, or pass --no-cuda.")


def check_finite(loss: float) -> None:
    if not math.isfinite(loss):
        sys.exit(f"The loss is {loss} on rank {hvd.rank()}. Lower --lr, or raise --warmup-epochs.")


def check_replicas(weights: Iterable[np.ndarray]) -> None:
    compare_weights(weights)
    log("All ranks ended with the same weights.")


def compare_weights(weights: Iterable[np.ndarray]) -> None:
    checksum = 0
    for array in weights:
        checksum = zlib.crc32(array.tobytes(), checksum)
    checksums = hvd.allgather_object(checksum)
    if len(set(checksums)) > 1:
        sys.exit("The ranks' weights differ. Check the broadcast and the averaging of gradients.")


# mark: untimed
def record_epoch(folder: Path, metrics: dict, save: Callable[[], None]) -> None:
    """Horovod: the ranks are equal, so rank 0 saves for all. If it cannot, all of them stop."""

    def write() -> None:
        save()
        log_epoch(folder, metrics)

    on_rank_0(f"epoch-{metrics['epoch']}", folder, write)


def lock_folder(folder: Path) -> None:
    """Keep other jobs out. The system frees the lock when this process ends, even by a kill."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder.resolve() / "metrics.jsonl"
    held = vars(sys).setdefault("locked_metrics", {})  # a notebook may run this file twice
    if path in held:
        held[path].close()
    file = path.open("ab")
    held[path] = file
    atexit.register(file.close)  # left open, it would crash Python 3.9 as that ends
    os.register_at_fork(after_in_child=file.close)  # or a loader's worker could hold it longer
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(f"Another job is writing to {folder}. Wait for it, or change --output-dir.")
    except OSError as error:  # some cluster file systems have no locks
        print(f"Cannot lock {folder} ({error.strerror}). Start no other job there.", flush=True)


def append_metrics(folder: Path, metrics: dict) -> bool:
    """Add a line to metrics.jsonl unless it is there. Returns whether it was new."""
    path = folder / "metrics.jsonl"
    line = json.dumps(metrics).encode() + b"\n"
    text = path.read_bytes() if path.exists() else b""
    whole_lines = text[: text.rfind(b"\n") + 1]  # a kill may have torn the last one
    is_new = line not in whole_lines.splitlines(keepends=True)
    try:
        with path.open("ab") as file:
            file.truncate(len(whole_lines))
            if is_new:
                file.write(line)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.truncate(path, len(whole_lines))
        sys.exit(f"Cannot write {path}: {first_cause(error)}. Its earlier lines are kept.")
    return is_new


def write_safely(path: Path, write: Callable[[Path], object], checksum: bool = False) -> None:
    """Write aside, then rename. After a kill or a failure, the old file is still whole."""
    draft = path.with_name(f"partial-{path.name}")
    try:
        write(draft)
        with draft.open("ab") as file:
            if checksum:
                file.write(checksum_line(draft, draft.stat().st_size))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except Exception as error:  # each framework has its own for a full disk
        with contextlib.suppress(OSError):
            draft.unlink()
        sys.exit(f"Cannot write {path}: {first_cause(error)}. Any earlier one is kept.")


def first_cause(error: BaseException) -> str:
    """In one line. A framework often fails a second time as it closes the file."""
    while error.__context__ is not None:
        error = error.__context__
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return str(error).strip().rpartition("\n")[2]


def checksum_line(path: Path, length: int) -> bytes:
    """For the first `length` bytes of the file."""
    checksum = 0
    with path.open("rb") as file:
        for start in range(0, length, 2**20):
            block = file.read(min(2**20, length - start))
            checksum = zlib.crc32(block, checksum)
    return CHECKSUM_LINE % checksum


def stored_checksum(path: Path) -> bytes:
    """The line that ends the file, or nothing if it has none."""
    start = path.stat().st_size - len(CHECKSUM_LINE % 0)
    with path.open("rb") as file:
        file.seek(max(start, 0))
        line = file.read()
    return line if line.startswith(b"\ncrc32 ") else b""


def check_not_placeholder(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise ValueError("it is empty")
    if b"version https://git-lfs" in start:
        raise ValueError("it is only a Git LFS pointer. Run `git lfs pull` to get the file")


def check_file(path: Path) -> None:
    """Before a framework reads it, as they take some damage for data."""
    check_not_placeholder(path)
    stored = stored_checksum(path)
    if stored and stored != checksum_line(path, path.stat().st_size - len(stored)):
        raise ValueError("it is damaged, as its checksum does not match")


def check_format(saved: dict) -> dict:
    if saved.get("format", FORMAT) not in (1, FORMAT):
        raise ValueError(f"its format is {saved['format']}, and this script reads 1 and {FORMAT}")
    return saved


def check_same_optimizer(saved: str, ours: str) -> None:
    """Or one optimizer's state could be taken for another's."""
    if saved != ours:
        sys.exit(f"The checkpoint is of {saved}, which {ours} cannot resume. Change --output-dir.")


def check_resumable(path: Path, saved: dict) -> None:
    if "format" not in saved:
        raise ValueError("it is not a checkpoint of this script")
    check_format(saved)
    if saved["format"] > 1 and not stored_checksum(path):
        raise ValueError("its checksum is missing, so it was damaged or saved by another program")


class Listing(NamedTuple):
    """Arrays, as a million Python strings would be copied into every worker process."""

    names: np.ndarray
    labels: np.ndarray


def check_flags(parser: ArgumentParser, args: Namespace) -> None:
    check_common_flags(parser, args)
    require_positive(parser, args, "image_size", "batches_per_allreduce")
    require_not_negative(parser, args, "wd", "workers")
    if args.steps_per_epoch is not None:
        require_positive(parser, args, "steps_per_epoch")
    if args.evaluate and (args.resume or not args.weights):
        parser.error("--evaluate takes its model from --weights, and has nothing to --resume")
    if args.synthetic:
        has_one_source = not args.train_dir and not args.val_dir
    else:
        has_one_source = args.val_dir and (args.train_dir or args.evaluate)
    if not has_one_source:
        parser.error("give either --train-dir and --val-dir, or --synthetic")


def load_data(args: Namespace) -> tuple[list[str], Data]:
    """The classes, and the photos. Horovod: rank 0 alone lists them, so all ranks have one list."""
    classes = classes_to_score(args)
    if args.synthetic:
        return synthetic_data(classes, args)
    data = {}
    for split, source in (("train", args.train_dir), ("val", args.val_dir)):
        if source:
            classes, data[split] = list_on_rank_0(split, source, classes, args)
    return classes, data


def classes_to_score(args: Namespace) -> list[str]:
    """Those that --weights names, if it is to be scored. An unfit file is found out here, early."""
    if not args.weights:
        return []
    classes = on_rank_0("classes", args.weights, lambda: read_model(args.weights).get("classes"))
    return classes if classes and args.evaluate else []


def list_on_rank_0(
    split: str, source: Path, classes: list[str], args: Namespace
) -> tuple[list[str], Photos]:
    def task() -> tuple:
        found_classes, listing = list_photos(source, classes)
        return found_classes, listing.names, listing.labels

    found_classes, names, labels = on_rank_0(split, source, task)
    return found_classes, Photos(source, names, labels, args)


def synthetic_data(classes: list[str], args: Namespace) -> tuple[list[str], Data]:
    classes = classes or [str(number) for number in range(1000)]
    per_step = hvd.size() * args.batch_size * args.batches_per_allreduce
    counts = {"train": (args.steps_per_epoch or 20) * per_step, "val": 101}
    data = {}
    for split, count in counts.items():
        numbers = np.arange(count)
        data[split] = Photos(Path("synthetic", split), numbers, numbers % len(classes), args)
    return classes, data


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """The photos at any depth, in a fixed order. Links are followed, but not in circles."""
    here = folder.resolve()
    if any(path.is_relative_to(here) for path in above):
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(LITTER):
            continue
        if entry.is_dir():
            for name in walk(Path(entry), (*above, here)):
                yield f"{entry.name}/{name}"
        elif PHOTO.search(entry.name):
            yield entry.name


def list_photos(source: Path, classes: list[str]) -> tuple[list[str], Listing]:
    return list_folder(source, classes)


def list_folder(source: Path, classes: list[str]) -> tuple[list[str], Listing]:
    """The classes, and each photo's name and label. Labels go by class name, never by position."""
    found = list(walk(source))
    names = [name for name in found if "/" in name]
    if found and not names:
        raise ValueError("it has no class folders. Move each photo into a folder for its class.")
    if len(names) < len(found):
        log(f"Leaving out {len(found) - len(names)} photo(s) in {source} that are in no class.")
    homes = [class_name(name.partition("/")[0]) for name in names]
    check_class_folders(source, set(homes), gives_the_labels=not classes)
    if not names:
        raise ValueError("it has no class folders with photos. Unpack any archives.")
    classes = list(classes or sorted(set(homes)))
    unknown = set(homes) - set(classes)
    if unknown:
        raise ValueError(f"training has no class {min(unknown)!r}. Rename or remove that folder.")
    label_of = {name: label for label, name in enumerate(classes)}
    return classes, Listing(
        names=np.array([os.fsencode(name) for name in names]),
        labels=np.array([label_of[home] for home in homes]),
    )


def class_name(folder_name: str) -> str:
    """A Mac spells accents in another way."""
    return unicodedata.normalize("NFC", folder_name)


def check_class_folders(source: Path, with_photos: set[str], gives_the_labels: bool) -> None:
    """A class that went missing would shift the labels of all the classes after it."""
    for folder in sorted(source.iterdir()):
        if folder.is_symlink() and not folder.exists() and not folder.name.startswith(LITTER):
            raise ValueError(f"{folder.name!r} is a link to nothing. Fix it, or remove it.")
        is_class = folder.is_dir() and not folder.name.startswith(LITTER)
        if not is_class or class_name(folder.name) in with_photos:
            continue
        others = [path.name for path in folder.iterdir() if not path.name.startswith(LITTER)]
        fault = (
            f"has no photo of a known kind, only such as {min(others)}" if others else "is empty"
        )
        if gives_the_labels:
            raise ValueError(f"the class {folder.name!r} {fault}. Add photos, or remove it.")
        log(f"Leaving out {folder}, which {fault}.")


class BadPhoto(Exception):
    """Carries a message from a loader's worker to its rank."""


def open_photo(source: Path, name: str) -> BinaryIO:
    return (source / name).open("rb")


def read_photo(source: Path, name: str) -> Image.Image:
    """In RGB, as a viewer shows it. The content tells the format, whatever the extension says."""
    try:
        with open_photo(source, name) as file, Image.open(file) as photo:
            if photo.width * photo.height > MAX_PIXELS:
                raise ValueError(f"it is past the limit of {MAX_PIXELS} pixels")
            photo.load()
            with contextlib.suppress(Exception):  # many a sound photo has damaged EXIF tags
                ImageOps.exif_transpose(photo, in_place=True)
            return to_rgb(photo)
    except Exception as error:  # a damaged file can raise anything
        raise BadPhoto(f"Cannot read {source / name}: {error}. Replace or remove it.") from None


def to_rgb(photo: Image.Image) -> Image.Image:
    if photo.mode.startswith(("I", "F")):  # grey of more than 8 bits, which convert() would clip
        grey = np.asarray(photo) * (255 / white_level(photo))
        return Image.fromarray(grey.round().astype(np.uint8)).convert("RGB")
    if photo.has_transparency_data:
        white = Image.new("RGBA", photo.size, "white")
        return Image.alpha_composite(white, photo.convert("RGBA")).convert("RGB")
    return photo.convert("RGB")


def white_level(photo: Image.Image) -> float:
    """Floats and 32-bit integers do not say which value is white, so their range has to tell."""
    has_16_bits = photo.mode.startswith("I;16") or photo.format in ("PNG", "PPM")
    if has_16_bits and photo.mode != "F":
        return 2**16 - 1
    values = np.asarray(photo)
    lowest = values.min()
    highest = values.max()
    if lowest >= 0 and highest <= 1:
        return 1
    for white in (2**8 - 1, 2**16 - 1, 2**31 - 1):
        if lowest >= 0 and white / 16 <= highest <= white:
            return white
    raise ValueError(f"its values, {lowest} to {highest}, fit no usual scale. Convert it to 8 bits")


def fitting(ours: dict, theirs: dict, classes: int, args: Namespace) -> set[str]:
    """Which weights to load, by names and shapes: all, or all but a head for other classes."""
    differing = {name for name in ours | theirs if ours.get(name) != theirs.get(name)}
    not_of_the_head = [name for name in differing if classes not in ours.get(name, ())]
    if not_of_the_head:
        first = min(not_of_the_head)
        raise ValueError(f"it is no {args.model}: {first} does not fit. Check --model.")
    if differing and args.evaluate:
        raise ValueError(f"it is not for {classes} classes. Name its classes with --train-dir.")
    if differing:
        log(f"Fine-tuning {args.weights} with a new head for {classes} classes.")
    return ours.keys() - differing


def log_start(args: Namespace, data: Data, classes: int, gpu: int | None, threads: int) -> None:
    counts = ", ".join(f"{len(photos.labels)} in {photos.source}" for photos in data.values())
    log_devices(f"{args.model}, {classes} classes; samples: {counts}", gpu, threads, args.no_cuda)


def log_epoch(folder: Path, metrics: dict) -> None:
    """Print the metrics, and add them to metrics.jsonl unless they are there."""
    text = "val loss {val_loss:.4f}  top-1 {val_accuracy:.2%}  top-5 {val_top5:.2%}"
    if "epoch" in metrics:
        text = "epoch {epoch}  loss {train_loss:.4f}  " + text
        text += "  {images_per_second:.0f} images/s"
    log(text.format(**metrics))
    append_metrics(folder, metrics)


def open_run(args: Namespace, classes: list[str], load: Callable[[Path], dict]) -> dict:
    """Where training starts. Rank 0 alone looks, and tells the rest: no shared disk is needed."""
    folder = args.output_dir
    path = folder / CHECKPOINT

    def look() -> dict:
        lock_folder(folder)
        if not path.exists():
            if args.resume:
                log(f"No checkpoint, so starting afresh. Writing to {folder}")
            else:
                log(f"Writing to {folder}")
            return {"metrics": {"epoch": 0, "step": 0}, "classes": classes}
        if not args.resume:
            raise FileExistsError("it exists, and --resume was not given. Change --output-dir.")
        if read_model(path).get("classes") != classes:
            raise ValueError("it is of other classes. To fine-tune it, give it as --weights.")
        saved = load(path)
        check_resumable(path, saved)
        log(f"Resuming from {path}")
        log_epoch(folder, saved["metrics"])  # a kill may have come between checkpoint and metrics
        return saved

    return on_rank_0("run", path, look)


def check_data(data: Data, classes: int) -> None:
    """Stop on a lone class, and on hosts that have other photos under the same names."""
    if classes < 2:
        sys.exit(
            "There is only one class, so any model would score 100%. "
            "Give the folder that holds a sub-folder for each of the classes."
        )
    checksums = {}
    for photos in data.values():
        if not photos.args.synthetic:
            checksums.update(spot_checks(photos))
    reports = hvd.allgather_object(checksums)
    for rank, report in enumerate(reports):
        for path, checksum in zip(reports[0], report.values()):
            if checksum != reports[0][path]:
                sys.exit(
                    f"Ranks 0 and {rank} have different data: {path} differs, or is missing. "
                    "Copy the same files to every host."
                )


def spot_checks(photos: Photos) -> dict[str, int | None]:
    """The checksums of up to 100 photos from all over the list, with None for a missing one."""
    checksums: dict[str, int | None] = {}
    stride = math.ceil(len(photos.names) / 100)
    for name in map(os.fsdecode, photos.names[::stride]):
        path = str(photos.source / name)
        checksums[path] = None
        with contextlib.suppress(Exception), open_photo(photos.source, name) as file:
            checksums[path] = zlib.crc32(file.read(2**20))
    return checksums


@contextlib.contextmanager
def check_model(args: Namespace) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2]
        sys.exit(f"Cannot run --model {args.model} at --image-size {args.image_size}: {cause}")


def check_photos(photos: Photos) -> None:
    """Read the validation photos once now, so that a bad one does not cost an epoch's work."""
    for _ in load(photos, val_plan(photos), None):
        pass


@contextlib.contextmanager
def averaged_gradients(optimizer: Optimizer) -> Iterator[None]:
    """Horovod: wait for the allreduce. On a stock build, it runs on after backward() returns."""
    if hasattr(optimizer, "synchronize"):
        optimizer.synchronize()
        with optimizer.skip_synchronize():  # or step() would average once more
            yield
    else:  # an optimizer that is not Horovod's
        yield


class Rates:
    """Lays the script's schedule over the optimizer's own rates, for one step at a time.

    Between steps the optimizer holds only what you or a scheduler put there.
    """

    def __init__(self, optimizer: Optimizer, peak: float | None = None, scheduler: Any = None):
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.scheduler_steps = 0
        self.is_plateau = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        self.peak = peak or optimizer.param_groups[0]["lr"]  # here the schedule changes nothing
        self.first = self.group_rates()
        self.own: list[float] = []  # while the schedule's rates are in their place
        optimizer.register_step_post_hook(lambda *_: self.restore())

    def group_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def apply(self, rate: float) -> None:
        """Until the optimizer has stepped."""
        self.restore()
        self.own = self.group_rates()
        self.by_group = [own / self.peak * rate for own in self.own]
        self.used = self.by_group[0]
        for group, scaled in zip(self.optimizer.param_groups, self.by_group):
            group["lr"] = scaled

    def restore(self) -> None:
        for group, own in zip(self.optimizer.param_groups, self.own):
            group["lr"] = own
        self.own = []

    def group_metrics(self) -> dict:
        """The last step's rates, if they were not all the same."""
        if len(set(self.by_group)) == 1:
            return {}
        return {"lr_by_group": [float(f"{rate:.7g}") for rate in self.by_group]}

    def step_scheduler(self, val_loss: float | None = None) -> None:
        self.scheduler_steps += 1
        if self.is_plateau:
            self.scheduler.step(val_loss)
        elif self.scheduler:
            self.scheduler.step()

    def optimizer_name(self) -> str:
        """Of PyTorch's own class, below any wrapper."""
        classes = type(self.optimizer).__mro__
        return next(each.__name__ for each in classes if each.__module__.startswith("torch."))

    def state_dict(self) -> dict:
        """Nothing in it is an absolute rate, so that new flags count after a resume."""
        rates = zip(self.group_rates(), self.first)
        plateau = ("best", "num_bad_epochs", "cooldown_counter") if self.is_plateau else ()
        was_scheduled = "initial_lr" in self.optimizer.param_groups[0]
        return {
            "optimizer": self.optimizer_name(),
            "shares": [now / first if first else 1 for now, first in rates],
            "scheduler": type(self.scheduler).__name__,
            "scheduler_steps": getattr(self.scheduler, "last_epoch", self.scheduler_steps),
            "plateau": {name: getattr(self.scheduler, name) for name in plateau},
            "has_unknown_scheduler": was_scheduled and not self.scheduler,
        }

    def load_state_dict(self, state: dict | None) -> None:
        if not state:
            return
        check_same_optimizer(state["optimizer"], self.optimizer_name())
        if state["has_unknown_scheduler"]:
            log("A scheduler that build_scheduler does not return counts from 0 after a resume.")
        if state["scheduler"] != type(self.scheduler).__name__:
            log("The scheduler is not the checkpoint's, so the rates start afresh.")
        elif self.scheduler and not self.is_plateau:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # that the optimizer has not stepped
                for _ in range(state["scheduler_steps"]):
                    self.step_scheduler()
        else:
            for group, share in zip(self.optimizer.param_groups, state["shares"]):
                group["lr"] *= share
            for name, value in state["plateau"].items():
                setattr(self.scheduler, name, value)


def restore_optimizer(optimizer: Optimizer, state: dict | None) -> None:
    """A stock hvd.broadcast_optimizer_state takes a stray step, so the state comes as an object."""
    if state:
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """All weights and buffers, in a form that a stock Horovod can send. They share its memory."""
    tensors = dict(model.named_buffers()) | model.state_dict()
    for name, tensor in tensors.items():
        if tensor.dtype == torch.bool:
            tensors[name] = tensor.view(torch.uint8)
    return tensors


def average_statistics(model: nn.Module) -> None:
    """Horovod: BatchNorm's statistics have no gradients, so nothing else keeps them equal."""
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            hvd.allreduce_(buffer, name=name)


def sum_over_ranks(values: np.ndarray) -> list[float]:
    return hvd.allreduce(torch.from_numpy(values), op=hvd.Sum, name="metrics").tolist()


def seed_epoch(seed: int, epoch: int) -> None:
    """So that dropout and augmentation draw the same numbers after a resume."""
    epoch_seed = rank_seed(seed, epoch)
    random.seed(epoch_seed)
    np.random.seed(epoch_seed)
    torch.manual_seed(epoch_seed)


def write_torch(content: dict, path: Path) -> None:
    with path.open("wb") as file:  # given a path, torch.save hides why a write failed
        torch.save(content, file)


def read_torch(path: Path) -> Any:
    """Tensors and plain values, and the harmless objects that people save beside them."""
    check_file(path)
    if hasattr(torch.serialization, "get_unsafe_globals_in_checkpoint"):  # from PyTorch 2.6
        make_scalar = np.float64(0).__reduce__()[0]
        number_types = [type(np.dtype(code)) for code in "?ilefd"]
        harmless = [Namespace, torch.torch_version.TorchVersion, np.dtype, *number_types]
        harmless += [(make_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
        harmless += [(PosixPath, f"{home}.PosixPath") for home in ("pathlib", "pathlib._local")]
        torch.serialization.add_safe_globals(harmless)
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(
            "it is not a file of tensors and plain values, and loading it could run code. "
            "Save model.state_dict() alone"
        ) from None


def save_checkpoint(folder: Path, state: dict, run: dict) -> None:
    content = {"format": FORMAT, **run, **state}
    write_safely(folder / CHECKPOINT, partial(write_torch, content), checksum=True)


def read_model(path: Path) -> dict:
    """A checkpoint, a state dict or a safetensors file. None of them can run code."""
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        check_file(path)
        return {"model": load_file(path)}
    saved = read_torch(path)
    if not isinstance(saved, dict):
        raise ValueError(f"it holds a {type(saved).__name__}, and not a state dict")
    if {"format", "metrics", "model"} <= saved.keys():
        return check_format(saved)
    keys = [key for key in MODEL_KEYS if isinstance(saved.get(key), dict)]
    weights = saved[keys[0]] if keys else saved
    if not any(isinstance(value, Tensor) for value in weights.values()):
        raise ValueError(f"it has no weights at its top, nor under any of {', '.join(MODEL_KEYS)}")
    return {"model": weights, "classes": saved.get("classes")}


def unwrapped(weights: dict, own_names: Iterable[str]) -> dict[str, Tensor]:
    """The tensors under the names that a bare model gives them."""
    tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
    for wrapper in WRAPPERS:
        is_ours = any(name.startswith(wrapper) for name in own_names)
        inside = [name for name in tensors if name.startswith(wrapper)]
        if inside and not is_ours:
            return unwrapped({name[len(wrapper) :]: tensors[name] for name in inside}, own_names)
    return {name.replace("._orig_mod.", "."): tensor for name, tensor in tensors.items()}


def load_weights(model: nn.Module, classes: int, args: Namespace) -> None:
    own = model.state_dict()
    saved = unwrapped(read_model(args.weights)["model"], own)
    for name in list(saved):
        if name.startswith(EXTRA_HEADS) and name not in own:
            del saved[name]
    # BatchNorm's counters have no dimensions, and older files lack them.
    ours = {name: tensor.shape for name, tensor in own.items() if tensor.ndim}
    theirs = {name: tensor.shape for name, tensor in saved.items() if tensor.ndim}
    names = fitting(ours, theirs, classes, args)
    model.load_state_dict({name: saved[name] for name in names}, strict=False)


def load_checkpoint(model: nn.Module, path: Path) -> dict:
    saved = read_model(path)
    model.load_state_dict(saved.pop("model"))
    return saved


if __name__ == "__main__":
    try:
        main()
    except HorovodInternalError as error:  # a traceback from each rank would bury the cause
        sys.exit(f"Look for another rank's message. {error}")
