"""MNIST in MXNet Module: a complete data-parallel training script, in five lessons.

    python3 -m hvdbook run module_mnist --no-cuda       # two processes, on a laptop
    horovodrun -np 8 -H a:4,b:4 python module_mnist.py  # eight GPUs, on hosts a and b

Expect about 96% accuracy on the shipped sample, and over 98% after two epochs of the full MNIST.
Start reading at main, which holds the five lessons. Then put in your own model and data.
The `# mark:` comments label lines for tools such as `hvdbook scale`. They do not affect training.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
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
os.environ.setdefault("MXNET_SUBGRAPH_VERBOSE", "0")  # hide the backend notice on every rank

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

    # Horovod 1/5: init. Every process runs this whole file, and gets its rank here.
    hvd.init()

    # Horovod 2/5: pin the device. Otherwise every rank on a host would use GPU 0.
    gpus = mx.context.num_gpus() if hvd.cuda_built() and not args.no_cuda else 0
    gpu = choose_gpu(gpus, hvd.local_rank())
    device = mx.cpu() if gpu is None else mx.gpu(gpu)
    check_launch(gpu)  # exits if the ranks are not connected, or share a GPU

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

    # Horovod 3/5: scale the learning rate. N ranks take N times fewer steps per epoch, so each
    # step must be N times as large. That is unstable early in training, so a warm-up comes first.
    peak = args.lr * hvd.size()  # mark: scaling
    schedule = partial(learning_rate, args.lr, peak, args.warmup_epochs)
    optimizer = build_optimizer(model.symbol, peak, args)

    # Horovod 4/5: average gradients. Every rank then applies the update for the whole global batch.
    # Sent together, a small model's gradients cost one allreduce instead of one each.
    send_together(optimizer)  # mark: tuning
    distributed = hvd.DistributedOptimizer(optimizer, num_groups=1)  # mark: averaging
    # A kvstore, or an optimizer given to fit() by name, would silently bypass Horovod.
    model.init_optimizer(kvstore=None, optimizer=distributed)

    # For each step, `rates` scales the optimizer's learning rate by schedule / peak.
    rates = Rates(optimizer, peak)

    # With --resume, rank 0 reads the checkpoint and shares it. The arrays follow in lesson 5.
    state = training_state(model)
    saved = open_run(args, data, partial(load_checkpoint, state))
    rates.load_state_dict(saved.get("rates"))
    optimizer.begin_num_update = saved["metrics"]["step"]  # Adam and schedulers count from here

    # Horovod 5/5: broadcast. The ranks apply the same updates, so they need the same start.
    hvd.broadcast_parameters(state, root_rank=0)  # mark: broadcast
    model.set_params(*model.get_params())  # Module computes with copies, so refresh them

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
    """Use any optimizer. Give an lr_scheduler base_lr=lr. To clip, pass clip_gradient."""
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
    """The training and validation splits. Every rank must load the same samples, in one order."""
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
    # Horovod: all ranks use the same shuffle, and each takes its slice of every global batch.
    order = np.random.default_rng([seed, epoch]).permutation(count)
    global_batches = order[: steps * size * batch_size].reshape(steps, size, batch_size)
    return global_batches[:, rank]  # mark: sharding


# ---- Training ----
def learning_rate(start: float, peak: float, warmup_epochs: float, epoch: float) -> float:
    """The learning rate rises from `start` to `peak` during the warm-up, then stays there."""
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
    rates: Rates,
) -> None:
    """Train the remaining epochs. `last` is the last epoch's metrics, and `lr` the schedule."""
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
            mx.nd.waitall()  # otherwise fit() may copy stale BatchNorm statistics

    for epoch in range(last["epoch"], args.epochs):
        seed_epoch(args.seed, epoch)
        batches = shard(len(labels), args.batch_size, args.seed, epoch, hvd.rank(), hvd.size())
        started = time.perf_counter()  # mark: epoch
        order = batches.ravel()
        samples = mx.io.NDArrayIter(images[order], labels[order], args.batch_size)  # mark: data
        losses = mx.metric.CrossEntropy()
        rates.apply(lr(epoch))
        model.fit(  # one epoch per call: MXNet's iterators cannot share a shuffle across ranks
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
        # You can change the learning rate here, with optimizer.set_learning_rate.
        state = training_state(model)  # mark: state
        save = partial(save_checkpoint, args.output_dir, state, last, rates)
        record_epoch(args.output_dir, last, save)


# mark: untimed
def evaluate(model: Module, images: np.ndarray, labels: np.ndarray, batch: int) -> np.ndarray:
    """This rank's total loss, correct predictions and samples. Module.score counts padding."""
    sums = np.zeros(3)
    # Horovod: the ranks take batches in turn, so each sample counts exactly once, with no padding.
    for start in range(hvd.rank() * batch, len(labels), hvd.size() * batch):
        inputs = images[start : start + batch]
        targets = labels[start : start + batch]
        model.forward(
            mx.io.DataBatch([mx.nd.array(inputs)], [mx.nd.array(targets)]), is_train=False
        )
        probabilities = model.get_outputs()[0].asnumpy()
        true_probabilities = probabilities[range(len(targets)), targets]
        loss = -np.log(true_probabilities + 1e-12).sum()  # as mx.metric.CrossEntropy
        correct = (probabilities.argmax(1) == targets).sum()
        sums += [loss, correct, len(targets)]
    return sums


def summarise(
    last: dict, batches: np.ndarray, seconds: float, lr: float, loss: float, scores: np.ndarray
) -> dict:
    """Combine all ranks' results into the metrics of this epoch. `last` is the previous one's."""
    # Horovod: sum first, then divide. A mean of means is wrong when the shards differ in size.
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
    add("--data-dir", type=Path, default=sample, help="folder of IDX files in MNIST's format")
    add("--output-dir", type=Path, default=run, help="folder for the checkpoint and metrics.jsonl")
    add("--resume", action="store_true", help="resume from the checkpoint in --output-dir")
    add("--epochs", "--num-epochs", type=int, default=6, help="total epochs, across resumes")
    add("--batch-size", type=int, default=64, help="samples per process in a batch")
    add("--val-batch-size", "--test-batch-size", type=int, default=256, help="per process")
    add("--lr", "--base-lr", type=float, default=0.01, help="learning rate for one process")
    add("--warmup-epochs", type=float, default=1, help="epochs to go from lr to lr x processes")
    add("--momentum", type=float, default=0.9, help="SGD momentum")
    add("--seed", type=int, default=42, help="random seed for the weights and the data order")
    add("--log-interval", type=int, default=20, help="steps between progress reports")
    add("--fp16-allreduce", action="store_true", help="send gradients in half precision")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    check_common_flags(parser, args)
    return args


# ---- Support: you need not read on ----
# In the cookbook, `make examples` writes this block from scripts/support. A copy is yours to edit.

Schedule = Callable[[float], float]  # maps epochs completed to a learning rate
LAUNCHER_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
FORMAT = 2  # the checkpoint format. Format 1 (no checksum or learning rates) still loads
CHECKSUM_LINE = b"\ncrc32 %08x\n"  # appended to a checkpoint; the frameworks' loaders ignore it
Data = list[Split]  # the training split and the validation split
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


def find_sample() -> Path:
    """Find the shipped MNIST sample, next to this script or in a parent folder."""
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
            f"{labels_path} has labels up to {labels.max()}, but the model's classes are 0 to "
            f"{CLASSES - 1}. Set CLASSES to {int(labels.max()) + 1} in this script."
        )
    return Split(images.astype(np.float32), labels.astype(np.int64))


