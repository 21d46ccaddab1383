"""MNIST in MXNet Gluon: a whole data-parallel training script, in five lessons.

    hvdbook run gluon_mnist --no-cuda                  # two processes, on a laptop
    horovodrun -np 8 -H a:4,b:4 python gluon_mnist.py  # eight GPUs, on hosts a and b

Expect about 96% on the shipped sample, and over 98% after two epochs of the full MNIST.
Read main() first: it holds the five lessons. Then make load_mnist and build_model your own.
A `# mark:` comment names a place for a tool, such as `hvdbook scale`. It changes no training.
"""

from __future__ import annotations

import gzip
import json
import math
import os
import re
import struct
import sys
import time
import zlib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path


def thread_count(local_ranks: int) -> int:
    """Ranks on one host share its cores. A rank that is bound to some already has its share."""
    share = min((os.cpu_count() or 1) // local_ranks, len(os.sched_getaffinity(0)))
    return int(os.getenv("OMP_NUM_THREADS", "").partition(",")[0] or max(share, 1))


# Horovod: MXNet fixes its threads at import, too early for hvd.local_size(). Ask the launcher.
LOCAL = "HOROVOD_LOCAL_SIZE OMPI_COMM_WORLD_LOCAL_SIZE MPI_LOCALNRANKS SLURM_STEP_TASKS_PER_NODE"
local_ranks = next(filter(None, map(os.getenv, LOCAL.split())), "1")  # Slurm writes 4(x2)
os.environ["OMP_NUM_THREADS"] = str(threads := thread_count(int(re.split(r"\D", local_ranks)[0])))

# ruff: noqa: E402
import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Trainer, nn
from mxnet.ndarray import NDArray
from mxnet.optimizer import SGD

CHECKPOINT, FORMAT = "checkpoint.params", 1
MAX_SAMPLES = 1_000_000
Split = tuple[np.ndarray, np.ndarray]  # images and labels
Data = list[Split]  # for training, and for validation
Schedule = Callable[[float], float]  # from epochs done to learning rate


# ---- Flags ----
def parse_args() -> Namespace:
    samples = (folder / "data/mnist-sample" for folder in Path(__file__).resolve().parents)
    sample = next(filter(Path.is_dir, samples), "data/mnist-sample")
    run = f"runs/{Path(__file__).stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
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
    for name in ("epochs", "batch_size", "val_batch_size", "log_interval", "lr"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    if not (args.warmup_epochs >= 0 and 0 <= args.momentum < 1 and 0 <= args.seed < 2**31):
        parser.error("--warmup-epochs must be >= 0, --momentum in [0, 1), --seed in [0, 2**31)")
    return args


# ---- Data ----
def find_idx(folder: Path, name: str) -> Path:
    """Either spelling, gzipped or not, in the folder or below it (torchvision's MNIST/raw)."""
    names = [f"{name}[-.]idx[13]-ubyte", f"{name}[-.]idx[13]-ubyte.gz"]
    for places in (["."], ["*", "*/*"]):
        found = [p for at in places for n in names for p in folder.glob(f"{at}/{n}") if p.is_file()]
        if len(folders := sorted({str(path.parent) for path in found})) > 1:
            sys.exit(f"{name} is in {' and in '.join(folders)}. Give one of them as --data-dir.")
        if found:
            return found[0]
    sys.exit(f"No {name} IDX file in {folder}. Check --data-dir, or run `hvdbook data mnist`.")


def read_idx(path: Path, *shape: int) -> np.ndarray:
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            words = 2 + len(shape)  # the header: a type code, the count, and each side
            code, count, *sides = struct.unpack(f">{words}I", file.read(4 * words))
            if (code, *sides) != (0x801 + len(shape), *shape):
                raise ValueError(f"not an IDX file of {'28 x 28 images' if shape else 'labels'}")
            if not 0 < count <= MAX_SAMPLES:
                raise ValueError(f"it claims {count} samples, and the limit is 1 to {MAX_SAMPLES}")
            if len(data := file.read(count * math.prod(shape) + 1)) != count * math.prod(shape):
                raise ValueError(f"its length does not fit its {count} samples")
            return np.frombuffer(data, np.uint8).reshape(count, *shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        sys.exit(f"{path} is cut off or otherwise unfit ({error}). Get a new copy.")


def load_mnist(folder: Path) -> Data:
    splits = []
    for split in ("train", "t10k"):
        paths = find_idx(folder, f"{split}-images"), find_idx(folder, f"{split}-labels")
        images, labels = read_idx(paths[0], 28, 28), read_idx(paths[1])
        if len(labels) != len(images) or labels.max() > 9:
            sys.exit(f"{paths[1]} must hold one label from 0 to 9 for each image in {paths[0]}.")
        splits.append((images.astype(np.float32), labels.astype(np.int64)))
    mean, deviation = splits[0][0].mean(), splits[0][0].std()  # of the training images
    return [((images - mean) / deviation, labels) for images, labels in splits]


def shard(count: int, batch_size: int, seed: int, epoch: int, rank: int, size: int) -> np.ndarray:
    """The indices of one rank's samples in one epoch, a row a step."""
    if not (steps := count // (size * batch_size)):
        sys.exit(f"{size} x {batch_size} is more than all {count} samples. Lower --batch-size.")
    # Horovod: all ranks shuffle alike, and each takes its slice of every global batch.
    order = np.random.default_rng([seed, epoch]).permutation(count)
    # mark: sharding
    return order[: steps * size * batch_size].reshape(steps, size, batch_size)[:, rank]


# ---- Model ----
def build_model() -> Block:
    model = nn.HybridSequential(prefix="")
    model.add(
        nn.HybridLambda(lambda F, x: F.expand_dims(x, axis=1)),  # one channel
        nn.Conv2D(16, kernel_size=5, activation="relu", prefix="conv1_"),
        nn.MaxPool2D(2),
        nn.Conv2D(32, kernel_size=5, activation="relu", prefix="conv2_"),
        nn.MaxPool2D(2),
        nn.Flatten(),
        nn.Dense(128, activation="relu", prefix="dense1_"),
        nn.Dense(10, prefix="dense2_"),
    )
    return model


# ---- Training ----
def learning_rate(start: float, peak: float, warmup_epochs: float, epoch: float) -> float:
    return start + (peak - start) * epoch / warmup_epochs if epoch < warmup_epochs else peak


def train(
    model: Block, trainer: Trainer, lr: Schedule, data: Data, last: dict, args: Namespace
) -> None:
    device = model.collect_params().list_ctx()[0]
    (images, labels), cross_entropy = data[0], mx.gluon.loss.SoftmaxCrossEntropyLoss()
    for epoch in range(last["epoch"], args.epochs):
        batches = shard(len(labels), args.batch_size, args.seed, epoch, hvd.rank(), hvd.size())
        started, losses = time.perf_counter(), mx.metric.Loss()  # mark: epoch
        for step, batch in enumerate(batches):
            trainer.set_learning_rate(lr(epoch + step / len(batches)))
            # mark: data
            x, y = mx.nd.array(images[batch], device), mx.nd.array(labels[batch], device)
            with mx.autograd.record():
                loss = cross_entropy(model(x), y)
            loss.backward()
            trainer.step(len(batch))  # Horovod: this rank's batch size, not the global one
            losses.update(None, loss)
            if (step + 1) % args.log_interval == 0:
                log_step(epoch, step + 1, len(batches), losses.get()[1])
        mean, seconds = losses.get()[1], time.perf_counter() - started
        scores = evaluate(model, *data[1], args.val_batch_size)
        last = summarise(last, batches, seconds, trainer.learning_rate, mean, scores)
        if hvd.rank() == 0:  # Horovod: the ranks are equal, so one saves for all
            save_checkpoint(args.output_dir, training_state(trainer), last)
            log_epoch(args.output_dir, last)


# mark: untimed
def evaluate(model: Block, images: np.ndarray, labels: np.ndarray, batch: int) -> np.ndarray:
    """This rank's sums: loss, right answers, samples."""
    device, sums = model.collect_params().list_ctx()[0], np.zeros(3)
    # Horovod: the ranks take batches in turn, so each sample counts once, and none is padding.
    for start in range(hvd.rank() * batch, len(labels), hvd.size() * batch):
        x, y = (mx.nd.array(a[start : start + batch], device) for a in (images, labels))
        logits = model(x)
        loss = -logits.log_softmax().pick(y).sum()
        sums += loss.asscalar(), (logits.argmax(1) == y).sum().asscalar(), len(y)
    return sums


def sum_over_ranks(values: np.ndarray) -> list[float]:
    sums = hvd.allreduce(mx.nd.array(values, dtype="float64"), op=hvd.Sum, name="metrics")
    return sums.asnumpy().tolist()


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


# ---- Logs and checkpoints ----
def log(text: str, end: str = "\n") -> None:
    if hvd.rank() == 0:  # Horovod: one rank speaks for all
        print(text + end, end="", flush=True)  # one write, as mpirun puts a tag before each


def log_start(args: Namespace, data: Data, gpu: int | None, threads: int) -> None:
    samples = f"{len(data[0][1])} training and {len(data[1][1])} validation samples"
    device = "CPU" if gpu is None else "GPU"
    log(f"{args.data_dir}: {samples}; {hvd.size()} rank(s) on {device}, {threads} thread(s) each")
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
    with (folder / "metrics.jsonl").open("a+") as file:
        file.seek(0)
        if (line := json.dumps(metrics) + "\n") not in file:
            file.write(line)
    text = "epoch {epoch}  loss {train_loss:.4f}  val loss {val_loss:.4f}  "
    log((text + "accuracy {val_accuracy:.2%}  {images_per_second:.0f} images/s").format(**metrics))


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
def save_checkpoint(folder: Path, state: dict[str, NDArray], metrics: dict) -> None:
    """Written aside, then renamed: a kill at any moment leaves a whole checkpoint."""
    run = np.frombuffer(json.dumps({"format": FORMAT, "metrics": metrics}).encode(), np.uint8)
    draft = folder / f"partial-{CHECKPOINT}"
    mx.nd.save(str(draft), {"run": mx.nd.array(run, dtype="uint8"), **state})
    with draft.open("rb") as file:
        os.fsync(file.fileno())
    draft.replace(folder / CHECKPOINT)


def load_checkpoint(state: dict[str, NDArray], path: Path) -> dict:
    arrays = mx.nd.load(str(path))
    saved = json.loads(arrays.pop("run").asnumpy().tobytes())
    if saved["format"] != FORMAT:
        raise ValueError(f"its format is {saved['format']}, and this script reads {FORMAT}")
    if {k: v.shape for k, v in arrays.items()} != {k: v.shape for k, v in state.items()}:
        raise ValueError("it is of another model or optimizer")
    for name, array in arrays.items():
        array.copyto(state[name])
    return saved


def open_run(folder: Path, resume: bool, load: Callable[[Path], dict]) -> dict:
    """Where training starts. Rank 0 alone looks, and tells the rest: no shared disk is needed."""
    path = folder / CHECKPOINT
    saved: dict = {"metrics": {"epoch": 0, "step": 0}}
    try:
        if hvd.rank() == 0 and path.exists():
            if not resume:
                raise FileExistsError("it exists, and --resume was not given")
            saved = load(path)
            log(f"Resuming from {path}")
            if saved["metrics"]["epoch"]:  # a kill may have come between checkpoint and metrics
                log_epoch(folder, saved["metrics"])
        elif hvd.rank() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "metrics.jsonl").touch()
            log(f"{'No checkpoint, so starting afresh. ' if resume else ''}Writing to {folder}")
    except Exception as error:  # a damaged file can raise anything
        saved = {"error": f"Cannot use {path}: {error}. Mend that, or change --output-dir."}
    # Horovod: without a name, this would hang wherever the ranks pass objects of different types.
    saved = hvd.broadcast_object(saved, root_rank=0, name="run")
    if "error" in saved:
        sys.exit(saved["error"])
    return saved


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
    hvd.init()

    # Horovod 2/5: pin the device. Otherwise every rank on a host would crowd onto GPU 0.
    gpus = mx.context.num_gpus() if hvd.cuda_built() and not args.no_cuda else 0
    gpu = choose_gpu(gpus, hvd.local_rank())
    device = mx.cpu() if gpu is None else mx.gpu(gpu)
    check_launch(gpu)

    data = load_mnist(args.data_dir)
    log_start(args, data, gpu, threads)
    mx.random.seed(args.seed + hvd.rank())
    model = build_model()
    model.initialize(mx.init.Xavier(), device)
    model.hybridize()
    with mx.autograd.record():  # Gluon makes the weights when it first sees a batch
        model(mx.nd.array(data[0][0][:1], device))

    # Horovod 3/5: scale the learning rate. N ranks take N times fewer steps an epoch, so each
    # step must be N times as long. Early training cannot bear that, hence the warm-up.
    # mark: scaling
    schedule = partial(learning_rate, args.lr, args.lr * hvd.size(), args.warmup_epochs)

    # Horovod 4/5: average gradients. Every rank then takes the step of one global batch.
    # In one group, a small model's gradients cost one allreduce instead of one each.
    compression = hvd.Compression.fp16 if args.fp16_allreduce else hvd.Compression.none
    optimizer, weights = SGD(momentum=args.momentum), model.collect_params()
    # mark: averaging
    trainer = hvd.DistributedTrainer(weights, optimizer, compression=compression, num_groups=1)

    # Horovod 5/5: broadcast. Equal steps keep the ranks equal only if they start equal.
    state = training_state(trainer)
    saved = open_run(args.output_dir, args.resume, partial(load_checkpoint, state))
    optimizer.begin_num_update = saved["metrics"]["step"]
    hvd.broadcast_parameters(state, root_rank=0)  # mark: broadcast
    mx.nd.waitall()

    train(model, trainer, schedule, data, saved["metrics"], args)
    check_replicas(w.data().asnumpy() for w in weights.values() if w.grad_req != "null")


if __name__ == "__main__":
    try:
        main()
    finally:
        mx.nd.waitall()  # MXNet works in the background, and an error at exit leaves the status 0
