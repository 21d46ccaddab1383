"""ImageNet in Keras 3: ResNet-50 on many GPUs, by the recipe of Goyal et al. (2017).

    hvdbook run keras_imagenet --synthetic --no-cuda --epochs 1 --batch-size 4  # on a laptop
    horovodrun -np 8 python keras_imagenet.py --train-dir train --val-dir val   # on eight GPUs

The paper reports 76.4% top-1 after 90 epochs. That run has not been made with this script.
Start with main, which holds the five lessons. Any folders of photos, one a class, will do as data.
A `# mark:` comment names a place for a tool, such as `hvdbook scale`. It changes no training.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import inspect
import io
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
from typing import Any, BinaryIO, NamedTuple

os.environ["KERAS_BACKEND"] = "tensorflow"  # whatever ~/.keras says: Horovod's ops are TensorFlow's
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # or every rank prints TensorFlow's notices
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # fast convolutions, left off on many CPUs

import h5py
import horovod.tensorflow as hvd
import keras
import numpy as np
import tensorflow as tf
from PIL import Image, ImageOps

if keras.__version__.startswith("2."):
    sys.exit(f"This needs Keras 3, and finds Keras {keras.__version__}. Upgrade it.")


def main() -> None:
    args = parse_args()

    # Horovod 1/5: init. Each process runs this whole file, and learns here which rank it is.
    hvd.init()

    # Horovod 2/5: pin the device. Otherwise every rank on a host would crowd onto GPU 0.
    gpu = pin_device(args.no_cuda)
    threads = thread_count(hvd.local_size())
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    with tf.device("CPU"):  # NCCL would fail on a shared GPU before the guard could name it
        check_launch(gpu)  # stops ranks that are each alone, or that share a GPU

    classes, data = load_data(args)
    check_data(data, len(classes))
    log_start(args, data, len(classes), gpu, threads)
    keras.utils.set_random_seed(args.seed + hvd.rank())
    keras.config.set_dtype_policy("mixed_float16" if args.use_mixed_precision else "float32")
    with check_model(args):
        model = build_model(args.model, len(classes), args.image_size)
    if args.weights:
        read_weights = partial(load_weights, model, len(classes), args)
        on_rank_0("weights", args.weights, read_weights)

    # Horovod 3/5: scale the learning rate. N times the samples a step make N times fewer steps,
    # so each must be N times as long. Early training cannot bear that, hence the warm-up.
    peak = args.lr * hvd.size() * args.batches_per_allreduce
    schedule = partial(learning_rate, args, peak)
    optimizer = build_optimizer(peak, args)

    # Horovod 4/5: average gradients. DistributedModel does it, in its train_step.
    model = as_distributed(model, args)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=False)  # XLA cannot compile Horovod's ops
    model.optimizer.build(model.trainable_variables)  # so that there is state to load and send
    check_logits(model)

    # For each step, `rates` scales the optimizer's own rate by schedule / peak.
    rates = Rates(model.optimizer, peak)
    callbacks = Callbacks(build_callbacks(args))

    # With --resume, rank 0 reads the checkpoint. It keeps the variables, and sends all the rest.
    saved = open_run(args, classes, partial(load_checkpoint, model))
    rates.load_state_dict(saved.get("rates"))
    callbacks.load_state_dict(saved.get("callbacks"))

    # Horovod 5/5: broadcast. Equal steps keep the ranks equal only if they start equal.
    hvd.broadcast_variables(model_variables(model), root_rank=0)

    if args.evaluate:
        scores = evaluate(model, data["val"])
        on_rank_0("scores", args.output_dir, partial(log_epoch, args.output_dir, scores))
    else:
        check_photos(data["val"])  # so that a damaged one is found now, and not after an epoch
        train(model, schedule, data, saved, args, rates, callbacks)
    check_replicas(model.get_weights())


# ---- Model ----
GROUPS = 4  # gradients travel in so many parts, the first while the rest are being computed


def build_model(name: str, classes: int, side: int) -> keras.Model:
    builders = inspect.getmembers(keras.applications, inspect.isfunction)
    zoo = {title.lower(): builder for title, builder in builders}
    if name not in zoo:
        sys.exit(f"There is no --model {name}. Choose from: {', '.join(zoo)}.")
    net = zoo[name](
        weights=None, input_shape=(side, side, 3), classes=classes, classifier_activation=None
    )
    for layer in net.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.9  # as in the other APIs; at 0.99 or more, validation lags behind
            if re.fullmatch(r"conv\d_block\d+_3_bn", layer.name):  # a ResNet block's last
                layer.gamma.assign(tf.zeros_like(layer.gamma))
    model = DistributedModel(net.input, net.output)
    family = sys.modules[zoo[name].__module__]
    model.preprocess = family.preprocess_input
    return model


class DistributedModel(keras.Model):
    """Under Keras 3, a stock hvd.DistributedOptimizer averages nothing. This train_step does."""

    def predict_step(self, data: tuple, training: bool = False) -> tf.Tensor:
        images, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        inputs = self.preprocess(tf.cast(images, "float32"))
        return tf.cast(self(inputs, training=training), "float32")

    def add_batch(self, sums: list, batch: tuple) -> list:
        """To the sums so far, which are the loss and then each weight's gradient."""
        images, labels = batch
        with tf.GradientTape() as tape:
            logits = self.predict_step(images, training=True)
            loss = self.compute_loss(images, labels, logits)
            scaled_loss = self.optimizer.scale_loss(loss)  # for mixed precision
        gradients = tape.gradient(scaled_loss, self.trainable_weights)
        return [total + value for total, value in zip(sums, [loss, *gradients])]

    def train_step(self, data: tuple) -> dict:
        weights = self.trainable_weights
        count = self.args.batches_per_allreduce
        images, labels = data
        images = tf.stack(tf.split(images, count))  # a row for each batch
        labels = tf.stack(tf.split(labels, count))
        zeros = [0.0] * (1 + len(weights))
        sums = self.add_batch(zeros, (images[0], labels[0]))
        if count > 1:  # one batch at a time, so that memory holds only one's activations
            sums = tf.foldl(self.add_batch, (images[1:], labels[1:]), sums, parallel_iterations=1)
        loss, *own_gradients = [total / count for total in sums]

        # Horovod: average before the optimizer looks, so that all ranks skip when one overflows.
        compression = hvd.Compression.fp16 if self.args.fp16_allreduce else hvd.Compression.none
        group_size = math.ceil(len(weights) / GROUPS)
        gradients = []
        for start in range(0, len(weights), group_size):
            group = own_gradients[start : start + group_size]
            gradients += hvd.grouped_allreduce(group, compression=compression)

        # SGD's own weight_decay goes around the momentum, and so would be ten times too weak.
        decay = self.optimizer.scale_loss(self.args.wd)
        for index, weight in enumerate(weights):
            if weight.ndim > 1:  # spare BatchNorm and biases
                gradients[index] += decay * weight

        self.optimizer.apply(gradients, weights)
        mean_loss = self.metrics[0]
        mean_loss.update_state(loss)
        return {"loss": mean_loss.result()}

    def save(self, *arguments: Any, **options: Any) -> None:
        """As an ordinary model, so that the file opens in plain Keras."""
        keras.Model(self.input, self.output).save(*arguments, **options)


