"""The logs and checkpoints of a language model's run, whose loss is a mean over tokens."""

from __future__ import annotations

import math
import sys
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from torch import nn
from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter

from hvd_utils import ranks
from hvd_utils.files import using
from hvd_utils.formats import FORMAT, check_resumable
from hvd_utils.pytorch.files import read_torch, save_torch
from hvd_utils.pytorch.recipes import momentum_of
from hvd_utils.pytorch.training import restore_optimizer
from hvd_utils.recipes import log_epoch

CHECKPOINT = "checkpoint.pt"
BEST = "best.pt"


@dataclass
class Progress:
    """The job's progress. It is the same on all ranks, and is saved with the weights."""

    text_checksum: int
    steps: int = 0
    history: list[dict] = field(default_factory=list)  # the metrics of each finished epoch
    samples: int = 0  # this and the next two are sums over the epoch so far
    tokens: int = 0
    loss: float = 0.0


class TextRun:
    """All ranks track the progress. Only rank 0 reads and writes the folder."""

    def __init__(self, folder: Path, model: nn.Module, optimizer: Optimizer, text_checksum: int):
        self.folder = folder
        self.model = model
        self.optimizer = optimizer
        moments, progress = ranks.on_rank_0(partial(self.load, text_checksum), "saved")
        restore_optimizer(optimizer, moments)
        self.progress = progress
        if ranks.rank() == 0:  # purge_step hides what a stopped run logged after its checkpoint
            self.board = SummaryWriter(folder / "tensorboard", purge_step=progress.steps + 1)

    def add_step(self, samples: int, loss: float, tokens: int, rate: float) -> None:
        progress = self.progress
        if not math.isfinite(loss):
            sys.exit(f"The loss is not finite in step {progress.steps + 1}. Lower --lr.")
        progress.steps += 1
        progress.samples += samples
        progress.tokens += tokens
        progress.loss += loss
        if ranks.rank() == 0:
            self.board.add_scalar("train_loss", loss / tokens, progress.steps)
            self.board.add_scalar("learning_rate", rate, progress.steps)

    def end_epoch(self, scores: dict) -> None:
        progress = self.progress
        if not progress.history:
            self.save()  # --resume refuses a best.pt that has no checkpoint beside it
        is_the_best = all(scores["val_loss"] < line["val_loss"] for line in progress.history)
        metrics = {"epoch": len(progress.history) + 1, "world_size": ranks.size()}
        progress.history.append(metrics | {"train_loss": progress.loss / progress.tokens} | scores)
        progress.samples = 0
        progress.tokens = 0
        progress.loss = 0.0
        if ranks.rank() == 0:
            self.board.add_scalar("val_loss", scores["val_loss"], progress.steps)
            if is_the_best:
                save_torch(self.model.state_dict(), self.folder / BEST)
            self.save()
            log_epoch(self.folder, progress.history[-1])

    def save(self) -> None:
        if ranks.rank() != 0:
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
        save_torch(content, self.folder / CHECKPOINT, checksum=True)

    def close(self) -> None:
        if ranks.rank() == 0:
            self.board.close()

    def load(self, text_checksum: int) -> tuple[dict, Progress]:
        """Load the weights. Return the optimizer's state and the job's progress."""
        path = self.folder / CHECKPOINT
        if not path.exists():
            ranks.log(f"No checkpoint in {self.folder}, so starting afresh.")
            return {}, Progress(text_checksum)
        with using(path, "Resume with the same text and model, or change --output-dir."):
            saved = read_torch(path)
            check_resumable(path, saved)
            progress = Progress(**saved["progress"])
            if progress.text_checksum != text_checksum:
                raise ValueError("it was trained on another text")
            self.model.load_state_dict(saved["model"])
        for metrics in progress.history:  # the job may have died before logging these
            log_epoch(self.folder, metrics)
        ranks.log(f"Resuming {progress.samples} samples into epoch {len(progress.history) + 1}.")
        return saved["optimizer"], progress
