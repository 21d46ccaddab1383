"""ImageNet in MXNet Gluon: ResNet-50 on many GPUs, following Goyal et al. (2017).

    python3 -m hvdbook run gluon_imagenet --synthetic --no-cuda --epochs 1 --batch-size 4
    horovodrun -np 8 python gluon_imagenet.py --train-dir train --val-dir val  # on eight GPUs

The paper reports 76.4% top-1 after 90 epochs. That run has never been made with this script.
Start reading at main, which holds the five lessons. The data is one folder of images per class.
The `# mark:` comments label lines for tools such as `hvdbook scale`. They do not affect training.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import fcntl
import io
import json
import math
import os
import random
import re
import struct
import sys
import time
import unicodedata
import zlib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple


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


# Horovod: MXNet reads its thread count at import, before hvd.local_size() is available.
threads = thread_count(ranks_on_this_host())
os.environ["OMP_NUM_THREADS"] = str(threads)

# ruff: noqa: E402
import gluoncv
import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
from mxnet.contrib import amp
from mxnet.gluon import Block, Trainer
from mxnet.ndarray import NDArray
from mxnet.optimizer import SGD, Optimizer
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

ImageFile.LOAD_TRUNCATED_IMAGES = False  # GluonCV enables this, which hides truncated images


def main() -> None:
    args = parse_args()

    # Horovod 1/5: init. Every process runs this whole file, and gets its rank here.
    hvd.init()

    # Horovod 2/5: pin the device. Otherwise every rank on a host would use GPU 0.
    gpus = mx.context.num_gpus() if hvd.cuda_built() and not args.no_cuda else 0
    gpu = choose_gpu(gpus, hvd.local_rank())
    device = mx.cpu() if gpu is None else mx.gpu(gpu)
    check_launch(gpu)  # exits if the ranks are not connected, or share a GPU
    if args.use_mixed_precision:
        if gpu is None:
            sys.exit("MXNet has no half precision on the CPU. Leave out --use-mixed-precision.")
        amp.init()

    classes, data = load_data(args)
    check_data(data, len(classes))
    log_start(args, data, len(classes), gpu, threads)
    mx.random.seed(args.seed + hvd.rank())
    with check_model(args):
        model = build_model(args.model, len(classes))
        model.initialize(mx.init.Xavier("gaussian", "in", magnitude=2), device)
        model.hybridize()
        with mx.autograd.record():  # Gluon creates the weights when it first sees a batch
            model(mx.nd.zeros((2, 3, args.image_size, args.image_size), device))
    weights = model.collect_params()
    add_up_gradients(weights)
    if args.weights:
        arrays = {name: weight.data() for name, weight in weights.items()}
        read_weights = partial(load_weights, model, arrays, len(classes), args)
        on_rank_0("weights", args.weights, read_weights)

    # Horovod 3/5: scale the learning rate. An N times larger batch means N times fewer steps, so
    # each must be N times as large. That is unstable early in training, so a warm-up comes first.
    peak = args.lr * hvd.size() * args.batches_per_allreduce
    schedule = partial(learning_rate, args, peak)
    optimizer = build_optimizer(model, peak, args)

    # Horovod 4/5: average gradients. Every rank then applies the update for the whole global batch.
    compression = hvd.Compression.fp16 if args.fp16_allreduce else hvd.Compression.none
    trainer = hvd.DistributedTrainer(weights, optimizer, compression=compression, num_groups=GROUPS)

    # For each step, `rates` scales the optimizer's learning rate by schedule / peak.
    rates = Rates(optimizer, peak)

    # With --resume, rank 0 reads the checkpoint and shares it. The arrays follow in lesson 5.
    state = training_state(trainer)
    saved = open_run(args, classes, partial(load_checkpoint, state))
    rates.load_state_dict(saved.get("rates"))
    optimizer.begin_num_update = saved["metrics"]["step"]  # Adam and schedulers count from here

    # Horovod 5/5: broadcast. The ranks apply the same updates, so they need the same start.
    hvd.broadcast_parameters(state, root_rank=0)
    mx.nd.waitall()  # wait for the broadcast, which is asynchronous

    if args.evaluate:
        scores = evaluate(model, data["val"])
        on_rank_0("scores", args.output_dir, partial(log_epoch, args.output_dir, scores))
    else:
        check_photos(data["val"])  # find a corrupt image now, not after an epoch
        train(model, trainer, schedule, data, saved, args, rates)
    check_replicas(weight.data().asnumpy() for weight in weights.values())


# ---- Model ----
GROUPS = 4  # allreduces per step, so that communication overlaps the backward pass


def build_model(name: str, classes: int) -> Block:
    if re.fullmatch(r"resnet\d+", name):
        name += "_v1b"  # the variant that the paper uses
    known = sorted(gluoncv.model_zoo.get_model_list())
    if name not in known:
        sys.exit(f"There is no --model {name}. Choose a classifier from: {', '.join(known)}.")
    options = {}
    if re.match("(se_)?resnet|resnest", name):
        options["last_gamma"] = True  # each block's last gamma starts at zero
    model = gluoncv.model_zoo.get_model(name, classes=classes, **options)
    weights = list(model.collect_params(".*weight").values())
    weights[-1].init = mx.init.Normal(0.01)  # the head
    return model


def normalise(images: np.ndarray, device: mx.Context) -> NDArray:
    """Normalise on the device. As uint8, the images are a quarter of the size to copy there."""
    pixels = mx.nd.array(images, device, dtype="uint8")
    return mx.nd.image.normalize(mx.nd.image.to_tensor(pixels), MEAN, DEVIATION)


def add_up_gradients(weights: mx.gluon.ParameterDict) -> None:
    """Accumulate gradients over a step's batches. By default, backward() overwrites them."""
    for weight in weights.values():
        if weight.grad_req == "write":
            weight.grad_req = "add"