def find_idx(folder: Path, name: str) -> Path:
    """Find an IDX file, gzipped or not, in the folder or below it (torchvision's MNIST/raw)."""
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
    """The matching files in the folder or, if there are none, up to two levels below it."""

    def matches(place: str) -> list[Path]:
        paths = [path for pattern in patterns for path in folder.glob(place + pattern)]
        return [path for path in paths if path.is_file()]

    return matches("") or matches("*/") + matches("*/*/")


def read_idx(path: Path, *shape: int) -> np.ndarray:
    """Read an IDX file. Each sample in it must have the given shape."""
    try:
        check_not_placeholder(path)
        with path.open("rb") as raw:
            is_gzipped = raw.peek(2).startswith(b"\x1f\x8b")
            file = gzip.GzipFile(fileobj=raw) if is_gzipped else raw
            header_words = 2 + len(shape)  # a type code, the sample count, and each dimension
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
                raise ValueError(f"its length does not match its {count} samples")
            return np.frombuffer(content, np.uint8).reshape(count, *shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        sys.exit(f"{path} is truncated or corrupt ({error}). Get a new copy.")


def check_data(data: Data, classes: int) -> None:
    """Exit if the samples would silently spoil training, or if the ranks have different data."""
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
    """A few weighted sums of the data. Unlike a checksum, they tolerate rounding differences."""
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
    """Print the metrics, and append them to metrics.jsonl unless it already has them."""
    append_metrics(folder, metrics)
    text = (
        "epoch {epoch}  loss {train_loss:.4f}  val loss {val_loss:.4f}  "
        "accuracy {val_accuracy:.2%}  {images_per_second:.0f} images/s"
    )
    log(text.format(**metrics))


def check_same_data(metrics: dict, data: Data, folder: Path) -> None:
    """Without --data-dir, a run that was trained on other data would continue on the sample."""
    _, (_, labels) = data
    if folder == find_sample() and metrics.get("val_samples", len(labels)) != len(labels):
        sys.exit(f"This run was not trained on {folder}. Pass the --data-dir that it started with.")


def open_run(args: Namespace, data: Data, load: Callable[[Path], dict]) -> dict:
    """Start or resume a run. Only rank 0 reads the folder, so no shared disk is needed."""
    folder = args.output_dir
    path = folder / CHECKPOINT

    def look() -> dict:
        lock_folder(folder)
        if not path.exists():
            if has_epochs(folder):
                raise FileNotFoundError("it is missing, though metrics.jsonl holds a run")
            if args.resume:
                log(f"No checkpoint, so starting afresh. Writing to {folder}")
            else:
                log(f"Writing to {folder}")
            return {"metrics": {"epoch": 0, "step": 0}}
        if not args.resume:
            raise FileExistsError("it exists, and --resume was not given")
        saved = load(path)
        check_same_data(saved["metrics"], data, args.data_dir)
        log(f"Resuming from {path}")
        if saved["metrics"]["epoch"]:  # the job may have died before logging these
            log_epoch(folder, saved["metrics"])
        return saved

    return on_rank_0("run", path, look, advice="Fix that, or change --output-dir.")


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


def save_checkpoint(folder: Path, state: dict[str, NDArray], metrics: dict, rates: Rates) -> None:
    run = {"metrics": metrics, "rates": rates.state_dict()}
    write_checkpoint(folder, state, run)


def quiet_logger() -> logging.Logger:
    """Silence fit()'s harmless warnings about an initialised module and rescaled gradients."""
    warnings.filterwarnings("ignore", "Parameters already initialized|Optimizer created manually")
    logger = logging.getLogger("module")
    logger.setLevel(logging.ERROR)
    return logger


def weight_names(symbol: mx.sym.Symbol) -> list[str]:
    """The weights' names, in the order in which Module numbers them for the optimizer."""
    return [name for name in symbol.list_arguments() if name not in ("data", "softmax_label")]


def model_arrays(model: Module) -> list[np.ndarray]:
    weights, statistics = model.get_params()
    arrays = weights | statistics
    return [arrays[name].asnumpy() for name in sorted(arrays)]


def average_statistics(model: Module) -> None:
    """Horovod: BatchNorm's running statistics have no gradients, so they need their own average."""
    weights, statistics = model.get_params()
    for name, statistic in statistics.items():
        hvd.allreduce_(statistic, name=name)
    model.set_params(weights, statistics)


def training_state(model: Module) -> dict[str, NDArray]:
    """Weights and optimizer state, by name. save_optimizer_states uses pickle, which is unsafe."""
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
    """Group this many gradients per allreduce, if the optimizer supports multi-weight updates."""
    if optimizer.aggregate_num:
        optimizer.aggregate_num = min(gradients, 60)  # with more, MXNet crashes


if __name__ == "__main__":
    try:
        main()
    finally:
        mx.nd.waitall()  # MXNet is asynchronous: without this wait, a late error exits with 0
