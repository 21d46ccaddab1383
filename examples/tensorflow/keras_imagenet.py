"""ImageNet in Keras 3: ResNet-50 on many GPUs, following Goyal et al. (2017).

    python3 -m hvdbook run keras_imagenet --synthetic --no-cuda --epochs 1 --batch-size 4
    horovodrun -np 8 python keras_imagenet.py --train-dir train --val-dir val  # on eight GPUs

The paper reports 76.4% top-1 after 90 epochs. That run has never been made with this script.
Start reading at main, which holds the five lessons. The data is one folder of images per class.
The `# mark:` comments label lines for tools such as `hvdbook scale`. They do not affect training.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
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

os.environ["KERAS_BACKEND"] = "tensorflow"  # override ~/.keras: Horovod needs TensorFlow
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # hide TensorFlow's notices on every rank
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # faster convolutions, often off by default

import h5py
import horovod.tensorflow as hvd
import keras
import numpy as np
import tensorflow as tf
from PIL import Image, ImageOps, PngImagePlugin

if keras.__version__.startswith("2."):
    sys.exit(f"This needs Keras 3, and finds Keras {keras.__version__}. Upgrade it.")


def main() -> None:
    args = parse_args()

    # Horovod 1/5: init. Every process runs this whole file, and gets its rank here.
    hvd.init()

    # Horovod 2/5: pin the device. Otherwise every rank on a host would use GPU 0.
    gpu = pin_device(args.no_cuda)
    threads = thread_count(hvd.local_size())
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    with tf.device("CPU"):  # on a shared GPU, NCCL would fail before the check could explain
        check_launch(gpu)  # exits if the ranks are not connected, or share a GPU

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

    # Horovod 3/5: scale the learning rate. An N times larger batch means N times fewer steps, so
    # each must be N times as large. That is unstable early in training, so a warm-up comes first.
    peak = args.lr * hvd.size() * args.batches_per_allreduce
    schedule = partial(learning_rate, args, peak)
    optimizer = build_optimizer(peak, args)

    # Horovod 4/5: average gradients. DistributedModel does it, in its train_step.
    model = as_distributed(model, args)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=False)  # XLA cannot compile Horovod's ops
    model.optimizer.build(model.trainable_variables)  # create the state to load and broadcast
    check_logits(model)

    # For each step, `rates` scales the optimizer's learning rate by schedule / peak.
    rates = Rates(model.optimizer, peak)
    callbacks = Callbacks(build_callbacks(args))

    # With --resume, rank 0 reads the checkpoint and shares it. The variables follow in lesson 5.
    saved = open_run(args, classes, partial(load_checkpoint, model))
    rates.load_state_dict(saved.get("rates"))
    callbacks.load_state_dict(saved.get("callbacks"))

    # Horovod 5/5: broadcast. The ranks apply the same updates, so they need the same start.
    hvd.broadcast_variables(model_variables(model), root_rank=0)
    refresh_input_scaling(model)

    if args.evaluate:
        scores = evaluate(model, data["val"])
        on_rank_0("scores", args.output_dir, partial(log_epoch, args.output_dir, scores))
    else:
        check_photos(data["val"])  # find a corrupt image now, not after an epoch
        train(model, schedule, data, saved, args, rates, callbacks)
    check_replicas(model.get_weights())


# ---- Model ----
GROUPS = 4  # allreduces per step, so that communication overlaps the backward pass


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
            if re.fullmatch(r"conv\d_block\d+_3_bn", layer.name):  # a ResNet block's last BatchNorm
                layer.gamma.assign(tf.zeros_like(layer.gamma))
    model = DistributedModel(net.input, net.output)
    family = sys.modules[zoo[name].__module__]
    model.preprocess = family.preprocess_input
    return model


class DistributedModel(keras.Model):
    """Averages gradients in train_step, which stock Horovod's optimizer fails to do in Keras 3."""

    def predict_step(self, data: tuple, training: bool = False) -> tf.Tensor:
        images, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        inputs = self.preprocess(tf.cast(images, "float32"))
        return tf.cast(self(inputs, training=training), "float32")

    def add_batch(self, sums: list, batch: tuple) -> list:
        """Add a batch's loss and gradients to `sums`, which holds the loss first."""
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
        # Horovod: XLA cannot compile a collective, so compile only the forward and backward passes.
        add_batch = (
            tf.function(self.add_batch, jit_compile=True) if uses_xla(self) else self.add_batch
        )
        zeros = [0.0] * (1 + len(weights))
        sums = add_batch(zeros, (images[0], labels[0]))
        if count > 1:  # one batch at a time, so only one batch's activations are in memory
            sums = tf.foldl(add_batch, (images[1:], labels[1:]), sums, parallel_iterations=1)
        loss, *own_gradients = [total / count for total in sums]

        # Horovod: average before the overflow check, so that all ranks skip the same steps.
        compression = hvd.Compression.fp16 if self.args.fp16_allreduce else hvd.Compression.none
        group_size = math.ceil(len(weights) / GROUPS)
        gradients = []
        for start in range(0, len(weights), group_size):
            group = own_gradients[start : start + group_size]
            gradients += hvd.grouped_allreduce(group, compression=compression)

        # SGD's own weight_decay bypasses the momentum, which would make it ten times too weak.
        decay = self.optimizer.scale_loss(self.args.wd)
        for index, weight in enumerate(weights):
            if weight.ndim > 1:  # no weight decay on BatchNorm and biases
                gradients[index] += decay * weight

        self.optimizer.apply(gradients, weights)
        mean_loss = self.metrics[0]
        mean_loss.update_state(loss)
        return {"loss": mean_loss.result()}

    def save(self, *arguments: Any, **options: Any) -> None:
        """Save an ordinary model, so that the file loads in plain Keras."""
        keras.Model(self.input, self.output).save(*arguments, **options)


