"""ImageNet in MXNet Module: ResNet-50 on many GPUs, by the recipe of Goyal et al. (2017).

    hvdbook run module_imagenet --synthetic --no-cuda --epochs 1 --batch-size 4  # on a laptop
    horovodrun -np 8 python module_imagenet.py --train-dir train --val-dir val   # on eight GPUs

The paper reports 76.4% top-1 after 90 epochs. That run has not been made with this script.
Start with main, which holds the five lessons. Any folders of photos, one a class, will do as data.
A `# mark:` comment names a place for a tool, such as `hvdbook scale`. It changes no training.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import io
import json
import logging
import math
import os
import random
import re
import struct
import sys
import time
import unicodedata
import warnings
import zlib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple


def thread_count(local_ranks: int) -> int:
    """Ranks on one host share its cores. A rank that is bound to some already has its share."""
    chosen = os.getenv("OMP_NUM_THREADS", "").partition(",")[0]
    if chosen:
        return int(chosen)
    share = (os.cpu_count() or 1) // local_ranks
    allowed = len(os.sched_getaffinity(0))
    return max(min(share, allowed), 1)


def ranks_on_this_host() -> int:
    """As the launcher says it. Slurm writes such as 4(x2)."""
    names = (
        "HOROVOD_LOCAL_SIZE OMPI_COMM_WORLD_LOCAL_SIZE MPI_LOCALNRANKS SLURM_STEP_TASKS_PER_NODE"
    )
    for name in names.split():
        if os.getenv(name):
            return int(re.split(r"\D", os.environ[name])[0])
    return 1


# Horovod: MXNet fixes its threads at import, too early for hvd.local_size().
threads = thread_count(ranks_on_this_host())
os.environ["OMP_NUM_THREADS"] = str(threads)
os.environ.setdefault("MXNET_SUBGRAPH_VERBOSE", "0")  # or every rank announces its backend

# ruff: noqa: E402
import gluoncv
import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
from mxnet.gluon import Block
from mxnet.module import Module
from mxnet.ndarray import NDArray
from mxnet.optimizer import SGD, Optimizer
from PIL import Image, ImageFile, ImageOps

ImageFile.LOAD_TRUNCATED_IMAGES = False  # GluonCV turns it on, and cut-off photos would pass


def main() -> None:
    args = parse_args()
    if args.fp16_allreduce or args.use_mixed_precision:
        sys.exit("Module cannot do --fp16-allreduce or --use-mixed-precision. Gluon can.")

    # Horovod 1/5: init. Each process runs this whole file, and learns here which rank it is.
    hvd.init()

    # Horovod 2/5: pin the device. Otherwise every rank on a host would crowd onto GPU 0.
    gpus = mx.context.num_gpus() if hvd.cuda_built() and not args.no_cuda else 0
    gpu = choose_gpu(gpus, hvd.local_rank())
    device = mx.cpu() if gpu is None else mx.gpu(gpu)
    check_launch(gpu)  # stops ranks that are each alone, or that share a GPU

    classes, data = load_data(args)
    check_data(data, len(classes))
    log_start(args, data, len(classes), gpu, threads)
    mx.random.seed(args.seed + hvd.rank())
    with check_model(args):
        net = build_model(args.model, len(classes))
        model = build_module(net, device, args)
    model.init_params(mx.init.Xavier("gaussian", "in", magnitude=2))
    weights, statistics = model.get_params()
    if args.weights:
        arrays = weights | statistics
        read_weights = partial(load_weights, net, arrays, len(classes), args)
        on_rank_0("weights", args.weights, read_weights)

    # Horovod 3/5: scale the learning rate. N times the samples a step make N times fewer steps,
    # so each must be N times as long. Early training cannot bear that, hence the warm-up.
    peak = args.lr * hvd.size() * args.batches_per_allreduce
    schedule = partial(learning_rate, args, peak)
    optimizer = build_optimizer(model, peak, args)

    # Horovod 4/5: average gradients. Every rank then takes the step of one global batch.
    send_together(optimizer, math.ceil(len(weights) / GROUPS))  # so many for each allreduce
    distributed = hvd.DistributedOptimizer(optimizer, num_groups=1)
    # An optimizer given to fit() by name, or a kvstore, would silently go around Horovod.
    model.init_optimizer(kvstore=None, optimizer=distributed)

    # For each step, `rates` scales the optimizer's own rate by schedule / peak.
    rates = Rates(optimizer, peak)

    # With --resume, rank 0 reads the checkpoint. It keeps the arrays, and sends all the rest.
    state = training_state(model)
    saved = open_run(args, classes, partial(load_checkpoint, state))
    rates.load_state_dict(saved.get("rates"))
    optimizer.begin_num_update = saved["metrics"]["step"]  # Adam and schedulers count from here

    # Horovod 5/5: broadcast. Equal steps keep the ranks equal only if they start equal.
    hvd.broadcast_parameters(state, root_rank=0)
    model.set_params(weights, statistics)  # Module computes with copies, so renew those

    if args.evaluate:
        scores = evaluate(model, data["val"])
        on_rank_0("scores", args.output_dir, partial(log_epoch, args.output_dir, scores))
    else:
        check_photos(data["val"])  # so that a damaged one is found now, and not after an epoch
        train(model, optimizer, schedule, data, saved, args, rates)
    check_replicas(model_arrays(model))


# ---- Model ----
GROUPS = 4  # gradients travel in so many parts, the first while the rest are being computed


def build_model(name: str, classes: int) -> Block:
    if re.fullmatch(r"resnet\d+", name):
        name += "_v1b"  # the variant of the paper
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
    """From bytes to the model's input. Bytes are a quarter of the size to send to the GPU."""
    pixels = mx.nd.array(images, device, dtype="uint8")
    return mx.nd.image.normalize(mx.nd.image.to_tensor(pixels), MEAN, DEVIATION)


