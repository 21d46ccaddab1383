"""A small language model: samples of varied length, and a loss weighted by tokens.

    python3 -m hvdbook run pytorch_transformer --no-cuda

Expect a validation loss of about 1.7 on the shipped text, where random guessing gives 5.5. For your
own text, pass --data FILE. Continue a stopped run with --resume and its --output-dir. It needs
PyTorch 2.4, Python 3.10 and chardet 7. The pattern is in take_step.
The `# mark:` comments label lines for tools such as `hvdbook scale`. They do not affect training.
"""

from __future__ import annotations

import atexit
import contextlib
import copy
import ctypes
import fcntl
import json
import math
import os
import pickle
import re
import sys
import time
import zlib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path, PosixPath
from typing import Any, NamedTuple

import chardet
import horovod.torch as hvd
import numpy as np
import torch
from horovod.common.exceptions import HorovodInternalError
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.optim import AdamW, Optimizer
from torch.utils.tensorboard import SummaryWriter

CONTEXT = 128  # the maximum number of tokens in a sample. Each token is one byte
START = 256  # the token before a sample's first byte
PADDING = -100  # a target that cross_entropy leaves out
HEADS = 4


def main() -> None:
    args = parse_args()
    device = start(args.no_cuda)
    folder = open_folder(args.output_dir)
    path = args.data or find_text("alice.txt")
    text = on_rank_0("text", path, partial(load_text, path), "--data takes a text file.")
    model = build_model(args).to(device)
    optimizer = hvd.DistributedOptimizer(
        build_optimizer(model),
        model.named_parameters(),
        backward_passes_per_step=args.batches_per_allreduce,
    )

    # Horovod: only rank 0 reads the checkpoint, so only its host needs the folder.
    load = partial(load_checkpoint, folder, model, text)
    advice = "Resume with the same text and model, or change --output-dir."
    moments, progress = on_rank_0("saved", folder / CHECKPOINT, load, advice)
    restore_optimizer(optimizer, moments)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)

    with contextlib.closing(Records(folder, model, optimizer, progress)) as records:
        while len(progress.history) < args.epochs:
            train_epoch(model, optimizer, text.training, records, args)
            records.end_epoch(evaluate(model, text.validation, args.batch_size))
    check_replicas(weights_of(model))
    on_rank_0("export", folder / "model.pt2", partial(export_the_best, model, folder))


# ---- Training ----


def take_step(
    model: nn.Module, optimizer: Optimizer, samples: list[bytes], args: Namespace
) -> tuple[float, int]:
    """Take one optimizer step. Return the loss and the token count, summed over all ranks."""
    device = next(model.parameters()).device
    my_tokens = sum(map(len, samples))
    tokens = int(hvd.allreduce(torch.tensor(my_tokens), op=hvd.Sum, name="tokens"))
    # Horovod: every token must have the same weight, whichever rank and batch it is in. The
    # optimizer averages over the ranks, so each rank divides by the mean token count per rank.
    divisor = tokens / hvd.size()  # mark: divisor

    optimizer.zero_grad()
    my_loss = torch.zeros((), device=device)
    for first in range(0, len(samples), args.batch_size):
        inputs, targets = pad(samples[first : first + args.batch_size], device)
        with torch.autocast(device.type, torch.bfloat16, enabled=args.bfloat16):
            loss = summed_loss(model(inputs), targets)
        (loss / divisor).backward()  # gradients accumulate over the step's batches
        my_loss += loss.detach()
    with averaged_gradients(optimizer):  # Horovod: clip the average, and not each rank's part
        nn.utils.clip_grad_norm_(model.parameters(), args.clip)
        optimizer.step()
    return hvd.allreduce(my_loss, op=hvd.Sum, name="loss").item(), tokens


def train_epoch(
    model: nn.Module, optimizer: Optimizer, samples: list[bytes], records: Records, args: Namespace
) -> None:
    """Train an epoch, or what remains of it after a resume. An incomplete last step is dropped."""
    progress = records.progress
    epoch = len(progress.history)
    step_size = hvd.size() * args.batches_per_allreduce * args.batch_size
    if step_size > len(samples):
        sys.exit(f"A step takes {step_size} samples, of only {len(samples)}. Lower --batch-size.")
    order = np.random.default_rng(epoch).permutation(len(samples))  # Horovod: same on all ranks

    model.train()
    for first in range(progress.samples, len(samples) - step_size + 1, step_size):
        mine = order[first + hvd.rank() : first + step_size : hvd.size()]
        rate = learning_rate(epoch + (first + step_size / 2) / len(samples), args)
        for group in optimizer.param_groups:
            group["lr"] = rate
        # Dropout must differ by rank, and be the same after a resume.
        torch.manual_seed(rank_seed(0, progress.steps))  # mark: dropout
        loss, tokens = take_step(model, optimizer, [samples[index] for index in mine], args)
        records.add_step(step_size, loss, tokens, rate)
        if progress.steps % args.save_interval == 0:
            records.save()


