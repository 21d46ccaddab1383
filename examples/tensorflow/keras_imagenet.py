"""ImageNet in Keras 3: ResNet-50 on many GPUs, following Goyal et al. (2017).

    python3 -m hvdbook run keras_imagenet --synthetic --no-cuda --epochs 1 --batch-size 4
    horovodrun -np 8 python keras_imagenet.py --train-dir train --val-dir val  # on eight GPUs

The paper reports 76.4% top-1 after 90 epochs. That run has never been made with this script.
The data is one folder of images per class. Keep the folder hvd_utils beside this file.
"""

from __future__ import annotations

import math
import os
import re
import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

os.environ["KERAS_BACKEND"] = "tensorflow"  # override ~/.keras: Horovod needs TensorFlow
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # hide TensorFlow's notices on every rank
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # faster convolutions, often off by default

import horovod.tensorflow as hvd
import keras
import numpy as np
import tensorflow as tf
from PIL import Image, ImageOps

from hvd_utils import cores, devices, flags, guards
from hvd_utils.images import checks
from hvd_utils.images.crops import centre_crop
from hvd_utils.images.datasets import ImageData, Transforms, load_images
from hvd_utils.images.loader import ThreadedLoader
from hvd_utils.images.resizing import resized_crop
from hvd_utils.images.weights import classes_to_score, log_evaluation
from hvd_utils.keras import zoo
from hvd_utils.keras.callbacks import RunCallback
from hvd_utils.keras.files import read_record
from hvd_utils.keras.images import PixelModel, as_dataset, mixed_policy
from hvd_utils.keras.run import Run
from hvd_utils.keras.schedule import Schedule
from hvd_utils.keras.stock import repair_stock_horovod
from hvd_utils.keras.training import check_logits, model_variables, set_threads
from hvd_utils.keras.weights import load_weights, refresh_input_scaling
from hvd_utils.metrics import Sums


def main() -> None:
    args = parse_args()

    # Horovod 1/5: init. Every process runs this whole file, and gets its rank here.
    # This setting sums the gradients in a fixed order, so that runs are bit-for-bit reproducible.
    os.environ.setdefault("HOROVOD_DISABLE_GROUP_FUSION", "1")
    hvd.init()

    # Horovod 2/5: pin the device. Otherwise every rank on a host would use GPU 0.
    gpus = tf.config.list_physical_devices("GPU") if hvd.cuda_built() and not args.no_cuda else []
    gpu = devices.choose_gpu(len(gpus), hvd.local_rank())
    tf.config.set_visible_devices([] if gpu is None else gpus[gpu], "GPU")
    if gpu is not None:
        tf.config.experimental.set_memory_growth(gpus[gpu], True)  # leave some memory for NCCL
    threads = cores.thread_count(hvd.local_size())
    set_threads(threads)
    with tf.device("CPU"):  # on a shared GPU, NCCL would fail before the check could explain
        guards.check_launch(gpu)  # exits if the ranks are not connected, or share a GPU
    devices.log_devices(gpu, threads, args.no_cuda)

    data = load_data(args)
    checks.check_data(data, args)  # exits if the hosts' images differ
    val_batches = val_shard(len(data.validation), args.val_batch_size)
    val_loader = ThreadedLoader(data.validation, val_batches, args.workers)
    keras.utils.set_random_seed(args.seed + hvd.rank())
    keras.config.set_dtype_policy(mixed_policy() if args.use_mixed_precision else "float32")
    with checks.check_model(args):
        model = Classifier.of(build_model(args.model, len(data.classes), args.image_size), args)
    if args.weights:
        load_weights(model, len(data.classes), args)
    if args.evaluate:
        evaluate_only(model, val_loader, args)
        return
    samples_per_step = args.batch_size * args.batches_per_allreduce
    sampler = ShardSampler(len(data.training), samples_per_step, args.seed, args.steps_per_epoch)

    # Horovod 3/5: scale the learning rate. An N times larger batch means N times fewer steps, so
    # each must be N times as large. That is unstable early in training, so a warm-up comes first.
    optimizer = build_optimizer(args.lr * hvd.size() * args.batches_per_allreduce, args)

    # Horovod 4/5: average gradients. Every rank then applies the update for the whole global batch.
    repair_stock_horovod()  # under Keras 3, its DistributedOptimizer would average nothing
    compression = hvd.Compression.fp16 if args.fp16_allreduce else hvd.Compression.none
    optimizer = hvd.DistributedOptimizer(optimizer, compression=compression, groups=GROUPS)
    if args.use_mixed_precision:  # in bfloat16 too, so that a checkpoint resumes on any device
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=False)  # no XLA for Horovod
    check_logits(model)
    schedule = Schedule(optimizer, lambda epoch: lr_factor(epoch, args))

    # Whatever `state` names is saved after each epoch and on SIGTERM, and restored by --resume.
    state = {"model": model, "schedule": schedule, "callbacks": build_callbacks(args)}
    about = {"model": args.model, **zoo.normalisation_of(model.preprocess), **data.about}
    run = Run(args, state, len(sampler), about, monitor="val_accuracy", mode="max")

    # Horovod 5/5: broadcast. The ranks apply the same updates, so they need the same start.
    hvd.broadcast_variables(model_variables(model), root_rank=0)
    refresh_input_scaling(model)

    checks.check_images(val_loader)  # find a corrupt image now, not after an epoch
    shard = all_epochs(sampler, range(run.epoch, args.epochs), run.step)
    train(model, ThreadedLoader(data.training, shard, args.workers), val_loader, run, args)
    run.finish()  # exits if the ranks' weights differ


