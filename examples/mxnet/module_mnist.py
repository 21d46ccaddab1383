"""MNIST in MXNet Module: a whole data-parallel training script, in five lessons.

    hvdbook run module_mnist --no-cuda                  # two processes, on a laptop
    horovodrun -np 8 -H a:4,b:4 python module_mnist.py  # eight GPUs, on hosts a and b

Expect about 96% on the shipped sample, and over 98% after two epochs of the full MNIST.
Start with main, which holds the five lessons. Then make the model and the data your own.
A `# mark:` comment names a place for a tool, such as `hvdbook scale`. It changes no training.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import gzip
import json
import logging
import math
import os
import random
import re
import struct
import sys
import time
import warnings
import zlib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple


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
import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
from mxnet.module import Module
from mxnet.ndarray import NDArray
from mxnet.optimizer import SGD, Optimizer


def main() -> None:
    args = parse_args()
    if args.fp16_allreduce:
        sys.exit("Horovod cannot do --fp16-allreduce for Module. Leave it out, or use Gluon.")

    # Horovod 1/5: init. Each process runs this whole file, and learns here which rank it is.
    hvd.init()

    # Horovod 2/5: pin the device. Otherwise every rank on a host would crowd onto GPU 0.
    gpus = mx.context.num_gpus() if hvd.cuda_built() and not args.no_cuda else 0
    gpu = choose_gpu(gpus, hvd.local_rank())
    device = mx.cpu() if gpu is None else mx.gpu(gpu)
    check_launch(gpu)  # stops ranks that are each alone, or that share a GPU

    data = load_mnist(args.data_dir)
    training, _ = data
    images, _ = training
    log_start(args, data, gpu, threads)
    mx.random.seed(args.seed + hvd.rank())
    model = Module(build_model(), context=device, logger=quiet_logger())
    batch_shape = (args.batch_size, *images.shape[1:])
    model.bind([("data", batch_shape)], [("softmax_label", (args.batch_size,))])
    model.init_params(mx.init.Xavier())
    check_data(data, count_classes(model))

    # Horovod 3/5: scale the learning rate. N ranks take N times fewer steps an epoch, so each
    # step must be N times as long. Early training cannot bear that, hence the warm-up.
    peak = args.lr * hvd.size()  # mark: scaling
    schedule = partial(learning_rate, args.lr, peak, args.warmup_epochs)
    optimizer = build_optimizer(model.symbol, peak, args)

    # Horovod 4/5: average gradients. Every rank then takes the step of one global batch.
    # Sent together, a small model's gradients cost one allreduce instead of one each.
    send_together(optimizer)  # mark: tuning
    distributed = hvd.DistributedOptimizer(optimizer, num_groups=1)  # mark: averaging
    # An optimizer given to fit() by name, or a kvstore, would silently go around Horovod.
    model.init_optimizer(kvstore=None, optimizer=distributed)

    # For each step, `rates` scales the optimizer's own rate by schedule / peak.
    rates = Rates(optimizer, peak)

    # With --resume, rank 0 reads the checkpoint. It keeps the arrays, and sends all the rest.
    state = training_state(model)
    saved = open_run(args.output_dir, args.resume, partial(load_checkpoint, state))
    rates.load_state_dict(saved.get("rates"))
    optimizer.begin_num_update = saved["metrics"]["step"]  # Adam and schedulers count from here

    # Horovod 5/5: broadcast. Equal steps keep the ranks equal only if they start equal.
    hvd.broadcast_parameters(state, root_rank=0)  # mark: broadcast
    model.set_params(*model.get_params())  # Module computes with copies, so renew those

    train(model, optimizer, schedule, data, saved["metrics"], args, rates)
    check_replicas(model_arrays(model))


# ---- Model ----
CLASSES = 10


def build_model() -> mx.sym.Symbol:
    net = mx.sym.Variable("data").expand_dims(axis=1)  # one channel
    net = mx.sym.Convolution(net, num_filter=16, kernel=(5, 5), name="conv1").relu()
    net = mx.sym.Pooling(net, pool_type="max", kernel=(2, 2), stride=(2, 2))
    net = mx.sym.Convolution(net, num_filter=32, kernel=(5, 5), name="conv2").relu()
    net = mx.sym.Pooling(net, pool_type="max", kernel=(2, 2), stride=(2, 2))
    net = mx.sym.FullyConnected(net.flatten(), num_hidden=128, name="dense1").relu()
    net = mx.sym.FullyConnected(net, num_hidden=CLASSES, name="dense2")
    return mx.sym.SoftmaxOutput(net, name="softmax")


def build_optimizer(symbol: mx.sym.Symbol, lr: float, args: Namespace) -> Optimizer:
    """Any optimizer will do, with an lr_scheduler at base_lr=lr too. Clip with clip_gradient."""
    return SGD(
        learning_rate=lr,
        momentum=args.momentum,
        rescale_grad=1 / args.batch_size,  # Horovod: this rank's batch size, not the global one
        param_idx2name=dict(enumerate(weight_names(symbol))),
        sym=symbol,  # for the lr_mult and wd_mult of its variables
    )


# ---- Data ----
class Split(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def load_mnist(folder: Path) -> Data:
    """For training and for validation. Every rank must get the same samples in the same order."""
    training = read_split(folder, "train")
    validation = read_split(folder, "t10k")
    mean = training.images.mean()
    deviation = training.images.std()
    return [
        Split((training.images - mean) / deviation, training.labels),
        Split((validation.images - mean) / deviation, validation.labels),
    ]


def shard(count: int, batch_size: int, seed: int, epoch: int, rank: int, size: int) -> np.ndarray:
    """The indices of one rank's samples in one epoch, with a row for each step."""
    steps = count // (size * batch_size)
    if steps == 0:
        sys.exit(f"{size} x {batch_size} is more than all {count} samples. Lower --batch-size.")
    # Horovod: all ranks shuffle alike, and each takes its slice of every global batch.
    order = np.random.default_rng([seed, epoch]).permutation(count)
    global_batches = order[: steps * size * batch_size].reshape(steps, size, batch_size)
    return global_batches[:, rank]  # mark: sharding


