"""Fine-tuning a Hugging Face model: fetched once, frozen at first, and saved for transformers.

    python3 -m hvdbook run pytorch_finetune --no-cuda

Expect about 81% at telling three authors apart. The first run installs transformers, and downloads
a model of 90 MB. For your own task, pass --data FILE.csv, and --model NAME or --model FOLDER. It
needs Python 3.10 and chardet 7. The pattern is in main and share_model.
The `# mark:` comments label lines for tools such as `hvdbook scale`. They do not affect training.
"""

from __future__ import annotations

import atexit
import contextlib
import csv
import ctypes
import fcntl
import io
import json
import math
import os
import re
import shutil
import sys
import time
import unicodedata
import zlib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import chardet
import horovod.torch as hvd
import numpy as np
import torch
from horovod.common.exceptions import HorovodInternalError
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import AdamW, Optimizer
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import logging as transformers_logging


def main() -> None:
    args = parse_args()
    device = start(args.no_cuda)
    folder = open_folder(args.output_dir)
    path = args.data or find_text("authors.csv")
    advice = "--data takes a CSV file, with the columns text and label."
    texts, labels = on_rank_0("table", path, partial(read_table, path), advice)
    model, tokenizer = share_model(args.model, classes=sorted(set(labels)))
    data = Data(texts, labels, model, tokenizer, args.max_length)
    model.to(device)

    # Horovod: wrap the optimizers first, and freeze later. Stock Horovod only registers hooks on
    # the weights that are trainable at this moment.
    body = dict(model.base_model.named_parameters(prefix=model.base_model_prefix))
    head = {name: weight for name, weight in model.named_parameters() if name not in body}
    body_optimizer = distribute(body, args.lr)  # mark: body
    head_optimizer = distribute(head, args.head_lr)

    for epoch in range(args.epochs):
        # The new head's first gradients are noise, which would damage the pretrained body.
        is_frozen = epoch < args.frozen_epochs
        model.base_model.requires_grad_(not is_frozen)
        optimizers = [head_optimizer] if is_frozen else [head_optimizer, body_optimizer]
        model.train()
        losses = []
        for batch in shard(len(data.training), args.batch_size, epoch):
            losses.append(take_step(model, optimizers, data.batch(data.training[batch])))
        train_loss = hvd.allreduce(torch.stack(losses).mean(), name="loss").item()
        scores = evaluate(model, data, args.batch_size)
        if hvd.rank() == 0:
            metrics = {"epoch": epoch + 1, "world_size": hvd.size(), "train_loss": train_loss}
            log_epoch(folder, metrics | scores)
    check_replicas(weights_of(model))
    on_rank_0("model", folder, partial(save_model, model, tokenizer, folder / "model"))


def share_model(name: str, classes: list[str]) -> tuple[nn.Module, Any]:
    """Horovod: only rank 0 downloads or reads the model. The others need no network or disk."""
    loaded = []

    def load() -> tuple[Any, Any]:
        model, tokenizer = load_pretrained(name, classes)
        loaded.append(model)
        return model.config, tokenizer

    advice = "--model takes the name of a model on the Hugging Face Hub, or its folder."
    config, tokenizer = on_rank_0("pretrained", Path(name), load, advice)
    if hvd.rank() == 0:
        model = loaded[0]
    else:  # the same layers, with random weights
        model = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
    # This is needed even if every rank loads the model, because the new head is random.
    hvd.broadcast_parameters(model_tensors(model), root_rank=0)  # mark: broadcast
    return model, tokenizer


def load_pretrained(name: str, classes: list[str]) -> tuple[nn.Module, Any]:
    transformers_logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without its files, a tokenizer still loads, and turns every word into the unknown token.
    if len(tokenizer.get_vocab().keys() - tokenizer.all_special_tokens) <= 1:
        raise ValueError("its tokenizer's files are missing. Add them with save_pretrained")
    if tokenizer.pad_token is None:  # as in GPT-2
        tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForSequenceClassification.from_pretrained(
        name,
        num_labels=len(classes),
        id2label=dict(enumerate(classes)),
        label2id={label: number for number, label in enumerate(classes)},
        pad_token_id=tokenizer.pad_token_id,
        ignore_mismatched_sizes=True,  # replace a head that was trained for other classes
        dtype=torch.float32,
        trust_remote_code=False,
    )
    return model, tokenizer


def distribute(weights: dict[str, nn.Parameter], lr: float) -> Optimizer:
    """The learning rate is not scaled by the ranks: pretrained models rarely tolerate that."""
    return hvd.DistributedOptimizer(AdamW(weights.values(), lr), weights.items())


def take_step(model: nn.Module, optimizers: list[Optimizer], batch: tuple[Any, Tensor]) -> Tensor:
    inputs, targets = batch
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss = cross_entropy(model(**inputs).logits, targets)
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    return loss.detach()