def build_optimizer(model: Block, lr: float, args: Namespace) -> Optimizer:
    """Use any optimizer. With an lr_scheduler, pass --lr-mode constant, or both will apply."""
    for weight in model.collect_params().values():
        if len(weight.shape) == 1:  # BatchNorm and biases
            weight.wd_mult = 0
    return SGD(learning_rate=lr, momentum=args.momentum, wd=args.wd)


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
    """Crop 8% to 100% of the area, at an aspect ratio of 3:4 to 4:3, and flip half of the time."""
    for _ in range(10):
        area = photo.width * photo.height * rng.uniform(0.08, 1)
        ratio = (4 / 3) ** rng.uniform(-1, 1)
        width = math.sqrt(area * ratio)
        height = math.sqrt(area / ratio)
        if width <= photo.width and height <= photo.height:
            break
    else:  # none of the ten attempts fitted
        width = height = min(photo.size)
    left = rng.uniform(0, photo.width - width)
    top = rng.uniform(0, photo.height - height)
    box = (left, top, left + width, top + height)
    crop = photo.resize((side, side), Image.Resampling.BILINEAR, box)
    return ImageOps.mirror(crop) if rng.random() < 0.5 else crop


def centre_crop(photo: Image.Image, side: int) -> Image.Image:
    """Resize the short side to 256 and crop the central 224, or in proportion for another side."""
    size = np.array(photo.size)
    resized = size * round(side * 256 / 224) // size.min()
    corner = np.round((resized - side) / 2)
    left, top = corner * size / resized
    right, bottom = (corner + side) * size / resized
    return photo.resize((side, side), Image.Resampling.BILINEAR, (left, top, right, bottom))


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
def load(photos: Photos, batches: Iterable[np.ndarray], epoch: int | None) -> Iterator[Batch]:
    """Prefetch in threads: Pillow releases the GIL, and a thread cannot outlive its rank."""
    ahead: deque[Future] = deque()
    try:
        with ThreadPoolExecutor(max(photos.args.workers, 1)) as pool:
            for batch in batches:
                ahead.append(pool.submit(photos.__getitem__, (batch, epoch)))
                if len(ahead) > photos.args.workers:
                    yield ahead.popleft().result()
            for future in ahead:
                yield future.result()
    except BadPhoto as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)  # exit now: the framework would hide an exception, or wait for other work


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
    model: Block,
    trainer: Trainer,
    lr: Schedule,
    data: Data,
    saved: dict,
    args: Namespace,
    rates: Rates,
) -> None:
    """Train the epochs that follow the one in `saved`. `lr` is the learning rate schedule."""
    last = saved["metrics"]
    scaler_state = {}
    if args.use_mixed_precision:
        amp.init_trainer(trainer)  # Horovod: overflow is checked after averaging
        scaler_state = vars(trainer._amp_loss_scaler)
        scaler_state.update(saved.get("scaler", {}))
    for epoch in range(last["epoch"], args.epochs):
        seed_epoch(args.seed, epoch)
        batches = plan(data["train"], epoch)
        started = time.perf_counter()  # mark: epoch
        losses = mx.metric.Loss()
        for step, (images, labels) in enumerate(load(data["train"], batches, epoch)):
            model.collect_params().zero_grad()
            for part in np.split(np.arange(len(labels)), args.batches_per_allreduce):
                loss = add_batch(model, trainer, Batch(images[part], labels[part]), args)
                losses.update(None, loss)
            trainer.allreduce_grads()  # this and update() make up trainer.step()
            # Clip the gradients here, such as with clip_norm(trainer, len(labels), 1.0).
            rates.apply(lr(epoch + step / len(batches)))  # mark: rate
            trainer.update(len(labels))  # Horovod: this rank's samples, not the global count
            rates.restore()
            _, mean_loss = losses.get()
            if (step + 1) % args.log_interval == 0:
                log_step(epoch, step + 1, len(batches), mean_loss)
        seconds = time.perf_counter() - started

        average_statistics(model)  # mark: statistics
        last = summarise(last, batches, seconds, rates.used, mean_loss)
        last |= evaluate(model, data["val"])
        # You can change the learning rate here, with trainer.set_learning_rate.
        state = training_state(trainer)  # mark: state
        run = {
            "metrics": last,
            "classes": saved["classes"],
            "scaler": scaler_state,
            "rates": rates.state_dict(),
        }
        record_epoch(args.output_dir, last, partial(save_checkpoint, args.output_dir, state, run))


