"""ImageNet in PyTorch: ResNet-50 on many GPUs, following Goyal et al. (2017).

    python3 -m hvdbook run pytorch_imagenet --synthetic --no-cuda --epochs 1 --batch-size 4
    horovodrun -np 8 python pytorch_imagenet.py --train-dir train --val-dir val  # on eight GPUs

The paper reports 76.4% top-1 after 90 epochs. That run has never been made with this script.
Start reading at main, which holds the five lessons. The data is one folder of images per class.
The `# mark:` comments label lines for tools such as `hvdbook scale`. They do not affect training.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import fcntl
import json
import math
import multiprocessing
import os
import pickle
import random
import re
import shutil
import sys
import time
import unicodedata
import warnings
import zipfile
import zlib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from multiprocessing.context import BaseContext
from pathlib import Path, PosixPath
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple

import horovod.torch as hvd
import numpy as np
import torch
import torchvision
from horovod.common.exceptions import HorovodInternalError
from PIL import Image, ImageOps, PngImagePlugin
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchvision import transforms


def main() -> None:
    args = parse_args()

    # Horovod 1/5: init. Every process runs this whole file, and gets its rank here.
    # This setting sums the gradients in a fixed order, so that runs are bit-for-bit reproducible.
    os.environ.setdefault("HOROVOD_DISABLE_GROUP_FUSION", "1")  # mark: tuning
    hvd.init()

    # Horovod 2/5: pin the device. Otherwise every rank on a host would use GPU 0.
    gpus = torch.cuda.device_count() if hvd.cuda_built() and not args.no_cuda else 0
    gpu = choose_gpu(gpus, hvd.local_rank())
    if gpu is not None:
        torch.cuda.set_device(gpu)
        torch.backends.cudnn.benchmark = True
    threads = thread_count(hvd.local_size())
    torch.set_num_threads(threads)
    check_launch(gpu)  # exits if the ranks are not connected, or share a GPU

    classes, data = load_data(args)
    check_data(data, len(classes))
    check_shared_memory(args)
    log_start(args, data, len(classes), gpu, threads)
    torch.manual_seed(args.seed + hvd.rank())
    model = build_model(args.model, len(classes)).to("cpu" if gpu is None else "cuda")
    with check_model(args), torch.no_grad():  # test the image size on a blank image
        forward(model.eval(), torch.zeros(1, args.image_size, args.image_size, 3), half=False)
    if args.weights:
        read_weights = partial(load_weights, model, len(classes), args)
        on_rank_0("weights", args.weights, read_weights)

    # Horovod 3/5: scale the learning rate. An N times larger batch means N times fewer steps, so
    # each must be N times as large. That is unstable early in training, so a warm-up comes first.
    peak = args.lr * hvd.size() * args.batches_per_allreduce
    schedule = partial(learning_rate, args, peak)
    optimizer = build_optimizer(model, peak, args)

    # Horovod 4/5: average gradients. Every rank then applies the update for the whole global batch.
    # mark: averaging
    optimizer = hvd.DistributedOptimizer(
        optimizer,
        model.named_parameters(),
        compression=hvd.Compression.fp16 if args.fp16_allreduce else hvd.Compression.none,
        backward_passes_per_step=args.batches_per_allreduce,
        groups=allreduce_groups(model),  # remove if gradients are sparse or ranks skip layers
    )

    # For each step, `rates` scales the optimizer's learning rates by schedule / peak.
    scheduler = build_scheduler(optimizer, data, args)
    rates = Rates(optimizer, peak, scheduler)

    # With --resume, rank 0 reads the checkpoint and shares it. The weights follow in lesson 5.
    saved = open_run(args, classes, partial(load_checkpoint, model))
    rates.load_state_dict(saved.get("rates"))
    restore_optimizer(optimizer, saved.pop("optimizer", None))
    share_input_scaling(model)

    # Horovod 5/5: broadcast. The ranks apply the same updates, so they need the same start.
    hvd.broadcast_parameters(model_tensors(model), root_rank=0)

    if args.evaluate:
        scores = evaluate(model, data["val"])
        on_rank_0("scores", args.output_dir, partial(log_epoch, args.output_dir, scores))
    else:
        check_photos(data["val"])  # find a corrupt image now, not after an epoch
        train(model, optimizer, schedule, data, saved, args, rates)
    check_replicas(tensor.cpu().numpy() for tensor in model.state_dict().values())


# ---- Model ----
LARGE = 2**18  # a gradient this large gets its own allreduce, with no wait and no copy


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


def forward(model: nn.Module, images: Tensor, half: bool) -> Tensor:
    """Compute logits from uint8 images, which are a quarter of the size to copy to the GPU."""
    device = next(model.parameters()).device
    images = images.to(device, non_blocking=True)
    images = images.permute(0, 3, 1, 2)  # in memory still channels_last, which suits a GPU
    if device.type == "cpu":
        images = images.contiguous()
    mean, deviation = pixel_statistics(device)
    with torch.autocast(device.type, torch.float16, enabled=half):
        logits = model((images / 255 - mean) / deviation)
    return logits.float()


def build_optimizer(model: nn.Module, lr: float, args: Namespace) -> Optimizer:
    """Use any optimizer, even with a learning rate per group. The warm-up rises to those values."""
    decayed = [weight for weight in model.parameters() if weight.ndim > 1]
    others = [weight for weight in model.parameters() if weight.ndim <= 1]  # BatchNorm and biases
    groups = [{"params": decayed, "weight_decay": args.wd}, {"params": others, "weight_decay": 0}]
    return SGD(groups, lr=lr, momentum=args.momentum)


def build_scheduler(optimizer: Optimizer, data: Data, args: Namespace) -> LRScheduler | None:
    """Return a scheduler here, such as StepLR or ReduceLROnPlateau. It steps after each epoch.

    It applies on top of --lr-mode, so pass --lr-mode constant.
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
    """An image dataset that reads whole batches. Epoch None selects the validation crop."""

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
        # Horovod: each image has its own seed, so the ranks crop differently, and a resumed run
        # repeats the same crops.
        rng = np.random.default_rng([self.args.seed, epoch, index, 1])
        return np.asarray(random_crop(photo, side, rng))


