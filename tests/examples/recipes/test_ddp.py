"""pytorch_ddp_mnist against its twin."""

import ast
import shutil
import signal

import pytest

from benchmarks.edits import Copy
from tests.support.equivalence import assert_same_training, train_exactly
from tests.support.jobs import ALL_SCRIPTS, PAIRED, RECIPES, SAMPLE, hvdbook, train
from tests.support.sources import definitions

RECIPE, TWIN = "pytorch_ddp_mnist", ALL_SCRIPTS["pytorch_mnist"]
DDP_WORDS = {"hvd.rank()": "dist.get_rank()", "hvd.size()": "dist.get_world_size()"}
# torchrun passes a SIGTERM on to its ranks. Rank 0 waits for it to arrive.
SIGNAL_TORCHRUN = f"""
if run.step == 3 and dist.get_rank() == 0:
    assert "horovod" not in sys.modules
    os.kill(os.getppid(), {signal.SIGTERM:d})
    while not run.stop_vote.signalled:
        os.sched_yield()
"""


@pytest.mark.parametrize(
    ("data", "functions"),
    [("mnist", {"main", "train"}), ("imagenet", {"main", "train", "evaluate_only"})],
)
def test_it_differs_from_its_twin_only_where_the_libraries_do(data, functions):
    source = PAIRED[f"pytorch_{data}"].path.read_text()
    for theirs, ours in DDP_WORDS.items():
        source = source.replace(theirs, ours)
    sources = RECIPES[f"pytorch_ddp_{data}"].path.read_text(), source
    ours, theirs = (definitions(ast.unparse(ast.parse(each))) for each in sources)
    differ = {name for name in ours | theirs if ours.get(name) != theirs.get(name)}
    assert differ == functions


def test_it_has_its_twins_losses_over_a_sigterm_and_a_resume(recipe, exact_run, tmp_path):
    copy = Copy(recipe.path).after("train: optimizer.step", SIGNAL_TORCHRUN)
    folder = tmp_path / "run"
    stopped = train_exactly(copy.save(tmp_path / "mine.py"), folder, "--data-dir", SAMPLE, epochs=2)
    assert "/torchrun.py " in stopped.output.splitlines()[0]
    assert stopped.status and "Saved after " in stopped.output, stopped.output

    resumed = train_exactly(recipe.path, folder, "--resume", ranks=3, epochs=2).ok()
    twin = exact_run(TWIN, 2, 2)
    assert_same_training(resumed.metrics, twin.metrics)
    assert list(resumed.metrics[0]) == list(twin.metrics[0])


@pytest.mark.full
def test_it_resumes_its_twins_checkpoint(recipe, exact_run, tmp_path):
    folder = shutil.copytree(exact_run(TWIN, 2, 1).folder, tmp_path / "resumed")
    resumed = train_exactly(recipe.path, folder, "--resume", ranks=3, epochs=2).ok()
    assert_same_training(resumed.metrics, exact_run(TWIN, 2, 2).metrics)


@pytest.mark.full
@pytest.mark.parametrize("recipe", [RECIPE, "pytorch_fast_mnist"], indirect=True)
def test_warm_up_and_half_precision_are_its_twins_too(recipe, tmp_path):
    flags = "--epochs", 1, "--batch-size", 300
    twin = train(TWIN.path, tmp_path / "twin", *flags).ok().metrics
    full = train(recipe.path, tmp_path / "full", *flags).ok().metrics
    half = train(recipe.path, tmp_path / "half", *flags, "--fp16-allreduce").ok().metrics
    assert_same_training(full, twin)
    assert_same_training(half, twin, rel=1e-2)
    assert half[0]["val_loss"] != full[0]["val_loss"]


@pytest.mark.full
def test_it_runs_alone_and_refuses_horovodrun(recipe, exact_run, tmp_path):
    flags = "--epochs 1 --warmup-epochs 0 --batch-size 600 --lr 0.012 --no-cuda --output-dir"
    command = ["python", recipe.path, *flags.split(), tmp_path]
    launched = hvdbook("exec", "pytorch", "--", "horovodrun", "-np", 2, "--gloo", *command)
    launched.fails_with("PyTorch sees 1. Launch with torchrun")
    (alone := hvdbook("exec", "pytorch", "--", *command).ok()).folder = tmp_path
    assert_same_training(alone.metrics, exact_run(TWIN, 1, 1).metrics)
