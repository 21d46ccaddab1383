"""The imitated hosts, which show a local rank that is used as the rank, and the imitated GPUs."""

import pytest

from tests.check.running import SCRIPTS, check, edited, edited_minimal, place_of
from tests.conftest import set_up
from tests.support.jobs import MINIMAL

PORTED, DDP, ON_GPUS = (SCRIPTS / f"{name}.py" for name in ("ported", "ddp", "on_gpus"))
LOCAL_SHARD = ("hvd.size(), hvd.rank()", "hvd.size(), hvd.local_rank()")
SAVE = "torch.save(model.state_dict(), 'last.pt')"
CACHE = (
    "if hvd.local_rank() == 0:\n"
    "    torch.save(points, 'cache.pt')\n"
    "hvd.barrier()\n"
    "torch.load('cache.pt')"
)
PARENT = (
    "os.mkdir('run')\n"
    "    open('run/flags.txt', 'w').write('once')\n"
    "    torch.multiprocessing.spawn(train, (), SIZE, False).join()"
)
SPAWNING = [
    ('train(int(os.environ["LOCAL_RANK"]))', PARENT),
    ("def train(", "SIZE = torch.cuda.device_count()\ndef train("),
    ('"nccl")', '"nccl", "tcp://127.0.0.1:23456", world_size=SIZE, rank=gpu)'),
]
OLD_LAUNCHER = [
    ("import os\n", "import argparse\n"),
    (
        'train(int(os.environ["LOCAL_RANK"]))',
        "parser = argparse.ArgumentParser()\n"
        "    parser.add_argument('--local_rank', type=int, required=True)\n"
        "    assert torch.cuda.device_count() > 1\n"
        "    train(parser.parse_args().local_rank)",
    ),
]
more, full = pytest.mark.more, pytest.mark.full


def test_a_shard_by_the_local_rank_shows_on_the_second_host(pytorch, tmp_path):
    report = check(edited(PORTED, tmp_path, LOCAL_SHARD)).gives({"same-data": "error"})
    assert report.content["hosts"] == 2 and "not a fixed number or the local" in report.fix(
        "same-data"
    )


@more
def test_and_under_ddp(pytorch, tmp_path):
    local = ("Sampler(dataset)", 'Sampler(dataset, rank=int(os.environ["LOCAL_RANK"]))')
    path = edited(DDP, tmp_path, ("import torch\n", "import os, torch\n"), local)
    check(path).gives({"same-data": "error"})


@full
def test_the_hosts_can_be_chosen(pytorch, tmp_path):
    report = check(edited(PORTED, tmp_path, LOCAL_SHARD), "-H", "localhost:2").gives({})
    assert report.content["hosts"] == 1


@pytest.mark.parametrize(
    ("edit", "alarms"),
    [
        pytest.param(("# before", CACHE), {}, marks=more),
        pytest.param(
            ("# after an epoch", f"hvd.local_rank() or {SAVE}"),
            {"shared-file": "warning"},
            marks=more,
        ),
        pytest.param(
            ("# before", "torch.save(points, 'cache.pt')"), {"shared-file": "error"}, marks=full
        ),
    ],
    ids=["a cache on each host", "a checkpoint from each host", "a cache from each rank"],
)
def test_a_file_that_each_host_writes(pytorch, tmp_path, edit, alarms):
    check(edited(PORTED, tmp_path, edit), cwd=tmp_path).gives(alarms)


@more
@pytest.mark.parametrize(
    ("barrier", "alarms"), [("pass", {"shared-file": "error"}), ("hvd.barrier()", {})]
)
def test_a_read_must_wait_for_another_ranks_write(pytorch, tmp_path, barrier, alarms):
    (tmp_path / "last.pt").write_text("of an earlier run")
    code = f"hvd.rank() or {SAVE}\n    {barrier}\n    open('last.pt', 'rb').read()"
    path = edited(PORTED, tmp_path, ("# after an epoch", code))
    report = check(path, cwd=tmp_path).gives(alarms)
    assert not alarms or place_of(path, "open(") in report.cause("shared-file")


@pytest.mark.parametrize(
    "edits", [[], pytest.param(SPAWNING, marks=more)], ids=["torchrun", "spawn"]
)
def test_a_ddp_script_for_gpus_is_checked_unedited(pytorch, tmp_path, edits):
    report = check(edited(ON_GPUS, tmp_path, *edits), cwd=tmp_path).gives({})
    assert report.content["imitated_gpus"]
    assert {"not-averaged", "same-data", "differs-from-one-process"} <= report.names("checked")


@full
def test_and_so_is_one_that_wants_its_local_rank_in_a_flag_and_two_gpus(pytorch, tmp_path):
    report = check(edited(ON_GPUS, tmp_path, *OLD_LAUNCHER)).gives({})
    assert "not-averaged" in report.names("checked") and "two-hosts" in report.names("not_checked")


@full
@pytest.mark.parametrize(
    "edit",
    [
        ("train, (), SIZE", "lambda gpu: train(gpu), (), SIZE"),
        (
            "torch.multiprocessing.spawn(",
            "train(int(os.environ['RANK'])) if SIZE else torch.multiprocessing.spawn(",
        ),
    ],
    ids=["nothing can be sent", "nothing is spawned"],
)
def test_the_other_ranks_do_not_wait_for_a_spawn_in_vain(pytorch, tmp_path, edit):
    once = ("os.mkdir('run')\n    open('run/flags.txt', 'w').write('once')", "")
    report = check(edited(ON_GPUS, tmp_path, *SPAWNING, once, edit)).gives({})
    assert "not-averaged" in report.names("checked")


@full
def test_a_thread_may_use_the_gpu_too(pytorch, tmp_path):
    code = (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "assert ThreadPoolExecutor().submit(lambda: points.cuda()).result().is_cuda"
    )
    assert check(edited(PORTED, tmp_path, ("# before", code))).gives({}).content["imitated_gpus"]


@full
def test_and_its_faults_are_found(pytorch, tmp_path):
    path = edited(ON_GPUS, tmp_path, ("= model(inputs", "= model.module(inputs"))
    check(path).gives({"not-averaged": "error"})


@full
@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("pytorch_minimal", "torch.ones(1).to('cuda:1')"),
        (
            "keras_minimal",
            "tf.config.set_visible_devices(tf.config.list_physical_devices('GPU')[0])",
        ),
        ("gluon_minimal", "mx.nd.ones(1, mx.gpu(hvd.local_rank())).asnumpy()"),
    ],
    ids=["pytorch", "keras", "gluon"],
)
def test_a_horovod_script_for_gpus_is_checked_unedited(tmp_path, name, line):
    set_up(MINIMAL[name].framework)
    path = edited_minimal(name, tmp_path, ("hvd.init()\n", f"hvd.init()\n{line}\n"))
    report = check(path, "--steps", 20, cwd=tmp_path).gives({})
    assert report.content["imitated_gpus"] and "not-averaged" in report.names("checked")