def random_crop(photo: Image.Image, side: int, rng: np.random.Generator) -> Image.Image:
    """The training augmentation. Add your own transforms to the list."""
    augment = transforms.Compose(
        [
            transforms.RandomResizedCrop(side),
            transforms.RandomHorizontalFlip(),
        ]
    )
    with torch.random.fork_rng(devices=[]):  # leave dropout's random stream untouched
        torch.default_generator.manual_seed(int(rng.integers(2**32)))
        return augment(photo)


def centre_crop(photo: Image.Image, side: int) -> Image.Image:
    """Resize the short side to 256 and crop the central 224, or in proportion for another side."""
    resized = transforms.functional.resize(photo, round(side * 256 / 224))
    return transforms.functional.center_crop(resized, side)


def shard(count: int, batch_size: int, seed: int, epoch: int, rank: int, size: int) -> np.ndarray:
    """The indices of one rank's samples in one epoch, with a row for each step."""
    steps = count // (size * batch_size)
    if steps == 0:
        sys.exit(f"{size} x {batch_size} is more than all {count} samples. Lower --batch-size.")
    # Horovod: all ranks use the same shuffle, and each takes its slice of every global batch.
    order = np.random.default_rng([seed, epoch]).permutation(count)
    global_batches = order[: steps * size * batch_size].reshape(steps, size, batch_size)
    return global_batches[:, rank]  # mark: sharding


def plan(photos: Photos, epoch: int) -> np.ndarray:
    """This rank's sample indices for an epoch. Each row holds all the batches of one step."""
    args = photos.args
    per_step = args.batch_size * args.batches_per_allreduce
    steps = shard(len(photos.labels), per_step, args.seed, epoch, hvd.rank(), hvd.size())
    return steps[: args.steps_per_epoch]


def val_plan(photos: Photos) -> list[np.ndarray]:
    count = len(photos.labels)
    batch_size = photos.args.val_batch_size
    batches = np.split(np.arange(count), range(batch_size, count, batch_size))
    # Horovod: the ranks take batches in turn, so each sample counts exactly once, with no padding.
    return batches[hvd.rank() :: hvd.size()]


# mark: data
def load(photos: Photos, batches: Iterable[np.ndarray], epoch: int | None) -> Iterator:
    """Prefetch in worker processes. Each has one thread, and ends when this rank does."""
    loader = torch.utils.data.DataLoader(
        photos,
        sampler=[(batch, epoch) for batch in batches],
        batch_size=None,  # Photos makes whole batches
        collate_fn=as_tensors,
        num_workers=photos.args.workers,
        multiprocessing_context=way_to_start_workers() if photos.args.workers else None,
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
    """The learning rate rises from --lr to `peak` during the warm-up, then decays by --lr-mode."""
    if epoch < args.warmup_epochs:
        return args.lr + (peak - args.lr) * epoch / args.warmup_epochs
    if args.lr_mode == "constant":
        return peak
    if args.lr_mode == "step":  # divide by 10 at epochs 30, 60 and 80 of 90, or in proportion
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
    rates: Rates,
) -> None:
    """Train the epochs that follow the one in `saved`. `lr` is the learning rate schedule."""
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
                loss = loss / args.batches_per_allreduce  # gradients accumulate, so take the mean
                scaler.scale(loss).backward()
                total_loss += loss.detach()
            # Horovod: average first, so that if one rank overflows, all ranks skip the step.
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
            "transform_input": getattr(model, "transform_input", False),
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
    """Compute the validation metrics over all ranks from this rank's logits and labels."""
    sums = np.zeros(4)
    for logits, labels in batches:
        true_logits = logits[range(len(labels)), labels]
        losses = np.logaddexp.reduce(logits, axis=1, dtype=float) - true_logits
        best_five = np.argsort(-logits, kind="stable")[:, :5]
        hits = best_five == labels[:, None]
        sums += [losses.sum(), hits[:, 0].sum(), hits.sum(), len(labels)]
    # Horovod: sum first, then divide. A mean of means is wrong when the shards differ in size.
    loss, top_1, top_5, samples = sum_over_ranks(sums)
    check_finite(loss)
    return {
        "val_loss": loss / samples,
        "val_accuracy": top_1 / samples,
        "val_top5": top_5 / samples,
        "val_samples": int(samples),
    }