def build_module(net: Block, device: mx.Context, args: Namespace) -> Module:
    """The network as a symbol with two outputs: the softmax to train, and the logits to score."""
    batch_shape = (args.batch_size, 3, args.image_size, args.image_size)
    logits = net(mx.sym.Variable("data"))
    logits.infer_shape(data=batch_shape)  # which fails if the size does not suit the network
    symbol = mx.sym.Group([mx.sym.SoftmaxOutput(logits, name="softmax"), mx.sym.BlockGrad(logits)])
    weights = net.collect_params()
    fixed = [name for name in weight_names(symbol) if weights[name].grad_req == "null"]
    model = AccumulatingModule(
        symbol, context=device, logger=quiet_logger(), fixed_param_names=fixed
    )
    model.batches_per_step = args.batches_per_allreduce
    model.bind([("data", batch_shape)], [("softmax_label", (args.batch_size,))], grad_req="add")
    return model


class AccumulatingModule(Module):
    """Bound with grad_req="add", it takes one step, and one allreduce, for several batches."""

    batches = 0
    batches_per_step = 1

    def update(self) -> None:
        self.batches += 1
        if self.batches % self.batches_per_step == 0:
            super().update()
            for (gradient,) in self._exec_group.grad_arrays:
                if gradient is not None:
                    gradient[:] = 0


def build_optimizer(model: Module, lr: float, args: Namespace) -> Optimizer:
    """Any optimizer will do. Clip here, with clip_gradient.

    An lr_scheduler acts on top of --lr-mode, so set that to constant.
    """
    samples = args.batch_size * args.batches_per_allreduce  # Horovod: this rank's, not those of all
    optimizer = SGD(
        learning_rate=lr,
        momentum=args.momentum,
        wd=args.wd,
        rescale_grad=1 / samples,
        param_idx2name=dict(enumerate(weight_names(model.symbol))),
    )
    weights, _ = model.get_params()
    is_decayed = {name: float(weight.ndim > 1) for name, weight in weights.items()}
    optimizer.set_wd_mult(is_decayed)  # spare BatchNorm and biases
    return optimizer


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
    """8% to 100% of the area, in a shape between 3:4 and 4:3, and mirrored half of the time."""
    for _ in range(10):
        area = photo.width * photo.height * rng.uniform(0.08, 1)
        ratio = (4 / 3) ** rng.uniform(-1, 1)
        width = math.sqrt(area * ratio)
        height = math.sqrt(area / ratio)
        if width <= photo.width and height <= photo.height:
            break
    else:  # none of the ten fitted
        width = height = min(photo.size)
    left = rng.uniform(0, photo.width - width)
    top = rng.uniform(0, photo.height - height)
    box = (left, top, left + width, top + height)
    crop = photo.resize((side, side), Image.Resampling.BILINEAR, box)
    return ImageOps.mirror(crop) if rng.random() < 0.5 else crop