# ---- Training ----
def learning_rate(start: float, peak: float, warmup_epochs: float, epoch: float) -> float:
    """The rate rises from `start` to `peak` over the warm-up, and then stays."""
    if epoch < warmup_epochs:
        return start + (peak - start) * epoch / warmup_epochs
    return peak


def train(
    model: Module,
    optimizer: Optimizer,
    lr: Schedule,
    data: Data,
    last: dict,
    args: Namespace,
    rates: Rates | None = None,
) -> None:
    """Train on from the epoch whose metrics are `last`. `lr` is main's schedule."""
    rates = rates or Rates(optimizer)
    (images, labels), validation = data

    def after_step(progress: mx.model.BatchEndParam) -> None:
        rates.restore()
        steps_done = progress.nbatch + 1
        if steps_done % args.log_interval == 0:
            _, loss = progress.eval_metric.get()
            log_step(progress.epoch, steps_done, len(batches), loss)
        if steps_done < len(batches):
            rates.apply(lr(progress.epoch + steps_done / len(batches)))
        else:
            mx.nd.waitall()  # or fit() may copy BatchNorm's statistics before their last update

    for epoch in range(last["epoch"], args.epochs):
        seed_epoch(args.seed, epoch)
        batches = shard(len(labels), args.batch_size, args.seed, epoch, hvd.rank(), hvd.size())
        started = time.perf_counter()  # mark: epoch
        order = batches.ravel()
        samples = mx.io.NDArrayIter(images[order], labels[order], args.batch_size)  # mark: data
        losses = mx.metric.CrossEntropy()
        rates.apply(lr(epoch))
        model.fit(  # an epoch at a time, as MXNet's iterators cannot shuffle alike on all ranks
            samples,
            eval_metric=losses,
            batch_end_callback=after_step,
            begin_epoch=epoch,
            num_epoch=epoch + 1,
        )
        _, mean_loss = losses.get()
        seconds = time.perf_counter() - started

        average_statistics(model)  # mark: statistics
        scores = evaluate(model, *validation, args.val_batch_size)
        last = summarise(last, batches, seconds, rates.used, mean_loss, scores)
        # Change the rate here, if you like, with optimizer.set_learning_rate.
        state = training_state(model)  # mark: state
        save = partial(save_checkpoint, args.output_dir, state, last, rates)
        record_epoch(args.output_dir, last, save)