def uses_xla(model: keras.Model) -> bool:
    """Use XLA on a GPU, as Keras would. Return False if one of your layers has a collective."""
    has_gpu = bool(tf.config.get_visible_devices("GPU"))
    is_synchronised = any(getattr(layer, "synchronized", False) for layer in model.layers)
    return has_gpu and not is_synchronised and all(layer.supports_jit for layer in model.layers)


def as_distributed(model: keras.Model, args: Namespace) -> DistributedModel:
    """Wrap a custom model. It receives pixels from 0 to 255, and must return logits."""
    if not isinstance(model, DistributedModel):
        if hasattr(model, "inputs"):  # reuse its layers, so that its weights files still load
            model = DistributedModel(model.inputs[0], model.outputs[0])
        else:
            images = keras.Input((args.image_size, args.image_size, 3))
            model = DistributedModel(images, model(images))
        model.preprocess = tf.identity
    model.args = args
    return model


def build_optimizer(lr: float, args: Namespace) -> keras.Optimizer:
    """Use any optimizer. Clipping options, such as global_clipnorm, apply after the averaging.

    By then, train_step has added --wd to the gradients. AdamW has its own decay, so use --wd 0.
    """
    return keras.optimizers.SGD(lr, momentum=args.momentum)


def build_callbacks(args: Namespace) -> list[keras.callbacks.Callback]:
    """List your callbacks here, such as EarlyStopping, ModelCheckpoint or TensorBoard."""
    return []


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
    model: keras.Model,
    lr: Schedule,
    data: Data,
    saved: dict,
    args: Namespace,
    rates: Rates,
    callbacks: Callbacks,
) -> None:
    """Train the epochs that follow the one in `saved`. `lr` is the learning rate schedule."""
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
            rates.restore()
            if (step + 1) % args.log_interval == 0:
                log_step(self.epoch, step + 1, steps, logs["loss"])

        def on_epoch_end(self, epoch: int, logs: dict) -> None:
            nonlocal last
            seconds = time.perf_counter() - self.started
            average_statistics(model)  # mark: statistics
            last = summarise(last, batches, seconds, rates.used, logs["loss"])
            last |= evaluate(model, data["val"])
            share_metrics(logs, last)

    class AfterYours(keras.callbacks.Callback):
        def on_train_batch_begin(self, step: int, logs: dict) -> None:
            rates.apply(lr(last["epoch"] + step / steps))

        def on_epoch_end(self, epoch: int, logs: dict) -> None:
            run = {
                "metrics": last,
                "classes": saved["classes"],
                "rates": rates.state_dict(),
                "callbacks": callbacks.state_dict(),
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
        callbacks=callbacks.between(BeforeYours(), AfterYours()),  # add yours in build_callbacks
        verbose=0,
    )


# mark: untimed
def evaluate(model: keras.Model, photos: Photos) -> dict:
    batches = load(photos, val_plan(photos), None)
    return score((model.predict_on_batch(images), labels) for images, labels in batches)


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