def centre_crop(photo: Image.Image, side: int) -> Image.Image:
    """Resize the short side to 256 and keep the central 224, or likewise for another `side`."""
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
def load(photos: Photos, batches: Iterable[np.ndarray], epoch: int | None) -> Iterator[Batch]:
    """Threads read ahead: Pillow lets go of the GIL, and a thread cannot outlive its rank."""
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
        os._exit(1)  # at once: the framework would bury an exception, or wait for its other work


def as_data_batch(batch: Batch, model: Module) -> mx.io.DataBatch:
    inputs = normalise(batch.images, model._context[0])
    return mx.io.DataBatch([inputs], [mx.nd.array(batch.labels)])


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
    model: Module,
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

    class Epoch(mx.io.DataIter):
        provide_data = model.data_shapes
        provide_label = model.label_shapes

        def __iter__(self) -> Iterator[mx.io.DataBatch]:
            for batch in load(data["train"], batches.reshape(-1, args.batch_size), epoch):
                yield as_data_batch(batch, model)

    def after_batch(progress: mx.model.BatchEndParam) -> None:
        steps_done, batches_into_step = divmod(progress.nbatch + 1, args.batches_per_allreduce)
        if batches_into_step:
            return
        rates.restore()
        if steps_done % args.log_interval == 0:
            _, loss = progress.eval_metric.get()
            log_step(epoch, steps_done, len(batches), loss)
        if steps_done < len(batches):
            rates.apply(lr(epoch + steps_done / len(batches)))
        else:
            mx.nd.waitall()  # or fit() may copy BatchNorm's statistics before their last update

    for epoch in range(last["epoch"], args.epochs):
        seed_epoch(args.seed, epoch)
        batches = plan(data["train"], epoch)
        started = time.perf_counter()  # mark: epoch
        losses = mx.metric.CrossEntropy(output_names=["softmax_output"])
        rates.apply(lr(epoch))
        model.fit(  # an epoch at a time, as Module.score would count padding
            Epoch(),
            eval_metric=losses,
            batch_end_callback=after_batch,
            begin_epoch=epoch,
            num_epoch=epoch + 1,
        )
        _, mean_loss = losses.get()
        seconds = time.perf_counter() - started

        average_statistics(model)  # mark: statistics
        last = summarise(last, batches, seconds, rates.used, mean_loss)
        last |= evaluate(model, data["val"])
        # Change the rate here, if you like, with optimizer.set_learning_rate.
        state = training_state(model)  # mark: state
        run = {"metrics": last, "classes": saved["classes"], "rates": rates.state_dict()}
        record_epoch(args.output_dir, last, partial(save_checkpoint, args.output_dir, state, run))


# mark: untimed
def evaluate(model: Module, photos: Photos) -> dict:
    def predictions() -> Iterator[tuple]:
        for batch in load(photos, val_plan(photos), None):
            model.forward(as_data_batch(batch, model), is_train=False)
            _, logits = model.get_outputs()
            yield logits.asnumpy(), batch.labels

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
    add("--train-dir", "--rec-train", type=Path, help="photos, a folder a class; or RecordIO")
    add("--val-dir", "--rec-val", type=Path, help="validation photos, likewise")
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


