"""ImageNet in Keras 3: ResNet-50 on many GPUs, by the recipe of Goyal et al. (2017).

    hvdbook run keras_imagenet --synthetic --no-cuda --epochs 1 --batch-size 4  # on a laptop
    horovodrun -np 8 python keras_imagenet.py --train-dir train --val-dir val   # on eight GPUs

The paper reports 76.4% top-1 after 90 epochs. That run has not been made with this script.
Read main() first: it holds the five lessons. Any folders of photos, one a class, will do as data.
A `# mark:` comment names a place for a tool, such as `hvdbook scale`. It changes no training.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import math
import os
import re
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
from typing import Any

os.environ["KERAS_BACKEND"] = "tensorflow"  # whatever ~/.keras says: Horovod's ops are TensorFlow's
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # or every rank prints TensorFlow's notices
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # fast convolutions, left off on many CPUs

import h5py
import horovod.tensorflow as hvd
import keras
import numpy as np
import tensorflow as tf
from PIL import Image, ImageOps

if int(keras.__version__.split(".")[0]) < 3:
    sys.exit(f"This needs Keras 3, and finds Keras {keras.__version__}. Upgrade it.")

CHECKPOINT, FORMAT = "checkpoint.weights.h5", 1
GROUPS = 4  # gradients travel in so many parts, the first while the rest are being computed
MAX_PIXELS = Image.MAX_IMAGE_PIXELS = 120_000_000
PHOTO = re.compile(r"(?i)\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|avif|heic|p[gp]m)$")
LITTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
Batch = tuple[np.ndarray, np.ndarray]  # images, or their logits, and labels
Data = dict[str, "Photos"]  # under "train" and "val"
Schedule = Callable[[float], float]  # from epochs done to learning rate


# ---- Flags ----
def parse_args() -> Namespace:
    run = f"runs/{Path(__file__).stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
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
        with Image.open(source / name) as photo:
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
def build_model(name: str, classes: int, side: int) -> keras.Model:
    zoo = {k.lower(): v for k, v in inspect.getmembers(keras.applications, inspect.isfunction)}
    if name not in zoo:
        sys.exit(f"There is no --model {name}. Choose from: {', '.join(zoo)}.")
    shape = {"input_shape": (side, side, 3), "classes": classes}
    net = zoo[name](weights=None, classifier_activation=None, **shape)
    for layer in net.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.9  # as in the other APIs; at 0.99 or more, validation lags behind
            if re.fullmatch(r"conv\d_block\d+_3_bn", layer.name):  # a ResNet block's last
                layer.gamma.assign(tf.zeros_like(layer.gamma))
    model = DistributedModel(net.input, net.output)
    model.preprocess = sys.modules[zoo[name].__module__].preprocess_input  # each family has its own
    return model


class DistributedModel(keras.Model):
    """Under Keras 3, a stock hvd.DistributedOptimizer averages nothing. This train_step does."""

    def predict_step(self, data: tuple, training: bool = False) -> tf.Tensor:
        images = self.preprocess(tf.cast(keras.utils.unpack_x_y_sample_weight(data)[0], "float32"))
        return tf.cast(self(images, training=training), "float32")

    def add_batch(self, sums: list, batch: Batch) -> list:
        with tf.GradientTape() as tape:
            loss = self.compute_loss(*batch, self.predict_step(batch, training=True))
            scaled = self.optimizer.scale_loss(loss)
        return [a + b for a, b in zip(sums, [loss, *tape.gradient(scaled, self.trainable_weights)])]

    def train_step(self, data: Batch) -> dict:
        weights, count = self.trainable_weights, self.args.batches_per_allreduce
        x, y = (tf.stack(tf.split(part, count)) for part in data)
        sums = self.add_batch([0.0] * (1 + len(weights)), (x[0], y[0]))
        if count > 1:
            sums = tf.foldl(self.add_batch, (x[1:], y[1:]), sums, parallel_iterations=1)
        loss, *own = (total / count for total in sums)
        # Horovod: average before the optimizer looks, so that all ranks skip when one overflows.
        compression = hvd.Compression.fp16 if self.args.fp16_allreduce else hvd.Compression.none
        size, grads = math.ceil(len(own) / GROUPS), []
        for start in range(0, len(own), size):
            grads += hvd.grouped_allreduce(own[start : start + size], compression=compression)
        # SGD's own weight_decay goes around the momentum, and so would be ten times too weak.
        wd = self.optimizer.scale_loss(self.args.wd)
        grads = [grad + wd * w if w.ndim > 1 else grad for grad, w in zip(grads, weights)]
        self.optimizer.apply(grads, weights)
        self.metrics[0].update_state(loss)
        return {"loss": self.metrics[0].result()}


# ---- Training ----
def learning_rate(args: Namespace, peak: float, epoch: float) -> float:
    if epoch < args.warmup_epochs:
        return args.lr + (peak - args.lr) * epoch / args.warmup_epochs
    if args.lr_mode == "step":  # a tenth at 30, 60 and 80 of 90 epochs, or in proportion
        return peak / 10 ** sum(epoch * 90 >= at * args.epochs for at in (30, 60, 80))
    done = (epoch - args.warmup_epochs) / (args.epochs - args.warmup_epochs)
    return peak * ((1 - done) ** 2 if args.lr_mode == "poly" else math.cos(done * math.pi / 2) ** 2)


def train(model: keras.Model, lr: Schedule, data: Data, saved: dict, args: Namespace) -> None:
    last, photos = saved["metrics"], data["train"]
    steps = len(batches := plan(photos, 0))

    def stream(first: int) -> Iterator[Batch]:
        for epoch in range(first, args.epochs):
            yield from load(photos, plan(photos, epoch), epoch)

    class Routine(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch: int, logs: dict) -> None:
            self.epoch, self.started = epoch, time.perf_counter()  # mark: epoch
            for index, seed in enumerate(v for v in model.variables if "seed_generator" in v.path):
                seed.assign([rank_seed(args.seed, epoch), index << 20])

        def on_train_batch_begin(self, step: int, logs: dict) -> None:
            model.optimizer.learning_rate = lr(self.epoch + step / steps)

        def on_train_batch_end(self, step: int, logs: dict) -> None:
            if (step + 1) % args.log_interval == 0:
                log_step(self.epoch, step + 1, steps, logs["loss"])

        def on_epoch_end(self, epoch: int, logs: dict) -> None:
            nonlocal last
            rate, seconds = float(model.optimizer.learning_rate), time.perf_counter() - self.started
            average_statistics(model)  # mark: statistics
            last = summarise(last, batches, seconds, rate, logs["loss"])
            last |= evaluate(model, data["val"])
            logs.update(last)  # Horovod: later callbacks must decide on figures that all share
            if hvd.rank() == 0:  # Horovod: the ranks are equal, so one saves for all
                save_checkpoint(args.output_dir, model, {**saved, "metrics": last})
                log_epoch(args.output_dir, last)

    labels = tf.TensorSpec(batches.shape[1:], "int64")
    images = tf.TensorSpec((*labels.shape, args.image_size, args.image_size, 3), "uint8")
    generator = partial(stream, last["epoch"])
    model.fit(
        tf.data.Dataset.from_generator(generator, output_signature=(images, labels)).prefetch(1),
        steps_per_epoch=steps,
        initial_epoch=last["epoch"],
        epochs=args.epochs,
        shuffle=False,
        callbacks=[Routine()],
        verbose=0,
    )


def average_statistics(model: keras.Model) -> None:
    """Horovod: BatchNorm's statistics have no gradients, so nothing else keeps them equal."""
    for index, statistic in enumerate(model.non_trainable_weights):
        if statistic.name in ("moving_mean", "moving_variance"):
            statistic.assign(hvd.allreduce(statistic.value, name=f"statistic{index}"))