def learning_rate(epochs_done: float, args: Namespace) -> float:
    """Linear warm-up, then cosine decay to 0. It counts epochs, as steps depend on -np."""
    share = epochs_done / args.epochs
    if share < args.warmup:
        return args.lr * share / args.warmup
    decayed = (share - args.warmup) / (1 - args.warmup)
    return args.lr * (1 + math.cos(math.pi * decayed)) / 2


@torch.no_grad()
def evaluate(model: nn.Module, samples: list[bytes], batch_size: int) -> dict:
    """Per-token metrics. Horovod: each rank evaluates its shard, and the sums are added up."""
    device = next(model.parameters()).device
    model.eval()
    mine = samples[hvd.rank() :: hvd.size()]
    sums = np.zeros(2)
    for first in range(0, len(mine), batch_size):
        inputs, targets = pad(mine[first : first + batch_size], device)
        logits = model(inputs)
        sums += summed_loss(logits, targets).item(), (logits.argmax(2) == targets).sum().item()
    loss, correct = sum_over_ranks(sums)
    tokens = sum(map(len, samples))
    return {"val_loss": loss / tokens, "val_accuracy": correct / tokens}


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


# ---- Model ----


class Block(nn.Module):
    def __init__(self, width: int, dropout: float):
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.from_heads = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.to_heads(hidden).unflatten(2, (3, HEADS, -1))
        queries, keys, values = heads.permute(2, 0, 3, 1, 4)
        # A token sees only those before it. Padding comes last, so it needs no mask.
        attended = scaled_dot_product_attention(queries, keys, values, is_causal=True)
        hidden = hidden + self.from_heads(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


class LanguageModel(nn.Module):
    """Maps tokens of shape (batch, length) to the logits of each next byte."""

    def __init__(self, width: int, layers: int, dropout: float):
        super().__init__()
        self.tokens = nn.Embedding(START + 1, width)
        self.positions = nn.Embedding(CONTEXT, width)
        nn.init.normal_(self.tokens.weight, std=0.1)
        nn.init.normal_(self.positions.weight, std=0.1)
        self.blocks = nn.Sequential(*[Block(width, dropout) for _ in range(layers)])
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.head(self.blocks(self.tokens(tokens) + self.positions(positions)))


def build_model(args: Namespace) -> nn.Module:
    return LanguageModel(args.width, args.layers, args.dropout)


def build_optimizer(model: nn.Module) -> Optimizer:
    """Weight decay applies only to matrices. train_epoch sets the learning rate."""
    matrices = [weight for weight in model.parameters() if weight.dim() > 1]
    others = [weight for weight in model.parameters() if weight.dim() <= 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0}]
    return AdamW(groups, betas=(0.9, 0.95))


# ---- Data ----


class Text(NamedTuple):
    training: list[bytes]
    validation: list[bytes]
    checksum: int  # lets a resume check that the text is the same


def load_text(path: Path) -> Text:
    """A sample is a paragraph, or a piece of a long one. The last tenth is for validation."""
    samples = []
    for paragraph in re.split(r"\n\s*\n", read_text(path)):
        encoded = " ".join(paragraph.split()).encode()
        samples += [encoded[first : first + CONTEXT] for first in range(0, len(encoded), CONTEXT)]
    if len(samples) < 10:
        raise ValueError(f"it gives {len(samples)} sample(s), and at least 10 are needed")
    held_out = len(samples) // 10
    return Text(samples[:-held_out], samples[-held_out:], zlib.crc32(b"\n".join(samples)))


def pad(samples: list[bytes], device: torch.device) -> tuple[Tensor, Tensor]:
    """The inputs and the targets, padded to the length of the longest sample."""
    shape = len(samples), max(map(len, samples))
    inputs = torch.full(shape, START)
    targets = torch.full(shape, PADDING)
    for row, sample in enumerate(samples):
        inputs[row, : len(sample)] = torch.tensor([START, *sample[:-1]])
        targets[row, : len(sample)] = torch.tensor(list(sample))
    return inputs.to(device), targets.to(device)


# ---- Logs and files ----


