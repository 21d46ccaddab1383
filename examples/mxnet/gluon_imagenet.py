"""ImageNet in MXNet Gluon: ResNet-50 on many GPUs, by the recipe of Goyal et al. (2017).

    hvdbook run gluon_imagenet --synthetic --no-cuda --epochs 1 --batch-size 4  # on a laptop
    horovodrun -np 8 python gluon_imagenet.py --train-dir train --val-dir val   # on eight GPUs

The paper reports 76.4% top-1 after 90 epochs. That run has not been made with this script.
Read main() first: it holds the five lessons. Any folders of photos, one a class, will do as data.
A `# mark:` comment names a place for a tool, such as `hvdbook scale`. It changes no training.
"""

from __future__ import annotations

import contextlib
import io
import json
import math
import os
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
from typing import Any, BinaryIO


def thread_count(local_ranks: int) -> int:
    """Ranks on one host share its cores. A rank that is bound to some already has its share."""
    share = min((os.cpu_count() or 1) // local_ranks, len(os.sched_getaffinity(0)))
    return int(os.getenv("OMP_NUM_THREADS", "").partition(",")[0] or max(share, 1))


# Horovod: MXNet fixes its threads at import, too early for hvd.local_size(). Ask the launcher.
LOCAL = "HOROVOD_LOCAL_SIZE OMPI_COMM_WORLD_LOCAL_SIZE MPI_LOCALNRANKS SLURM_STEP_TASKS_PER_NODE"
local_ranks = next(filter(None, map(os.getenv, LOCAL.split())), "1")  # Slurm writes 4(x2)
os.environ["OMP_NUM_THREADS"] = str(threads := thread_count(int(re.split(r"\D", local_ranks)[0])))

# ruff: noqa: E402
import gluoncv
import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
from mxnet.contrib import amp
from mxnet.gluon import Block, Trainer
from mxnet.ndarray import NDArray
from PIL import Image, ImageFile, ImageOps

CHECKPOINT, FORMAT = "checkpoint.params", 1
GROUPS = 4  # gradients travel in so many parts, the first while the rest are being computed
MAX_PIXELS = Image.MAX_IMAGE_PIXELS = 120_000_000
PHOTO = re.compile(r"(?i)\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|avif|heic|p[gp]m)$")
LITTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
ImageFile.LOAD_TRUNCATED_IMAGES = False  # GluonCV turns it on, and cut-off photos would pass
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet's red, green, blue
Batch = tuple[np.ndarray, np.ndarray]  # images, or their logits, and labels
Data = dict[str, "Photos"]  # under "train" and "val"
Schedule = Callable[[float], float]  # from epochs done to learning rate


# ---- Flags ----
def parse_args() -> Namespace:
    run = f"runs/{Path(__file__).stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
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
    add("--lr-mode", choices=["step", "cosine", "poly"], default="step", help="how it then falls")
    add("--momentum", type=float, default=0.9, help="of SGD")
    add("--wd", type=float, default=1e-4, help="weight decay; none on BatchNorm and biases")
    add("--seed", type=int, default=42, help="for the weights, and the data's order and crops")
    add("--workers", type=int, default=workers, help="that read photos, per process")
    add("--log-interval", type=int, default=20, help="steps between reports of progress")
    add("--use-mixed-precision", action="store_true", help="compute in half precision")
    add("--fp16-allreduce", action="store_true", help="send gradients in half precision")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    for name, value in vars(args).items():
        zero = name in ("warmup_epochs", "momentum", "wd", "seed", "workers")
        if type(value) in (int, float) and not (value >= 0 if zero else value > 0):
            parser.error(f"--{name.replace('_', '-')} must be {'at least' if zero else 'above'} 0")
    if args.momentum >= 1 or args.seed >= 2**31:
        parser.error("--momentum must be below 1, and --seed below 2**31")
    if args.evaluate and (args.resume or not args.weights):
        parser.error("--evaluate takes its model from --weights, and has nothing to --resume")
    complete = args.val_dir and (args.train_dir or args.evaluate)
    if (args.train_dir or args.val_dir) if args.synthetic else not complete:
        parser.error("give either --train-dir and --val-dir, or --synthetic")
    return args


# ---- Data ----
def read_record(file: BinaryIO, limit: int = 2**29) -> tuple[mx.recordio.IRHeader, bytes]:
    """The record at this position. MXNet's own readers cannot skip a photo, nor serve threads."""
    parts: list[bytes] = []
    while True:  # a record is stored in parts wherever the magic number occurs in it
        magic, word = struct.unpack("<4sI", file.read(8))
        if magic != b"\x0a\x23\xd7\xce":
            raise ValueError("no record starts there")
        kind, length = divmod(word, 2**29)
        parts.append(file.read(min(length, limit)))
        file.seek(length + -length % 4 - len(parts[-1]), os.SEEK_CUR)
        if kind in (0, 3):  # whole, or the last part
            return mx.recordio.unpack(magic.join(parts))


def list_records(source: Path, classes: list[str]) -> tuple[list[str], Batch]:
    """As list_photos, with a record's position for its name, and numbers for classes."""
    names: list[int] = []
    labels, end = [], source.stat().st_size
    with source.open("rb", buffering=4096) as file:  # a network disk's default is megabytes
        while (start := file.tell()) < end or not names:
            try:
                label = np.asarray(read_record(file, limit=64)[0].label).item()
                if file.tell() > end or label % 1 or not 0 <= label < len(classes or range(10**6)):
                    raise ValueError(f"it is cut off, or its label, {label}, is no class")
            except (ValueError, struct.error) as error:
                raise ValueError(f"at byte {start}: {error}. Make it anew.") from None
            names.append(start)
            labels.append(int(label))
    if max(labels) + 1 < len(classes := classes or [f"label {n}" for n in range(max(labels) + 1)]):
        raise ValueError(f"it has fewer than {len(classes)} classes. Pack it with all of them.")
    return classes, (np.array(names).astype(bytes), np.array(labels))


def open_record(source: Path, position: str) -> BinaryIO:
    with source.open("rb", buffering=4096) as file:
        file.seek(int(position))
        return io.BytesIO(read_record(file)[1])


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """The photos at any depth, in a fixed order. Links are followed, but not in circles."""
    if not any(path.is_relative_to(folder.resolve()) for path in above):
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.is_dir() and not entry.name.startswith(LITTER):
                below = walk(Path(entry), (*above, folder.resolve()))
                yield from (f"{entry.name}/{name}" for name in below)
            elif PHOTO.search(entry.name) and not entry.name.startswith(LITTER):
                yield entry.name


def list_photos(source: Path, classes: list[str]) -> tuple[list[str], Batch]:
    """The classes, and each photo's name and label. Labels go by class name, never by position."""
    if source.is_file():
        return list_records(source, classes)
    found = list(walk(source))
    if not (names := [name for name in found if "/" in name]):
        cure = "Move each photo into a folder named for its class" if found else "Unpack archives"
        raise ValueError(f"it has no class folders with photos. {cure}.")
    if len(names) < len(found):
        log(f"Leaving out {len(found) - len(names)} photo(s) in {source} that are in no class.")
    folders = [unicodedata.normalize("NFC", name.partition("/")[0]) for name in names]
    labels = {name: label for label, name in enumerate(classes or sorted(set(folders)))}
    if unknown := set(folders) - labels.keys():
        raise ValueError(f"training has no class {min(unknown)!r}. Rename or remove that folder.")
    # Arrays, as a million Python strings would be copied into every worker process.
    arrays = np.array([os.fsencode(name) for name in names]), np.array([labels[f] for f in folders])
    return list(labels), arrays


def read_photo(source: Path, name: str) -> Image.Image:
    """In RGB, as a viewer shows it. The content tells the format, whatever the extension says."""
    try:
        with Image.open(open_record(source, name) if source.is_file() else source / name) as photo:
            if photo.width * photo.height > MAX_PIXELS:
                raise ValueError(f"it is past the limit of {MAX_PIXELS} pixels")
            photo.load()
            with contextlib.suppress(Exception):  # many a sound photo has damaged EXIF tags
                ImageOps.exif_transpose(photo, in_place=True)
            if photo.mode.startswith("I"):  # 16 bits of grey, which convert() would clip
                return Image.fromarray(np.asarray(photo) / 257).convert("RGB")
            if photo.has_transparency_data:
                white = Image.new("RGBA", photo.size, "white")
                return Image.alpha_composite(white, photo.convert("RGBA")).convert("RGB")
            return photo.convert("RGB")
    except Exception as error:  # a damaged file can raise anything
        raise BadPhoto(f"Cannot read {source / name}: {error}. Replace or remove it.") from None


def random_crop(photo: Image.Image, side: int, rng: np.random.Generator) -> Image.Image:
    """8% to 100% of the area, in a shape between 3:4 and 4:3, and mirrored half of the time."""
    for _ in range(10):
        area = photo.width * photo.height * rng.uniform(0.08, 1)
        ratio = (4 / 3) ** rng.uniform(-1, 1)
        width, height = math.sqrt(area * ratio), math.sqrt(area / ratio)
        if width <= photo.width and height <= photo.height:
            break
    else:
        width = height = min(photo.size)
    x, y = rng.uniform(0, photo.width - width), rng.uniform(0, photo.height - height)
    crop = photo.resize((side, side), Image.Resampling.BILINEAR, (x, y, x + width, y + height))
    return ImageOps.mirror(crop) if rng.random() < 0.5 else crop


def centre_crop(photo: Image.Image, side: int) -> Image.Image:
    """Resize the short side to 256 and keep the central 224, or likewise for another `side`."""
    size = np.array(photo.size)
    resized = size * round(side * 256 / 224) // size.min()
    corner = np.round((resized - side) / 2)
    (x0, y0), (x1, y1) = corner * size / resized, (corner + side) * size / resized
    return photo.resize((side, side), Image.Resampling.BILINEAR, (x0, y0, x1, y1))


class BadPhoto(Exception):
    """Carries a message from a loader's worker to its rank."""


class Photos:
    """Holds names and labels, and reads a batch when asked: cropped for an epoch, or to score."""

    def __init__(self, source: Path, names: np.ndarray, labels: np.ndarray, args: Namespace):
        self.source, self.names, self.labels, self.args = source, names, labels, args

    def __getitem__(self, key: tuple[np.ndarray, int | None]) -> Batch:
        batch, epoch = key
        return np.stack([self.read(index, epoch) for index in batch]), self.labels[batch]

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


def load_data(args: Namespace) -> tuple[list[str], Data]:
    """The classes, and the photos. Horovod: rank 0 alone lists them, so all ranks have one list."""
    if args.train_dir and args.train_dir.is_file() != args.val_dir.is_file():
        sys.exit(f"RecordIO for both or neither: {args.train_dir} or {args.val_dir} is no file.")
    classes: list[str] = []
    if args.weights:
        own = on_rank_0("classes", args.weights, lambda: read_model(args.weights).get("classes"))
        classes = own if own and args.evaluate else []
    data, step = {}, hvd.size() * args.batch_size * args.batches_per_allreduce
    for split, source in (("train", args.train_dir), ("val", args.val_dir)):
        if args.synthetic:
            numbers = np.arange((args.steps_per_epoch or 20) * step if split == "train" else 101)
            classes = classes or list(map(str, range(1000)))
            data[split] = Photos(Path("synthetic", split), numbers, numbers % len(classes), args)
        elif source:
            task = partial(list_photos, source, classes)
            classes, (names, labels) = on_rank_0(split, source, task)
            data[split] = Photos(source, names, labels, args)
    return classes, data


def shard(count: int, batch_size: int, seed: int, epoch: int, rank: int, size: int) -> np.ndarray:
    """The indices of one rank's samples in one epoch, a row a step."""
    if not (steps := count // (size * batch_size)):
        sys.exit(f"{size} x {batch_size} is more than all {count} samples. Lower --batch-size.")
    # Horovod: all ranks shuffle alike, and each takes its slice of every global batch.
    order = np.random.default_rng([seed, epoch]).permutation(count)
    # mark: sharding
    return order[: steps * size * batch_size].reshape(steps, size, batch_size)[:, rank]


def plan(photos: Photos, epoch: int) -> np.ndarray:
    """This rank's share of an epoch. A row holds all the batches of one step."""
    args, count = photos.args, len(photos.labels)
    batch_size = args.batch_size * args.batches_per_allreduce
    return shard(count, batch_size, args.seed, epoch, hvd.rank(), hvd.size())[
        : args.steps_per_epoch
    ]


def val_plan(photos: Photos) -> list[np.ndarray]:
    # Horovod: the ranks take batches in turn, so each sample counts once, and none is padding.
    count, batch = len(photos.labels), photos.args.val_batch_size
    return np.split(np.arange(count), range(batch, count, batch))[hvd.rank() :: hvd.size()]


def rank_seed(seed: int, epoch: int) -> int:
    """For dropout and the like: another on each rank, and the same after a resume."""
    return int(np.random.default_rng([seed, epoch, hvd.rank(), 2]).integers(2**31))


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
            yield from (future.result() for future in ahead)
    except BadPhoto as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)  # at once: the framework would bury an exception, or wait for its other work


# ---- Model ----
def build_model(name: str, classes: int) -> Block:
    name += "_v1b" * bool(re.fullmatch(r"resnet\d+", name))  # the variant of the paper
    if name not in (known := sorted(gluoncv.model_zoo.get_model_list())):
        sys.exit(f"There is no --model {name}. Choose a classifier from: {', '.join(known)}.")
    options = {"last_gamma": True} if re.match("(se_)?resnet|resnest", name) else {}  # at zero
    model = gluoncv.model_zoo.get_model(name, classes=classes, **options)
    *_, head = model.collect_params(".*weight").values()
    head.init = mx.init.Normal(0.01)
    return model


def normalise(images: np.ndarray, device: mx.Context) -> NDArray:
    """Bytes are a quarter of the size to send to the GPU."""
    images = mx.nd.image.to_tensor(mx.nd.array(images, device, dtype="uint8"))
    return mx.nd.image.normalize(images, MEAN, DEVIATION)


# ---- Training ----
def learning_rate(args: Namespace, peak: float, epoch: float) -> float:
    if epoch < args.warmup_epochs:
        return args.lr + (peak - args.lr) * epoch / args.warmup_epochs
    if args.lr_mode == "step":  # a tenth at 30, 60 and 80 of 90 epochs, or in proportion
        return peak / 10 ** sum(epoch * 90 >= at * args.epochs for at in (30, 60, 80))
    done = (epoch - args.warmup_epochs) / (args.epochs - args.warmup_epochs)
    return peak * ((1 - done) ** 2 if args.lr_mode == "poly" else math.cos(done * math.pi / 2) ** 2)


def train(
    model: Block, trainer: Trainer, lr: Schedule, data: Data, saved: dict, args: Namespace
) -> None:
    last, device = saved["metrics"], model.collect_params().list_ctx()[0]
    cross_entropy = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    scale, scaler = lambda loss, trainer: contextlib.nullcontext(loss), {}
    if args.use_mixed_precision:
        amp.init_trainer(trainer)  # Horovod: it looks for overflow after averaging, so all skip
        scale, scaler = amp.scale_loss, vars(trainer._amp_loss_scaler)
        scaler.update(saved.get("scaler", {}))
    for epoch in range(last["epoch"], args.epochs):
        mx.random.seed(rank_seed(args.seed, epoch))
        # mark: epoch
        batches, started, losses = plan(data["train"], epoch), time.perf_counter(), mx.metric.Loss()
        for step, (images, labels) in enumerate(load(data["train"], batches, epoch)):
            trainer.set_learning_rate(lr(epoch + step / len(batches)))
            model.collect_params().zero_grad()
            for part in np.split(np.arange(len(labels)), args.batches_per_allreduce):
                x, y = normalise(images[part], device), mx.nd.array(labels[part], device)
                with (
                    mx.autograd.record(),
                    scale(loss := cross_entropy(model(x), y), trainer) as big,
                ):
                    mx.autograd.backward(big)
                losses.update(None, loss)
            trainer.step(len(labels))  # Horovod: this rank's samples, not those of all
            if (step + 1) % args.log_interval == 0:
                log_step(epoch, step + 1, len(batches), losses.get()[1])
        mean, seconds = losses.get()[1], time.perf_counter() - started
        average_statistics(model)  # mark: statistics
        last = summarise(last, batches, seconds, trainer.learning_rate, mean)
        last |= evaluate(model, data["val"])
        if hvd.rank() == 0:  # Horovod: the ranks are equal, so one saves for all
            run = {"metrics": last, "classes": saved["classes"], "scaler": scaler}
            save_checkpoint(args.output_dir, training_state(trainer), run)
            log_epoch(args.output_dir, last)


def average_statistics(model: Block) -> None:
    """Horovod: BatchNorm's statistics have no gradients, so nothing else keeps them equal."""
    for name, statistic in model.collect_params(".*running_(mean|var)").items():
        hvd.allreduce_(statistic.data(), name=name)


# mark: untimed
def evaluate(model: Block, photos: Photos) -> dict:
    device, batches = model.collect_params().list_ctx()[0], load(photos, val_plan(photos), None)
    return score((model(normalise(x, device)).asnumpy(), y) for x, y in batches)


def sum_over_ranks(values: np.ndarray) -> list[float]:
    sums = hvd.allreduce(mx.nd.array(values, dtype="float64"), op=hvd.Sum, name="metrics")
    return sums.asnumpy().tolist()


def score(batches: Iterable[Batch]) -> dict:
    """From each rank's logits and labels to the validation metrics of all."""
    sums = np.zeros(4)
    for logits, labels in batches:
        losses = (
            np.logaddexp.reduce(logits, axis=1, dtype=float) - logits[range(len(labels)), labels]
        )
        hits = np.argsort(-logits, kind="stable")[:, :5] == labels[:, None]
        sums += losses.sum(), hits[:, 0].sum(), hits.sum(), len(labels)
    # Horovod: add up first, then divide. A mean of means is wrong when the shares are uneven.
    *totals, samples = sum_over_ranks(sums)
    check_finite(totals[0])
    means = zip(("val_loss", "val_accuracy", "val_top5"), totals)
    return {name: total / samples for name, total in means} | {"val_samples": int(samples)}


def summarise(last: dict, batches: np.ndarray, seconds: float, lr: float, loss: float) -> dict:
    """The training metrics of the epoch after `last`: one collective an epoch, none a step."""
    check_finite(loss := sum_over_ranks(np.array([loss]))[0] / hvd.size())
    return {
        "epoch": last["epoch"] + 1,
        "step": last["step"] + len(batches),
        "world_size": hvd.size(),
        "lr": float(f"{lr:.7g}"),
        "train_loss": loss,
        "images_per_second": round(batches.size * hvd.size() / seconds, 1),
    }


# ---- Logs and checkpoints ----
def log(text: str, end: str = "\n") -> None:
    if hvd.rank() == 0:  # Horovod: one rank speaks for all
        print(text + end, end="", flush=True)


def log_start(args: Namespace, data: Data, classes: int, gpu: int | None, threads: int) -> None:
    samples = ", ".join(f"{len(photos.labels)} in {photos.source}" for photos in data.values())
    ranks = f"{hvd.size()} rank(s) on {'CPU' if gpu is None else 'GPU'}, {threads} thread(s) each"
    log(f"{args.model}, {classes} classes; samples: {samples}; {ranks}")
    if gpu is None and not args.no_cuda:
        why = "no GPU was found" if hvd.cuda_built() else "Horovod was built without CUDA"
        log(f"Using the CPU: {why}.")


def log_step(epoch: int, step: int, steps: int, loss: float) -> None:
    check_finite(loss)
    line = f"epoch {epoch + 1}  step {step}/{steps}  loss {loss:.4f}"
    if sys.stderr.isatty() or os.getenv("TTY_INTERACTIVE") == "1":  # as `hvdbook run` sets it
        log(f"{line}  [{'#' * (20 * step // steps):20}]", end="\r")
    else:
        log(line)


def log_epoch(folder: Path, metrics: dict) -> None:
    """Print the metrics, and add them to metrics.jsonl unless they are there."""
    text = "val loss {val_loss:.4f}  top-1 {val_accuracy:.2%}  top-5 {val_top5:.2%}"
    if "epoch" in metrics:
        text = (
            "epoch {epoch}  loss {train_loss:.4f}  " + text + "  {images_per_second:.0f} images/s"
        )
    log(text.format(**metrics))
    with (folder / "metrics.jsonl").open("a+") as file:
        file.seek(0)
        if (line := json.dumps(metrics) + "\n") not in file:
            file.write(line)


def training_state(trainer: Trainer) -> dict[str, NDArray]:
    """Weights and optimizer state, by name. Trainer.save_states would pickle, and so run code."""
    state, updater = {}, trainer._updaters[0]
    for index, weight in enumerate(trainer._params):
        state[weight.name] = weight.data()
        if weight.grad_req == "null":
            continue
        if index not in updater.states:  # MXNet would make it only at the first step
            updater.states[index] = trainer.optimizer.create_state(index, weight.data())
            updater.states_synced[index] = True
        slots = updater.states[index]
        for slot, array in enumerate(slots if isinstance(slots, tuple) else [slots]):
            if array is not None:
                state[f"{weight.name}:{slot}"] = array
    return state


# mark: untimed
def save_checkpoint(folder: Path, state: dict[str, NDArray], run: dict) -> None:
    """Written aside, then renamed: a kill at any moment leaves a whole checkpoint."""
    text = np.frombuffer(json.dumps({"format": FORMAT, **run}).encode(), np.uint8)
    draft = folder / f"partial-{CHECKPOINT}"
    mx.nd.save(str(draft), {"run": mx.nd.array(text, dtype="uint8"), **state})
    with draft.open("rb") as file:
        os.fsync(file.fileno())
    draft.replace(folder / CHECKPOINT)


def read_model(path: Path) -> dict:
    """A checkpoint, or a .params file of Gluon or Module. None of them can run code."""
    arrays = mx.nd.load_frombuffer(path.read_bytes())
    run = json.loads(arrays.pop("run").asnumpy().tobytes()) if "run" in arrays else {}
    return check_format({**run, "model": {re.sub("^(arg|aux):", "", k): arrays[k] for k in arrays}})


def load_weights(net: Block, weights: dict[str, NDArray], classes: int, args: Namespace) -> None:
    names = {key: weight.name for key, weight in net._collect_params_with_prefix().items()}
    saved = {
        names.get(k, k): v for k, v in read_model(args.weights)["model"].items() if ":" not in k
    }
    ours, theirs = ({k: v.shape for k, v in arrays.items()} for arrays in (weights, saved))
    for name in fitting(ours, theirs, classes, args):
        saved[name].copyto(weights[name])


def load_checkpoint(state: dict[str, NDArray], path: Path) -> dict:
    arrays = (saved := read_model(path)).pop("model")
    if {k: v.shape for k, v in arrays.items()} != {k: v.shape for k, v in state.items()}:
        raise ValueError("it is of another model or optimizer. Check --model and --momentum.")
    for name, array in arrays.items():
        array.copyto(state[name])
    return saved


def check_format(saved: dict) -> dict:
    if saved.get("format", FORMAT) != FORMAT:
        raise ValueError(f"its format is {saved['format']}, and this script reads {FORMAT}.")
    return saved


def fitting(ours: dict, theirs: dict, classes: int, args: Namespace) -> set[str]:
    """Which weights to load, by names and shapes: all, or all but a head for other classes."""
    head = {name for name in ours | theirs if ours.get(name) != theirs.get(name)}
    if odd := [name for name in head if classes not in ours.get(name, ())]:
        raise ValueError(f"it is no {args.model}: {min(odd)} does not fit. Check --model.")
    if head and args.evaluate:
        raise ValueError(f"it is not for {classes} classes. Name its classes with --train-dir.")
    if head:
        log(f"Fine-tuning {args.weights} with a new head for {classes} classes.")
    return ours.keys() - head


def on_rank_0(name: str, path: Path, task: Callable[[], Any]) -> Any:
    """Horovod: one rank does the task, and all get its result or its error. Use a name once."""
    try:
        outcome = task() if hvd.rank() == 0 else None, ""
    except Exception as error:  # a damaged file can raise anything
        outcome = None, f"Cannot use {path}: {error}"
    result, message = hvd.broadcast_object(outcome, root_rank=0, name=name)
    return sys.exit(message) if message else result


def open_run(args: Namespace, classes: list[str], load: Callable[[Path], dict]) -> dict:
    """Where training starts. Rank 0 alone looks, and tells the rest: no shared disk is needed."""
    folder, path = args.output_dir, args.output_dir / CHECKPOINT

    def look() -> dict:
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "metrics.jsonl").touch()
            log(
                f"{'No checkpoint, so starting afresh. ' if args.resume else ''}Writing to {folder}"
            )
            return {"metrics": {"epoch": 0, "step": 0}, "classes": classes}
        if not args.resume:
            raise FileExistsError("it exists, and --resume was not given. Change --output-dir.")
        if read_model(path).get("classes") != classes:
            raise ValueError("it is of other classes. To fine-tune it, give it as --weights.")
        saved = load(path)
        log(f"Resuming from {path}")
        log_epoch(folder, saved["metrics"])  # a kill may have come between checkpoint and metrics
        return saved

    return on_rank_0("run", path, look)