# mark: untimed
def evaluate(model: keras.Model, photos: Photos) -> dict:
    batches = load(photos, val_plan(photos), None)
    return score((model.predict_on_batch(x), y) for x, y in batches)


def sum_over_ranks(values: np.ndarray) -> list[float]:
    return hvd.allreduce(tf.constant(values), op=hvd.Sum, name="metrics").numpy().tolist()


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


# mark: untimed
def save_checkpoint(folder: Path, model: keras.Model, run: dict) -> None:
    """Written aside, then renamed: a kill at any moment leaves a whole checkpoint."""
    model.save_weights(draft := folder / f"partial-{CHECKPOINT}")  # with the optimizer's state
    with h5py.File(draft, "a") as file:
        file.attrs["run"] = json.dumps({"format": FORMAT, **run})
    with draft.open("rb") as file:
        os.fsync(file.fileno())
    draft.replace(folder / CHECKPOINT)


def read_model(path: Path) -> dict:
    """What a checkpoint says of its run. Keras's own files of weights say nothing."""
    if not h5py.is_hdf5(path):
        return {}
    with h5py.File(path) as file:
        return check_format(json.loads(file.attrs.get("run", "{}")))


def load_weights(model: keras.Model, classes: int, args: Namespace) -> None:
    """Keras does not say what it skipped. So fill the model with NaN, and see where that stays."""
    fresh = model.get_weights()
    model.set_weights([np.full_like(array, np.nan) for array in fresh])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        model.load_weights(args.weights, skip_mismatch=True)
    ours = {weight.path: weight.shape for weight in model.weights}
    theirs = {w.path: w.shape for w in model.weights if not np.isnan(w.numpy()).any()}
    loaded = fitting(ours, theirs, classes, args)
    model.set_weights([w.numpy() if w.path in loaded else a for w, a in zip(model.weights, fresh)])