def as_distributed(model: keras.Model, args: Namespace) -> DistributedModel:
    """A model of your own is wrapped. It gets pixels from 0 to 255, and must return logits."""
    if not isinstance(model, DistributedModel):
        if hasattr(model, "inputs"):  # keeps its layers, so that its own files of weights fit
            model = DistributedModel(model.inputs[0], model.outputs[0])
        else:
            images = keras.Input((args.image_size, args.image_size, 3))
            model = DistributedModel(images, model(images))
        model.preprocess = tf.identity
    model.args = args
    return model


def build_optimizer(lr: float, args: Namespace) -> keras.Optimizer:
    """Any optimizer will do. Clip here, such as with global_clipnorm: it follows the averaging.

    train_step has added --wd to the gradients by then. AdamW decays by itself: pass it --wd 0.
    """
    return keras.optimizers.SGD(lr, momentum=args.momentum)


def build_callbacks(args: Namespace) -> list[keras.callbacks.Callback]:
    """List yours here, such as EarlyStopping, ReduceLROnPlateau, ModelCheckpoint or TensorBoard."""
    return []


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
    model: keras.Model,
    lr: Schedule,
    data: Data,
    saved: dict,
    args: Namespace,
    rates: Rates | None = None,
    callbacks: Callbacks | None = None,
) -> None:
    """Train on from the epoch that `saved` has the metrics of. `lr` is main's schedule."""
    step_rates = rates or Rates(model.optimizer)
    yours = callbacks or Callbacks()
    last = saved["metrics"]
    photos = data["train"]
    batches = plan(photos, 0)  # every epoch's plan has this shape
    steps, samples_per_step = batches.shape

    def stream(first_epoch: int) -> Iterator[Batch]:
        for epoch in range(first_epoch, args.epochs):
            yield from load(photos, plan(photos, epoch), epoch)

    class BeforeYours(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch: int, logs: dict) -> None:
            seed_epoch(model, args.seed, epoch)
            self.epoch = epoch
            self.started = time.perf_counter()  # mark: epoch

        def on_train_batch_end(self, step: int, logs: dict) -> None:
            step_rates.restore()
            if (step + 1) % args.log_interval == 0:
                log_step(self.epoch, step + 1, steps, logs["loss"])

        def on_epoch_end(self, epoch: int, logs: dict) -> None:
            nonlocal last
            seconds = time.perf_counter() - self.started
            average_statistics(model)  # mark: statistics
            last = summarise(last, batches, seconds, step_rates.used, logs["loss"])
            last |= evaluate(model, data["val"])
            share_metrics(logs, last)

    class AfterYours(keras.callbacks.Callback):
        def on_train_batch_begin(self, step: int, logs: dict) -> None:
            step_rates.apply(lr(last["epoch"] + step / steps))

        def on_epoch_end(self, epoch: int, logs: dict) -> None:
            run = {
                "metrics": last,
                "classes": saved["classes"],
                "rates": step_rates.state_dict(),
                "callbacks": yours.state_dict(),
            }
            save = partial(save_checkpoint, args.output_dir, model, run)
            record_epoch(args.output_dir, last, save)

    signature = Batch(
        images=tf.TensorSpec((samples_per_step, args.image_size, args.image_size, 3), "uint8"),
        labels=tf.TensorSpec((samples_per_step,), "int64"),
    )
    generator = partial(stream, last["epoch"])
    dataset = tf.data.Dataset.from_generator(generator, output_signature=signature)
    model.fit(
        dataset.prefetch(1),
        steps_per_epoch=steps,
        initial_epoch=last["epoch"],
        epochs=args.epochs,
        shuffle=False,
        callbacks=yours.between(BeforeYours(), AfterYours()),  # add yours in build_callbacks
        verbose=0,
    )