def add_batch(model: Block, trainer: Trainer, batch: Batch, args: Namespace) -> NDArray:
    """Add one batch's gradients to those of the step. Returns its losses."""
    device = model.collect_params().list_ctx()[0]
    inputs = normalise(batch.images, device)
    targets = mx.nd.array(batch.labels, device)
    with mx.autograd.record():
        loss = cross_entropy(model(inputs), targets)
        if args.use_mixed_precision:
            with amp.scale_loss(loss, trainer) as scaled_loss:
                mx.autograd.backward(scaled_loss)
        else:
            loss.backward()
    return loss


cross_entropy = mx.gluon.loss.SoftmaxCrossEntropyLoss()


# mark: untimed
def evaluate(model: Block, photos: Photos) -> dict:
    device = model.collect_params().list_ctx()[0]

    def predictions() -> Iterator[tuple]:
        for images, labels in load(photos, val_plan(photos), None):
            logits = model(normalise(images, device))
            yield logits.asnumpy(), labels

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
    add("--train-dir", "--rec-train", type=Path, help="a folder per image class, or RecordIO")
    add("--val-dir", "--rec-val", type=Path, help="validation images, in the same layout")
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
RECORD_MAGIC = b"\x0a\x23\xd7\xce"
CHECKPOINT = "checkpoint.params"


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