def pin_device(no_cuda: bool) -> int | None:
    """Make only this rank's GPU visible to TensorFlow. Return its index, or None for the CPU."""
    gpus = tf.config.list_physical_devices("GPU") if hvd.cuda_built() and not no_cuda else []
    gpu = choose_gpu(len(gpus), hvd.local_rank())
    if gpu is None:
        tf.config.set_visible_devices([], "GPU")
    else:
        tf.config.set_visible_devices(gpus[gpu], "GPU")
        tf.config.experimental.set_memory_growth(gpus[gpu], True)
    return gpu


class Rates:
    """Applies the script's learning rate schedule on top of the optimizer's own learning rate.

    The schedule is applied for one step at a time. Between steps, the optimizer holds only the
    learning rate that you, a scheduler or a callback have set.
    """

    def __init__(self, optimizer: keras.Optimizer, peak: float):
        self.optimizer = optimizer
        self.inner = getattr(optimizer, "inner_optimizer", optimizer)  # unwrap a loss scaler
        self.optimizer_name = type(self.inner).__name__
        self.momentum_rate = 0.0  # the learning rate that SGD's momentum buffers are scaled by
        self.first = float(optimizer.learning_rate)
        self.peak = float(np.float32(peak))  # schedule / peak scales each step
        self.is_settable = isinstance(optimizer.learning_rate, keras.Variable)
        if not self.is_settable:
            log("The optimizer has its own schedule, which replaces the script's and the warm-up.")

    def apply(self, rate: float) -> None:
        self.own = self.used = float(self.optimizer.learning_rate)
        if self.is_settable:
            self.used = float(np.float32(self.own / self.peak * rate))
        if self.used != self.own:
            self.optimizer.learning_rate = self.used
        self.correct_momentum()

    def correct_momentum(self) -> None:
        """Keras's SGD keeps the learning rate inside its momentum, so rescale that on a change."""
        has_momentum = isinstance(self.inner, keras.optimizers.SGD) and self.inner.momentum
        if has_momentum and self.momentum_rate not in (0, self.used):
            self.scale_momentum(tf.constant(self.used / self.momentum_rate))
        self.momentum_rate = self.used

    @tf.function
    def scale_momentum(self, factor: tf.Tensor) -> None:
        for momentum in self.inner.momentums:
            momentum.assign(momentum * tf.cast(factor, momentum.dtype))

    def restore(self) -> None:
        if self.used != self.own:
            self.optimizer.learning_rate = self.own

    def state_dict(self) -> dict:
        """Save the learning rate relative to its start, so a new --lr applies after a resume."""
        share = float(self.optimizer.learning_rate) / self.first if self.is_settable else 1
        return {
            "optimizer": self.optimizer_name,
            "share": share,
            "momentum_rate": self.momentum_rate,
        }

    def load_state_dict(self, state: dict | None) -> None:
        if state:
            check_same_optimizer(state["optimizer"], self.optimizer_name)
            self.momentum_rate = state.get("momentum_rate", 0.0)
        if self.is_settable:
            share = state["share"] if state else 1
            self.optimizer.learning_rate = self.first * share


class Callbacks(keras.callbacks.Callback):
    """Wraps your callbacks: only rank 0 writes, all ranks stop together, and state is resumed."""

    WRITERS = (
        keras.callbacks.ModelCheckpoint,
        keras.callbacks.TensorBoard,
        keras.callbacks.CSVLogger,
        keras.callbacks.ProgbarLogger,
        keras.callbacks.RemoteMonitor,
    )
    MEMORY = ("best", "best_epoch", "wait", "cooldown_counter")  # callback state to checkpoint

    def __init__(self, yours: Iterable[keras.callbacks.Callback]):
        super().__init__()
        self.by_name = {}
        self.remembered: dict = {}
        self.wants_to_stop = False
        for position, callback in enumerate(yours):
            if hvd.rank() != 0 and isinstance(callback, self.WRITERS):
                continue
            metric = getattr(callback, "monitor", "")
            if getattr(callback, "mode", None) == "auto":  # Keras cannot infer it for these
                if metric in ("val_accuracy", "val_top5"):
                    callback.mode = "max"
                elif metric == "train_loss":
                    callback.mode = "min"
            self.by_name[f"{position} {type(callback).__name__} {metric}"] = callback

    def between(self, first: Any, last: Any) -> list[keras.callbacks.Callback]:
        return [first, *self.by_name.values(), self, last]

    def on_train_begin(self, logs: dict) -> None:
        """Restore the saved state here, because the callbacks have just reset themselves."""
        for name, callback in self.by_name.items():
            vars(callback).update(self.remembered.get(name, {}))

    def on_train_batch_end(self, step: int, logs: dict) -> None:
        """Horovod: delay a stop until the epoch ends. One rank stopping alone would deadlock."""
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
    """Reject a final softmax. It would train correctly, but give a wrong validation loss."""
    settings = model.loss.get_config() if isinstance(model.loss, keras.Loss) else {}
    if not settings.get("from_logits") or not model.layers:
        return
    last = model.layers[-1]
    has_softmax = getattr(last, "activation", None) is keras.activations.softmax
    if has_softmax or isinstance(last, keras.layers.Softmax):
        sys.exit(
            "The model ends in a softmax, and the loss applies another. Remove it from the model."
        )