# mark: untimed
def evaluate(model: keras.Model, photos: Photos) -> dict:
    batches = load(photos, val_plan(photos), None)
    return score((model.predict_on_batch(images), labels) for images, labels in batches)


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
CHECKPOINT = "checkpoint.weights.h5"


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


def pin_device(no_cuda: bool) -> int | None:
    """Show TensorFlow only this rank's GPU. Returns its number, or None for the CPU."""
    gpus = tf.config.list_physical_devices("GPU") if hvd.cuda_built() and not no_cuda else []
    gpu = choose_gpu(len(gpus), hvd.local_rank())
    if gpu is None:
        tf.config.set_visible_devices([], "GPU")
    else:
        tf.config.set_visible_devices(gpus[gpu], "GPU")
        tf.config.experimental.set_memory_growth(gpus[gpu], True)
    return gpu


class Rates:
    """Lays the script's schedule over the optimizer's own rate, for one step at a time.

    Between steps the optimizer holds only what you or a callback put there.
    """

    def __init__(self, optimizer: keras.Optimizer, peak: float | None = None):
        self.optimizer = optimizer
        self.optimizer_name = type(getattr(optimizer, "inner_optimizer", optimizer)).__name__
        self.first = float(optimizer.learning_rate)
        self.peak = float(np.float32(peak or self.first))  # here the schedule changes nothing
        self.is_settable = isinstance(optimizer.learning_rate, keras.Variable)
        if not self.is_settable:
            log("The optimizer has its own schedule, which replaces ours and the warm-up.")

    def apply(self, rate: float) -> None:
        self.own = self.used = float(self.optimizer.learning_rate)
        if self.is_settable:
            self.used = float(np.float32(self.own / self.peak * rate))
        if self.used != self.own:
            self.optimizer.learning_rate = self.used

    def restore(self) -> None:
        if self.used != self.own:
            self.optimizer.learning_rate = self.own

    def state_dict(self) -> dict:
        """The rate as a share of the first, so that another --lr counts after a resume."""
        share = float(self.optimizer.learning_rate) / self.first if self.is_settable else 1
        return {"optimizer": self.optimizer_name, "share": share}

    def load_state_dict(self, state: dict | None) -> None:
        if state:
            check_same_optimizer(state["optimizer"], self.optimizer_name)
        if self.is_settable:
            share = state["share"] if state else 1
            self.optimizer.learning_rate = self.first * share