@dataclass
class Progress:
    """The job's progress. It is the same on all ranks, and is saved with the weights."""

    text_checksum: int
    steps: int = 0
    history: list[dict] = field(default_factory=list)  # the metrics of each finished epoch
    samples: int = 0  # this and the next two are sums over the epoch so far
    tokens: int = 0
    loss: float = 0.0


class Records:
    """Logs and checkpoints. Horovod: all ranks track the progress, and only rank 0 writes."""

    def __init__(self, folder: Path, model: nn.Module, optimizer: Optimizer, progress: Progress):
        self.folder = folder
        self.model = model
        self.optimizer = optimizer
        self.progress = progress
        if hvd.rank() == 0:  # purge_step hides what a stopped run logged after its checkpoint
            self.board = SummaryWriter(folder / "tensorboard", purge_step=progress.steps + 1)

    def add_step(self, samples: int, loss: float, tokens: int, rate: float) -> None:
        progress = self.progress
        if not math.isfinite(loss):
            sys.exit(f"The loss is not finite in step {progress.steps + 1}. Lower --lr.")
        progress.steps += 1
        progress.samples += samples
        progress.tokens += tokens
        progress.loss += loss
        if hvd.rank() == 0:
            self.board.add_scalar("train_loss", loss / tokens, progress.steps)
            self.board.add_scalar("learning_rate", rate, progress.steps)

    def end_epoch(self, scores: dict) -> None:
        progress = self.progress
        if not progress.history:
            self.save()  # --resume refuses a best.pt that has no checkpoint beside it
        is_the_best = all(scores["val_loss"] < line["val_loss"] for line in progress.history)
        metrics = {"epoch": len(progress.history) + 1, "world_size": hvd.size()}
        progress.history.append(metrics | {"train_loss": progress.loss / progress.tokens} | scores)
        progress.samples = 0
        progress.tokens = 0
        progress.loss = 0.0
        if hvd.rank() == 0:
            self.board.add_scalar("val_loss", scores["val_loss"], progress.steps)
            if is_the_best:
                save_model(self.model, self.folder / "best.pt")
            self.save()
            log_epoch(self.folder, progress.history[-1])

    def save(self) -> None:
        if hvd.rank() != 0:
            return
        if not all(weight.isfinite().all() for weight in self.model.parameters()):
            sys.exit("The weights are not finite. The last checkpoint is kept. Lower --lr.")
        self.board.flush()
        content = {
            "format": FORMAT,
            "model": self.model.state_dict(),
            "optimizer": momentum_of(self.optimizer),
            "progress": asdict(self.progress),
        }
        write_safely(self.folder / CHECKPOINT, partial(write_torch, content), checksum=True)

    def close(self) -> None:
        if hvd.rank() == 0:
            self.board.close()


def load_checkpoint(folder: Path, model: nn.Module, text: Text) -> tuple[dict, Progress]:
    """Load the weights. Return the optimizer's state and the job's progress."""
    path = folder / CHECKPOINT
    if not path.exists():
        log(f"No checkpoint in {folder}, so starting afresh.")
        return {}, Progress(text.checksum)
    saved = read_torch(path)
    check_resumable(path, saved)
    progress = Progress(**saved["progress"])
    if progress.text_checksum != text.checksum:
        raise ValueError("it was trained on another text")
    model.load_state_dict(saved["model"])
    for metrics in progress.history:  # the job may have died before logging these
        log_epoch(folder, metrics)
    log(f"Resuming {progress.samples} samples into epoch {len(progress.history) + 1}.")
    return saved["optimizer"], progress


def export_the_best(model: nn.Module, folder: Path) -> None:
    """Export the best model with its graph, so that it runs without Horovod or this script."""
    best = copy.deepcopy(model).cpu().eval()
    best.load_state_dict(read_torch(folder / "best.pt"))
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=CONTEXT)}
    program = torch.export.export(best, (torch.full((2, 8), START),), dynamic_shapes=[sizes])
    write_safely(folder / "model.pt2", partial(torch.export.save, program))
    log(f"The model of the best epoch is exported to {folder / 'model.pt2'}.")


# ---- Flags ----


