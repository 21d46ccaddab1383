"""The paired scripts differ only where their frameworks do."""

import ast
import functools
import re

import pytest

from tests.support.jobs import ALL_IMAGENET, ALL_SCRIPTS
from tests.support.sources import definitions

SOURCES = {name: script.path.read_text() for name, script in (ALL_SCRIPTS | ALL_IMAGENET).items()}
# Any other function or class of PyTorch's script must be the same, to the letter, in its siblings.
OF_THE_FRAMEWORK = {
    *("build_model", "train", "evaluate", "sum_over_ranks", "average_statistics", "load"),
    *("save_checkpoint", "load_checkpoint", "read_model", "load_weights", "main"),
}
NOT_IN_ALL = {
    *("training_state", "read_record", "list_records", "open_record", "normalise", "forward"),
    *("AccumulatingModule", "DistributedModel", "DistributedSGD"),
}
# What MXNet's ImageNet scripts add to framework-free functions.
RECORD_IO = {
    r' "--rec-\w+",': "",
    r"; or RecordIO": "",
    r"open_record\(source, name\) if source.is_file\(\) else ": "",
    r'    if .*is_file\(\):\n +(return list_records|sys.exit\(f"RecordIO).*\n': "",
}
LESSONS = ["init", "pin the device", "scale the learning rate", "average gradients", "broadcast"]
each_script = pytest.mark.parametrize("name", SOURCES)


@functools.cache
def parts(name):
    source = SOURCES[name]
    for pattern, replacement in RECORD_IO.items():
        source = re.sub(pattern, replacement, source)
    return definitions(source)


def with_pytorchs(name):
    pair = parts(name), parts(re.sub("^[a-z]+", "pytorch", name))
    return [{key: text for key, text in one.items() if key not in NOT_IN_ALL} for one in pair]


def test_there_are_eight():
    apis = ["gluon", "module", "pytorch", "keras"]
    assert list(SOURCES) == [f"{api}_{data}" for data in ("mnist", "imagenet") for api in apis]


@each_script
def test_the_same_functions_stand_in_the_same_order(name):
    ours, model = with_pytorchs(name)
    assert ours.keys() == model.keys()
    del ours["thread_count"], model["thread_count"]  # MXNet needs it before its import
    assert list(ours) == list(model)


@each_script
def test_framework_free_functions_are_identical(name):
    ours, model = with_pytorchs(name)
    shared = model.keys() - OF_THE_FRAMEWORK
    assert shared >= {"parse_args", "shard", "learning_rate", "open_run"}
    for key in shared:
        assert ours[key] == model[key]


@pytest.mark.parametrize("name", ALL_IMAGENET)
def test_imagenet_shares_mnists_tested_sharding_devices_and_guards(name):
    ours, mnist = parts(name), parts(name.replace("imagenet", "mnist"))
    keys = "shard sum_over_ranks log log_step thread_count choose_gpu"
    for key in f"{keys} check_launch check_gpus check_finite check_replicas".split():
        assert ours[key] == mnist[key]


@each_script
def test_main_holds_the_five_lessons_each_with_a_reason(name):
    labels = re.findall(r"# Horovod (\d)/5: ([a-z ]+)\. \w+", parts(name)["main"])
    assert labels == [(str(number), lesson) for number, lesson in enumerate(LESSONS, 1)]


@each_script
def test_it_stands_alone_and_is_python_3_9(name):
    tree = ast.parse(SOURCES[name], feature_version=(3, 9))
    imports = [n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
    assert not re.search("hvdbook|urllib|requests", " ".join(map(ast.unparse, imports)))