# ---- Devices and guards ----
def choose_gpu(gpus: int, local_rank: int) -> int | None:
    """A scheduler may show each rank only its own GPU, which is then number 0 for all."""
    return local_rank % gpus if gpus else None


def check_launch(gpu: int | None) -> None:
    counts = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
    if hvd.size() == 1 and (started := max(int(os.getenv(name) or 1) for name in counts)) > 1:
        sys.exit(f"{started} processes were started, but Horovod sees 1. Launch with horovodrun.")
    task = os.getenv("SLURM_GPUS_PER_TASK") and os.getenv("SLURM_LOCALID")
    seat = (os.uname().nodename, os.getenv("CUDA_VISIBLE_DEVICES"), task, gpu)
    check_gpus(hvd.allgather_object(seat))


def check_gpus(seats: list[tuple]) -> None:
    """A seat is a host, what a rank is shown there, and the GPU that it chose of those."""
    for seat in seats:
        if seat[-1] is not None and seats.count(seat) > 1:
            sys.exit(f"{seat[0]} has more ranks than GPUs. Lower -np, or pass --no-cuda.")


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


def check_finite(loss: float) -> None:
    if not math.isfinite(loss):
        sys.exit(f"The loss is {loss} on rank {hvd.rank()}. Lower --lr, or raise --warmup-epochs.")