# mark: untimed
def evaluate(model: Module, images: np.ndarray, labels: np.ndarray, batch: int) -> np.ndarray:
    """This rank's sums: loss, right answers, samples. Module.score would count padding."""
    sums = np.zeros(3)
    # Horovod: the ranks take batches in turn, so each sample counts once, and none is padding.
    for start in range(hvd.rank() * batch, len(labels), hvd.size() * batch):
        inputs = images[start : start + batch]
        targets = labels[start : start + batch]
        model.forward(
            mx.io.DataBatch([mx.nd.array(inputs)], [mx.nd.array(targets)]), is_train=False
        )
        chances = model.get_outputs()[0].asnumpy()
        true_chances = chances[range(len(targets)), targets]
        loss = -np.log(true_chances + 1e-12).sum()  # as mx.metric.CrossEntropy
        correct = (chances.argmax(1) == targets).sum()
        sums += [loss, correct, len(targets)]
    return sums


def summarise(
    last: dict, batches: np.ndarray, seconds: float, lr: float, loss: float, scores: np.ndarray
) -> dict:
    """The metrics of the epoch after `last`, over all ranks."""
    # Horovod: add up first, then divide. A mean of means is wrong when the shares are uneven.
    train_loss, val_loss, correct, samples = sum_over_ranks(np.array([loss, *scores]))
    check_finite(train_loss + val_loss)
    return {
        "epoch": last["epoch"] + 1,
        "step": last["step"] + len(batches),
        "world_size": hvd.size(),
        "lr": float(f"{lr:.7g}"),
        "train_loss": train_loss / hvd.size(),
        "val_loss": val_loss / samples,
        "val_accuracy": correct / samples,
        "val_samples": int(samples),
        "images_per_second": round(batches.size * hvd.size() / seconds, 1),
    }


# ---- Flags ----
def parse_args() -> Namespace:
    sample = find_sample()
    run = new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--data-dir", type=Path, default=sample, help="MNIST, or a look-alike, as IDX files")
    add("--output-dir", type=Path, default=run, help="for the checkpoint and metrics.jsonl")
    add("--resume", action="store_true", help="go on from the checkpoint in --output-dir")
    add("--epochs", "--num-epochs", type=int, default=6, help="in all, with those before a resume")
    add("--batch-size", type=int, default=64, help="per process")
    add("--val-batch-size", "--test-batch-size", type=int, default=256, help="per process")
    add("--lr", "--base-lr", type=float, default=0.01, help="learning rate for one process")
    add("--warmup-epochs", type=float, default=1, help="to rise from lr to lr x processes")
    add("--momentum", type=float, default=0.9, help="of SGD")
    add("--seed", type=int, default=42, help="for the weights and the order of the data")
    add("--log-interval", type=int, default=20, help="steps between reports of progress")
    add("--fp16-allreduce", action="store_true", help="send gradients in half precision")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    check_common_flags(parser, args)
    return args


# ---- Support: you need not read on ----
# In the cookbook, `make examples` writes this block from scripts/support. A copy is yours to edit.

Schedule = Callable[[float], float]  # from epochs done to learning rate
LAUNCHER_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
FORMAT = 2  # of the checkpoint. Format 1 has no checksum and no rates, and still opens
CHECKSUM_LINE = b"\ncrc32 %08x\n"  # follows the framework's own file, whose readers ignore it
Data = list[Split]  # for training, and for validation
MAX_SAMPLES = 1_000_000
QMNIST_ADVICE = (
    "QMNIST keeps its labels in a table, which this script does not read. "
    "Change load_mnist to take the table's first column, or use MNIST."
)
EMNIST_ADVICE = (
    "To train on EMNIST, copy the four files of one of its sets, such as digits, to a folder. "
    "Name them train-images-idx3-ubyte.gz, train-labels-idx1-ubyte.gz, and likewise with t10k "
    "for the test files."
)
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


