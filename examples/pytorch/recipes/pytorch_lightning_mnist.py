"""Horovod in Lightning 2, which dropped it: a strategy and a cluster environment to copy.

    python3 -m hvdbook run pytorch_lightning_mnist --no-cuda
    python3 -m hvdbook run pytorch_lightning_mnist --no-cuda --batches-per-allreduce 2 --clip 1

Under horovodrun or mpirun it uses Horovod; started with plain python, it is plain Lightning. Expect
about 90% on the shipped sample. Copy the part "Horovod for Lightning" as it is.
The `# mark:` comments label lines for tools such as `hvdbook scale`. They do not affect training.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import fcntl
import gzip
import itertools
import json
import math
import os
import signal
import sys
import time
import warnings
import zlib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import horovod.torch as hvd
import lightning
import numpy as np
import torch
from horovod.common.exceptions import HorovodInternalError
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Optimizer
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics import Accuracy, Metric

CHECKPOINT = "checkpoint.ckpt"


def main() -> None:
    args = parse_args()
    warnings.filterwarnings("ignore", "Checkpoint directory .* is not empty")  # the logs are there
    saver = ModelCheckpoint(args.output_dir, "checkpoint", enable_version_counter=False)
    trainer = build_trainer(
        args.no_cuda,
        max_epochs=args.epochs,
        accumulate_grad_batches=args.batches_per_allreduce,
        gradient_clip_val=args.clip,
        logger=CSVLogger(args.output_dir, name="logs"),
        callbacks=[saver],
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    started = max(int(os.getenv(name) or 1) for name in LAUNCHER_SIZES)
    if started > 1 and trainer.world_size == 1:
        sys.exit("Several processes were started, but Lightning sees 1. Launch with horovodrun.")
    if launched():
        torch.set_num_threads(thread_count(hvd.local_size()))
        check_launch(trainer.strategy.root_device.index)  # exits if ranks share a GPU
    if trainer.is_global_zero:
        lock_folder(args.output_dir)

    training, validation = build_loaders(args.batch_size, trainer.global_rank, trainer.world_size)
    torch.manual_seed(trainer.global_rank)  # ranks start different, until the broadcast
    model = Classifier(args.lr, args.output_dir)
    path = args.output_dir / CHECKPOINT
    path = trainer.strategy.broadcast(path if path.exists() else None)  # Horovod: rank 0 decides
    if args.resume and not path:
        trainer.print(f"No checkpoint in {args.output_dir}, so starting afresh.")
    try:
        trainer.fit(model, training, validation, ckpt_path=path, weights_only=True)
    except SIGTERMException:
        sys.exit(128 + signal.SIGTERM)  # Lightning would exit with 0, as if the job had finished
    if launched():
        check_replicas(weights_of(model))


# ---- Horovod for Lightning ----
class HorovodEnvironment(ClusterEnvironment):
    """Tells Lightning that the processes are already running, and which rank this one is."""

    creates_processes_externally = True
    main_address = ""  # Horovod makes its own connections
    main_port = 0
    global_rank = staticmethod(hvd.rank)
    world_size = staticmethod(hvd.size)
    local_rank = staticmethod(hvd.local_rank)
    node_rank = staticmethod(hvd.cross_rank)

    def __init__(self) -> None:
        hvd.init()
        rank_zero_only.rank = hvd.rank()  # otherwise every rank's logger would write

    @staticmethod
    def detect() -> bool:
        return launched()

    def set_world_size(self, size: int) -> None:
        """Do nothing, because the launcher sets the world size."""

    def set_global_rank(self, rank: int) -> None:
        """Do nothing, because the launcher sets the rank."""


class HorovodStrategy(ParallelStrategy):
    """Use it with Trainer(devices=1), because each process drives one device."""

    strategy_name = "horovod"
    is_distributed = True

    def __init__(self) -> None:
        super().__init__(cluster_environment=HorovodEnvironment())

    @property
    def root_device(self) -> torch.device:
        device = self.parallel_devices[0]
        if device.type != "cuda":
            return device
        return torch.device("cuda", self.local_rank % torch.cuda.device_count())

    @property
    def distributed_sampler_kwargs(self) -> dict:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def model_to_device(self) -> None:
        self.model.to(self.root_device)

    def setup(self, trainer: lightning.Trainer) -> None:
        super().setup(trainer)
        copy_from_rank_0([*self.model.parameters(), *self.model.buffers()])
        # Horovod: torchmetrics syncs through torch.distributed, and would cover only one rank.
        for metric in self.model.modules():
            if isinstance(metric, Metric):  # mark: metric-sync
                metric.dist_sync_fn = gather
                metric.distributed_available_fn = launched

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        """Average before Lightning unscales, clips and steps. No optimizer is wrapped."""
        module = self.lightning_module
        if module.automatic_optimization and module.trainer.fit_loop._should_accumulate():
            return
        # Horovod: all ranks must send the same tensors, even if a rank's batch skipped a layer.
        has_gradient = [float(weight.grad is not None) for weight in module.parameters()]
        is_used = hvd.allreduce(torch.tensor(has_gradient), name="used").tolist()
        handles = []
        for name, weight in itertools.compress(module.named_parameters(), is_used):
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            if gradient.dtype == torch.bfloat16:  # which stock Horovod cannot reduce
                gradient = gradient.float()
            handle = hvd.allreduce_async(gradient.contiguous(), name=name)
            handles.append((weight, handle))
        for weight, handle in handles:
            weight.grad = torch.empty_like(weight).copy_(hvd.synchronize(handle))

    def on_validation_start(self) -> None:
        """BatchNorm's statistics differ by rank. Validate with rank 0's, which are saved."""
        super().on_validation_start()
        copy_from_rank_0(self.model.buffers())

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict:
        """Only rank 0 reads the checkpoint, so no shared disk is needed."""
        try:
            saved = super().load_checkpoint(path, *args, **kwargs) if self.is_global_zero else None
        except Exception as error:  # a corrupt file can raise any exception
            sys.exit(f"Cannot read {path}: {error}")
        return self.broadcast(saved)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor
        name = getattr(reduce_op, "name", reduce_op or "sum").lower()  # a string or a ReduceOp
        each = self.all_gather(tensor)
        if name in ("mean", "avg"):
            return each.sum(0) / self.world_size
        reductions = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}
        return reductions[name](each, dim=0)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> Any:
        if sync_grads:
            return hvd.allgather(tensor[None].contiguous())
        return torch.stack(gather(tensor))

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return hvd.broadcast_object(obj, src, name="broadcast")

    def barrier(self, name: str | None = None) -> None:
        hvd.barrier()


def copy_from_rank_0(tensors: Iterable[torch.Tensor]) -> None:
    """Broadcast as bytes, because stock Horovod rejects bool, bfloat16 and channels_last."""
    for number, tensor in enumerate(tensors):
        flat = tensor.detach().reshape(-1).contiguous()
        received = hvd.broadcast(flat.view(torch.uint8), 0, name=f"state.{number}")
        tensor.detach().copy_(received.view(tensor.dtype).view(tensor.shape))


def gather(tensor: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
    """Gather every rank's tensor, of any type and shape."""
    tensors = hvd.allgather_object(tensor.detach().cpu(), "gather")
    return [each.to(tensor.device) for each in tensors]