def summarise(last: dict, batches: np.ndarray, seconds: float, lr: float, loss: float) -> dict:
    """This epoch's training metrics over all ranks. `last` holds the previous epoch's."""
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
    workers = min(share_of_cores(ranks_on_this_host()), MOST_WORKERS)
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--train-dir", type=Path, help="training images, one folder per class")
    add("--val-dir", type=Path, help="validation images, in the same layout")
    add("--synthetic", action="store_true", help="use random images in 1,000 classes")
    add("--model", type=str.lower, default="resnet50", help="a name from the framework's model zoo")
    add("--image-size", type=int, default=224, help="side length of the crops, in pixels")
    add("--weights", type=Path, help="a saved model to fine-tune or evaluate")
    add("--evaluate", action="store_true", help="evaluate --weights, without training")
    add("--output-dir", type=Path, default=run, help="folder for the checkpoint and metrics.jsonl")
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
    add("--fp16-allreduce", action="store_true", help="send gradients in half precision")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    check_flags(parser, args)
    return args


# ---- Support: you need not read on ----
# In the cookbook, `make examples` writes this block from scripts/support. A copy is yours to edit.

Schedule = Callable[[float], float]  # maps epochs completed to a learning rate
LAUNCHER_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
FORMAT = 2  # the checkpoint format. Format 1 (no checksum or learning rates) still loads
CHECKSUM_LINE = b"\ncrc32 %08x\n"  # appended to a checkpoint; the frameworks' loaders ignore it
MEAN = (0.485, 0.456, 0.406)  # of ImageNet's red, green and blue channels
DEVIATION = (0.229, 0.224, 0.225)
Data = dict[str, "Photos"]  # under "train" and "val"
MAX_PIXELS = Image.MAX_IMAGE_PIXELS = 120_000_000
WHITE = 1  # the value of white in all images of floats or 32-bit integers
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
MOST_WORKERS = 32  # caps the default of --workers, as each worker holds batches in memory
CHECKPOINT = "checkpoint.pt"
# The keys under which training scripts commonly save the weights.
MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net")
# The prefixes that DataParallel, torch.compile and a LightningModule add to weight names.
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


def require_folder_to_resume(parser: ArgumentParser, args: Namespace) -> None:
    """The default --output-dir is a new folder, so --resume alone would start from epoch 1."""
    if not args.resume or args.output_dir != Path(parser.get_default("output_dir")):
        return
    checkpoints = Path("runs").glob(f"*/{CHECKPOINT}")
    ours = [path for path in checkpoints if path.parent.name.startswith(f"{Path(__file__).stem}-")]
    if not ours:
        parser.error("--resume needs --output-dir, the folder of the run to continue")
    newest = max(ours, key=os.path.getmtime).parent
    parser.error(f"--resume needs --output-dir. For the newest run, add: --output-dir {newest}")


def check_common_flags(parser: ArgumentParser, args: Namespace) -> None:
    require_folder_to_resume(parser, args)
    require_positive(parser, args, "epochs", "batch_size", "val_batch_size", "log_interval", "lr")
    require_not_negative(parser, args, "warmup_epochs", "momentum", "seed")
    if args.momentum >= 1:
        parser.error("--momentum must be below 1")
    if args.seed >= 2**31:
        parser.error("--seed must be below 2**31")


def cpu_quota() -> float:
    """The CPU limit in cores, as `docker run --cpus` sets it, here or in any parent cgroup."""
    ours = Path(Path("/proc/self/cgroup").read_text().rpartition(":/")[2].strip())
    quotas = []
    for group in [ours, *ours.parents]:
        with contextlib.suppress(OSError, ValueError):  # the file says "max" if there is no limit
            quota, period = Path("/sys/fs/cgroup", group, "cpu.max").read_text().split()
            quotas.append(int(quota) / int(period))
    return min(quotas, default=math.inf)


def share_of_cores(local_ranks: int) -> int:
    """Divide the host's cores among its ranks. A rank that is bound to cores gets at most those."""
    share = int(min(os.cpu_count() or 1, cpu_quota())) // local_ranks
    allowed = len(os.sched_getaffinity(0))
    return max(min(share, allowed), 1)


def thread_count(local_ranks: int) -> int:
    chosen = os.getenv("OMP_NUM_THREADS", "").partition(",")[0]
    return int(chosen) if chosen else share_of_cores(local_ranks)