@torch.no_grad()
def evaluate(model: nn.Module, data: Data, batch_size: int) -> dict:
    """Horovod: each rank evaluates its shard of the rows, and the sums are added up."""
    model.eval()
    mine = data.validation[hvd.rank() :: hvd.size()]
    sums = np.zeros(2)
    for first in range(0, len(mine), batch_size):
        inputs, targets = data.batch(mine[first : first + batch_size])
        logits = model(**inputs).logits
        correct = (logits.argmax(1) == targets).sum()
        sums += cross_entropy(logits, targets, reduction="sum").item(), correct.item()
    loss, correct = sum_over_ranks(sums)
    count = len(data.validation)
    return {"val_loss": loss / count, "val_accuracy": correct / count}


class Data:
    """Holds the CSV file's rows, and tokenises them in batches."""

    def __init__(self, texts: list, labels: list, model: nn.Module, tokenizer: Any, length: int):
        self.texts = texts
        self.targets = torch.tensor([model.config.label2id[label] for label in labels])
        self.training, self.validation = hold_out(len(texts))
        self.model = model
        self.tokenizer = tokenizer
        self.length = min(length, tokenizer.model_max_length)

    def batch(self, rows: np.ndarray) -> tuple[Any, Tensor]:
        inputs = self.tokenizer(
            [self.texts[row] for row in rows],
            padding=True,
            truncation=True,
            max_length=self.length,
            return_tensors="pt",
        )
        return inputs.to(self.model.device), self.targets[rows].to(self.model.device)


def save_model(model: nn.Module, tokenizer: Any, folder: Path) -> None:
    """Write a temporary folder, then rename it, so that the saved model is always complete."""
    draft = folder.with_name(f"partial-{folder.name}")
    try:
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    log(f"The model and its tokenizer are in {folder}.")


def parse_args() -> Namespace:
    run = new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, help="a CSV file with text and label columns; None uses the sample")
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="Hub name or folder")
    add("--max-length", type=int, default=128, help="truncate each text to this many tokens")
    add("--frozen-epochs", type=int, default=1, help="initial epochs that train only the head")
    add("--head-lr", type=float, default=0.01, help="the head's learning rate")
    add("--output-dir", type=Path, default=run, help="folder for metrics.jsonl and the model")
    add("--epochs", type=int, default=2, help="total epochs, including the frozen ones")
    add("--batch-size", type=int, default=16, help="samples per process in a batch")
    add("--lr", type=float, default=2e-4, help="the body's learning rate")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    require_positive(parser, args, "epochs", "batch_size", "lr", "head_lr", "max_length")
    require_not_negative(parser, args, "frozen_epochs")
    require_new_folder(parser, args, "model", "partial-model")
    return args


# ---- Support: you need not read on ----
# In the cookbook, `make examples` writes this block from scripts/support. A copy is yours to edit.

LAUNCHER_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
LARGEST_FILE = 2**28  # in bytes. Every rank holds the whole text in memory
# Unicode, and the code pages in which Excel saves a plain CSV file in each part of the world.
ENCODINGS = [
    *("utf-8", "utf-8-sig", "utf-16"),
    *(f"cp{number}" for number in range(1250, 1259)),
    *("cp874", "cp932", "cp949", "gb18030", "big5hkscs"),
]
MISSING = (
    "na",
    "n/a",
    "#n/a",
    "<na>",
    "nan",
    "null",
    "\\n",
)  # as R, Excel, pandas and SQL write it
QUOTING_ADVICE = "Put the whole cell in quotation marks, and double those inside it"
Rows = dict[int, list[str]]  # by the number of the line on which each starts


def shard(count: int, batch_size: int, epoch: int) -> np.ndarray:
    """The indices of this rank's samples in one epoch, with a row for each step."""
    whole = hvd.size() * batch_size
    steps = count // whole
    if steps == 0:
        sys.exit(f"A global batch of {whole} is more than all {count} samples. Lower --batch-size.")
    order = np.random.default_rng(epoch).permutation(count)  # Horovod: same on all ranks
    global_batches = order[: steps * whole].reshape(steps, hvd.size(), batch_size)
    return global_batches[:, hvd.rank()]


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


def first_cause(error: BaseException) -> str:
    """The original error, in one line. Frameworks often raise a second one on closing the file."""
    while error.__context__ is not None:
        error = error.__context__
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return str(error).strip().rpartition("\n")[2]


