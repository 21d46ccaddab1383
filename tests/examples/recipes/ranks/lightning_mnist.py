"""The recipe, whole and resumed, and its strategy on models that can be worked out by hand."""

import os

import lightning
import torch
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch.utils.data import DataLoader

from tests.examples.recipes.ranks.common import FOLDER, Torch, hvd, main, note, script

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


class Toy(lightning.LightningModule):
    """Loss (w - x)^2 / 2. Only a rank whose x is 3 uses `rare`, and none uses `idle`."""

    def __init__(self):
        super().__init__()
        start = torch.tensor(float(hvd.rank()))  # the broadcast makes it 0
        self.w, self.rare, self.idle = (torch.nn.Parameter(start.clone()) for _ in range(3))
        self.register_buffer("statistic", torch.zeros(()))
        self.register_buffer("mask", torch.tensor([hvd.rank() == 0]), persistent=False)
        odd = torch.full((1, 2, 2, 2), float(hvd.rank()), dtype=torch.bfloat16)
        self.odd = torch.nn.Parameter(odd.to(memory_format=torch.channels_last))
        self.seen = torchmetrics.CatMetric()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, x):
        self.statistic += x[0]
        return (self.w - x[0]) ** 2 / 2 - (self.odd * x[0]).sum() + (-self.rare if x[0] == 3 else 0)

    def on_before_optimizer_step(self, optimizer):
        self.idle_grad = self.idle.grad

    def validation_step(self, x):
        self.seen.update(x.repeat(1 + hvd.rank()))  # of unequal length
        for name in ("sum", "mean", "max", "min"):
            self.log(name, x[0], reduce_fx=name, sync_dist=True, batch_size=1)
        self.log("statistic", self.statistic, sync_dist=True, batch_size=1)

    def on_validation_epoch_end(self):
        self.gathered = self.seen.compute().tolist(), self.all_gather(hvd.rank()).tolist()


class Pair(Toy):
    """Two optimizers, stepped by hand. The first clips, and the second loss has both weights."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [torch.optim.SGD([weight], 0.1) for weight in (self.w, self.rare)]

    def training_step(self, x):
        first, second = self.optimizers()
        first.zero_grad()
        self.manual_backward((self.w - x[0]) ** 2 / 2)
        self.clip_gradients(first, 1.5, "value")
        first.step()
        second.zero_grad()
        self.manual_backward((self.rare + self.w - x[0]) ** 2 / 2)
        second.step()


def toy(kind, steps, **options):
    options |= {"use_distributed_sampler": False, "num_sanity_val_steps": 0, **QUIET}
    logger = CSVLogger(FOLDER / f"logs-of-{os.environ.get('HOROVOD_RANK', 'mpi')}")
    trainer = script.build_trainer(True, max_epochs=1, logger=logger, **options)
    early = type(trainer.strategy).__name__, trainer.global_rank, trainer.world_size
    x = [1.0 + 2 * hvd.rank()]
    trainer.fit(model := kind(), DataLoader(x * steps), DataLoader(x))
    logged = {name: value.item() for name, value in trainer.callback_metrics.items()}
    weights = [model.w.item(), model.rare.item(), model.idle.item()]
    seen = {"early": early, "weights": weights, "logged": logged, "gathered": model.gathered}
    return seen | {
        "idle_grad": model.idle_grad,
        "odd": [model.mask.item(), model.odd.mean().item()],
    }


toys = {"plain": toy(Toy, 2), "pair": toy(Pair, 1)}
toys["accumulated"] = toy(Toy, 4, accumulate_grad_batches=2)
toys["clipped"] = toy(Toy, 1, gradient_clip_val=1.5, gradient_clip_algorithm="value")
note("toys", **toys)

FLAGS = "--batch-size", 250, "--batches-per-allreduce", 2, "--clip", 0.3
writes = []
log_epoch = script.adapters.log_epoch
script.adapters.log_epoch = lambda *a: writes.append("metrics") or log_epoch(*a)
save = TorchCheckpointIO.save_checkpoint
TorchCheckpointIO.save_checkpoint = lambda *a, **k: writes.append("checkpoint") or save(*a, **k)
seen = Torch()
main("whole", *FLAGS, "--epochs", 2)
seen.note("whole", writes=list(writes))

# No shared disk: rank 1 has a folder of its own, which holds no checkpoint.
main(folder := f"parts-of-{hvd.rank()}", *FLAGS, "--epochs", 1)
seen = Torch()
main(folder, *FLAGS, "--epochs", 2, "--resume")
seen.note("resumed")