def check_common_flags(parser: ArgumentParser, args: Namespace) -> None:
    require_positive(parser, args, "epochs", "batch_size", "val_batch_size", "log_interval", "lr")
    require_not_negative(parser, args, "warmup_epochs", "momentum", "seed")
    if args.momentum >= 1:
        parser.error("--momentum must be below 1")
    if args.seed >= 2**31:
        parser.error("--seed must be below 2**31")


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
    if args.train_dir and args.train_dir.is_file() != args.val_dir.is_file():
        sys.exit(f"RecordIO for both or neither: {args.train_dir} or {args.val_dir} is no file.")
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
    if source.is_file():
        return list_records(source, classes)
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
    if source.is_file():
        return open_record(source, name)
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


def read_record(file: BinaryIO, limit: int = 2**29) -> tuple[mx.recordio.IRHeader, bytes]:
    """The record at this position. MXNet's own readers cannot skip a photo, nor serve threads."""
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
    """As list_folder, with a record's position for its name, and numbers for classes."""
    positions: list[int] = []
    labels = []
    size = source.stat().st_size
    label_limit = len(classes) or 1_000_000
    with source.open("rb", buffering=4096) as file:  # a network disk's default is megabytes
        while file.tell() < size or not positions:
            position = file.tell()
            try:
                header, _ = read_record(file, limit=64)
                label = np.asarray(header.label).item()
                if file.tell() > size:
                    raise ValueError("it is cut off")
                if not (0 <= label < label_limit and label == int(label)):
                    raise ValueError(f"its label, {label}, is no class")
            except (ValueError, struct.error) as error:
                raise ValueError(f"at byte {position}: {error}. Make it anew.") from None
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
    """Lays the script's schedule over the optimizer's own rate, for one step at a time.

    Between steps the optimizer holds only what you put there, such as an lr_scheduler.
    """

    def __init__(self, optimizer: Optimizer, peak: float | None = None):
        self.optimizer = getattr(optimizer, "_optimizer", optimizer)  # inside Horovod's wrapper
        self.first = self.optimizer.learning_rate
        self.peak = peak or self.first  # here the schedule changes nothing

    def apply(self, rate: float) -> None:
        self.own = self.optimizer.lr
        self.scheduler = self.optimizer.lr_scheduler
        if self.scheduler is None:
            self.optimizer.lr = self.own / self.peak * rate
        else:
            self.optimizer.lr_scheduler = lambda step: self.scheduler(step) / self.peak * rate
        self.applied = self.optimizer.lr

    def restore(self) -> None:
        if self.optimizer.lr != self.applied:
            sys.exit("A rate that is set before rates.restore() would be lost. Set it after that.")
        self.used = self.optimizer.learning_rate
        self.optimizer.lr = self.own
        self.optimizer.lr_scheduler = self.scheduler

    def state_dict(self) -> dict:
        """The rate as a share of the first, so that another --lr counts after a resume."""
        has_scheduler = self.optimizer.lr_scheduler is not None  # which goes by the steps alone
        share = 1 if has_scheduler else self.optimizer.lr / self.first
        return {"optimizer": type(self.optimizer).__name__, "share": share}

    def load_state_dict(self, state: dict | None) -> None:
        if not state:
            return
        check_same_optimizer(state["optimizer"], type(self.optimizer).__name__)
        if self.optimizer.lr_scheduler is None:
            self.optimizer.lr = self.first * state["share"]


def sum_over_ranks(values: np.ndarray) -> list[float]:
    sums = hvd.allreduce(mx.nd.array(values, dtype="float64"), op=hvd.Sum, name="metrics")
    return sums.asnumpy().tolist()


def seed_epoch(seed: int, epoch: int) -> None:
    """So that dropout and augmentation draw the same numbers after a resume."""
    epoch_seed = rank_seed(seed, epoch)
    random.seed(epoch_seed)
    np.random.seed(epoch_seed)
    mx.random.seed(epoch_seed)


def optimizer_arrays(updater: Any, index: int, name: str, weight: NDArray) -> dict[str, NDArray]:
    """The optimizer's state for one weight, by name."""
    if index not in updater.states:  # MXNet would make it only at the first step
        updater.states[index] = updater.optimizer.create_state(index, weight)
        updater.states_synced[index] = True
    slots = updater.states[index]
    if not isinstance(slots, tuple):
        slots = (slots,)
    return {f"{name}:{slot}": array for slot, array in enumerate(slots) if array is not None}