def check_not_placeholder(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise ValueError("it is empty")
    if b"version https://git-lfs" in start:
        raise ValueError("it is only a Git LFS pointer. Run `git lfs pull` to get the file")


def log_epoch(folder: Path, metrics: dict) -> None:
    """Print the metrics, and append them to metrics.jsonl unless it already has them."""
    if not all(map(math.isfinite, metrics.values())):
        sys.exit(f"The loss is not finite in epoch {metrics['epoch']}. Lower --lr.")
    folder.mkdir(parents=True, exist_ok=True)
    if append_metrics(folder, metrics):
        print(in_words(metrics), flush=True)


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Views of all weights and buffers, in types that stock Horovod can broadcast."""
    tensors = dict(model.named_buffers()) | model.state_dict()
    for name, tensor in tensors.items():
        if tensor.dtype == torch.bool:
            tensors[name] = tensor.view(torch.uint8)
    return tensors


def sum_over_ranks(values: np.ndarray) -> list[float]:
    return hvd.allreduce(torch.from_numpy(values), op=hvd.Sum, name="metrics").tolist()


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


def is_header(cells: list[str]) -> bool:
    return {"text", "label"} <= {cell.strip().lower() for cell in cells}


def find_header(lines: list[str]) -> tuple[int, str]:
    """The number of lines above the header, and the delimiter that divides the header."""
    for number, line in enumerate(lines):
        for delimiter in ",;\t|":
            if is_header(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))):
                return number, delimiter
    raise ValueError("no line of it names the columns `text` and `label`")


def parse_rows(lines: list[str], first_line: int, delimiter: str, quoting: Any) -> Rows:
    # Without strict=True, an unclosed quotation mark would swallow the rows after it.
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    rows = {}
    line = first_line
    try:
        for row in reader:
            rows[line] = [cell.strip() for cell in row]
            line = first_line + reader.line_num
    except csv.Error:
        raise ValueError(
            f"in line {line}, a quotation mark starts a cell and does not end it. {QUOTING_ADVICE}"
        ) from None
    return {line: row for line, row in rows.items() if any(row)}


def read_rows(path: Path) -> Rows:
    """A table's rows from the header on."""
    text = read_text(path).replace("\ufeff", "")  # joined exports have this mark in the middle
    text = unicodedata.normalize("NFC", text)  # an accent can be spelt in two ways
    lines = io.StringIO(text).readlines()
    csv.field_size_limit(LARGEST_FILE)
    title_lines, delimiter = find_header(lines)
    parse = partial(parse_rows, lines[title_lines:], title_lines + 1, delimiter)
    if delimiter in ",;":
        return parse(csv.QUOTE_MINIMAL)

    # With tabs or bars, many programs quote nothing, so a quotation mark may belong to the text.
    unquoted = parse(csv.QUOTE_NONE)
    header = [name.lower() for name in unquoted[title_lines + 1]]
    shortest = min(map(len, unquoted.values()))
    if not is_header(header[:shortest]):  # some line is not a row, so cells are quoted
        return parse(csv.QUOTE_MINIMAL)
    try:
        quoted = parse(csv.QUOTE_MINIMAL)
    except ValueError:
        return unquoted
    swallowed = [line for line in unquoted.keys() - quoted.keys() if set(unquoted[line]) != {'""'}]
    if swallowed:
        raise ValueError(
            f"line {min(swallowed)} may be a row, or may continue a quotation from line "
            f"{min(swallowed) - 1}. {QUOTING_ADVICE}"
        )
    return quoted


def read_table(path: Path) -> tuple[list[str], list[str]]:
    """The texts and the labels of a table."""
    rows = read_rows(path)
    lengths = {len(row) for row in rows.values() if not is_header(row)}
    texts = []
    labels = {}
    for line, row in rows.items():
        if is_header(row):  # joined exports have one each
            header = [name.lower() for name in row]
            if header.count("text") != 1 or header.count("label") != 1:
                raise ValueError(f"line {line} must name one column `text` and one column `label`")
            continue
        surplus = row[len(header) :]
        if any(surplus) or (surplus and len(lengths) > 1):  # all rows may have a trailing comma
            raise ValueError(f"line {line} has {len(row)} cells, not {len(header)}")
        cells = dict(zip(header, row))
        if "text" not in cells or not cells.get("label"):
            raise ValueError(f"line {line} lacks its text or its label")
        texts.append(cells["text"])
        labels[line] = re.sub(r"^(-?\d+)[.,]00?$", r"\1", cells["label"])  # 1.0 is the class 1
    check_labels(labels)
    if not any(texts):
        raise ValueError("its column `text` is empty")
    return texts, list(labels.values())


def check_labels(labels: dict[int, str]) -> None:
    """`labels` has each line's label."""
    spellings: dict[str | Decimal, str] = {}
    for line, label in labels.items():
        if label.casefold() in MISSING:
            raise ValueError(
                f"line {line} has the label {label!r}, which marks a missing value. "
                "Remove such rows, or rename the class"
            )
        is_number = re.fullmatch(r"[-+]?\d*\.?\d+", label)
        word = unicodedata.normalize("NFKC", label).casefold()  # without case or full-width letters
        first = spellings.setdefault(Decimal(label) if is_number else word, label)
        if label != first:
            raise ValueError(
                f"it has both {first!r} and {label!r}, in line {line}. Spell each label in one way"
            )
    if not 2 <= len(spellings) <= len(labels) / 2:
        raise ValueError(
            f"its {len(labels)} rows have {len(spellings)} different label(s). "
            "It needs two or more, and at least twice as many rows"
        )


def hold_out(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Split the rows 80/20 into training and validation. Shuffle, as a file may be sorted."""
    order = np.random.default_rng(0).permutation(count)
    return order[count // 5 + 1 :], order[: count // 5 + 1]


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"{error}. Check --output-dir.")
    except HorovodInternalError as error:  # a traceback from every rank would hide the cause
        sys.exit(f"Look for another rank's message. {error}")