def ranks_on_this_host() -> int:
    """The number of local ranks, from the launcher's variables. Slurm's looks like 4(x2)."""
    names = (
        "HOROVOD_LOCAL_SIZE OMPI_COMM_WORLD_LOCAL_SIZE MPI_LOCALNRANKS SLURM_STEP_TASKS_PER_NODE"
    )
    for name in names.split():
        if os.getenv(name):
            return int(re.split(r"\D", os.environ[name])[0])
    return 1


def choose_gpu(gpus: int, local_rank: int) -> int | None:
    """This rank's GPU. A scheduler may show each rank only one GPU, which is then number 0."""
    return local_rank % gpus if gpus else None


def rank_seed(seed: int, epoch: int) -> int:
    """A seed for dropout and augmentation. It differs by rank, and is the same after a resume."""
    rng = np.random.default_rng([seed, epoch, hvd.rank(), 2])
    return int(rng.integers(2**31))


def on_rank_0(name: str, path: Path, task: Callable[[], Any], advice: str = "") -> Any:
    """Horovod: run the task on rank 0, and send its result or its error to all ranks.

    Each call needs its own `name`.
    """
    result = None
    message = ""
    if hvd.rank() == 0:
        try:
            result = task()
        except SystemExit as stop:
            message = str(stop)
        except Exception as error:  # a corrupt file can raise any exception
            message = f"Cannot use {path}: {str(error).rstrip('.')}. {advice}".strip()
    result, message = hvd.broadcast_object((result, message), root_rank=0, name=name)
    if message:
        sys.exit(message)
    return result


def log(text: str, end: str = "\n") -> None:
    if hvd.rank() == 0:  # Horovod: only one rank prints
        print(text + end, end="", flush=True)  # a single write, because mpirun tags each one


def log_devices(samples: str, gpu: int | None, threads: int, no_cuda: bool) -> None:
    device = "CPU" if gpu is None else "GPU"
    log(f"{samples}; {hvd.size()} rank(s) on {device}, {threads} thread(s) each")
    if gpu is None and not no_cuda:
        why = "no GPU was found" if hvd.cuda_built() else "Horovod was built without CUDA"
        log(f"Using the CPU: {why}.")


def log_step(epoch: int, step: int, steps: int, loss: float) -> None:
    check_finite(loss)
    line = f"epoch {epoch + 1}  step {step}/{steps}  loss {loss:.4f}"
    if sys.stderr.isatty() or os.getenv("TTY_INTERACTIVE") == "1":  # set by `hvdbook run`
        bar = "#" * (20 * step // steps)
        log(f"{line}  [{bar:20}]", end="\r")
    else:
        log(line)


def check_launch(gpu: int | None) -> None:
    check_size()
    placement = (os.uname().nodename, None if gpu is None else gpu_uuid(gpu))
    check_gpus(hvd.allgather_object(placement))


def gpu_uuid(gpu: int) -> str:
    """Identify a GPU by its UUID. Its index depends on which GPUs the rank can see."""
    driver = ctypes.CDLL("libcuda.so.1")
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", driver.cuDeviceGetUuid)  # v2 supports MIG
    device = ctypes.c_int()
    uuid = ctypes.create_string_buffer(16)
    error = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), gpu)
    error = error or get_uuid(uuid, device)
    if error:
        sys.exit(f"NVIDIA's driver gives error {error} for GPU {gpu}. Check it, or pass --no-cuda.")
    return uuid.raw.hex()


def check_size() -> None:
    started = max(int(os.getenv(name) or 1) for name in LAUNCHER_SIZES)
    if started > 1 and hvd.size() == 1:
        sys.exit(f"{started} processes were started, but Horovod sees 1. Launch with horovodrun.")


def check_gpus(seats: list[tuple]) -> None:
    """Exit if ranks share a GPU. `seats` has each rank's host and GPU (None on the CPU)."""
    for placement in seats:
        host, *_, gpu = placement
        if gpu is not None and seats.count(placement) > 1:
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
    """Horovod: all ranks have the same model, so only rank 0 saves. If that fails, all stop."""

    def write() -> None:
        save()
        log_epoch(folder, metrics)

    on_rank_0(f"epoch-{metrics['epoch']}", folder, write)


