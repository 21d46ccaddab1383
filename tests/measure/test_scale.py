"""`scale` under the real launcher. The scripts here report made-up speeds, so nothing is timed."""

import json
import os
import signal

import pytest

from tests.support.jobs import (
    alive,
    family,
    finish,
    hvdbook,
    started,
    wait_until,
    write,
)

# A rank does 100 images a second alone, and 20 fewer for each other rank. Its first epoch is slow.
OWN = """
import argparse, json, os, pathlib, sys, time
parser = argparse.ArgumentParser()
parser.add_argument("--output-dir", type=pathlib.Path)
parser.add_argument("--note", default="")
args = parser.parse_args()
get = lambda *names: int(next(filter(None, map(os.getenv, names)), 0))
rank = get("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK")
size = get("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE") or 1
with open("seen", "a") as file:
    print(json.dumps([size, os.environ["OMP_NUM_THREADS"], args.note]), file=file)
# BEFORE
def batches():
    yield time.sleep(0.05)
if rank == 0:
    for step, share in enumerate([0.1, 1, 1]):
        list(batches()), time.sleep(0.05)
        with open(args.output_dir / "metrics.jsonl", "a") as file:
            speed = share * size * (120 - 20 * size)
            print(json.dumps({"step": step, "images_per_second": speed}), file=file)
"""
WITHOUT_FLAGS = """
import os
if os.environ["HOROVOD_RANK"] == "0":
    file = open("metrics.jsonl", "a")  # never closed
    def log():
        print('{"images_per_second": %d}' % (40 + 10 * int(os.environ["HOROVOD_SIZE"])), file=file)
    log()
"""
# MXNet returns from the product at once, and the next batch's copy then waits for it.
ASYNCHRONOUS = """
import argparse, mxnet as mx, numpy as np
parser = argparse.ArgumentParser()
parser.add_argument("--output-dir")
args = parser.parse_args()
weights = mx.nd.ones((1000, 1000))
for epoch in range(3):
    for step in range(50):
        batch = mx.nd.array(np.ones(4))  # mark: data
        product = mx.nd.dot(weights, weights)
    with open(f"{args.output_dir}/metrics.jsonl", "a") as file:
        print('{"images_per_second": 1}', file=file)
mx.nd.waitall()
"""


@pytest.fixture
def words(any_framework, tmp_path):
    def for_script(text=OWN, before="pass"):
        path = write(tmp_path / "my $script.py", text.replace("# BEFORE", before))
        return ["scale", path, "--framework", any_framework, "--output-dir", tmp_path / "out"]

    return for_script


def result_in(folder):
    return json.loads((folder / "out/scaling.json").read_text())


def medians(result, key):
    return [size[key]["median"] for size in result["sizes"]]


def test_known_speeds_give_known_figures(words, tmp_path, controller):
    flags = ["--ranks", "3,1", "--rounds", 2, "--note", "a; $b", *["--mpi"] * (controller == "mpi")]
    one_core = {"preexec_fn": lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])}
    run = hvdbook(*words(), *flags, cwd=tmp_path, **one_core).ok()
    result = result_in(tmp_path)

    forwards = [(1, False), (3, False), (3, True)]
    assert [(r["ranks"], r["apart"]) for r in result["runs"]] == forwards + forwards[::-1]
    assert [r["images_per_second"] for r in result["runs"]] == [100, 180, 300, 300, 180, 100]
    assert medians(result, "efficiency") == pytest.approx([1, 0.6])
    steps = [size["step"] for size in result["sizes"]]
    assert [step["allreduce"] for step in steps] == pytest.approx([0, 0.4])
    assert [step["data"] + step["compute"] for step in steps] == pytest.approx([1, 0.6])
    assert all(step["data"] > 0 < step["compute"] for step in steps)
    assert not result["data_marked"] and "has no `# mark: data`" in run.output
    assert "180 (180 to 180)" in run.output and "60% (60% to 60%)" in run.output

    assert run.output.index("3 ranks outnumber the 1 core") < run.output.index("[1/6]")
    seen = [json.loads(line) for line in (tmp_path / "seen").read_text().splitlines()]
    assert sorted(seen) == [[1, "1", "a; $b"]] * 8 + [[3, "1", "a; $b"]] * 6
    assert (tmp_path / "out/scaling.png").read_bytes().startswith(b"\x89PNG")
    assert {path.suffix for path in (tmp_path / "out/logs").iterdir()} == {".log"}
    hvdbook(*words(), cwd=tmp_path).fails_with("already contains results")


def test_a_script_without_flags_is_measured_by_the_lines_that_it_adds(words, tmp_path):
    write(tmp_path / "metrics.jsonl", '{"images_per_second": 7}\n' * 5)
    run = hvdbook(*words(WITHOUT_FLAGS), "--ranks", "1,2", "--rounds", 1, cwd=tmp_path).ok()
    assert medians(result_in(tmp_path), "images_per_second") == [50, 60]
    assert "has no --output-dir" in run.output
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 7