# ---- Model ----
GROUPS = 4  # allreduces per step, so that communication overlaps the backward pass


def build_model(name: str, classes: int, side: int) -> keras.Model:
    """The model returns logits. Without a `preprocess`, it receives pixels from 0 to 255."""
    if name not in zoo.BUILDERS:
        sys.exit(f"There is no --model {name}. Choose from: {', '.join(zoo.BUILDERS)}.")
    model = zoo.BUILDERS[name](
        weights=None, input_shape=(side, side, 3), classes=classes, classifier_activation=None
    )
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.9  # as in the other APIs; at 0.99 or more, validation lags behind
            if re.fullmatch(r"conv\d_block\d+_3_bn", layer.name):  # a ResNet block's last BatchNorm
                layer.gamma.assign(tf.zeros_like(layer.gamma))
    model.preprocess = zoo.family_of(name).preprocess_input
    return model


def build_optimizer(lr: float, args: Namespace) -> keras.Optimizer:
    """Use any optimizer. Clipping options, such as global_clipnorm, apply after the averaging.

    train_step adds --wd to the gradients. AdamW has its own decay, so use --wd 0.
    """
    return keras.optimizers.SGD(lr, momentum=args.momentum)


def build_callbacks(args: Namespace) -> list[keras.callbacks.Callback]:
    """List your callbacks here, such as EarlyStopping, ModelCheckpoint or TensorBoard."""
    return []


# ---- Data ----
WHITE = 1  # the value of white in all images of floats or 32-bit integers


def load_data(args: Namespace) -> ImageData:
    """Rank 0 lists the files and shares the list. An image is read only when a batch needs it."""
    classes = classes_to_score(args, read_record)
    return load_images(args, classes, Transforms(random_crop, centre_crop, WHITE))


def random_crop(image: Image.Image, side: int, rng: np.random.Generator) -> Image.Image:
    """Crop 8% to 100% of the area, at an aspect ratio of 3:4 to 4:3, and flip half of the time."""
    for _ in range(10):
        area = image.width * image.height * rng.uniform(0.08, 1)
        ratio = (4 / 3) ** rng.uniform(-1, 1)
        width = math.sqrt(area * ratio)
        height = math.sqrt(area / ratio)
        if width <= image.width and height <= image.height:
            break
    else:  # none of the ten attempts fitted
        width = height = min(image.size)
    left = rng.uniform(0, image.width - width)
    top = rng.uniform(0, image.height - height)
    box = (left, top, left + width, top + height)
    crop = resized_crop(image, box, side)  # decodes only what the box needs, so it comes first
    return ImageOps.mirror(crop) if rng.random() < 0.5 else crop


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


def all_epochs(sampler: ShardSampler, epochs: range, first_step: int) -> Iterator[list[tuple]]:
    """One epoch's batches follow another's, because fit does the counting."""
    for epoch in epochs:
        sampler.set_epoch(epoch, first_step if epoch == epochs.start else 0)
        yield from sampler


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