def lock_folder(folder: Path) -> None:
    """Keep other jobs out. The lock is freed when this process ends, even if it is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder.resolve() / "metrics.jsonl"
    held = vars(sys).setdefault("locked_metrics", {})  # a notebook may run this file twice
    if path in held:
        held[path].close()
    file = path.open("ab")
    held[path] = file
    atexit.register(file.close)  # if left open, the file would crash Python 3.9 at exit
    os.register_at_fork(after_in_child=file.close)  # or a forked worker could keep the lock
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(f"Another job is writing to {folder}. Wait for it, or change --output-dir.")
    except OSError as error:  # some cluster file systems have no locks
        print(f"Cannot lock {folder} ({error.strerror}). Start no other job there.", flush=True)


def has_epochs(folder: Path) -> bool:
    """Whether metrics.jsonl holds anything but the lines that --evaluate writes."""
    path = folder / "metrics.jsonl"
    lines = path.read_bytes().splitlines(keepends=True) if path.is_file() else []
    return not all(line.startswith(b'{"val_loss"') and line.endswith(b"\n") for line in lines)


def append_metrics(folder: Path, metrics: dict) -> bool:
    """Append a line to metrics.jsonl unless it is already there. Return whether it was new."""
    path = folder / "metrics.jsonl"
    line = json.dumps(metrics).encode() + b"\n"
    text = path.read_bytes() if path.exists() else b""
    whole_lines = text[: text.rfind(b"\n") + 1]  # a kill may have truncated the last line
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
    """Write a temporary file, then rename it, so a crash or a kill leaves the old file intact."""
    draft = path.with_name(f"partial-{path.name}")
    try:
        write(draft)
        with draft.open("ab") as file:
            if checksum:
                file.write(checksum_line(draft, draft.stat().st_size))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except Exception as error:  # each framework raises a different error when the disk is full
        with contextlib.suppress(OSError):
            draft.unlink()
        sys.exit(f"Cannot write {path}: {first_cause(error)}. Any earlier one is kept.")


def first_cause(error: BaseException) -> str:
    """The original error, in one line. Frameworks often raise a second one on closing the file."""
    while error.__context__ is not None:
        error = error.__context__
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return str(error).strip().rpartition("\n")[2]


def checksum_line(path: Path, length: int) -> bytes:
    """The checksum line for the first `length` bytes of the file."""
    checksum = 0
    with path.open("rb") as file:
        for start in range(0, length, 2**20):
            block = file.read(min(2**20, length - start))
            checksum = zlib.crc32(block, checksum)
    return CHECKSUM_LINE % checksum


def stored_checksum(path: Path) -> bytes:
    """The checksum line at the end of the file, or empty bytes if there is none."""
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
    """Check a file before loading it, because the frameworks load some corrupt files silently."""
    check_not_placeholder(path)
    stored = stored_checksum(path)
    if stored and stored != checksum_line(path, path.stat().st_size - len(stored)):
        raise ValueError("it is damaged, as its checksum does not match")


def check_format(saved: dict) -> dict:
    if saved.get("format", FORMAT) not in (1, FORMAT):
        raise ValueError(f"its format is {saved['format']}, and this script reads 1 and {FORMAT}")
    return saved


def check_same_optimizer(saved: str, ours: str) -> None:
    """Refuse to load one kind of optimizer's state into another kind."""
    if saved != ours:
        sys.exit(f"{ours} cannot resume a checkpoint of {saved}. Change --output-dir.")


def check_resumable(path: Path, saved: dict) -> None:
    if "format" not in saved:
        raise ValueError("it is not a checkpoint of this script")
    check_format(saved)
    if saved["format"] > 1 and not stored_checksum(path):
        raise ValueError("its checksum is missing, so it was damaged or saved by another program")


class Listing(NamedTuple):
    """File names and labels, as arrays: a million Python strings would be copied to each worker."""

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
    """The classes and the datasets. Horovod: only rank 0 lists files, so all ranks share a list."""
    classes = classes_to_score(args)
    if args.synthetic:
        return synthetic_data(classes, args)
    data = {}
    for split, source in (("train", args.train_dir), ("val", args.val_dir)):
        if source:
            classes, data[split] = list_on_rank_0(split, source, classes, args)
    return classes, data


def classes_to_score(args: Namespace) -> list[str]:
    """With --evaluate, the class names stored in --weights. A bad file fails here, early."""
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
    """Yield the images at any depth, in a fixed order. Follow symlinks, but not in a loop."""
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
    """The classes, and each image's name and label. Labels are matched by class name."""
    found = list(walk(source))
    names = [name for name in found if "/" in name]
    if found and not names:
        raise ValueError("it has no class folders. Move each image into a folder for its class.")
    if len(names) < len(found):
        log(f"Leaving out {len(found) - len(names)} image(s) in {source} that are in no class.")
    homes = [class_name(name.partition("/")[0]) for name in names]
    check_class_folders(source, set(homes), gives_the_labels=not classes)
    if not names:
        raise ValueError("it has no class folders with images. Unpack any archives.")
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
    """Normalise the name, because macOS encodes accents differently."""
    return unicodedata.normalize("NFC", folder_name)


def check_class_folders(source: Path, with_photos: set[str], gives_the_labels: bool) -> None:
    """Reject an empty or missing class, which would shift the labels of all later classes."""
    for folder in sorted(source.iterdir()):
        if folder.is_symlink() and not folder.exists() and not folder.name.startswith(LITTER):
            raise ValueError(f"{folder.name!r} is a broken link. Fix it, or remove it.")
        is_class = folder.is_dir() and not folder.name.startswith(LITTER)
        if not is_class or class_name(folder.name) in with_photos:
            continue
        others = [path.name for path in folder.iterdir() if not path.name.startswith(LITTER)]
        fault = (
            f"has no known image format, only files like {min(others)}" if others else "is empty"
        )
        if gives_the_labels:
            raise ValueError(f"the class {folder.name!r} {fault}. Add images, or remove it.")
        log(f"Leaving out {folder}, which {fault}.")