def test_ranks_that_cannot_run_apart_are_measured_all_the_same(words, tmp_path):
    before = "os.environ['HOROVOD_GLOO_RENDEZVOUS_PORT']; args.output_dir /= 'below'\n"
    before += "args.output_dir.mkdir(exist_ok=True)"
    run = hvdbook(*words(before=before), "--ranks", 2, "--rounds", 2, cwd=tmp_path).ok()
    assert run.output.count("cannot run independently") == 1 and "A dash" in run.output
    assert [r["images_per_second"] for r in result_in(tmp_path)["runs"]] == [160, 160]


def test_waiting_for_mxnets_previous_step_is_not_time_spent_on_data(mxnet, tmp_path):
    script = write(tmp_path / "asynchronous.py", ASYNCHRONOUS)
    hvdbook("scale", script, "--ranks", 1, "--rounds", 1, "--output-dir", "out", cwd=tmp_path).ok()
    step = result_in(tmp_path)["sizes"][0]["step"]
    assert step["compute"] > step["data"]


@pytest.mark.full
def test_a_torchrun_script_is_measured_too(pytorch, tmp_path):
    flags = ["--no-cuda", "--epochs", 2, "--ranks", 2, "--rounds", 1]
    hvdbook("scale", "pytorch_ddp_mnist", *flags, "--output-dir", tmp_path / "out").ok()
    assert result_in(tmp_path)["sizes"][0]["step"]["compute"] > 0
    assert (tmp_path / "out/logs/round1-np2-apart.log").read_text().count("1 rank(s) on CPU") == 2


@pytest.mark.ci_only_with("gluon_mnist")
def test_a_skeleton_is_measured_as_it_is(script, tmp_path):
    flags = ["--no-cuda", "--epochs", 2, "--ranks", "1,2", "--rounds", 1]
    run = hvdbook("scale", script.path.stem, *flags, "--output-dir", tmp_path / "out").ok()
    assert result_in(tmp_path)["data_marked"] and "mark: data" not in run.output
    for size in result_in(tmp_path)["sizes"]:
        step = size["step"]
        assert step["data"] + step["compute"] + step["allreduce"] == pytest.approx(1)
        assert step["compute"] > step["data"] and step["ms"] > 0 and size["peak_mb"] > 100
    logs = {path.stem: path.read_text() for path in (tmp_path / "out/logs").iterdir()}
    assert logs["round1-np2"].count("2 rank(s) on CPU") == 1
    assert logs["round1-np2-apart"].count("1 rank(s) on CPU") == 2


@pytest.mark.parametrize(
    ("text", "before", "message", "kept"),
    [
        (OWN, "size > 1 and sys.exit('out of luck')", "out of luck", 1),
        (OWN, "sys.exit()", "wrote no metrics.jsonl", 0),
        (OWN, "os._exit(0)", "ended before it could be measured", 0),
        (
            OWN.replace("images_per_second", "speed"),
            "",
            "must write a positive images_per_second",
            0,
        ),
        (OWN, "size = float('nan')", "must write a positive images_per_second", 0),
    ],
    ids=["fails", "no file", "vanishes", "no key", "nan"],
)
def test_a_bad_run_is_named_and_the_earlier_ones_are_kept(
    words, tmp_path, text, before, message, kept
):
    hvdbook(*words(text, before), cwd=tmp_path).fails_with(message, "my $script.py")
    assert kept == ((tmp_path / "out/scaling.json").exists() and len(result_in(tmp_path)["runs"]))


def test_a_stop_leaves_nothing_running(words, tmp_path):
    hang = "size > 1 and (open(f'ready{rank}', 'w'), time.sleep(600))"
    with started(*words(before=hang), cwd=tmp_path) as process:
        wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2 or process.poll() is not None)
        members = family(process)
        process.terminate()
        assert finish(process).status == -signal.SIGTERM
    assert not alive(members) and len(result_in(tmp_path)["runs"]) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["pytorch_mnist", "--ranks", "1,0"], "positive whole number"),
        (["pytorch_mnist", "--ranks", "1,,2"], "positive whole number"),
        (["pytorch_mnist", "--rounds", "0"], "positive whole number"),
        (["pytorch_mnist", "--ranks", "4", "-H", "localhost:2"], "slots for only 2"),
        (["pytorch_mnist", "-H", "a;b"], "HOST:SLOTS"),
        (["collectives"], "cannot measure a notebook"),
        ([], "NAME"),
    ],
)
def test_bad_words_are_refused_before_any_set_up(flags, message, tmp_path):
    hvdbook("scale", *flags, cwd=tmp_path, env={"HVDBOOK_HOME": tmp_path}).fails_with(message)
    assert not list(tmp_path.iterdir())
