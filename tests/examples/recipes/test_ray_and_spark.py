"""A real Ray and a real Spark, each in a network with no way out."""

import re
import shutil
import subprocess

import pytest

from benchmarks.edits import Copy
from tests.support.jobs import (
    RECIPES,
    ROOT,
    alive,
    family,
    hvdbook,
    started,
    train,
    wait_until,
    write,
)
from tests.support.recipes import edited, without, without_a_network

both = pytest.mark.parametrize("recipe", ["pytorch_ray", "pytorch_spark"], indirect=True)


def eight_steps(ranks):
    return "--epochs", 1, "--batch-size", 750 // ranks, "--lr", 0.15 / ranks


def with_hvd_utils_for_the_driver_alone(recipe, folder, copy):
    """As on a cluster, no worker finds hvd_utils on its path. The data lies beside it."""
    home = folder / "home"
    shutil.copytree(ROOT / "examples/hvd_utils", home / "hvd_utils")
    shutil.copytree(ROOT / "data/mnist-sample", home / "data/mnist-sample")
    only_here = f"\nsys.path.append({str(home)!r})\nimport hvd_utils\nsys.path.pop()\n"
    text = copy.text.replace("\nimport hvd_utils\n", only_here)
    return write(folder / "script" / recipe.path.name, text)


@both
@pytest.mark.cluster
def test_three_ranks_that_cannot_see_hvd_utils_match_one_process(recipe, tmp_path):
    options = without_a_network(recipe, if_unable=pytest.fail)  # CI must not skip these
    by_horovodrun = "--launch-with", "horovodrun"
    (one,) = (
        train(recipe.path, tmp_path / "1", *eight_steps(1), *by_horovodrun, ranks=1).ok().metrics
    )
    path = with_hvd_utils_for_the_driver_alone(recipe, tmp_path, Copy(recipe.path))
    run = train(path, tmp_path / "3", *eight_steps(3), ranks=3, **options).ok()
    assert run.metrics == [pytest.approx(one | {"world_size": 3}, rel=1e-4)]
    assert (run.folder / "model.pt").exists() and not re.search("Exception|Deprecat", run.output)


@both
@pytest.mark.full
def test_the_workers_lack_hvd_utils_unless_it_is_sent(recipe, tmp_path):
    if recipe.path.stem == "pytorch_ray":
        copy = Copy(recipe.path).replace("py_modules", "runtime_env = {}")
    else:
        copy = Copy(recipe.path).remove("register_pickle_by_value")
    path = with_hvd_utils_for_the_driver_alone(recipe, tmp_path, copy)
    run = train(path, tmp_path / "run", **without_a_network(recipe))
    assert run.status and "No module named 'hvd_utils'" in run.output, run.output


@both
@pytest.mark.full
def test_they_drift_apart_if_the_averaging_is_cut(recipe, tmp_path):
    options = without_a_network(recipe)
    cut = without(recipe, tmp_path, "hvd.DistributedOptimizer")
    run = train(cut.path, tmp_path / "cut", *eight_steps(3), ranks=3, **options)
    run.fails_with("The ranks' weights differ")


@both
@pytest.mark.parametrize("failure", ["1 / 0", "os._exit(1)"])
@pytest.mark.full
def test_a_job_that_fails_leaves_the_metrics_of_its_finished_epochs(recipe, tmp_path, failure):
    copy = Copy(recipe.path).before("train: train_epoch", f"epoch < 2 or hvd.rank() or {failure}")
    run = train(edited(recipe, tmp_path, copy).path, tmp_path / "run", **without_a_network(recipe))
    assert run.status != 0 and [line["epoch"] for line in run.metrics] == [1, 2], run.output
    assert failure != "1 / 0" or "ZeroDivisionError" in run.output