def check_no_nan(weights: Iterable[np.ndarray]) -> None:
    """On the CPU, ReLU may turn NaN into 0, so a model that has diverged can have a finite loss."""
    if any(np.isnan(array).any() for array in weights):
        sys.exit("The weights contain NaN, so they were not saved. Lower --lr.")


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
    if args.train_dir and args.train_dir.is_file() != args.val_dir.is_file():
        sys.exit(f"{args.train_dir} and {args.val_dir} must both be RecordIO files, or neither.")
    if args.train_dir and args.train_dir.is_file():
        on_rank_0("labels", args.val_dir, partial(check_same_labels, args.train_dir, args.val_dir))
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
    if source.is_file():
        return list_records(source, classes)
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
    if source.is_file():
        return open_record(source, name)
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


def labels_by_folder(source: Path) -> dict[str, set[float]]:
    """Read the list that im2rec packed the file from, if it is still there."""
    path = source.with_suffix(".lst")
    labels: dict[str, set[float]] = {}
    for line in path.read_bytes().splitlines() if path.exists() else []:
        if line.count(b"\t") == 2:
            _, label, image = os.fsdecode(line).split("\t")
            folder = os.path.basename(os.path.dirname(image))
            labels.setdefault(folder, set()).add(float(label))
    return labels


def check_same_labels(train_file: Path, val_file: Path) -> None:
    """im2rec numbers each split's folders by itself, so one stray folder shifts the labels."""
    training = labels_by_folder(train_file)
    for folder, labels in sorted(labels_by_folder(val_file).items()):
        if labels.isdisjoint(training.get(folder, labels)):
            raise ValueError(
                f"the class {folder!r} has another label in {train_file}. "
                "Give both splits the same class folders, and pack them again"
            )


def read_record(file: BinaryIO, limit: int = 2**29) -> tuple[mx.recordio.IRHeader, bytes]:
    """Read the record at the current position.

    MXNet's own readers cannot skip an image's data, and are not thread-safe.
    """
    parts = []
    while True:  # a record is stored in parts wherever the magic number occurs in it
        magic, word = struct.unpack("<4sI", file.read(8))
        if magic != RECORD_MAGIC:
            raise ValueError("no record starts there")
        kind, length = divmod(word, 2**29)
        padding = -length % 4
        end = file.tell() + length + padding
        parts.append(file.read(min(length, limit)))
        file.seek(end)
        if kind in (0, 3):  # whole, or the last part
            return mx.recordio.unpack(RECORD_MAGIC.join(parts))


def list_records(source: Path, classes: list[str]) -> tuple[list[str], Listing]:
    """Like list_folder, but an image's name is its byte offset, and classes are numbers."""
    positions: list[int] = []
    labels = []
    size = source.stat().st_size
    label_limit = len(classes) or 1_000_000
    with source.open("rb", buffering=4096) as file:  # network disks default to megabytes
        while file.tell() < size or not positions:
            position = file.tell()
            try:
                header, _ = read_record(file, limit=64)
                label = np.asarray(header.label).item()
                if file.tell() > size:
                    raise ValueError("it is truncated")
                if not (0 <= label < label_limit and label == int(label)):
                    raise ValueError(f"its label, {label}, is not a valid class")
            except (ValueError, struct.error) as error:
                raise ValueError(f"at byte {position}: {error}. Rebuild the file.") from None
            positions.append(position)
            labels.append(int(label))
    count = max(labels) + 1
    if count < len(classes):
        raise ValueError(f"it has fewer than {len(classes)} classes. Pack it with all of them.")
    classes = classes or [f"label {number}" for number in range(count)]
    return classes, Listing(np.array(positions).astype(bytes), np.array(labels))


def open_record(source: Path, position: str) -> BinaryIO:
    with source.open("rb", buffering=4096) as file:
        file.seek(int(position))
        _, photo = read_record(file)
    return io.BytesIO(photo)