def load_checkpoint(model: keras.Model, path: Path) -> dict:
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # Keras only warns of state that it drops
        model.load_weights(path)
    return read_model(path)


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
def thread_count(local_ranks: int) -> int:
    """Ranks on one host share its cores. A rank that is bound to some already has its share."""
    share = min((os.cpu_count() or 1) // local_ranks, len(os.sched_getaffinity(0)))
    return int(os.getenv("OMP_NUM_THREADS", "").partition(",")[0] or max(share, 1))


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
    gpus = tf.config.list_physical_devices("GPU") if hvd.cuda_built() and not args.no_cuda else []
    gpu = choose_gpu(len(gpus), hvd.local_rank())
    tf.config.set_visible_devices([] if gpu is None else gpus[gpu], "GPU")
    if gpu is not None:
        tf.config.experimental.set_memory_growth(gpus[gpu], True)
    tf.config.threading.set_intra_op_parallelism_threads(threads := thread_count(hvd.local_size()))
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    with tf.device("CPU"):  # NCCL would fail on a shared GPU before the guard could name it
        check_launch(gpu)

    classes, data = load_data(args)
    log_start(args, data, len(classes), gpu, threads)
    keras.utils.set_random_seed(args.seed + hvd.rank())
    keras.config.set_dtype_policy("mixed_float16" if args.use_mixed_precision else "float32")
    with check_model(args):
        model = build_model(args.model, len(classes), args.image_size)
    if args.weights:
        on_rank_0("weights", args.weights, partial(load_weights, model, len(classes), args))

    # Horovod 3/5: scale the learning rate. N times the samples a step make N times fewer steps,
    # so each must be N times as long. Early training cannot bear that, hence the warm-up.
    schedule = partial(learning_rate, args, args.lr * hvd.size() * args.batches_per_allreduce)

    # Horovod 4/5: average gradients. DistributedModel.train_step does it, by these flags.
    model.args = args
    optimizer = keras.optimizers.SGD(args.lr, momentum=args.momentum)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=False)  # XLA cannot compile Horovod's ops
    model.optimizer.build(model.trainable_variables)  # so that there is state to load and send

    # Horovod 5/5: broadcast. Equal steps keep the ranks equal only if they start equal.
    saved = open_run(args, classes, partial(load_checkpoint, model))
    variables = [variable.value for variable in model.weights + model.optimizer.variables]
    hvd.broadcast_variables(variables, root_rank=0)

    if args.evaluate:
        scores = evaluate(model, data["val"])
        if hvd.rank() == 0:
            log_epoch(args.output_dir, scores)
    else:
        check_photos(data["val"])
        train(model, schedule, data, saved, args)
    check_replicas(model.get_weights())


if __name__ == "__main__":
    main()