class Callbacks(keras.callbacks.Callback):
    """Looks after your callbacks: rank 0 alone writes, all stop together, and a resume goes on."""

    WRITERS = (
        keras.callbacks.ModelCheckpoint,
        keras.callbacks.TensorBoard,
        keras.callbacks.CSVLogger,
        keras.callbacks.ProgbarLogger,
        keras.callbacks.RemoteMonitor,
    )
    MEMORY = ("best", "best_epoch", "wait", "cooldown_counter")  # of those that watch a metric

    def __init__(self, yours: Iterable[keras.callbacks.Callback] = ()):
        super().__init__()
        self.by_name = {}
        self.remembered: dict = {}
        self.wants_to_stop = False
        for position, callback in enumerate(yours):
            if hvd.rank() != 0 and isinstance(callback, self.WRITERS):
                continue
            metric = getattr(callback, "monitor", "")
            if getattr(callback, "mode", None) == "auto":  # Keras knows only compiled metrics
                if metric in ("val_accuracy", "val_top5"):
                    callback.mode = "max"
                elif metric == "train_loss":
                    callback.mode = "min"
            self.by_name[f"{position} {type(callback).__name__} {metric}"] = callback

    def between(self, first: Any, last: Any) -> list[keras.callbacks.Callback]:
        return [first, *self.by_name.values(), self, last]

    def on_train_begin(self, logs: dict) -> None:
        """Now, as your callbacks have just reset themselves."""
        for name, callback in self.by_name.items():
            vars(callback).update(self.remembered.get(name, {}))

    def on_train_batch_end(self, step: int, logs: dict) -> None:
        """Horovod: a rank that stopped alone in mid-epoch would leave the others waiting."""
        if self.model.stop_training:
            self.wants_to_stop = True
            self.model.stop_training = False

    def on_epoch_end(self, epoch: int, logs: dict) -> None:
        votes = hvd.allgather_object(self.wants_to_stop or bool(self.model.stop_training))
        self.model.stop_training = any(votes)

    def state_dict(self) -> dict:
        state: dict = {}
        for name, callback in self.by_name.items():
            values = {key: getattr(callback, key, None) for key in self.MEMORY}
            state[name] = {
                key: value for key, value in values.items() if type(value) in (int, float)
            }
        return state

    def load_state_dict(self, state: dict | None) -> None:
        self.remembered = state or {}