def find_sample() -> Path:
    """The shipped digits, beside this script or in a folder above it."""
    for folder in Path(__file__).resolve().parents:
        if (folder / "data/mnist-sample").is_dir():
            return folder / "data/mnist-sample"
    return Path("data/mnist-sample")


def read_split(folder: Path, name: str) -> Split:
    images_path = find_idx(folder, f"{name}-images")
    labels_path = find_idx(folder, f"{name}-labels")
    images = read_idx(images_path, 28, 28)
    labels = read_idx(labels_path)
    if len(labels) != len(images):
        sys.exit(f"{labels_path} must hold one label for each image in {images_path}.")
    if labels.max() >= CLASSES:
        sys.exit(
            f"{labels_path} has labels up to {labels.max()}, and the model knows 0 to "
            f"{CLASSES - 1}. Set CLASSES to {int(labels.max()) + 1} in this script."
        )
    return Split(images.astype(np.float32), labels.astype(np.int64))


def find_idx(folder: Path, name: str) -> Path:
    """Either spelling, gzipped or not, in the folder or below it (torchvision's MNIST/raw)."""
    names = [f"{name}[-.]idx[13]-ubyte", f"{name}[-.]idx[13]-ubyte.gz"]
    found = find_files(folder, names)
    homes = sorted({str(path.parent) for path in found})
    if len(homes) > 1:
        sys.exit(f"{name} is in {' and in '.join(homes)}. Give one of them as --data-dir.")
    if found:
        return found[0]
    advice = "Check --data-dir, or run `hvdbook data mnist`."
    if find_files(folder, ["qmnist-*", "*-labels-idx2-int*"]):
        advice = QMNIST_ADVICE
    elif find_files(folder, ["emnist-*"]):
        advice = EMNIST_ADVICE
    sys.exit(f"No {name} IDX file in {folder}. {advice}")


def find_files(folder: Path, patterns: list[str]) -> list[Path]:
    """Those in the folder itself or, if there are none, those up to two folders down."""

    def matches(place: str) -> list[Path]:
        paths = [path for pattern in patterns for path in folder.glob(place + pattern)]
        return [path for path in paths if path.is_file()]

    return matches("") or matches("*/") + matches("*/*/")