def write_mxnet(save: Callable[[str], None], path: Path) -> None:
    """On a full disk, MXNet may cut the file off and say nothing. So read it back."""
    with contextlib.suppress(mx.MXNetError):
        save(str(path))
        mx.nd.load(str(path))
        return
    with path.open("ab") as file:  # MXNet does not tell the cause, and the system may
        file.write(bytes(2**16))
    raise OSError("MXNet wrote only a part of it")


def write_checkpoint(folder: Path, state: dict[str, NDArray], run: dict) -> None:
    """A file of mx.nd.save, with `run` as the bytes of its JSON."""
    text = json.dumps({"format": FORMAT, **run}).encode()
    arrays = {"run": mx.nd.array(np.frombuffer(text, np.uint8), dtype="uint8"), **state}
    save = partial(mx.nd.save, data=arrays)
    write_safely(folder / CHECKPOINT, partial(write_mxnet, save), checksum=True)


def read_model(path: Path) -> dict:
    """A checkpoint, or a .params file of Gluon or Module. None of them can run code."""
    check_file(path)
    try:
        arrays = mx.nd.load_frombuffer(path.read_bytes())
    except mx.MXNetError:
        raise ValueError("it is cut off, or is no .params file") from None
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
        raise ValueError("it is of another model or optimizer, or of another --momentum")
    for name, array in arrays.items():
        array.copyto(state[name])
    return saved


def save_checkpoint(folder: Path, state: dict[str, NDArray], run: dict) -> None:
    write_checkpoint(folder, state, run)


def load_weights(net: Block, weights: dict[str, NDArray], classes: int, args: Namespace) -> None:
    # save_parameters names a weight by its place in the network, and export by its own name.
    own_names = {place: weight.name for place, weight in net._collect_params_with_prefix().items()}
    saved = {}
    for name, array in read_model(args.weights)["model"].items():
        if ":" not in name:  # which marks the optimizer's state
            saved[own_names.get(name, name)] = array
    for name in fitting(shapes(weights), shapes(saved), classes, args):
        saved[name].copyto(weights[name])


def quiet_logger() -> logging.Logger:
    """fit() would warn that the module is set up already, and that Horovod rescales gradients."""
    warnings.filterwarnings("ignore", "Parameters already initialized|Optimizer created manually")
    logger = logging.getLogger("module")
    logger.setLevel(logging.ERROR)
    return logger


def weight_names(symbol: mx.sym.Symbol) -> list[str]:
    """In the order in which Module numbers them for the optimizer."""
    return [name for name in symbol.list_arguments() if name not in ("data", "softmax_label")]


def model_arrays(model: Module) -> list[np.ndarray]:
    weights, statistics = model.get_params()
    arrays = weights | statistics
    return [arrays[name].asnumpy() for name in sorted(arrays)]


def average_statistics(model: Module) -> None:
    """Horovod: BatchNorm's statistics have no gradients, so nothing else keeps them equal."""
    weights, statistics = model.get_params()
    for name, statistic in statistics.items():
        hvd.allreduce_(statistic, name=name)
    model.set_params(weights, statistics)


def training_state(model: Module) -> dict[str, NDArray]:
    """Weights and optimizer state, by name. save_optimizer_states would pickle, and so run code."""
    weights, statistics = model.get_params()
    state = weights | statistics
    for index, name in enumerate(weight_names(model.symbol)):
        if name not in model._fixed_param_names:
            weight = weights[name].as_in_context(model._context[0])
            state |= optimizer_arrays(model._updater, index, name, weight)
    return state


def send_together(optimizer: Optimizer, gradients: int = 60) -> None:
    """Let so many share one allreduce, if the optimizer can update several weights at once."""
    if optimizer.aggregate_num:
        optimizer.aggregate_num = min(gradients, 60)  # with more, MXNet crashes


if __name__ == "__main__":
    try:
        main()
    finally:
        mx.nd.waitall()  # MXNet works in the background, and an error at exit leaves the status 0