class Classifier(PixelModel):
    """The model, with a step that accumulates gradients and decays the weights."""

    def add_batch(self, sums: list, batch: tuple) -> list:
        """Add a batch's loss and gradients to `sums`, which holds the loss first."""
        images, labels = batch
        with tf.GradientTape() as tape:
            logits = self.predict_step(images, training=True)
            loss = self.compute_loss(images, labels, logits)
            scaled_loss = self.optimizer.scale_loss(loss)  # for mixed precision
        gradients = tape.gradient(scaled_loss, self.trainable_weights)
        self.compute_metrics(images, labels, logits)  # any that you give to compile
        return [total + value for total, value in zip(sums, [loss, *gradients])]

    def train_step(self, data: tuple) -> dict:
        weights = self.trainable_weights
        count = self.args.batches_per_allreduce
        images, labels = [tf.stack(tf.split(part, count)) for part in data]  # a row for each batch
        # Horovod: XLA cannot compile a collective, so compile only the forward and backward passes.
        add_batch = self.add_batch
        if uses_xla(self):
            add_batch = tf.function(add_batch, jit_compile=True)
        sums = add_batch([0.0] * (1 + len(weights)), (images[0], labels[0]))
        if count > 1:  # one batch at a time, so only one batch's activations are in memory
            sums = tf.foldl(add_batch, (images[1:], labels[1:]), sums, parallel_iterations=1)
        loss, *gradients = [total / count for total in sums]

        # SGD's own weight_decay bypasses the momentum, which would make it ten times too weak.
        decay = self.optimizer.scale_loss(self.args.wd)
        for index, weight in enumerate(weights):
            if weight.ndim > 1:  # no weight decay on BatchNorm and biases
                gradients[index] += decay * weight

        # Horovod: this averages first, so that if one rank overflows, all ranks skip the step.
        self.optimizer.apply(gradients, weights)
        mean_loss = self.metrics[0]
        mean_loss.update_state(loss)
        return self.get_metrics_result()


def uses_xla(model: keras.Model) -> bool:
    """Use XLA on a GPU, as Keras would. Return False if one of your layers has a collective."""
    has_gpu = bool(tf.config.get_visible_devices("GPU"))
    is_synchronised = any(getattr(layer, "synchronized", False) for layer in model.layers)
    return has_gpu and not is_synchronised and all(layer.supports_jit for layer in model.layers)


def train(
    model: Classifier, loader: ThreadedLoader, val_loader: ThreadedLoader, run: Run, args: Namespace
) -> None:
    # Horovod: this averages the metrics over the ranks, and BatchNorm's statistics too. It also
    # runs the callbacks from build_callbacks, and after each epoch it evaluates and saves.
    callback = RunCallback(run, lambda: evaluate(model, val_loader))
    model.fit(
        as_dataset(loader, args),
        steps_per_epoch=run.steps_per_epoch,
        initial_epoch=run.epoch,
        epochs=args.epochs,
        callbacks=[callback],
        shuffle=False,
        verbose=0,
    )


def evaluate(model: Classifier, loader: ThreadedLoader) -> dict:
    """Whatever metrics this returns are printed and logged."""
    sums = Sums()
    for inputs, targets in loader:
        logits = model.predict_on_batch(inputs)
        true_logits = logits[range(len(targets)), targets]
        losses = np.logaddexp.reduce(logits, axis=1, dtype=float) - true_logits
        best_five = np.argsort(-logits, kind="stable")[:, :5]
        hits = best_five == targets[:, None]
        sums.add(
            val_loss=losses.sum(),
            val_accuracy=hits[:, 0].sum(),
            val_top5=hits.sum(),
            val_samples=len(targets),
        )
    # Horovod: sum over the ranks, then divide. A mean of means is wrong if the shards differ.
    return sums.divided_by("val_samples")


def evaluate_only(model: Classifier, loader: ThreadedLoader, args: Namespace) -> None:
    # Horovod: only rank 0 has read --weights.
    hvd.broadcast_variables(model_variables(model), root_rank=0)
    refresh_input_scaling(model)
    log_evaluation(args.output_dir, lambda: evaluate(model, loader))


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
    add("--fp16-allreduce", action="store_true", help="send gradients in half precision")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    checks.check_flags(parser, args)
    return args


if __name__ == "__main__":
    main()