class Rates:
    """Applies the script's learning rate schedule on top of the optimizer's own learning rate.

    The schedule is applied for one step at a time. Between steps, the optimizer holds only the
    learning rate that you, a scheduler or a callback have set.
    """

    def __init__(self, optimizer: Optimizer, peak: float):
        self.optimizer = getattr(optimizer, "_optimizer", optimizer)  # inside Horovod's wrapper
        self.first = self.optimizer.learning_rate
        self.peak = peak  # schedule / peak scales each step
        self.momentum_rate = 0.0  # the learning rate that SGD's momentum buffers are scaled by

    def apply(self, rate: float) -> None:
        self.own = self.optimizer.lr
        self.scheduler = self.optimizer.lr_scheduler
        if self.scheduler is None:
            self.optimizer.lr = self.own / self.peak * rate
        else:
            self.optimizer.lr_scheduler = lambda step: self.scheduler(step) / self.peak * rate
        self.applied = self.optimizer.lr
        self.correct_momentum()

    def correct_momentum(self) -> None:
        """MXNet's SGD keeps the learning rate inside its momentum, so rescale that on a change."""
        self.own_momentum = None
        if isinstance(self.optimizer, mx.optimizer.SGD):
            scheduler = self.optimizer.lr_scheduler
            rate = scheduler(self.optimizer.num_update + 1) if scheduler else self.optimizer.lr
            self.own_momentum = self.optimizer.momentum
            if self.momentum_rate:
                self.optimizer.momentum *= rate / self.momentum_rate
            self.momentum_rate = rate

    def restore(self) -> None:
        if self.optimizer.lr != self.applied:
            sys.exit("A learning rate set before rates.restore() would be lost. Set it afterwards.")
        self.used = self.optimizer.learning_rate
        self.optimizer.lr = self.own
        self.optimizer.lr_scheduler = self.scheduler
        if self.own_momentum is not None:
            self.optimizer.momentum = self.own_momentum

    def state_dict(self) -> dict:
        """Save the learning rate relative to its start, so a new --lr applies after a resume."""
        has_scheduler = self.optimizer.lr_scheduler is not None  # it depends only on the step count
        share = 1 if has_scheduler else self.optimizer.lr / self.first
        return {
            "optimizer": type(self.optimizer).__name__,
            "share": share,
            "momentum_rate": self.momentum_rate,
        }

    def load_state_dict(self, state: dict | None) -> None:
        if not state:
            return
        check_same_optimizer(state["optimizer"], type(self.optimizer).__name__)
        self.momentum_rate = state.get("momentum_rate", 0.0)
        if self.optimizer.lr_scheduler is None:
            self.optimizer.lr = self.first * state["share"]


def sum_over_ranks(values: np.ndarray) -> list[float]:
    sums = hvd.allreduce(mx.nd.array(values, dtype="float64"), op=hvd.Sum, name="metrics")
    return sums.asnumpy().tolist()


def seed_epoch(seed: int, epoch: int) -> None:
    """Seed dropout and augmentation, so that a resumed run draws the same numbers."""
    epoch_seed = rank_seed(seed, epoch)
    random.seed(epoch_seed)
    np.random.seed(epoch_seed)
    mx.random.seed(epoch_seed)


def optimizer_arrays(updater: Any, index: int, name: str, weight: NDArray) -> dict[str, NDArray]:
    """The optimizer's state for one weight, by name."""
    if index not in updater.states:  # MXNet would not create it until the first step
        updater.states[index] = updater.optimizer.create_state(index, weight)
        updater.states_synced[index] = True
    slots = updater.states[index]
    if not isinstance(slots, tuple):
        slots = (slots,)
    return {f"{name}:{slot}": array for slot, array in enumerate(slots) if array is not None}