def share_metrics(logs: dict, metrics: dict) -> None:
    """Horovod: give the callbacks the global metrics, so that all ranks make the same decisions."""
    logs.update(metrics)
    logs["loss"] = metrics["train_loss"]
    del logs["epoch"]  # ModelCheckpoint puts the epoch into its file name by itself


def model_variables(model: keras.Model) -> list[tf.Variable]:
    """Weights and optimizer state, as the TensorFlow variables that stock Horovod requires."""
    return [variable.value for variable in model.weights + model.optimizer.variables]


def average_statistics(model: keras.Model) -> None:
    """Horovod: BatchNorm's running statistics have no gradients, so they need their own average."""
    for index, statistic in enumerate(model.non_trainable_weights):
        if statistic.name in ("moving_mean", "moving_variance"):
            statistic.assign(hvd.allreduce(statistic.value, name=f"statistic{index}"))


def sum_over_ranks(values: np.ndarray) -> list[float]:
    return hvd.allreduce(tf.constant(values), op=hvd.Sum, name="metrics").numpy().tolist()


def seed_epoch(model: keras.Model, seed: int, epoch: int) -> None:
    """Seed dropout and the other random layers, so that a resumed run draws the same numbers."""
    generators = [variable for variable in model.variables if "seed_generator" in variable.path]
    for index, generator in enumerate(generators):
        counter = index << 20  # far apart, so that each layer draws different numbers
        generator.assign([rank_seed(seed, epoch), counter])


class WeightsInMemory(io.BytesIO):
    """An in-memory weights file. HDF5 prints tracebacks and may crash if it meets a full disk."""

    def __init__(self, model: keras.Model):
        model.save_weights(self)

    def __str__(self) -> str:
        return "memory.weights.h5"  # Keras picks the format from the file name


def write_keras(model: keras.Model, run: dict, path: Path) -> None:
    """Write a standard Keras weights file, with optimizer state, and `run` as an attribute."""
    check_no_nan(weight.numpy() for weight in model.trainable_weights)
    weights = WeightsInMemory(model)
    with h5py.File(weights, "a") as file:
        file.attrs["run"] = json.dumps({"format": FORMAT, **run})
    path.write_bytes(weights.getbuffer())


def read_model(path: Path) -> dict:
    """Read a checkpoint's run metadata. A plain Keras weights file has none."""
    check_file(path)
    if path.suffix != ".h5" and not h5py.is_hdf5(path):
        return {}
    with h5py.File(path) as file:
        return check_format(json.loads(file.attrs.get("run", "{}")))


def load_checkpoint(model: keras.Model, path: Path) -> dict:
    saved = read_model(path)
    check_resumable(path, saved)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # Keras only warns when it skips some state
        model.load_weights(path)
    return saved


def save_checkpoint(folder: Path, model: keras.Model, run: dict) -> None:
    write_safely(folder / CHECKPOINT, partial(write_keras, model, run), checksum=True)


def load_weights(model: keras.Model, classes: int, args: Namespace) -> None:
    """Keras does not report skipped weights, so fill the model with NaN and see which remain."""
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
    if "format" not in read_model(args.weights):  # a checkpoint has the scaling it was trained with
        complete_input_scaling(model)


def normalization_layers(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in model.layers if isinstance(layer, keras.layers.Normalization)]


def complete_input_scaling(model: keras.Model) -> None:
    """The published EfficientNets store ImageNet's deviation in place of its variance.

    Keras makes up for that with an extra layer, but only when it downloads the weights itself.
    """
    for layer in normalization_layers(model):
        if layer.weights and np.allclose(layer.adapt_variance.numpy(), DEVIATION):
            layer.adapt_variance.assign(np.square(DEVIATION))


def refresh_input_scaling(model: keras.Model) -> None:
    """Horovod: Normalization computes with a copy of its weights, which no broadcast sets."""
    for layer in normalization_layers(model):
        layer.finalize_state()


if __name__ == "__main__":
    main()
