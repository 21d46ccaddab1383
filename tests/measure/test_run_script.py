"""What `scale` runs in each rank: the sorting of a step's time, and setting a rank apart."""

import threading

import pytest

from hvdbook.measure.in_env import run_script
from tests.support.jobs import write

DOING = {
    "look()": "compute",
    "def train_step(): return look()\ntrain_step()": "compute",
    "list(look() for _ in 'a')": "compute",
    "def train_and_evaluate(): yield look()\nlist(train_and_evaluate())": "compute",
    "def train_batches(): yield look()\nlist(train_batches())": "data",
    "x = [look()][0]  # mark: data": "data",
    "# mark: data\ndef fetch():\n    look()\nfetch()": "data",
    "batch = 0; x = [look()][batch]": "compute",
    "look(), '# mark: data'": "compute",
    "# mark: untimed\ndef report(): look()\nreport()": "other",
    "def load(): yield look()\nlist(load())": "data",
    "class Set:\n def __getitem__(self, _): return look()\nSet()[0]": "data",
    "def load(): yield look()\nin_a_thread(load())": "data",
    "def load(): yield look()\ndef evaluate(): list(load())\nevaluate()": "other",
    "exec('def end_epoch(): look()')\nend_epoch()": "other",
    "exec(compile('def __iter__(): look()', 'a/hvd_utils/images/loader.py', 'exec'))\n__iter__()": (
        "data"
    ),
    "def save_checkpoint(): look()\nsave_checkpoint()": "other",
}


@pytest.mark.parametrize("code", DOING)
def test_a_moment_is_sorted_by_what_the_script_is_doing(code, tmp_path):
    def in_a_thread(generator):
        (thread := threading.Thread(target=list, args=[generator])).start()
        thread.join()

    path, seen = str(write(tmp_path / "scrïpt 日.py", code)), []
    names = {"look": lambda: seen.append(run_script.activity(path)), "in_a_thread": in_a_thread}
    exec(compile(code, path, "exec"), names)
    assert seen == [DOING[code]]


@pytest.mark.parametrize(("shown", "kept"), [(None, "1"), ("4,6", "6"), ("5", "5"), ("", "")])
def test_a_rank_that_is_apart_keeps_its_gpu_and_forgets_the_others(monkeypatch, shown, kept):
    variables = {"HOROVOD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2", "HOROVOD_CYCLE_TIME": "2"}
    variables |= {} if shown is None else {"CUDA_VISIBLE_DEVICES": shown}
    monkeypatch.setattr("os.environ", variables)
    run_script.isolate_rank()
    assert variables.pop("CUDA_VISIBLE_DEVICES") == kept
    assert variables.pop("HOROVOD_LOCAL_RANK") == "0"
    assert set(variables) == {"HOROVOD_CYCLE_TIME", "HOROVOD_CONTROLLER", "HOROVOD_CPU_OPERATIONS"}
