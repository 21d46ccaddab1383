"""The recipe against plain PyTorch on unpadded samples; then stopped and resumed."""

import contextlib
import copy
import itertools
import math

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import cross_entropy

from tests.examples.recipes.ranks.common import (
    FOLDER,
    after,
    arrays,
    hvd,
    load,
    main,
    note,
    script,
)
from tests.support.mlp import distance

# Adam makes a full step of a gradient that is all rounding error, so float32 cannot be compared.
torch.set_default_dtype(torch.float64)
TEXT = FOLDER / "text.txt"
FLAGS = "--data", TEXT, "--width", 8, "--layers", 1, "--epochs", 2, "--batch-size", 2, "--clip", 0.3
STEP = 3 * 2 * 2


class Stop(Exception):
    pass


def run(name, *flags, edit=None, stop_at=None, val_losses=None):
    """Returns the first model, the last one, and the samples of each step."""
    load(edit)
    script.export_the_best = lambda *_: None
    models, steps = [], []
    after("build_model", lambda model, _: models.extend([copy.deepcopy(model), model]))

    def stepped(_, model, optimizer, samples, args):
        steps.append(samples)
        if len(steps) == stop_at:
            raise Stop

    def evaluated(scores, model, *_):
        scores["val_loss"] = val_losses.pop(0)
        models.append(copy.deepcopy(model))

    after("take_step", stepped)
    if val_losses:
        after("evaluate", evaluated)
    with contextlib.suppress(Stop):
        main(name, *FLAGS, *flags)
    steps = [list(itertools.chain(*parts)) for parts in zip(*hvd.allgather_object(steps))]
    return hvd.broadcast_object(models[0]), models[1:], steps


def mean_loss(model, samples):
    logits = [model(torch.tensor([[256, *sample[:-1]]]))[0] for sample in samples]
    return cross_entropy(torch.cat(logits), torch.tensor(list(b"".join(samples))))


def one_process(model, steps, text):
    """Returns each step's loss and the gradient's norm."""
    groups = [
        {"params": [each], "weight_decay": 0.1 * (each.dim() == 2)} for each in model.parameters()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    losses, norms = [], []
    for number, samples in enumerate(steps):
        epoch, step = divmod(number, len(steps) // 2)
        share = (epoch + (step + 0.5) * STEP / len(text.training)) / 2
        factor = (
            share / 0.25 if share < 0.25 else math.cos((share - 0.25) / 0.75 * math.pi / 2) ** 2
        )
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * factor
        optimizer.zero_grad()
        losses.append(mean_loss(model, samples))
        losses[-1].backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3).item())
        optimizer.step()
    return [loss.item() for loss in losses], norms


def by_own_tokens(copy):
    return copy.replace("divisor = tokens", "divisor = my_tokens")


for name, edit in {"right": None, "own-tokens": by_own_tokens}.items():
    plain, (ours,), steps = run(name, "--dropout", 0, "--warmup", 0.25, edit=edit)
    start, text = arrays(plain.parameters()), script.load_text(TEXT)
    losses, norms = one_process(plain, steps, text)
    note(
        name,
        distance=distance(arrays(ours.parameters()), arrays(plain.parameters()), start),
        steps=steps,
        training=text.training,
        losses=losses,
        norms=norms,
        val_loss=mean_loss(plain, text.validation).item(),
    )

DROPOUT = "--dropout", 0.2, "--save-interval", 4
for name, edit in {
    "resumed": None,
    "no-seed": lambda copy: copy.remove("train_epoch: manual_seed"),
}.items():
    start, (unbroken,), _ = run(f"{name}-unbroken", *DROPOUT, edit=edit)
    run(name, *DROPOUT, edit=edit, stop_at=7)
    _, (resumed,), steps = run(name, *DROPOUT, "--resume", edit=edit)
    board = EventAccumulator(str(FOLDER / name / "tensorboard")).Reload()
    weights = (arrays(model.parameters()) for model in (resumed, unbroken, start))
    logged = [event.step for event in board.Scalars("train_loss")]
    note(name, distance=distance(*weights), steps=len(steps), logged=logged)

_, (_, *epochs), _ = run("best", "--epochs", 3, val_losses=[3.0, 1.0, 2.0])
best = arrays(torch.load(FOLDER / "best/best.pt").values())
note(
    "best", distance=distance(best, arrays(epochs[1].parameters()), arrays(epochs[2].parameters()))
)
