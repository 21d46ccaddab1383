"""The benchmarks' parts. Nothing here judges a speed."""

import ast
import json
import sys
from dataclasses import replace

import pytest

from benchmarks import allreduce, growth, peers, reading, training
from benchmarks.common import judged
from hvdbook.content import catalog
from hvdbook.measure import trials
from tests.conftest import set_up
from tests.support import photos
from tests.support.equivalence import assert_same_training, train_exactly
from tests.support.jobs import ALL_IMAGENET, ALL_SCRIPTS, ROOT, SAMPLE, hvdbook, train, write

PLAYER = """
import argparse, os, time
parser = argparse.ArgumentParser()
for flag in ("name", "--epochs", "--output-dir"):
    parser.add_argument(flag)
args = parser.parse_args()
def begin_training():
    return time.perf_counter()
for epoch in range(int(args.epochs)):
    begin_training()
    print(args.name, end="", file=open("order", "a"), flush=True)
    assert (args.name, epoch) != ("!", 1), "out of luck"
    if os.environ["HOROVOD_RANK"] == "0":
        with open(args.output_dir + "/metrics.jsonl", "a") as file:
            print('{"images_per_second": %d}' % (epoch + 1), file=file)
"""
PLAY = """
import pathlib, sys
from benchmarks import turns
from hvdbook.content import catalog
from hvdbook.launch import launcher
from hvdbook import processes
processes.raise_on_signals()
script = catalog.Script(pathlib.Path("player.py"), sys.argv[1])
jobs = [(launcher.Job(script, [n], 2), n == "b", pathlib.Path(f"{n}.log")) for n in sys.argv[2]]
print([trial.epochs for trial in turns.play(jobs, 3)])
"""


def test_jobs_take_turns_and_one_that_fails_is_named(any_framework, tmp_path):
    write(tmp_path / "player.py", PLAYER)
    options = {"command": [sys.executable, "-c", PLAY], "cwd": tmp_path}
    run = hvdbook(any_framework, "ab", **options).ok()
    assert json.loads(run.output) == [[2, 3], [4, 6]]
    assert (tmp_path / "order").read_text() == "aabb" + "bbaa" + "aabb"
    failed = hvdbook(any_framework, "a!", **options, timeout=60)
    assert failed.status and "out of luck" in failed.output


@pytest.mark.parametrize("key", peers.EDITS, ids="-".join)
def test_a_peer_can_still_be_made(key, tmp_path):
    text = peers.write(*key, tmp_path).path.read_text()
    assert ast.parse(text) and text != catalog.find_example(key[0]).path.read_text()
    assert ("DistributedDataParallel(" in text) == (key[1] == "ddp")
    assert ("torch.channels_last" in text) == (key[0] == training.FAST)


def test_ratios_are_of_neighbouring_epochs_and_a_miss_is_called_one():
    def trial(epochs, megabytes):
        return trials.Trial(1, epochs, megabytes, "1", {})

    ours, limit, textbook = (training.Arm("gluon_mnist", p) for p in ("ours", "limit", "textbook"))
    results = {ours: [trial([8, 80, 9], 130)], limit: [trial([10, 100, 1], 1)]}
    rows = training.rows({**results, textbook: [trial([4, 40, 9], 100)]})
    assert rows[1][4:6] == ["0.80 (0.80 to 0.80)", ">= 0.90: MISSED"]
    assert rows[2][4:] == ["2.00 (2.00 to 2.00)", "", "1.30 (1.30 to 1.30)", "<= 1.20: MISSED"]
    assert judged({"median": 0.85}, least=0.85).endswith(": met")


def turns_of(*seconds):
    return [{"seconds": each, "mb": each} for each in seconds]


def test_arms_in_one_job_are_compared_turn_by_turn():
    one_round = {"DDP": turns_of(2, 20, 1), "defaults": turns_of(1, 10, 9)}
    (row,) = allreduce.rows("bare", allreduce.CONTESTS["bare"], [one_round])
    assert row[-2:] == ["2.00 (2.00 to 2.00)", ">= 2.50: MISSED"]
    tenfold = {"small": turns_of(1, 2, 1), "large": turns_of(9, 18, 50)}
    assert growth.row("tensor", [tenfold])[3:] == ["9.0 (9.0 to 9.0)", "2", "50"]


def test_every_arm_takes_its_turns_in_one_job(pytorch, tmp_path):
    played = allreduce.play(allreduce.Contest("mnist", turns=2), tmp_path / "job.log")
    assert set(played) == {"defaults", "DDP", "no data", allreduce.UNSHARED}
    assert all(len(its_turns) == 2 for its_turns in played.values())


@pytest.fixture
def jpegs(tmp_path):
    for number in range(32):
        image = photos.smooth(300, 200, number)
        photos.save(tmp_path / f"photos/{number % 2}/{number}.jpg", image, format="JPEG")
    return tmp_path / "photos"


@pytest.mark.full
@pytest.mark.parametrize("name", reading.CONTESTS)
def test_a_reader_and_its_rival_take_turns(name, jpegs, tmp_path):
    contest = replace(reading.CONTESTS[name], turns=2, path=jpegs)
    set_up(ALL_IMAGENET[contest.work].framework)
    played = allreduce.play(contest, tmp_path / "job.log")
    assert {arm: len(its_turns) for arm, its_turns in played.items()} == {"ours": 2, "rival": 2}


@pytest.mark.full
def test_the_gpus_benchmark_runs_on_a_cpu(pytorch, jpegs):
    command = ["env", "-C", ROOT, "python", "-m", "benchmarks.gpu", "--turns", 1]
    command += ["--photos", jpegs, "--model", "resnet18", "--image-size", 32]
    run = hvdbook("exec", pytorch, "--", *command, env={"CUDA_VISIBLE_DEVICES": ""}).ok()
    assert run.output.count("the speed of DDP") == 3 and "of resident data" in run.output


@pytest.mark.cluster
def test_the_arms_take_turns_between_two_namespaces(pytorch, tmp_path):
    command = [sys.executable, "-m", "benchmarks.link"]
    hvdbook("mnist", "--rounds", 1, command=command, cwd=tmp_path).ok()
    (log,) = tmp_path.glob("runs/*/mnist-1.log")
    assert set(json.loads(log.read_text().partition("result ")[2])) >= {"defaults", "DDP"}


@pytest.mark.full
@pytest.mark.parametrize("key", [key for key in peers.EDITS if key[1] != "limit"], ids="-".join)
def test_a_peer_does_the_same_training(key, exact_run, tmp_path):
    peer = peers.write(*key, tmp_path)
    set_up(peer.framework)
    if key[0] != training.PHOTOS:
        ours = exact_run(ALL_SCRIPTS[key[0].replace("_fast", "")], 2, 1)
        theirs = train_exactly(peer.path, tmp_path / "peer", "--data-dir", SAMPLE).ok()
        return assert_same_training(theirs.metrics, ours.metrics)
    photos.write_digits(tmp_path, train=40, val=11)
    flags = ["--model", "resnet18", "--image-size", 32, "--batch-size", 5, "--epochs", 1]
    if key[1] == "textbook":  # it rounds differently, which BatchNorm over five numbers blows up
        flags += ["--batch-size", 20, "--image-size", 64]
    flags += ["--train-dir", tmp_path / "train", "--val-dir", tmp_path / "val"]
    ours, theirs = (
        train(path, tmp_path / name, *flags).ok().metrics[0]["val_loss"]
        for name, path in (("ours", key[0]), ("peer", peer.path))
    )
    assert theirs == pytest.approx(ours, rel=1e-4)