def check_replicas(weights: Iterable[np.ndarray]) -> None:
    checksum = zlib.crc32(b"".join(array.tobytes() for array in weights))
    if len(set(hvd.allgather_object(checksum))) > 1:
        sys.exit("The ranks' weights differ. Check the broadcast and the averaging of gradients.")
    log("All ranks ended with the same weights.")


def main() -> None:
    args = parse_args()

    # Horovod 1/5: init. Each process runs this whole file, and learns here which rank it is.
    os.environ.setdefault("HOROVOD_DISABLE_GROUP_FUSION", "1")  # or timing decides the rounding
    hvd.init()

    # Horovod 2/5: pin the device. Otherwise every rank on a host would crowd onto GPU 0.
    gpus = mx.context.num_gpus() if hvd.cuda_built() and not args.no_cuda else 0
    gpu = choose_gpu(gpus, hvd.local_rank())
    device = mx.cpu() if gpu is None else mx.gpu(gpu)
    check_launch(gpu)
    if args.use_mixed_precision:
        if gpu is None:
            sys.exit("MXNet has no half precision on the CPU. Leave out --use-mixed-precision.")
        amp.init()

    classes, data = load_data(args)
    log_start(args, data, len(classes), gpu, threads)
    mx.random.seed(args.seed + hvd.rank())
    with check_model(args):
        model = build_model(args.model, len(classes))
        model.initialize(mx.init.Xavier("gaussian", "in", magnitude=2), device)
        model.hybridize()
        with mx.autograd.record():  # Gluon makes the weights when it first sees a batch
            model(mx.nd.zeros((2, 3, args.image_size, args.image_size), device))
    weights = {name: weight.data() for name, weight in model.collect_params().items()}
    if args.weights:
        task = partial(load_weights, model, weights, len(classes), args)
        on_rank_0("weights", args.weights, task)

    # Horovod 3/5: scale the learning rate. N times the samples a step make N times fewer steps,
    # so each must be N times as long. Early training cannot bear that, hence the warm-up.
    schedule = partial(learning_rate, args, args.lr * hvd.size() * args.batches_per_allreduce)

    # Horovod 4/5: average gradients. Every rank then takes the step of one global batch.
    for weight in model.collect_params().values():
        weight.wd_mult = float(len(weight.shape) > 1)  # spare BatchNorm and biases
        weight.grad_req = weight.grad_req.replace("write", "add")  # over the batches of a step
    trainer = hvd.DistributedTrainer(
        model.collect_params(),
        mx.optimizer.SGD(momentum=args.momentum, wd=args.wd),
        compression=hvd.Compression.fp16 if args.fp16_allreduce else hvd.Compression.none,
        num_groups=GROUPS,
    )

    # Horovod 5/5: broadcast. Equal steps keep the ranks equal only if they start equal.
    state = training_state(trainer)
    saved = open_run(args, classes, partial(load_checkpoint, state))
    trainer.optimizer.begin_num_update = saved["metrics"]["step"]
    hvd.broadcast_parameters(state, root_rank=0)
    mx.nd.waitall()

    if args.evaluate:
        scores = evaluate(model, data["val"])
        if hvd.rank() == 0:
            log_epoch(args.output_dir, scores)
    else:
        check_photos(data["val"])
        train(model, trainer, schedule, data, saved, args)
    check_replicas(weight.data().asnumpy() for weight in model.collect_params().values())


if __name__ == "__main__":
    try:
        main()
    finally:
        mx.nd.waitall()  # MXNet works in the background, and an error at exit leaves the status 0