def read_idx(path: Path, *shape: int) -> np.ndarray:
    """The file's samples, which must each have this shape."""
    try:
        check_not_placeholder(path)
        with path.open("rb") as raw:
            is_gzipped = raw.peek(2).startswith(b"\x1f\x8b")
            file = gzip.GzipFile(fileobj=raw) if is_gzipped else raw
            header_words = 2 + len(shape)  # a type code, the count, and each side
            code, count, *sides = struct.unpack(f">{header_words}I", file.read(4 * header_words))
            if code == 0xC02:  # rows of 32-bit integers
                sys.exit(f"{path} is QMNIST's. {QMNIST_ADVICE}")
            if code != 0x801 + len(shape) or tuple(sides) != shape:
                raise ValueError(f"not an IDX file of {'28 x 28 images' if shape else 'labels'}")
            if not 0 < count <= MAX_SAMPLES:
                raise ValueError(f"it claims {count} samples, and the limit is 1 to {MAX_SAMPLES}")
            length = count * math.prod(shape)
            content = file.read(length + 1)
            if len(content) != length:
                raise ValueError(f"its length does not fit its {count} samples")
            return np.frombuffer(content, np.uint8).reshape(count, *shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        sys.exit(f"{path} is cut off or otherwise unfit ({error}). Get a new copy.")


def check_data(data: Data, classes: int) -> None:
    """Stop on samples that would train in silence and wrongly, and on ranks whose data differ."""
    faults = []
    prints = []
    for name, (images, labels) in zip(("training", "validation"), data):
        faults += [f"The {name} data {fault}." for fault in data_faults(images, labels, classes)]
        prints += [fingerprint(images), fingerprint(labels)]
    reports = hvd.allgather_object({"faults": faults, "prints": prints})
    for rank, report in enumerate(reports):
        if report["faults"]:
            sys.exit(f"On rank {rank}: {' '.join(report['faults'])}")
        if not all(map(same_fingerprint, report["prints"], reports[0]["prints"])):
            sys.exit(
                f"Ranks 0 and {rank} have different data. All must load the same samples in the "
                "same order: check each host's files, sort any list of files, and seed any split."
            )


def data_faults(images: np.ndarray, labels: np.ndarray, classes: int) -> Iterator[str]:
    if len(labels) == 0 or len(labels) != len(images):
        yield f"has {len(images)} samples and {len(labels)} labels"
        return
    for array in (images, labels):
        rows = np.asarray(array).reshape(len(array), -1)
        if rows.dtype.kind == "f" and not np.isfinite(rows).all():
            first = np.isfinite(rows).all(axis=1).argmin()
            yield f"has NaN or infinity in sample {first}. Fill it in, or leave that sample out"
    is_classifier = classes > 1 and np.ndim(labels) == 1
    if is_classifier and not np.isin(labels, range(classes)).all():
        unknown = np.setdiff1d(labels, range(classes))
        yield f"has the label {unknown[0]}, and the model's classes are 0 to {classes - 1}"


def fingerprint(array: np.ndarray) -> np.ndarray:
    """A few weighted sums. Unlike a checksum, they bear another processor's rounding."""
    rows = np.asarray(array).reshape(len(array), -1 if len(array) else 1)
    if rows.dtype.kind not in "biuf":  # such as the names of files
        rows = np.array([[zlib.crc32(str(row).encode())] for row in rows.tolist()])
    rng = np.random.default_rng(0)
    samples = rows @ rng.standard_normal(rows.shape[1], np.float32)
    return rng.standard_normal((8, len(samples))) @ samples


def same_fingerprint(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return bool(np.linalg.norm(ours - theirs) <= 1e-5 * np.linalg.norm(theirs))


def log_start(args: Namespace, data: Data, gpu: int | None, threads: int) -> None:
    training, validation = [len(labels) for _, labels in data]
    samples = f"{args.data_dir}: {training} training and {validation} validation samples"
    log_devices(samples, gpu, threads, args.no_cuda)


def log_epoch(folder: Path, metrics: dict) -> None:
    """Print the metrics, and add them to metrics.jsonl unless they are there."""
    append_metrics(folder, metrics)
    text = (
        "epoch {epoch}  loss {train_loss:.4f}  val loss {val_loss:.4f}  "
        "accuracy {val_accuracy:.2%}  {images_per_second:.0f} images/s"
    )
    log(text.format(**metrics))


def open_run(folder: Path, resume: bool, load: Callable[[Path], dict]) -> dict:
    """Where training starts. Rank 0 alone looks, and tells the rest: no shared disk is needed."""
    path = folder / CHECKPOINT

    def look() -> dict:
        lock_folder(folder)
        if not path.exists():
            if resume:
                log(f"No checkpoint, so starting afresh. Writing to {folder}")
            else:
                log(f"Writing to {folder}")
            return {"metrics": {"epoch": 0, "step": 0}}
        if not resume:
            raise FileExistsError("it exists, and --resume was not given")
        saved = load(path)
        log(f"Resuming from {path}")
        if saved["metrics"]["epoch"]:  # a kill may have come between checkpoint and metrics
            log_epoch(folder, saved["metrics"])
        return saved

    return on_rank_0("run", path, look, advice="Fix that, or change --output-dir.")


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


def save_checkpoint(
    folder: Path, state: dict[str, NDArray], metrics: dict, rates: Rates | None = None
) -> None:
    run = {"metrics": metrics, "rates": rates.state_dict() if rates else None}
    write_checkpoint(folder, state, run)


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


def count_classes(model: Module) -> int:
    shapes = dict([*model.data_shapes, *model.label_shapes])
    _, output_shapes, _ = model.symbol.infer_shape(**shapes)
    return output_shapes[0][-1]


def send_together(optimizer: Optimizer, gradients: int = 60) -> None:
    """Let so many share one allreduce, if the optimizer can update several weights at once."""
    if optimizer.aggregate_num:
        optimizer.aggregate_num = min(gradients, 60)  # with more, MXNet crashes


if __name__ == "__main__":
    try:
        main()
    finally:
        mx.nd.waitall()  # MXNet works in the background, and an error at exit leaves the status 0
