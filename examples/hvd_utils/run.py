"""A training run: how far it has come, its metrics, and when its checkpoints are written.

Only rank 0 reads and writes the output folder, so the hosts need no shared disk. Each framework has
a subclass, which knows its tensors and its kind of file.
"""

from __future__ import annotations

import filecmp
import shutil
import sys
import time
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np

from hvd_utils import formats, metrics, preemption, ranks
from hvd_utils.files import using, write_safely
from hvd_utils.folder import append_metrics, has_epochs, lock_folder
from hvd_utils.guards import check_replicas

Batch = TypeVar("Batch")
ADVICE = "Fix that, or change --output-dir."
SECONDS_AT_RISK = 60  # with more unsaved training than this, save before validating too


class BaseRun(ABC):
    """Starts a run in args.output_dir or, with args.resume, continues the one that is there.

    An epoch has `steps_per_epoch` optimizer steps. `about` is stored for programs that use the
    model later. The best checkpoint is the one whose metric `monitor` is at its "min" or "max".
    """

    SUFFIX: str  # of the checkpoints' names

    def __init__(self, args: Namespace, steps_per_epoch: int, about: dict, monitor: str, mode: str):
        if mode not in ("min", "max"):
            raise ValueError(f'mode must be "min" or "max", and not {mode!r}')
        self.args = args
        self.steps_per_epoch = steps_per_epoch
        self.about = metrics.plain(about)
        self.monitor = monitor
        self.mode = mode
        accumulated = getattr(args, "batches_per_allreduce", 1)
        self.global_batch = ranks.size() * args.batch_size * accumulated

        self.folder: Path = ranks.gather(args.output_dir, "folder")[0]  # the defaults differ
        self.path = self.folder / f"checkpoint{self.SUFFIX}"
        self.best_path = self.folder / f"checkpoint-best{self.SUFFIX}"
        self.previous_path = self.folder / f"previous-checkpoint{self.SUFFIX}"
        saved = ranks.on_rank_0(self.open_folder, "checkpoint")
        self.saved_about = formats.about(saved)
        self.metrics: dict = saved.get("metrics", {"epoch": 0, "step": 0})  # of the last epoch
        self.best: dict = saved.get("best", {})
        self.start_at(saved.get("position", {}))
        self.restore(saved)
        if self.epoch and "position" not in saved:  # the job may have died just after saving
            if not self.best:  # formats 1 and 2 name none
                self.note_if_best()
            ranks.on_rank_0(self.report_epoch, "report")
        self.saved_at = time.perf_counter()
        self.stop_vote = preemption.StopVote()

    # ---- What differs between the frameworks ----
    @abstractmethod
    def write(self, record: dict) -> None:
        """On rank 0: write the training state and the record to self.path, with write_safely."""

    @abstractmethod
    def read(self) -> dict:
        """On rank 0: load the weights from self.path. Return the rest, to be sent to all ranks."""

    @abstractmethod
    def restore(self, saved: dict) -> None:
        """On all ranks: take up what `read` returned, which is empty in a new run."""

    @abstractmethod
    def weights(self) -> Iterable[np.ndarray]:
        """The weights, which must be finite and the same on all ranks."""

    @abstractmethod
    def average_statistics(self) -> None:
        """BatchNorm's running statistics have no gradients, so they need their own average."""

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Seed dropout and augmentation."""

    @abstractmethod
    def learning_rates(self) -> list[float]:
        """Those that the next step will use, for each group of parameters."""

    # ---- Progress ----
    @property
    def epoch(self) -> int:
        """The number of finished epochs. `step` is the number of finished steps in the next one."""
        return self.metrics["epoch"]

    @property
    def progress(self) -> float:
        """The epochs that are done, with the fraction of this one."""
        return self.epoch + self.step / self.steps_per_epoch

    def start_at(self, position: dict) -> None:
        """A position counts samples, so that it holds for any number of ranks."""
        self.step: int = min(position.get("samples", 0) // self.global_batch, self.steps_per_epoch)
        self.updates: int = position.get("updates", self.metrics["step"])  # in all epochs
        self.rates: list[float] = position.get("rates", [])  # of the latest step
        self.seconds: float = position.get("seconds", 0.0)
        # The means are over batches, which may have had another size.
        weight = position.get("batch_size", self.args.batch_size) / self.args.batch_size
        self.means = metrics.Means(position.get("means", {}), weight / ranks.size())

    # ---- An epoch ----
    def steps(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the batches of this epoch's remaining steps. After SIGTERM, save and exit."""
        self.begin_training()
        iterator = iter(batches)
        self.seed_step()
        for batch in iterator:
            self.begin_step()
            yield batch
            self.end_step()

    def begin_training(self) -> None:
        self.started = time.perf_counter() - self.seconds
        self.seed_step()

    def seed_step(self) -> None:
        self.seed(self.seed_of(self.step))

    def seed_of(self, step: int) -> int:
        """Each rank draws other random numbers, and draws the same ones again after a resume."""
        place = [self.args.seed, self.epoch, step, ranks.rank()]
        return int(np.random.SeedSequence(place).generate_state(1)[0] >> 1)

    def begin_step(self) -> None:
        self.rates = self.learning_rates()

    def add(self, **values: Any) -> None:
        """Note one batch's metrics. The epoch's metrics are their means over batches and ranks."""
        self.means.add(**values)

    def metrics_so_far(self) -> dict:
        """This rank's, in this epoch."""
        return self.means.local()

    def end_step(self) -> None:
        self.step += 1
        self.updates += 1
        if self.step % self.args.log_interval == 0:
            so_far = self.metrics_so_far()
            metrics.check_losses(so_far)
            metrics.show_progress(self.epoch + 1, self.step, self.steps_per_epoch, so_far)
        if self.stop_vote.after_step():
            self.average_statistics()
            self.save_position()
            self.stop(f"Saved after step {self.step} of epoch {self.epoch + 1}.")
        self.seed_step()

    def end_training(self) -> dict:
        """Average the training metrics and BatchNorm's statistics over the ranks."""
        training = self.means.over_ranks()
        metrics.check_losses(training)
        now = time.perf_counter()
        seconds, unsaved = ranks.gather((now - self.started, now - self.saved_at), "seconds")[0]
        self.average_statistics()
        if unsaved > SECONDS_AT_RISK:  # validation may outlast a scheduler's grace period
            ranks.on_rank_0(self.keep_previous, "previous")
            self.save_position()
        return training | {"images_per_second": round(self.step * self.global_batch / seconds, 1)}

    def check_validation(self, values: dict) -> None:
        """Exit if a loss is not finite. A save from before this validation is taken back."""
        try:
            metrics.check_losses(metrics.plain(values))
        except SystemExit:
            if ranks.rank() == 0 and self.previous_path.exists():
                self.previous_path.replace(self.path)
            raise

    def end_epoch(self, values: dict) -> None:
        """Print and log the metrics, whatever their names, and save the checkpoints."""
        self.check_validation(values)
        counts = {"epoch": self.epoch + 1, "step": self.updates, "world_size": ranks.size()}
        self.metrics = counts | self.rate_metrics() | metrics.plain(values, missing=True)
        self.start_at({})
        self.note_if_best()
        self.save()
        ranks.on_rank_0(self.report_epoch, "report")
        if self.monitor not in values:
            raise KeyError(f"monitor={self.monitor!r} is none of the metrics: {', '.join(values)}")
        if self.stop_vote.now() and self.epoch < self.args.epochs:
            self.stop(f"Saved after epoch {self.epoch}.")

    def rate_metrics(self) -> dict:
        rates = [float(f"{rate:.7g}") for rate in self.rates or self.learning_rates()]
        return {"lr": rates[0]} | ({"lr_by_group": rates} if len(set(rates)) > 1 else {})

    def stop(self, message: str) -> NoReturn:
        ranks.log(f"{message} To go on, add: --resume --output-dir {self.folder}")
        ranks.gather(None, "stopped")  # once a rank exits, the launcher kills the others
        self.stop_vote.close()
        sys.exit(preemption.STATUS)

    def finish(self) -> None:
        self.stop_vote.close()
        check_replicas(self.weights())
        ranks.log("All ranks ended with the same weights.")

    # ---- The output folder ----
    def open_folder(self) -> dict:
        lock_folder(self.folder)
        with using(self.path, ADVICE):
            if self.path.exists():
                return self.open_checkpoint()
            if has_epochs(self.folder):
                raise FileNotFoundError("it is missing, though metrics.jsonl holds a run")
            if self.best_path.exists():
                raise FileNotFoundError(f"it is missing, though {self.best_path.name} is there")
        afresh = "No checkpoint, so starting afresh. " if self.args.resume else ""
        ranks.log(f"{afresh}Writing to {self.folder}")
        return {}

    def open_checkpoint(self) -> dict:
        if not self.args.resume:
            raise FileExistsError("it exists, and --resume was not given")
        saved = self.read()
        if "best" not in saved and self.best_path.exists() and not self.best_is_latest():
            raise FileExistsError(f"its run did not write the {self.best_path.name} beside it")
        ranks.log(f"Resuming from {self.path}")
        return saved

    def check_saved(self, saved: dict) -> None:
        """For `read` to call before it loads the weights."""
        formats.check_resumable(self.path, saved)
        if formats.about(saved).get("classes") != self.about.get("classes"):
            raise ValueError("it has different classes. To fine-tune it, pass it as --weights")

    def keep_previous(self) -> None:
        """Keep a copy of the checkpoint until the next one has passed its validation."""
        if self.path.exists() and not self.previous_path.exists():
            write_safely(self.previous_path, partial(shutil.copyfile, self.path))

    def save_position(self) -> None:
        position = {
            "samples": self.step * self.global_batch,
            "updates": self.updates,
            "rates": self.rates,
            "seconds": time.perf_counter() - self.started,
            "batch_size": self.args.batch_size,
            "means": self.means.state_over_ranks(),
        }
        self.save(position=position)

    def save(self, **more: dict) -> None:
        record = {
            "format": formats.FORMAT,
            "about": self.about,
            "metrics": self.metrics,
            "best": self.best,
        }

        def write() -> None:
            if not all(np.isfinite(weight).all() for weight in self.weights()):
                sys.exit("The weights are not finite. The last checkpoint is kept. Lower --lr.")
            self.write(record | more)

        ranks.on_rank_0(write, "save")
        self.saved_at = time.perf_counter()

    def note_if_best(self) -> None:
        value = self.metrics.get(self.monitor)
        if value is None:
            return
        goal = f"{self.mode} {self.monitor}"
        sign = 1 if self.mode == "max" else -1
        if self.best.get("goal", goal) != goal:
            ranks.log(f"The goal is now {goal}, so the choice of the best epoch starts afresh.")
        if self.best.get("goal") != goal or sign * value > sign * self.best["value"]:
            self.best = {"goal": goal, "value": value, "epoch": self.epoch}

    def best_is_latest(self) -> bool:
        return self.best_path.exists() and filecmp.cmp(self.path, self.best_path, shallow=False)

    def report_epoch(self) -> None:
        """Follows the saving of an epoch. Doing it twice does no harm."""
        self.previous_path.unlink(missing_ok=True)
        append_metrics(self.folder, self.metrics)
        ranks.log(metrics.in_words(self.metrics))
        if self.best.get("epoch") == self.epoch and not self.best_is_latest():
            write_safely(self.best_path, partial(shutil.copyfile, self.path))