def write_mxnet(save: Callable[[str], None], path: Path) -> None:
    """Save the file and read it back, because MXNet may truncate it silently on a full disk."""
    with contextlib.suppress(mx.MXNetError):
        save(str(path))
        mx.nd.load(str(path))
        return
    with path.open("ab") as file:  # MXNet hides the cause, so provoke the system's own error
        file.write(bytes(2**16))
    raise OSError("MXNet wrote only a part of it")


def write_checkpoint(folder: Path, state: dict[str, NDArray], run: dict) -> None:
    """Write an mx.nd.save file that also holds `run`, as an array of JSON bytes."""
    check_no_nan(array.asnumpy() for array in state.values())
    text = json.dumps({"format": FORMAT, **run}).encode()
    arrays = {"run": mx.nd.array(np.frombuffer(text, np.uint8), dtype="uint8"), **state}
    save = partial(mx.nd.save, data=arrays)
    write_safely(folder / CHECKPOINT, partial(write_mxnet, save), checksum=True)


def read_model(path: Path) -> dict:
    """Read a checkpoint, or a Gluon or Module .params file. Loading these cannot run code."""
    check_file(path)
    try:
        arrays = mx.nd.load_frombuffer(path.read_bytes())
    except mx.MXNetError:
        raise ValueError("it is truncated, or is not a .params file") from None
    run = json.loads(arrays.pop("run").asnumpy().tobytes()) if "run" in arrays else {}
    model = {re.sub("^(arg|aux):", "", name): array for name, array in arrays.items()}
    return check_format({**run, "model": model})


def shapes(arrays: dict[str, NDArray]) -> dict[str, tuple]:
    return {name: array.shape for name, array in arrays.items()}


def load_checkpoint(state: dict[str, NDArray], path: Path) -> dict:
    saved = read_model(path)
    check_resumable(path, saved)
    arrays = saved.pop("model")
    if shapes(arrays) != shapes(state):
        raise ValueError("it was saved with a different model, optimizer or --momentum")
    for name, array in arrays.items():
        array.copyto(state[name])
    return saved


def save_checkpoint(folder: Path, state: dict[str, NDArray], run: dict) -> None:
    write_checkpoint(folder, state, run)


def load_weights(net: Block, weights: dict[str, NDArray], classes: int, args: Namespace) -> None:
    # save_parameters names a weight by its position in the network, and export by its own name.
    own_names = {place: weight.name for place, weight in net._collect_params_with_prefix().items()}
    saved = {}
    for name, array in read_model(args.weights)["model"].items():
        if ":" not in name:  # names with a colon are optimizer state
            saved[own_names.get(name, name)] = array
    for name in fitting(shapes(weights), shapes(saved), classes, args):
        saved[name].copyto(weights[name])


def clip_norm(trainer: Trainer, samples: int, limit: float) -> None:
    """Clip the norm of the mean gradient. Gluon's gradients are still sums over `samples`."""
    gradients = [weight.grad() for weight in trainer._params if weight.grad_req != "null"]
    sum_to_mean = trainer._scale / samples
    mx.gluon.utils.clip_global_norm(gradients, limit / sum_to_mean)


def average_statistics(model: Block) -> None:
    """Horovod: BatchNorm's running statistics have no gradients, so they need their own average."""
    for name, statistic in model.collect_params(".*running_(mean|var)").items():
        hvd.allreduce_(statistic.data(), name=name)


def training_state(trainer: Trainer) -> dict[str, NDArray]:
    """Weights and optimizer state, by name. Trainer.save_states uses pickle, which is unsafe."""
    state = {}
    for index, weight in enumerate(trainer._params):
        state[weight.name] = weight.data()
        if weight.grad_req != "null":
            state |= optimizer_arrays(trainer._updaters[0], index, weight.name, weight.data())
    return state


if __name__ == "__main__":
    try:
        main()
    finally:
        mx.nd.waitall()  # MXNet is asynchronous: without this wait, a late error exits with 0