def launched() -> bool:
    """Whether this process was started by horovodrun, mpirun, or srun with MPI."""
    return any(map(os.getenv, ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")))


def build_trainer(no_cuda: bool, **options: Any) -> lightning.Trainer:
    cuda = torch.cuda.is_available() and not no_cuda and (hvd.cuda_built() or not launched())
    strategy = HorovodStrategy() if launched() else "auto"
    accelerator = "cuda" if cuda else "cpu"
    return lightning.Trainer(strategy=strategy, accelerator=accelerator, devices=1, **options)


# ---- Ordinary Lightning ----
class Classifier(lightning.LightningModule):
    def __init__(self, lr: float, folder: Path) -> None:
        super().__init__()
        self.network = build_model()
        self.lr = lr
        self.folder = folder
        self.accuracy = Accuracy("multiclass", num_classes=10)

    def configure_optimizers(self) -> Optimizer:
        return SGD(self.parameters(), lr=self.lr, momentum=0.9)

    def on_train_start(self) -> None:
        # Horovod: scale the learning rate with the global batch. This is done here because a
        # checkpoint restores its own learning rate.
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.lr * self.trainer.world_size * self.trainer.accumulate_grad_batches

    def training_step(self, batch: list, index: int) -> torch.Tensor:
        images, labels = batch
        loss = cross_entropy(self.network(images), labels)
        self.log("train_loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch: list, index: int) -> None:
        images, labels = batch
        logits = self.network(images)
        self.accuracy.update(logits, labels)
        self.log("val_loss", cross_entropy(logits, labels), sync_dist=True)
        self.log("val_accuracy", self.accuracy)

    def on_train_epoch_end(self) -> None:
        # Horovod: reading the metrics runs an allreduce, so all ranks must do it, before the `if`.
        logged = {key: value.item() for key, value in self.trainer.callback_metrics.items()}
        if self.trainer.is_global_zero:
            metrics = {"epoch": self.current_epoch + 1, "world_size": self.trainer.world_size}
            log_epoch(self.folder, metrics | dict(sorted(logged.items())))


class EachOnce(DistributedSampler):
    """Yields each validation sample once. Lightning's own sampler pads shards with repeats."""

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.rank, len(self.dataset), self.num_replicas))

    def __len__(self) -> int:
        return len(range(self.rank, len(self.dataset), self.num_replicas))


def build_loaders(batch_size: int, rank: int, size: int) -> tuple[DataLoader, DataLoader]:
    """The training loader and the validation loader."""
    training = TensorDataset(*load_tensors("train", "cpu"))
    validation = TensorDataset(*load_tensors("t10k", "cpu"))
    if size * batch_size > len(training):
        sys.exit(f"{size} x {batch_size} is more than all samples. Lower --batch-size.")
    # With an explicit sampler, a single process sees the same order as several do.
    sampler = DistributedSampler(training, size, rank, drop_last=True)
    return (
        DataLoader(training, batch_size, sampler=sampler, drop_last=True),
        DataLoader(validation, 256, sampler=EachOnce(validation, size, rank)),
    )


def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def parse_args() -> Namespace:
    run = new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--batches-per-allreduce", type=int, default=1, help="batches to accumulate for a step")
    add("--clip", type=float, default=0, help="maximum gradient norm, or 0 for no clipping")
    add("--resume", action="store_true", help="resume from the checkpoint in --output-dir, if any")
    add("--output-dir", type=Path, default=run, help="folder for the checkpoint, metrics and logs")
    add("--epochs", type=int, default=5, help="total epochs, across resumes")
    add("--batch-size", type=int, default=64, help="samples per process in a batch")
    add("--lr", type=float, default=0.02, help="learning rate for one batch of one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    require_positive(parser, args, "epochs", "batch_size", "lr", "batches_per_allreduce")
    require_not_negative(parser, args, "clip")
    require_new_folder_or_resume(parser, args)
    return args


# ---- Support: you need not read on ----
# In the cookbook, `make examples` writes this block from scripts/support. A copy is yours to edit.

LAUNCHER_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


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


class Split(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def find_sample() -> Path:
    """Find the shipped MNIST sample, next to this script or in a parent folder."""
    for folder in Path(__file__).resolve().parents:
        if (folder / "data/mnist-sample").is_dir():
            return folder / "data/mnist-sample"
    return Path("data/mnist-sample")


def log_epoch(folder: Path, metrics: dict) -> None:
    """Print the metrics, and append them to metrics.jsonl unless it already has them."""
    if not all(map(math.isfinite, metrics.values())):
        sys.exit(f"The loss is not finite in epoch {metrics['epoch']}. Lower --lr.")
    folder.mkdir(parents=True, exist_ok=True)
    if append_metrics(folder, metrics):
        print(in_words(metrics), flush=True)


def load_digits(split: str) -> Split:
    """Flattened images scaled to [0, 1], and their labels. `split` is "train" or "t10k"."""
    folder = find_sample()
    try:
        images = gzip.decompress((folder / f"{split}-images-idx3-ubyte.gz").read_bytes())
        labels = gzip.decompress((folder / f"{split}-labels-idx1-ubyte.gz").read_bytes())
        pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784)
        digits = np.frombuffer(labels, np.uint8, offset=8)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        sys.exit(f"Cannot read {folder}: {error}. `hvdbook new` copies a recipe with its data.")
    return Split(pixels / np.float32(255), digits.astype(np.int64))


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


def in_words(metrics: dict) -> str:
    return "  ".join(f"{name} {round(value, 4)}" for name, value in metrics.items())


def load_tensors(split: str, device: torch.device | str) -> list[torch.Tensor]:
    """The images and the labels."""
    return [torch.from_numpy(array).to(device) for array in load_digits(split)]


def weights_of(model: nn.Module) -> list[np.ndarray]:
    return [weight.detach().cpu().numpy() for weight in model.parameters()]


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"{error}. Check --output-dir.")
    except HorovodInternalError as error:  # a traceback from every rank would hide the cause
        sys.exit(f"Look for another rank's message. {error}")
