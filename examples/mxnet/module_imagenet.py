"""ImageNet in MXNet Module: ResNet-50 on many GPUs, following Goyal et al. (2017).

    python3 -m hvdbook run module_imagenet --synthetic --no-cuda --epochs 1 --batch-size 4
    horovodrun -np 8 python module_imagenet.py --train-dir train --val-dir val  # on eight GPUs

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

from hvd_utils import cores

# Horovod: MXNet reads its thread count at import, before hvd.local_size() is available.
threads = cores.thread_count(cores.ranks_on_this_host())
os.environ["OMP_NUM_THREADS"] = str(threads)
os.environ.setdefault("MXNET_SUBGRAPH_VERBOSE", "0")  # hide the backend notice on every rank

# ruff: noqa: E402
import gluoncv
import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
from mxnet.gluon import Block
from mxnet.io import DataBatch
from mxnet.module import Module
from mxnet.ndarray import NDArray
from mxnet.optimizer import SGD, Optimizer
from PIL import Image, ImageFile, ImageOps

from hvd_utils import devices, flags, guards
from hvd_utils.images import checks, records
from hvd_utils.images.crops import centre_crop
from hvd_utils.images.datasets import DEVIATION, MEAN, ImageData, Transforms, load_images
from hvd_utils.images.loader import ThreadedLoader
from hvd_utils.images.resizing import resized_crop
from hvd_utils.images.weights import classes_to_score, log_evaluation
from hvd_utils.metrics import Sums
from hvd_utils.mxnet.files import read_checkpoint
from hvd_utils.mxnet.module import AccumulatingModule, Run, device_of, quiet_logger, update_in_parts
from hvd_utils.mxnet.schedule import Schedule
from hvd_utils.mxnet.weights import load_weights

ImageFile.LOAD_TRUNCATED_IMAGES = False  # GluonCV enables this, which hides truncated images


def main() -> None:
    args = parse_args()
    if args.fp16_allreduce or args.use_mixed_precision:
        sys.exit("Module cannot do --fp16-allreduce or --use-mixed-precision. Gluon can.")

    # Horovod 1/5: init. Every process runs this whole file, and gets its rank here.
    # This setting sums the gradients in a fixed order, so that runs are bit-for-bit reproducible.
    os.environ.setdefault("HOROVOD_DISABLE_GROUP_FUSION", "1")
    hvd.init()

    # Horovod 2/5: pin the device. Otherwise every rank on a host would use GPU 0.
    gpus = mx.context.num_gpus() if hvd.cuda_built() and not args.no_cuda else 0
    gpu = devices.choose_gpu(gpus, hvd.local_rank())
    device = mx.cpu() if gpu is None else mx.gpu(gpu)
    guards.check_launch(gpu)  # exits if the ranks are not connected, or share a GPU
    devices.log_devices(gpu, threads, args.no_cuda)

    data = load_data(args)
    checks.check_data(data, args)  # exits if the hosts' images differ
    val_batches = val_shard(len(data.validation), args.val_batch_size)
    val_loader = ThreadedLoader(data.validation, val_batches, args.workers)
    mx.random.seed(args.seed + hvd.rank())
    net = build_model(args.model, len(data.classes))
    with checks.check_model(args):
        model = build_module(net, device, args)
    model.init_params(mx.init.Xavier("gaussian", "in", magnitude=2))
    if args.weights:
        load_weights(model, len(data.classes), args, net)
    if args.evaluate:
        evaluate_only(model, val_loader, args)
        return
    samples_per_step = args.batch_size * args.batches_per_allreduce
    sampler = ShardSampler(len(data.training), samples_per_step, args.seed, args.steps_per_epoch)
    train_loader = ThreadedLoader(data.training, sampler, args.workers)

    # Horovod 3/5: scale the learning rate. An N times larger batch means N times fewer steps, so
    # each must be N times as large. That is unstable early in training, so a warm-up comes first.
    optimizer = build_optimizer(model, args.lr * hvd.size() * args.batches_per_allreduce, args)

    # Horovod 4/5: average gradients. Every rank then applies the update for the whole global batch.
    # A kvstore would silently bypass Horovod. Give fit() the wrapped optimizer, and not a name.
    update_in_parts(optimizer, model, GROUPS)
    distributed = hvd.DistributedOptimizer(optimizer, num_groups=1)  # an allreduce for each part
    model.init_optimizer(kvstore=None, optimizer=distributed)
    schedule = Schedule(optimizer, lambda epoch: lr_factor(epoch, args))

    # Whatever `state` names is saved after each epoch and on SIGTERM, and restored by --resume.
    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    about = {"model": args.model, "mean": MEAN, "deviation": DEVIATION, **data.about}
    run = Run(args, state, len(sampler), about, monitor="val_accuracy", mode="max")

    # Horovod 5/5: broadcast. The ranks apply the same updates, so they need the same start.
    weights, statistics = model.get_params()
    hvd.broadcast_parameters(weights | statistics, root_rank=0)
    model.set_params(weights, statistics)  # Module computes with copies, so refresh them

    checks.check_images(val_loader)  # find a corrupt image now, not after an epoch
    for epoch in range(run.epoch, args.epochs):
        sampler.set_epoch(epoch, first_step=run.step)
        training = train(model, train_loader, run, args)
        validation = evaluate(model, val_loader)
        # You can change the learning rate here, with optimizer.set_learning_rate.
        run.end_epoch(training | validation)
    run.finish()  # exits if the ranks' weights differ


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


def build_module(net: Block, device: mx.Context, args: Namespace) -> Module:
    """The network as a symbol with two outputs: the softmax to train, and the logits to score."""
    batch_shape = (args.batch_size, 3, args.image_size, args.image_size)
    logits = net(mx.sym.Variable("data"))
    logits.infer_shape(data=batch_shape)  # fails if the image size does not suit the network
    symbol = mx.sym.Group([mx.sym.SoftmaxOutput(logits, name="softmax"), mx.sym.BlockGrad(logits)])
    untrained = {name for name, weight in net.collect_params().items() if weight.grad_req == "null"}
    fixed = [name for name in symbol.list_arguments() if name in untrained]
    model = AccumulatingModule(
        symbol, context=device, logger=quiet_logger(), fixed_param_names=fixed
    )
    model.batches_per_step = args.batches_per_allreduce
    model.bind([("data", batch_shape)], [("softmax_label", (args.batch_size,))], grad_req="add")
    return model


def build_optimizer(model: Module, lr: float, args: Namespace) -> Optimizer:
    """Use any optimizer. With an lr_scheduler, pass --lr-mode constant, or both will apply."""
    samples = args.batch_size * args.batches_per_allreduce  # Horovod: on this rank, not global
    optimizer = SGD(learning_rate=lr, momentum=args.momentum, wd=args.wd, rescale_grad=1 / samples)
    weights, _ = model.get_params()
    is_decayed = {name: float(weight.ndim > 1) for name, weight in weights.items()}
    optimizer.set_wd_mult(is_decayed)  # no weight decay on BatchNorm and biases
    return optimizer


# ---- Data ----
WHITE = 1  # the value of white in all images of floats or 32-bit integers


def load_data(args: Namespace) -> ImageData:
    """Rank 0 lists the files and shares the list. An image is read only when a batch needs it."""
    classes = classes_to_score(args, read_checkpoint)
    transforms = Transforms(random_crop, centre_crop, WHITE)
    return load_images(args, classes, transforms, records.source_type(args))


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


def val_shard(count: int, batch_size: int) -> list[np.ndarray]:
    batches = np.split(np.arange(count), range(batch_size, count, batch_size))
    # Horovod: the ranks take batches in turn, so each sample counts exactly once, with no padding.
    return batches[hvd.rank() :: hvd.size()]


def as_data_batch(images: np.ndarray, labels: np.ndarray, model: Module) -> DataBatch:
    return DataBatch([normalise(images, device_of(model))], [mx.nd.array(labels)])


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


def train(model: Module, loader: ThreadedLoader, run: Run, args: Namespace) -> dict:
    def batches() -> Iterator[DataBatch]:
        for images, labels in loader:
            for part in np.split(np.arange(len(labels)), args.batches_per_allreduce):
                yield as_data_batch(images[part], labels[part], model)

    remaining = run.begin_fit(batches())
    if remaining:  # a resumed epoch may have only its validation left
        model.fit(
            remaining,
            eval_metric=mx.metric.CrossEntropy(name="train_loss", output_names=["softmax_output"]),
            batch_end_callback=[run.after_batch],  # put your own callbacks first
            begin_epoch=run.epoch,
            num_epoch=run.epoch + 1,
        )
    # Horovod: this averages the metrics over the ranks, and BatchNorm's statistics too.
    return run.end_training()


def evaluate(model: Module, loader: ThreadedLoader) -> dict:
    """Whatever metrics this returns are printed and logged."""
    sums = Sums()
    for images, labels in loader:
        model.forward(as_data_batch(images, labels, model), is_train=False)
        logits = model.get_outputs()[1].asnumpy()
        true_logits = logits[range(len(labels)), labels]
        losses = np.logaddexp.reduce(logits, axis=1, dtype=float) - true_logits
        best_five = np.argsort(-logits, kind="stable")[:, :5]
        hits = best_five == labels[:, None]
        sums.add(
            val_loss=losses.sum(),
            val_accuracy=hits[:, 0].sum(),
            val_top5=hits.sum(),
            val_samples=len(labels),
        )
    # Horovod: sum over the ranks, then divide. A mean of means is wrong if the shards differ.
    return sums.divided_by("val_samples")


def evaluate_only(model: Module, loader: ThreadedLoader, args: Namespace) -> None:
    # Horovod: only rank 0 has read --weights.
    weights, statistics = model.get_params()
    hvd.broadcast_parameters(weights | statistics, root_rank=0)
    model.set_params(weights, statistics)  # Module computes with copies, so refresh them
    log_evaluation(args.output_dir, lambda: evaluate(model, loader))


# ---- Flags ----
def parse_args() -> Namespace:
    run = flags.new_run_folder()
    workers = checks.default_workers()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--train-dir", "--rec-train", type=Path, help="a folder per image class, or RecordIO")
    add("--val-dir", "--rec-val", type=Path, help="validation images, in the same layout")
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
    try:
        main()
    finally:
        mx.nd.waitall()  # MXNet is asynchronous: without this wait, a late error exits with 0