def parse_args() -> Namespace:
    run = new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, help="a text file; None uses the shipped sample")
    add("--width", type=int, default=64, help="model dimension, a multiple of 4")
    add("--layers", type=int, default=2, help="number of transformer blocks")
    add("--dropout", type=float, default=0.05, help="dropout probability")
    add("--batches-per-allreduce", type=int, default=2, help="batches to accumulate for a step")
    add("--warmup", type=float, default=0.05, help="fraction of the run spent on warm-up")
    add("--clip", type=float, default=1.0, help="maximum norm of the averaged gradient")
    add("--bfloat16", action="store_true", help="compute in bfloat16. Many CPUs are slow at it")
    add("--save-interval", type=int, default=50, help="steps between checkpoints")
    add("--resume", action="store_true", help="resume from the checkpoint in --output-dir, if any")
    add("--output-dir", type=Path, default=run, help="folder for metrics, checkpoint and models")
    add("--epochs", type=int, default=10, help="total epochs, across resumes")
    add("--batch-size", type=int, default=4, help="samples per process in one backward pass")
    add("--lr", type=float, default=0.01, help="the peak learning rate, at any number of processes")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    require_positive(parser, args, "epochs", "batch_size", "lr", "width", "layers", "clip")
    require_positive(parser, args, "batches_per_allreduce", "save_interval")
    if args.width % HEADS:
        parser.error(f"--width must be a multiple of {HEADS}")
    if not (0 <= args.warmup < 1 and 0 <= args.dropout < 1):
        parser.error("--warmup and --dropout must be at least 0, and below 1")
    require_new_folder_or_resume(parser, args, "best.pt", "model.pt2")
    return args


# ---- Support: you need not read on ----
# In the cookbook, `make examples` writes this block from scripts/support. A copy is yours to edit.

LAUNCHER_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
FORMAT = 2  # the checkpoint format. Format 1 (no checksum or learning rates) still loads
CHECKSUM_LINE = b"\ncrc32 %08x\n"  # appended to a checkpoint; the frameworks' loaders ignore it
CHECKPOINT = "checkpoint.pt"
LARGEST_FILE = 2**28  # in bytes. Every rank holds the whole text in memory
# Unicode, and the code pages in which Excel saves a plain CSV file in each part of the world.
ENCODINGS = [
    *("utf-8", "utf-8-sig", "utf-16"),
    *(f"cp{number}" for number in range(1250, 1259)),
    *("cp874", "cp932", "cp949", "gb18030", "big5hkscs"),
]


def new_run_folder() -> str:
    now = time.strftime("%Y%m%d-%H%M%S")
    return f"runs/{Path(__file__).stem}-{now}-{os.getpid()}"


def require_positive(parser: ArgumentParser, args: Namespace, *names: str) -> None:
    for name in names:
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")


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


def check_replicas(weights: Iterable[np.ndarray]) -> None:
    compare_weights(weights)


def compare_weights(weights: Iterable[np.ndarray]) -> None:
    checksum = 0
    for array in weights:
        checksum = zlib.crc32(array.tobytes(), checksum)
    checksums = hvd.allgather_object(checksum)
    if len(set(checksums)) > 1:
        sys.exit("The ranks' weights differ. Check the broadcast and the averaging of gradients.")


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


def check_resumable(path: Path, saved: dict) -> None:
    if "format" not in saved:
        raise ValueError("it is not a checkpoint of this script")
    check_format(saved)
    if saved["format"] > 1 and not stored_checksum(path):
        raise ValueError("its checksum is missing, so it was damaged or saved by another program")


def log_epoch(folder: Path, metrics: dict) -> None:
    """Print the metrics, and append them to metrics.jsonl unless it already has them."""
    if not all(map(math.isfinite, metrics.values())):
        sys.exit(f"The loss is not finite in epoch {metrics['epoch']}. Lower --lr.")
    folder.mkdir(parents=True, exist_ok=True)
    if append_metrics(folder, metrics):
        print(in_words(metrics), flush=True)


@contextlib.contextmanager
def averaged_gradients(optimizer: Optimizer) -> Iterator[None]:
    """Horovod: wait for the allreduce. In stock Horovod, it is still running after backward()."""
    if hasattr(optimizer, "synchronize"):
        optimizer.synchronize()
        with optimizer.skip_synchronize():  # otherwise step() would average again
            yield
    else:  # an optimizer that is not Horovod's
        yield


def restore_optimizer(optimizer: Optimizer, state: dict | None) -> None:
    """Load state that was broadcast as an object.

    Stock Horovod's broadcast_optimizer_state is avoided, because it takes an extra optimizer step.
    """
    if state:
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def sum_over_ranks(values: np.ndarray) -> list[float]:
    return hvd.allreduce(torch.from_numpy(values), op=hvd.Sum, name="metrics").tolist()


def write_torch(content: dict, path: Path) -> None:
    with path.open("wb") as file:  # given a path, torch.save hides why a write failed
        torch.save(content, file)


