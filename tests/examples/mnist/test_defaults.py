"""What a newcomer gets, and what the flags change."""

import os
import re

import pytest

from tests.support import format1
from tests.support.equivalence import train_exactly
from tests.support.jobs import ROOT, SAMPLE, hvdbook, train

pytestmark = pytest.mark.core
FULL_MNIST = os.environ.get("MNIST_DIR", ROOT / "data/mnist")
EPOCHS = 6


@pytest.fixture(scope="module")
def run(script, tmp_path_factory):
    """By name, from another folder, with no flag at all."""
    folder = tmp_path_factory.mktemp("elsewhere")
    result = hvdbook("run", script.path.stem, cwd=folder).ok()
    (result.folder,) = (folder / "runs").iterdir()
    return result


def test_it_learns_the_sample(run):
    assert run.metrics[-1]["val_accuracy"] >= 0.95


def test_metrics_have_a_line_an_epoch(script, run):
    from_compile = {"train_accuracy"} if script.framework == "tensorflow" else set()
    assert all(line.keys() == format1.METRICS.keys() | from_compile for line in run.metrics)
    counts = [(m["epoch"], m["step"], m["world_size"], m["val_samples"]) for m in run.metrics]
    assert counts == [(epoch, 46 * epoch, 2, 1001) for epoch in range(1, EPOCHS + 1)]


def test_the_optimizer_gets_the_warmed_up_rate(run):
    last_steps = [0.01 + 0.01 * 45 / 46] + [0.02] * (EPOCHS - 1)
    assert [line["lr"] for line in run.metrics] == pytest.approx(last_steps, rel=1e-6)


def test_rank_0_alone_prints_the_same_plain_lines_in_every_api(run):
    threads = max(1, min(os.cpu_count() // 2, len(os.sched_getaffinity(0))))
    devices, notice, samples, *rest = run.lines(0)
    assert devices == f"2 rank(s) on CPU, {threads} thread(s) each"
    assert notice == "Using the CPU: Horovod was built without CUDA."
    assert samples == f"{SAMPLE}: 6001 training and 1001 validation samples"
    epoch = ["epoch #  step #/#  train_loss #"] * 2 + [
        "epoch #  lr #  train_loss #  images_per_second #  "
        "val_loss #  val_accuracy #  val_samples #"
    ]
    assert rest[0] == f"Writing to runs/{run.folder.name}"
    forms = [re.sub(r"\d[\d.]*", "#", line) for line in rest[1:-1]]
    assert [form.replace("  train_accuracy #", "") for form in forms] == epoch * EPOCHS
    assert rest[-1] == "All ranks ended with the same weights."
    assert run.lines(1) == []


@pytest.mark.full
@pytest.mark.skipif(not os.path.isdir(FULL_MNIST), reason="run `hvdbook data mnist` first")
def test_it_learns_the_full_mnist(script, tmp_path):
    run = train(script.path, tmp_path, "--data-dir", FULL_MNIST, "--epochs", 2, timeout=900).ok()
    assert run.metrics[-1]["val_samples"] == 10_000
    assert run.metrics[-1]["val_accuracy"] >= 0.98


@pytest.mark.full
@pytest.mark.parametrize("flag", [["--seed", 1], ["--momentum", 0], ["--warmup-epochs", 0.5]])
def test_a_flag_changes_the_training(script, exact_run, tmp_path, flag):
    changed = train_exactly(script.path, tmp_path, *flag).ok().metrics[0]["val_loss"]
    assert changed != pytest.approx(exact_run(script, 2, 1).metrics[0]["val_loss"], rel=1e-3)


@pytest.mark.ci_only_with("gluon_mnist", "module_mnist")
def test_fp16_allreduce_rounds_the_gradients_or_is_refused(script, exact_run, tmp_path):
    run = train_exactly(script.path, tmp_path, "--fp16-allreduce")
    if script.path.stem == "module_mnist":
        run.fails_with("cannot do --fp16-allreduce")
    else:
        half, single = (r.metrics[0]["val_loss"] for r in (run.ok(), exact_run(script, 2, 1)))
        assert half != single and half == pytest.approx(single, rel=1e-2)
