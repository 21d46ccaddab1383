"""The recipe on a tiny model whose file only rank 0 has. One process then scores the saved EMA."""

import importlib
from copy import deepcopy

import numpy as np
import timm
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import cross_entropy

from tests.examples.recipes.ranks.common import FOLDER, after, hvd, load, main, note

prepare_image = importlib.import_module("hvd_utils.images.prediction").prepare_image
MODEL = "test_resnet.r160_in1k"
FLAGS = "--model", MODEL, "--image-size", 32, "--batch-size", 4, "--workers", 0, "--lr", 0.003
FLAGS += "--epochs", 2, "--train-dir", FOLDER / "train", "--val-dir", FOLDER / "val"
# As in the EMA classes that are not modules: it is saved, but its statistics are not averaged.
NO_MODULE = """
from types import SimpleNamespace
methods = {name: getattr(ema.module, name) for name in ("state_dict", "load_state_dict")}
state["ema"] = SimpleNamespace(**methods)
"""
SIGTERM = """
import signal
run.stop_vote.interval = 1  # vote after every step, so that the run stops at a known one
if run.updates == 6 and hvd.rank() == 1:
    signal.raise_signal(signal.SIGTERM)
"""


def write_images(split, count):
    rng = np.random.default_rng(count)
    for number in range(count):
        colour = rng.integers(100, size=3) + 100 * np.eye(3)[number % 3]
        pixels = colour + rng.integers(50, size=(40, 48, 3))
        path = FOLDER / split / ("red", "green", "blue")[number % 3] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(path)


@torch.no_grad()
def saved_loss(path):
    """From what the checkpoint records, and nothing else."""
    saved = torch.load(path)
    about = saved["about"]
    name = about["model"].removeprefix("timm/")
    model = timm.create_model(name, num_classes=len(about["classes"])).eval()
    model.load_state_dict(saved["ema"])
    files = sorted(FOLDER.glob("val/*/*.png"))
    images = torch.tensor(np.concatenate([prepare_image(file, about) for file in files]))
    labels = torch.tensor([about["classes"].index(file.parent.name) for file in files])
    return cross_entropy(model(images.permute(0, 3, 1, 2)), labels).item()


def run(name, *flags, edit=None):
    load(edit)
    emas = []
    after("ModelEmaV3", lambda ema, *_, **__: emas.append((ema.module, deepcopy(ema.module))))
    try:
        main(name, *FLAGS, *flags)
    except SystemExit as stop:
        note(f"{name}-exit", code=stop.code)
        return
    ((ema, at_first),) = emas
    pretrained = torch.load(FOLDER / "weights-0.pt")["conv1.0.weight"]
    board = EventAccumulator(str(FOLDER / name / "tensorboard")).Reload()
    note(
        name,
        last=saved_loss(FOLDER / name / "checkpoint.pt"),
        best=saved_loss(FOLDER / name / "checkpoint-best.pt"),
        statistics=ema.bn1.running_mean.tolist(),
        board=[(event.step, event.value) for event in board.Scalars("val_loss")],
        is_pretrained=torch.equal(at_first.conv1[0].weight, pretrained),
    )


hvd.init()
if hvd.rank() == 0:
    write_images("train", 41)
    write_images("val", 13)
    torch.manual_seed(0)
    torch.save(timm.create_model(MODEL).state_dict(), FOLDER / "weights-0.pt")
hvd.barrier()
weights = "--weights", FOLDER / f"weights-{hvd.rank()}.pt"
run("right", *weights)
run("own-statistics", *weights, edit=lambda copy: copy.after("state = {", NO_MODULE))
run("resumed", *weights, edit=lambda copy: copy.after("train: ema.update", SIGTERM))
run("resumed", *weights, "--resume")
run("no-network")