def read_torch(path: Path) -> Any:
    """Load safely: allow only tensors, plain values and a few common, harmless types."""
    check_file(path)
    if hasattr(torch.serialization, "get_unsafe_globals_in_checkpoint"):  # from PyTorch 2.6
        make_scalar = np.float64(0).__reduce__()[0]
        number_types = [type(np.dtype(code)) for code in "?ilefd"]
        harmless = [Namespace, torch.torch_version.TorchVersion, np.dtype, *number_types]
        harmless += [(make_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
        harmless += [(PosixPath, f"{home}.PosixPath") for home in ("pathlib", "pathlib._local")]
        torch.serialization.add_safe_globals(harmless)
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(
            "it is not a file of tensors and plain values, and loading it could run code. "
            "Save model.state_dict() alone"
        ) from None


def files_in_the_way(folder: Path, *outputs: str) -> str:
    """The names of the files that a new run would spoil. `outputs` are names or patterns."""
    names = [path.name for pattern in outputs for path in sorted(folder.glob(pattern))]
    if has_epochs(folder):
        names.append("metrics.jsonl")
    return ", ".join(names)


def require_new_folder(parser: ArgumentParser, args: Namespace, *outputs: str) -> None:
    """`outputs` names the files that this script writes. If you add a file, add its name."""
    names = files_in_the_way(args.output_dir, *outputs)
    if names:
        parser.error(f"{args.output_dir} holds a run already ({names}). Change --output-dir.")


def require_new_folder_or_resume(parser: ArgumentParser, args: Namespace, *outputs: str) -> None:
    require_folder_to_resume(parser, args)
    if not os.path.exists(args.output_dir / CHECKPOINT):
        require_new_folder(parser, args, *outputs)
    elif not args.resume:
        parser.error(f"{args.output_dir} holds a run already. Add --resume, or change the folder.")


def open_folder(folder: Path) -> Path:
    """Rank 0 creates and locks its folder. All ranks get that path, as their defaults differ."""

    def lock() -> Path:
        lock_folder(folder)
        return folder

    return on_rank_0("folder", folder, lock, advice="Check --output-dir.")


def in_words(metrics: dict) -> str:
    return "  ".join(f"{name} {round(value, 4)}" for name, value in metrics.items())


def start(no_cuda: bool, guard: Callable[[int | None], None] = check_launch) -> torch.device:
    """Initialise Horovod, divide the host's cores among its ranks, and pin the device."""
    hvd.init()
    torch.set_num_threads(thread_count(hvd.local_size()))
    torch.manual_seed(hvd.rank())  # ranks start different, until the broadcast
    gpus = torch.cuda.device_count() if hvd.cuda_built() and not no_cuda else 0
    gpu = choose_gpu(gpus, hvd.local_rank())
    guard(gpu)  # exits if the ranks are not connected, or share a GPU
    if gpu is None:
        return torch.device("cpu")
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


def momentum_of(optimizer: Optimizer) -> dict:
    """A copy of the optimizer's state, on the CPU."""
    copies = {}
    for index, state in optimizer.state_dict()["state"].items():
        copies[index] = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
    return copies


def save_model(model: nn.Module, path: Path) -> None:
    write_safely(path, partial(write_torch, model.state_dict()))


def weights_of(model: nn.Module) -> list[np.ndarray]:
    return [weight.detach().cpu().numpy() for weight in model.parameters()]


def find_text(name: str) -> Path:
    """Find a file of the shipped text sample, next to this script or in a parent folder."""
    for folder in Path(__file__).resolve().parents:
        if (folder / "data/text-sample" / name).exists():
            return folder / "data/text-sample" / name
    return Path("data/text-sample", name)


def read_text(path: Path) -> str:
    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(f"it is larger than {LARGEST_FILE // 2**20} MiB")
    check_not_placeholder(path)
    content = path.read_bytes()
    guess = chardet.detect(content, max_bytes=LARGEST_FILE, include_encodings=ENCODINGS)
    if not guess["encoding"]:
        raise ValueError("it is not text. Save it as UTF-8")
    if not guess["encoding"].lower().startswith("utf"):
        check_not_partly_utf8(content)
    return path.read_text(guess["encoding"])


def check_not_partly_utf8(content: bytes) -> None:
    """Joined exports may differ in encoding. Any one encoding would then garble a part."""
    for number, line in enumerate(content.splitlines(), start=1):
        is_utf8 = line.decode(errors="ignore").encode() == line
        if is_utf8 and not line.isascii():
            raise ValueError(f"line {number} is UTF-8, but others are not. Save it all as UTF-8")


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"{error}. Check --output-dir.")
    except HorovodInternalError as error:  # a traceback from every rank would hide the cause
        sys.exit(f"Look for another rank's message. {error}")
