import functools
import json
import pickle
from pathlib import Path

import pytest

from tests.examples.edited import tasks
from tests.examples.edited.edits import ADAGRAD, ADAM, STEP, STEPS, Edited
from tests.support import idx, stock
from tests.support.jobs import PAIRED, hvdbook, write
from tests.support.recipes import metrics

GLOBAL_BATCH = 48
PEAK = 0.004
SIGTERM = "signal at"  # as a run's first flag, followed by a step
LIMIT = 0.01  # of the gradients, and well below them
# Each rank is given a folder of its own, to show which of them write.
FOLDER = 'f"{args.output_dir}/rank{hvd.rank()}'
CALLBACKS = [
    f'keras.callbacks.ModelCheckpoint({FOLDER}/" + "{{epoch}}-{{val_loss:.1f}}.keras")',
    f'keras.callbacks.ModelCheckpoint({FOLDER}/best.keras", "val_accuracy", save_best_only=True)',
    f'keras.callbacks.TensorBoard({FOLDER}/board")',
    'keras.callbacks.EarlyStopping("loss", min_delta=100, patience=2)',
]
LONE_STOP = """
def build_callbacks(args):
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, step, logs):
            if hvd.rank() == 1 and step == 1:
                self.model.stop_training = True

    return [Stop()]
"""
BAD_DATA = {
    "other-pixel": "training.images[7, 3, 3] += 200 * hvd.rank()",
    "other-order": "validation = Split(*(np.roll(each, hvd.rank(), 0) for each in validation))",
    "fewer": "training = Split(*(each[hvd.rank() :] for each in training))",
    "nan": "training.images[5, 1, 1] = [0, np.nan][hvd.rank()]",
}
ROUNDED = "mean = mean * np.float32(1 + 2e-7 * hvd.rank())"  # as another processor may have it


def compared_runs(path):
    """Those that one process makes too. Each is a name, a copy, and the flags of its runs."""
    yield "clipped", Edited(path).clipping(LIMIT), [[]]
    yield "adam", Edited(path).optimizer(ADAM), [[]]
    yield "noisy-once", Edited(path, noisy=True), [[]]
    if path.stem.endswith("mnist"):
        yield "regression", tasks.regression(path), [["--epochs", 20]]


def other_runs(path):
    yield "plain", Edited(path), [[]]
    noisy = Edited(path, noisy=True).optimizer(ADAM).plateau()
    yield "unbroken", noisy, [["--epochs", 6]]
    yield "resumed", noisy, [["--epochs", 2], ["--epochs", 4], ["--epochs", 6]]
    stops = [[SIGTERM, step, "--epochs", 6] for step in (2, STEPS + 1, 3 * STEPS, 0)]
    yield "preempted", noisy, stops
    warm = ["--warmup-epochs", 2]
    doubled = ["--lr", PEAK]
    halving = Edited(path).halving()
    yield "halving", halving, [[*warm, "--epochs", 3], [*warm, *doubled, "--epochs", 5]]
    yield "other-optimizer", Edited(path), [[]]
    yield "other-optimizer", Edited(path).optimizer(ADAGRAD), [["--epochs", 2]]
    if path.stem.startswith("pytorch"):
        cosine = Edited(path).scheduler("CosineAnnealingLR(optimizer, args.epochs)")
        yield "longer", cosine, [["--epochs", 2], ["--epochs", 4]]
        own = "main.own = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)"
        second = Edited(path).before("main: schedule = ", own)
        yield "second-scheduler", second.after(STEP[second.kind], "main.own.step()"), [[]]
        cycle = "torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 3 * len(sampler))"
        one_cycle = Edited(path).replace("main: schedule = ", f"schedule = {cycle}")
        yield "one-cycle", one_cycle, [["--epochs", 3]]
        earlier = Edited(path).scheduler("ExponentialLR(optimizer, 0.5)")
        decay = "schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)"
        yield "moved", earlier, [["--epochs", 2]]
        yield "moved", Edited(path).replace("main: schedule = ", decay), [["--epochs", 3]]
        chain = "[torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for _ in range(2)]"
        chained = Edited(path).scheduler(f"ChainedScheduler({chain})")
        yield "chained", chained, [["--epochs", 2], ["--epochs", 3]]
        yield "one-cycle-preempted", one_cycle, [[SIGTERM, 6, "--epochs", 3], ["--epochs", 3]]
    if path.stem.startswith("keras"):
        softmax = Edited(path).within("build_model", r"Dense\(\d+", r'\g<0>, "softmax"')
        yield "softmax", softmax, [[]]
        yield "callbacks", Edited(path).callbacks(*CALLBACKS), [["--epochs", 2], ["--epochs", 9]]
        yield "lone-stop", Edited(path).functions(LONE_STOP), [["--epochs", 9]]
        decay = f"(keras.optimizers.schedules.ExponentialDecay(lr, {STEPS}, 0.5, staircase=True),"
        own = Edited(path).within("build_optimizer", r"\(lr,", decay)
        yield "own-schedule", own, [["--epochs", 2], ["--epochs", 3]]
    elif path.stem.endswith("mnist"):
        yield "groups", Edited(path).frozen_bias(), [[*warm, "--epochs", 2]]
    if path.stem.endswith("mnist"):
        yield "dictionary", tasks.dictionary(path), [[]]
        yield "ema", tasks.ema(path), [["--epochs", 3]]
        legs = [[], [SIGTERM, STEPS + 2, "--epochs", 3], ["--epochs", 3]]
        yield "ema-resumed", tasks.ema(path), legs
        yield "typo", Edited(path).before("evaluate: return", "print(undefined)"), [[]]
        yield "rounded", Edited(path).data(ROUNDED), [[]]
        for name, change in BAD_DATA.items():
            yield name, Edited(path).data(change), [[]]