def listeners(process):
    """All in the job's network."""
    command = ["nsenter", f"--target={process.pid}", "-U", "-n", "--preserve-credentials"]
    lines = subprocess.check_output([*command, "ss", "-Hltn"], text=True).splitlines()
    return [line.split()[3].rpartition(":")[0].strip("[]") for line in lines]


def is_loopback(text):
    return text.removeprefix("::ffff:") in ("127.0.0.1", "::1")


@both
@pytest.mark.full
def test_it_listens_on_loopback_alone_and_sigterm_leaves_nothing(recipe, tmp_path):
    options = without_a_network(recipe)
    words = "run", recipe.path, "--no-cuda", "--epochs", 10_000, "--output-dir", tmp_path / "run"
    log = tmp_path / "log"
    with log.open("wb") as file, started(*words, stdout=file, **options) as process:
        wait_until(lambda: "epoch 1 " in log.read_text() or process.poll() is not None)
        assert "epoch 100 " not in log.read_text()  # the lines come as they are printed
        addresses, processes = listeners(process), family(process)
        process.terminate()
        process.wait(60)
    assert len(addresses) > 3 and all(map(is_loopback, addresses)), addresses
    assert len(processes) > 3 and not alive(processes)


@both
@pytest.mark.full
def test_a_guard_gives_its_message(recipe, tmp_path):
    run = train(recipe.path, tmp_path, "--batch-size", 5000, **without_a_network(recipe))
    run.fails_with("Lower --batch-size")


@pytest.mark.parametrize("recipe", ["pytorch_spark"], indirect=True)
@pytest.mark.full
def test_too_few_slots_are_named(recipe, tmp_path):
    options = without_a_network(recipe) | {"env": {"SPARK_LOCAL_IP": "127.0.0.1"}}
    run = train(recipe.path, tmp_path, "--master", "local[1]", "--start-timeout", 5, **options)
    assert run.status and "cannot schedule 2 ranks" in run.output


JOB = """
import os
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
import horovod.torch as hvd, torch
def total(*_):
    hvd.init()
    return hvd.allreduce(torch.tensor(hvd.rank() + 1), op=hvd.Sum).item()
"""
RAY = """
import ray
from horovod.ray import ElasticRayExecutor, RayExecutor
ray.init("local", num_cpus=2, include_dashboard=False)
settings = RayExecutor.create_settings()
executor = {}
executor.start()
print("got", executor.run(total))
"""
SPARK = """
import horovod.spark, pyspark
with pyspark.SparkContext("local[2]"):
    print("got", horovod.spark.{})
"""
OTHER_WAYS = {
    "ray-by-hosts": RAY.format("RayExecutor(settings, num_hosts=1, num_workers_per_host=2)"),
    "ray-elastic": RAY.format("RayExecutor(settings, min_workers=2, max_workers=2)").replace(
        "create_settings()", "create_settings(nics={'lo'})"
    ),
    "ray-old-elastic": RAY.format(
        "ElasticRayExecutor(ElasticRayExecutor.create_settings(min_num_proc=2, nics={'lo'}))"
    ),
    "spark-default": SPARK.format("run(total, num_proc=2)"),
    "spark-elastic": SPARK.format("run_elastic(total, num_proc=2)"),
}


@pytest.mark.parametrize("way", OTHER_WAYS)
@pytest.mark.full
def test_horovods_other_ways_to_launch_work_too(pytorch, way, tmp_path):
    options = without_a_network(RECIPES[f"pytorch_{way.partition('-')[0]}"])
    path = write(tmp_path / "job.py", JOB + OTHER_WAYS[way])
    assert "got [3, 3]" in hvdbook("run", path, timeout=120, **options).ok().output


@pytest.mark.full
def test_check_says_why_it_cannot_watch_ranks_that_ray_starts(pytorch, tmp_path):
    path = write(tmp_path / "job.py", JOB + OTHER_WAYS["ray-by-hosts"])
    assert hvdbook("check", path).fails_with("starts its own ranks").status == 2