class BadPhoto(Exception):
    """An unreadable image. Carries the message from a data loader's worker to its rank."""


def open_photo(source: Path, name: str) -> BinaryIO:
    return (source / name).open("rb")


def read_photo(source: Path, name: str) -> Image.Image:
    """Read an image as upright RGB. The format comes from the content, not the extension."""
    PngImagePlugin.MAX_TEXT_CHUNK = 2**26  # Pillow would refuse a colour profile above 1 MB
    try:
        with open_photo(source, name) as file, Image.open(file) as photo:
            if photo.width * photo.height > MAX_PIXELS:
                raise ValueError(f"it exceeds the limit of {MAX_PIXELS} pixels")
            photo.load()
            with contextlib.suppress(Exception):  # many valid images have corrupt EXIF tags
                ImageOps.exif_transpose(photo, in_place=True)
            return to_rgb(photo)
    except Exception as error:  # a corrupt file can raise any exception
        raise BadPhoto(f"Cannot read {source / name}: {error}. Replace or remove it.") from None


def to_rgb(photo: Image.Image) -> Image.Image:
    if photo.mode.startswith(("I", "F")):  # greyscale above 8 bits, which convert() would clip
        grey = np.asarray(photo) * (255 / white_level(photo))
        return Image.fromarray(grey.round().astype(np.uint8)).convert("RGB")
    if photo.has_transparency_data:
        white = Image.new("RGBA", photo.size, "white")
        return Image.alpha_composite(white, photo.convert("RGBA")).convert("RGB")
    return photo.convert("RGB")


def white_level(photo: Image.Image) -> float:
    """The pixel value of white. It never depends on the content, so all images share a scale."""
    has_16_bits = photo.mode.startswith("I;16") or photo.format in ("PNG", "PPM")
    if has_16_bits and photo.mode != "F":
        return 2**16 - 1
    values = np.asarray(photo)
    if not 0 <= values.min() <= values.max() <= WHITE:
        raise ValueError(
            f"its values, {values.min()} to {values.max()}, are not within 0 to {WHITE}. "
            "If your images have another scale, set WHITE in this script"
        )
    return WHITE


def fitting(ours: dict, theirs: dict, classes: int, args: Namespace) -> set[str]:
    """The names of the weights to load: all of them, except a head for other classes."""
    differing = {name for name in ours | theirs if ours.get(name) != theirs.get(name)}
    not_of_the_head = [name for name in differing if classes not in ours.get(name, ())]
    if not_of_the_head:
        first = min(not_of_the_head)
        raise ValueError(f"it is not a {args.model}: {first} does not fit. Check --model.")
    if differing and args.evaluate:
        raise ValueError(f"it is not for {classes} classes. Name its classes with --train-dir.")
    if differing:
        log(f"Fine-tuning {args.weights} with a new head for {classes} classes.")
    return ours.keys() - differing


def log_start(args: Namespace, data: Data, classes: int, gpu: int | None, threads: int) -> None:
    counts = ", ".join(f"{len(photos.labels)} in {photos.source}" for photos in data.values())
    log_devices(f"{args.model}, {classes} classes; samples: {counts}", gpu, threads, args.no_cuda)


def log_epoch(folder: Path, metrics: dict) -> None:
    """Print the metrics, and append them to metrics.jsonl unless it already has them."""
    text = "val loss {val_loss:.4f}  top-1 {val_accuracy:.2%}  top-5 {val_top5:.2%}"
    if "epoch" in metrics:
        text = "epoch {epoch}  loss {train_loss:.4f}  " + text
        text += "  {images_per_second:.0f} images/s"
    log(text.format(**metrics))
    append_metrics(folder, metrics)


def open_run(args: Namespace, classes: list[str], load: Callable[[Path], dict]) -> dict:
    """Start or resume a run. Only rank 0 reads the folder, so no shared disk is needed."""
    folder = args.output_dir
    path = folder / CHECKPOINT

    def look() -> dict:
        lock_folder(folder)
        if not path.exists():
            if has_epochs(folder):
                raise FileNotFoundError(
                    "it is missing, though metrics.jsonl holds a run. Change --output-dir."
                )
            if args.resume:
                log(f"No checkpoint, so starting afresh. Writing to {folder}")
            else:
                log(f"Writing to {folder}")
            return {"metrics": {"epoch": 0, "step": 0}, "classes": classes}
        if not args.resume:
            raise FileExistsError("it exists, and --resume was not given. Change --output-dir.")
        if read_model(path).get("classes") != classes:
            raise ValueError("it has different classes. To fine-tune it, pass it as --weights.")
        saved = load(path)
        check_resumable(path, saved)
        log(f"Resuming from {path}")
        log_epoch(folder, saved["metrics"])  # the job may have died before logging these
        return saved

    return on_rank_0("run", path, look)


