"""What --weights and --evaluate do in every framework."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from hvd_utils import formats, metrics, ranks
from hvd_utils.files import using
from hvd_utils.folder import append_metrics, has_epochs, lock_folder
from hvd_utils.run import ADVICE

T = TypeVar("T")


def with_weights(args: Namespace, task: Callable[[], T]) -> T:
    """Run a task that reads --weights, on rank 0. If the file is bad, all ranks exit."""
    return ranks.on_rank_0(using(args.weights)(task), "saved weights")


def classes_to_score(args: Namespace, read_record: Callable[[Path], dict]) -> list[str]:
    """With --evaluate, the class names stored in --weights. A bad file fails here, early."""
    if not args.weights:
        return []
    classes = with_weights(args, lambda: formats.about(read_record(args.weights)).get("classes"))
    return classes if classes and args.evaluate else []


def matching_weights(ours: dict, theirs: dict, classes: int, args: Namespace) -> set[str]:
    """Given shapes by name, the weights to load: all of them, except a head for other classes."""
    differing = {name for name in ours | theirs if ours.get(name) != theirs.get(name)}
    not_of_the_head = [name for name in differing if classes not in ours.get(name, ())]
    if not_of_the_head:
        first = min(not_of_the_head)
        raise ValueError(f"it is not a {args.model}: {first} does not fit. Check --model.")
    if differing and args.evaluate:
        raise ValueError(f"it is not for {classes} classes. Name its classes with --train-dir.")
    if differing:
        ranks.log(f"Fine-tuning {args.weights} with a new head for {classes} classes.")
    return ours.keys() - differing


def log_evaluation(folder: Path, evaluate: Callable[[], dict]) -> None:
    """Evaluate on all ranks. Print the metrics, and append them to the folder's metrics.jsonl."""
    ranks.on_rank_0(partial(open_folder, folder), "folder")
    scores = metrics.plain(evaluate())
    metrics.check_losses(scores)
    ranks.log(metrics.in_words(scores))
    ranks.on_rank_0(partial(append_metrics, folder, metrics.plain(scores, missing=True)), "report")


def open_folder(folder: Path) -> None:
    lock_folder(folder)
    with using(folder, ADVICE):
        if has_epochs(folder) or any(folder.glob("checkpoint*")):
            raise FileExistsError("it holds a training run")
    ranks.log(f"Writing to {folder}")
