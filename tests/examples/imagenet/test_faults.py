"""Jobs that must end, with a message, and leave nothing running."""

import re
import shutil
from pathlib import Path

import pytest

from tests.support import photos
from tests.support.jobs import alive, family, finish, started, train, wait_until, wrapped, write
from tests.support.weights import checkpoint


@pytest.mark.parametrize("split", ["train", pytest.param("val", marks=pytest.mark.full)])
@pytest.mark.ci_only_with("pytorch_imagenet")
def test_a_damaged_image_is_named(script, tmp_path, split):
    data = photos.write_digits(tmp_path / "data", train=63, val=5)
    photos.save(data / "train/one/good.png")
    write(bad := data / split / "one" / ("good.png" if split == "train" else "bad.jpg"), "<html>")
    run = train(script.path, tmp_path / "run", *photos.small(script, data), "--log-interval", 1)
    assert run.status != 0 and "epoch 1" not in run.output, run.output
    assert re.search(rf"<stderr>:Cannot read {re.escape(str(bad))}: .* remove it\.\n", run.output)
    assert script.framework != "pytorch" or "Traceback" not in run.output, run.output


@pytest.mark.full
def test_workers_add_no_threads_and_end_with_a_killed_rank(script, digits, tmp_path):
    """Under a bare horovodrun, without hvdbook's clean-up."""
    command = ["horovodrun", "-np", 2, "--gloo", "python", script.path, "--output-dir", tmp_path]
    flags = [*photos.small(script, digits), "--workers", 3, "--batch-size", 4, "--log-interval", 1]
    env = {"OMP_NUM_THREADS": 4}
    with started("exec", script.framework, "--", *command, *flags, env=env) as process:
        next(line for line in process.stdout if b"step 30/" in line)
        processes = family(process)
        pythons = [p for p in processes if p.cmdline()[:2] == ["python", str(script.path)]]
        workers = [p for p in pythons if p.parent() in pythons]
        assert len(workers) == (6 if script.framework == "pytorch" else 0)
        for worker in workers:  # one thread reads, two pass batches on, and PyTorch's pool sleeps
            assert 1 <= sum(thread.user_time > 0 for thread in worker.threads()) <= 3
        pythons[0].kill()
        assert finish(process, 60).status != 0
    wait_until(lambda: not alive(processes), timeout=15)


@pytest.mark.full
def test_a_checkpoint_of_other_classes_is_neither_resumed_nor_overwritten(
    script, learned, digits, tmp_path
):
    data, folder = shutil.copytree(digits, tmp_path / "data"), tmp_path / "run"
    (data / "train/four").rename(data / "train/4")
    before = checkpoint(shutil.copytree(learned.folder, folder)).read_bytes()
    flags = photos.small(script, data)
    train(script.path, folder, *flags).fails_with("--resume was not given")
    run = train(script.path, folder, *flags, "--resume")
    run.fails_with("different classes", "--weights")
    assert "[0]<stderr>:Cannot use" in run.output and "[1]<stderr>:Cannot use" in run.output
    assert checkpoint(folder).read_bytes() == before


@pytest.mark.ci_only_with("pytorch_imagenet")
def test_hosts_with_other_images_under_the_same_names_are_refused(script, tmp_path):
    for rank in "01":
        photos.write_digits(tmp_path / rank, train=70, val=5)
    other = photos.save(min(tmp_path.glob("1/train/one/*"))).relative_to(tmp_path / "1")
    program = wrapped(script, tmp_path, "import os; os.chdir(os.environ['HOROVOD_RANK'])")
    flags = [*photos.small(script, Path()), "--framework", script.framework]
    run = train(program, tmp_path / "run", *flags, cwd=tmp_path)
    run.fails_with(f"Ranks 0 and 1 have different data: {other}")