class Results:
    def __init__(self, folder, ranks):
        self.folder = folder
        self.ranks = ranks

    def notes(self, name):
        paths = [self.folder / f"{name}-{rank}.pickle" for rank in range(self.ranks)]
        return [pickle.loads(path.read_bytes()) for path in paths]

    def metrics(self, name):
        assert [note["error"] for note in self.notes(name)] == [None] * self.ranks
        return metrics(self.folder / name)


def launch(script, folder, ranks, runs, horovod=""):
    flags = ["--no-cuda", "--resume", "--epochs", 1, "--warmup-epochs", 0]
    flags += ["--batch-size", GLOBAL_BATCH // ranks, "--lr", PEAK / ranks]
    if script.path.stem.endswith("mnist"):
        for name, array in idx.sample(STEPS * GLOBAL_BATCH + 1).items():
            (folder / name).write_bytes(idx.encode(array))
        flags += ["--data-dir", folder]
    else:
        flags += ["--synthetic", "--image-size", 8, "--steps-per-epoch", STEPS, "--workers", 0]
        flags += ["--lr-mode", "constant"]
    plan = {"folder": str(folder), "horovod": str(horovod), "runs": []}
    for name, copy, legs in runs:
        path = copy.save(folder / f"copy{len(plan['runs'])}.py")
        for leg in legs:
            step, more = (leg[1], leg[2:]) if SIGTERM in leg else (0, leg)
            words = list(map(str, [*flags, "--output-dir", folder / name, *more]))
            plan["runs"].append(
                {"name": name, "path": str(path), "flags": words, "signal_at": step}
            )
    program = Path(__file__).with_name("ranks.py")
    words = ["run", program, "--framework", script.framework, "-np", ranks]
    plan_path = write(folder / "plan.json", json.dumps(plan))
    hvdbook(*words, plan_path, env={"OMP_NUM_THREADS": 1}).ok()
    return Results(folder, ranks)


@pytest.fixture(scope="session", params=["mnist", pytest.param("imagenet", marks=pytest.mark.full)])
def paired(request, script):
    return PAIRED[script.path.stem.replace("mnist", request.param)]


@pytest.fixture(scope="session")
def launched(tmp_path_factory):
    """Each launch is made once, and serves many tests."""

    @functools.cache
    def results(script, ranks, on_stock=False):
        folder = tmp_path_factory.mktemp(script.path.stem)
        runs = list(compared_runs(script.path))
        if ranks > 1 and not on_stock:
            runs += other_runs(script.path)
        horovod = stock.lay_out(script.framework, folder) if on_stock else ""
        return launch(script, folder, ranks, runs, horovod)

    return results


@pytest.fixture
def two(paired, launched):
    return launched(paired, 2)


@pytest.fixture
def one(paired, launched):
    return launched(paired, 1)