def check_logits(model: keras.Model) -> None:
    """Keras would train such a model rightly, and the validation loss would be wrong."""
    settings = model.loss.get_config() if isinstance(model.loss, keras.Loss) else {}
    if not settings.get("from_logits") or not model.layers:
        return
    last = model.layers[-1]
    has_softmax = getattr(last, "activation", None) is keras.activations.softmax
    if has_softmax or isinstance(last, keras.layers.Softmax):
        sys.exit(
            "The model ends in a softmax, and the loss applies another. Leave the model's out."
        )


def share_metrics(logs: dict, metrics: dict) -> None:
    """Horovod: callbacks must decide on figures that all ranks share."""
    logs.update(metrics)
    logs["loss"] = metrics["train_loss"]
    del logs["epoch"]  # ModelCheckpoint fills that into a file's name by itself


def model_variables(model: keras.Model) -> list[tf.Variable]:
    """Weights and optimizer state. A stock Horovod wants TensorFlow's variables, not Keras's."""
    return [variable.value for variable in model.weights + model.optimizer.variables]


def average_statistics(model: keras.Model) -> None:
    """Horovod: BatchNorm's statistics have no gradients, so nothing else keeps them equal."""
    for index, statistic in enumerate(model.non_trainable_weights):
        if statistic.name in ("moving_mean", "moving_variance"):
            statistic.assign(hvd.allreduce(statistic.value, name=f"statistic{index}"))


def sum_over_ranks(values: np.ndarray) -> list[float]:
    return hvd.allreduce(tf.constant(values), op=hvd.Sum, name="metrics").numpy().tolist()


def seed_epoch(model: keras.Model, seed: int, epoch: int) -> None:
    """So that dropout and the other random layers draw the same numbers after a resume."""
    generators = [variable for variable in model.variables if "seed_generator" in variable.path]
    for index, generator in enumerate(generators):
        counter = index << 20  # far apart, so that no two layers draw alike
        generator.assign([rank_seed(seed, epoch), counter])


class WeightsInMemory(io.BytesIO):
    """On a full disk, HDF5 prints tracebacks and may crash. So it writes here, and Python saves."""

    def __init__(self, model: keras.Model):
        model.save_weights(self)

    def __str__(self) -> str:
        return "memory.weights.h5"  # Keras goes by the name


def write_keras(model: keras.Model, run: dict, path: Path) -> None:
    """Keras's own file of weights and optimizer state, with `run` as an attribute."""
    weights = WeightsInMemory(model)
    with h5py.File(weights, "a") as file:
        file.attrs["run"] = json.dumps({"format": FORMAT, **run})
    path.write_bytes(weights.getbuffer())


def read_model(path: Path) -> dict:
    """What a checkpoint says of its run. Keras's own files of weights say nothing."""
    check_file(path)
    if path.suffix != ".h5" and not h5py.is_hdf5(path):
        return {}
    with h5py.File(path) as file:
        return check_format(json.loads(file.attrs.get("run", "{}")))


def load_checkpoint(model: keras.Model, path: Path) -> dict:
    saved = read_model(path)
    check_resumable(path, saved)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # Keras only warns of state that it drops
        model.load_weights(path)
    return saved


def save_checkpoint(folder: Path, model: keras.Model, run: dict) -> None:
    write_safely(folder / CHECKPOINT, partial(write_keras, model, run), checksum=True)


def load_weights(model: keras.Model, classes: int, args: Namespace) -> None:
    """Keras does not say what it skipped. So fill the model with NaN, and see where that stays."""
    fresh = model.get_weights()
    model.set_weights([np.full_like(array, np.nan) for array in fresh])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        model.load_weights(args.weights, skip_mismatch=True)
    filled = [weight for weight in model.weights if not np.isnan(weight.numpy()).any()]
    ours = {weight.path: weight.shape for weight in model.weights}
    theirs = {weight.path: weight.shape for weight in filled}
    loaded = fitting(ours, theirs, classes, args)
    for weight, array in zip(model.weights, fresh):
        if weight.path not in loaded:
            weight.assign(array)


if __name__ == "__main__":
    main()