def check_data(data: Data, classes: int) -> None:
    """Exit if there is only one class, or if hosts have different images under the same names."""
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
    """Checksums of up to 100 images spread over the list, with None for a missing file."""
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
    """Read every validation image now, so that a corrupt one does not waste an epoch."""
    for _ in load(photos, val_plan(photos), None):
        pass


@contextlib.contextmanager
def averaged_gradients(optimizer: Optimizer) -> Iterator[None]:
    """Horovod: wait for the allreduce. In stock Horovod, it is still running after backward()."""
    if hasattr(optimizer, "synchronize"):
        optimizer.synchronize()
        with optimizer.skip_synchronize():  # otherwise step() would average again
            yield
    else:  # an optimizer that is not Horovod's
        yield


class Rates:
    """Applies the script's learning rate schedule on top of the optimizer's own learning rate.

    The schedule is applied for one step at a time. Between steps, the optimizer holds only the
    learning rate that you, a scheduler or a callback have set.
    """

    def __init__(self, optimizer: Optimizer, peak: float, scheduler: Any):
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.scheduler_steps = 0
        self.is_plateau = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        self.peak = peak  # schedule / peak scales each step
        self.first = self.group_rates()
        self.own: list[float] = []  # the optimizer's own values, saved during a step
        optimizer.register_step_post_hook(lambda *_: self.restore())

    def group_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def apply(self, rate: float) -> None:
        """Set the scheduled learning rate, until the optimizer has taken its step."""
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
        """Each parameter group's learning rate in the last step, if they differ."""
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
        """The name of the PyTorch optimizer class under any wrapper."""
        classes = type(self.optimizer).__mro__
        return next(each.__name__ for each in classes if each.__module__.startswith("torch."))

    def state_dict(self) -> dict:
        """Save only relative learning rates, so that new flags apply after a resume."""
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
            log("The scheduler differs from the checkpoint's, so the learning rates start afresh.")
        elif self.scheduler and not self.is_plateau:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # "the optimizer has not stepped"
                for _ in range(state["scheduler_steps"]):
                    self.step_scheduler()
        else:
            for group, share in zip(self.optimizer.param_groups, state["shares"]):
                group["lr"] *= share
            for name, value in state["plateau"].items():
                setattr(self.scheduler, name, value)


def restore_optimizer(optimizer: Optimizer, state: dict | None) -> None:
    """Load state that was broadcast as an object.

    Stock Horovod's broadcast_optimizer_state is avoided, because it takes an extra optimizer step.
    """
    if state:
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Views of all weights and buffers, in types that stock Horovod can broadcast."""
    tensors = dict(model.named_buffers()) | model.state_dict()
    for name, tensor in tensors.items():
        if tensor.dtype == torch.bool:
            tensors[name] = tensor.view(torch.uint8)
    return tensors


def average_statistics(model: nn.Module) -> None:
    """Horovod: BatchNorm's running statistics have no gradients, so they need their own average."""
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            hvd.allreduce_(buffer, name=name)


def sum_over_ranks(values: np.ndarray) -> list[float]:
    return hvd.allreduce(torch.from_numpy(values), op=hvd.Sum, name="metrics").tolist()


def seed_epoch(seed: int, epoch: int) -> None:
    """Seed dropout and augmentation, so that a resumed run draws the same numbers."""
    epoch_seed = rank_seed(seed, epoch)
    random.seed(epoch_seed)
    np.random.seed(epoch_seed)
    torch.manual_seed(epoch_seed)


def write_torch(content: dict, path: Path) -> None:
    with path.open("wb") as file:  # given a path, torch.save hides why a write failed
        torch.save(content, file)


def read_torch(path: Path) -> Any:
    """Load safely: allow only tensors, plain values and a few common, harmless types."""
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


class TensorUnpickler(pickle.Unpickler):
    """Builds tensors and plain containers, and can call nothing else."""

    ALLOWED = (
        "argparse.Namespace",
        "collections.OrderedDict",
        "torch._utils._rebuild_parameter",
        "torch._utils._rebuild_tensor",
        "torch._utils._rebuild_tensor_v2",
        "torch.nn.parameter.Parameter",
    )

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self.ALLOWED:
            raise ValueError(f"loading its {name} could run code. Save model.state_dict() alone")
        return super().find_class(module, name)


def read_old_torch(path: Path) -> Any:
    """Read the format from before PyTorch 1.6, which many published weights have."""
    check_file(path)
    # Recent releases refuse this format under weights_only, so we restrict the unpickler ourselves.
    restricted = ModuleType("restricted_pickle")
    vars(restricted).update(
        Unpickler=TensorUnpickler,
        load=lambda file, **options: TensorUnpickler(file, **options).load(),
    )
    return torch.load(path, map_location="cpu", pickle_module=restricted, weights_only=False)


