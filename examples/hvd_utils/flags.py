"""The defaults and the limits of the flags that the scripts have in common."""

from __future__ import annotations

import os
import sys
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

POSITIVE = (
    "epochs",
    "steps_per_epoch",
    "batch_size",
    "val_batch_size",
    "batches_per_allreduce",
    "image_size",
    "log_interval",
    "lr",
)
NOT_NEGATIVE = ("warmup_epochs", "momentum", "wd", "seed", "workers")


def script_name() -> str:
    return Path(sys.argv[0]).stem


def new_run_folder() -> str:
    now = time.strftime("%Y%m%d-%H%M%S")
    return f"runs/{script_name()}-{now}-{os.getpid()}"


def find_sample(script: str, name: str) -> Path:
    """Find one of the shipped samples of data, beside the script or in a folder above it."""
    for folder in Path(script).resolve().parents:
        if (folder / "data" / name).is_dir():
            return folder / "data" / name
    return Path("data", name)


def check_flags(parser: ArgumentParser, args: Namespace) -> None:
    """Check those of the common flags that the script has."""
    given = {name: value for name, value in vars(args).items() if value is not None}
    require_positive(parser, args, *(name for name in POSITIVE if name in given))
    require_not_negative(parser, args, *(name for name in NOT_NEGATIVE if name in given))
    if given.get("momentum", 0) >= 1:
        parser.error("--momentum must be below 1")
    if given.get("seed", 0) >= 2**31:
        parser.error("--seed must be below 2**31")
    if given.get("resume"):
        require_folder_to_resume(parser, args)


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
    is_default = args.output_dir == Path(parser.get_default("output_dir"))
    if not is_default or not args.output_dir.name.endswith(f"-{os.getpid()}"):
        return
    checkpoints = Path("runs").glob("*/checkpoint.*")
    ours = [path for path in checkpoints if path.parent.name.startswith(f"{script_name()}-")]
    if not ours:
        parser.error("--resume needs --output-dir, the folder of the run to continue")
    newest = max(ours, key=os.path.getmtime).parent
    parser.error(f"--resume needs --output-dir. For the newest run, add: --output-dir {newest}")