def read_model(path: Path) -> dict:
    """Read a checkpoint, a state dict or a safetensors file. Loading these cannot run code."""
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        check_file(path)
        return {"model": load_file(path)}
    saved = read_torch(path) if zipfile.is_zipfile(path) else read_old_torch(path)
    if not isinstance(saved, dict):
        raise ValueError(f"it holds a {type(saved).__name__}, and not a state dict")
    if {"format", "metrics", "model"} <= saved.keys():
        return {"transform_input": False} | check_format(saved)  # not every checkpoint records it
    keys = [key for key in MODEL_KEYS if isinstance(saved.get(key), dict)]
    weights = saved[keys[0]] if keys else saved
    if not any(isinstance(value, Tensor) for value in weights.values()):
        raise ValueError(f"it has no weights at the top level or under {', '.join(MODEL_KEYS)}")
    return {"model": weights, "classes": saved.get("classes")}


def unwrapped(weights: dict, own_names: Iterable[str]) -> dict[str, Tensor]:
    """Strip the wrappers' prefixes from the tensors' names."""
    tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
    for wrapper in WRAPPERS:
        is_ours = any(name.startswith(wrapper) for name in own_names)
        inside = [name for name in tensors if name.startswith(wrapper)]
        if inside and not is_ours:
            return unwrapped({name[len(wrapper) :]: tensors[name] for name in inside}, own_names)
    return {name.replace("._orig_mod.", "."): tensor for name, tensor in tensors.items()}


def load_weights(model: nn.Module, classes: int, args: Namespace) -> None:
    own = model.state_dict()
    content = read_model(args.weights)
    restore_input_scaling(model, content)
    saved = {}
    for name, tensor in unwrapped(content["model"], own).items():
        if name in own:
            saved[name] = tensor
        elif not name.startswith(EXTRA_HEADS):
            # The published DenseNets say norm.1 and conv.1 where the model says norm1 and conv1.
            saved[re.sub(r"(denselayer\d+\.(norm|conv))\.", r"\1", name)] = tensor
    # BatchNorm's counters have no dimensions, and older files lack them.
    ours = {name: tensor.shape for name, tensor in own.items() if tensor.ndim}
    theirs = {name: tensor.shape for name, tensor in saved.items() if tensor.ndim}
    names = fitting(ours, theirs, classes, args)
    model.load_state_dict({name: saved[name] for name in names}, strict=False)


def load_checkpoint(model: nn.Module, path: Path) -> dict:
    saved = read_model(path)
    model.load_state_dict(saved.pop("model"))
    restore_input_scaling(model, saved)
    return saved


def restore_input_scaling(model: nn.Module, saved: dict) -> None:
    """googlenet and inception_v3 must scale their input as they did when they were trained."""
    if hasattr(model, "transform_input") and "transform_input" in saved:
        model.transform_input = saved["transform_input"]


def share_input_scaling(model: nn.Module) -> None:
    """Horovod: only rank 0 has read the file, and this setting is not among the weights."""
    if hasattr(model, "transform_input"):
        model.transform_input = hvd.broadcast_object(model.transform_input, name="scaling")


@cache
def pixel_statistics(device: torch.device) -> tuple[Tensor, Tensor]:
    """The mean and deviation, cached on the device. torchvision's normalize syncs at every call."""
    mean = torch.tensor(MEAN, device=device).view(3, 1, 1)
    deviation = torch.tensor(DEVIATION, device=device).view(3, 1, 1)
    return mean, deviation


def way_to_start_workers() -> BaseContext:
    """Horovod: under MPI on InfiniBand, forking can corrupt memory, so use a fork server there."""
    if not hvd.mpi_enabled():
        return multiprocessing.get_context("fork")
    multiprocessing.set_forkserver_preload(["torchvision", "horovod.torch"])
    return multiprocessing.get_context("forkserver")


def check_shared_memory(args: Namespace) -> None:
    """Workers pass their batches through /dev/shm, and die with a bus error when it is full."""
    images = max(args.batch_size * args.batches_per_allreduce, args.val_batch_size)
    batches = 2 * args.workers + 1 if args.workers else 0  # each prefetches two; one is in use
    needed = hvd.local_size() * batches * images * args.image_size**2 * 3
    mine = (needed // 10**6, shutil.disk_usage("/dev/shm").free // 10**6)
    for needed_mb, free_mb in hvd.allgather_object(mine):
        if needed_mb > free_mb:
            sys.exit(
                f"The workers need {needed_mb} MB in /dev/shm, which has {free_mb} MB free. "
                "Give Docker --shm-size or --ipc=host, or lower --workers (0 needs no /dev/shm)."
            )


if __name__ == "__main__":
    try:
        main()
    except HorovodInternalError as error:  # a traceback from every rank would hide the cause
        sys.exit(f"Look for another rank's message. {error}")
