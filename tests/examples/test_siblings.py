"""The paired scripts differ only where their frameworks do."""

import ast
import re

import pytest

from tests.support.jobs import ALL_SCRIPTS

SOURCES = {name: script.path.read_text() for name, script in ALL_SCRIPTS.items()}
# Any other top-level function must be the same, to the letter, in every script.
OF_THE_FRAMEWORK = {
    *("build_model", "train", "evaluate", "sum_over_ranks"),
    *("save_checkpoint", "load_checkpoint", "main"),
}
MXNET_ONLY = "training_state"
LESSONS = ["init", "pin the device", "scale the learning rate", "average gradients", "broadcast"]
each_script = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)


def functions(source):
    nodes = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    return {n.name: ast.get_source_segment(source, n) for n in nodes if n.name != MXNET_ONLY}


def test_there_are_four():
    assert list(SOURCES) == ["gluon_mnist", "module_mnist", "pytorch_mnist", "keras_mnist"]


@each_script
def test_the_same_functions_stand_in_the_same_order(source):
    ours, model = functions(source), functions(SOURCES["pytorch_mnist"])
    assert ours.keys() == model.keys()
    del ours["thread_count"], model["thread_count"]  # MXNet needs it before its import
    assert list(ours) == list(model)


@each_script
def test_framework_free_functions_are_identical(source):
    ours, model = functions(source), functions(SOURCES["pytorch_mnist"])
    shared = model.keys() - OF_THE_FRAMEWORK
    assert shared >= {"parse_args", "read_idx", "shard", "learning_rate", "open_run"}
    for name in shared:
        assert ours[name] == model[name]


@each_script
def test_main_holds_the_five_lessons_each_with_a_reason(source):
    labels = re.findall(r"# Horovod (\d)/5: ([a-z ]+)\. \w+", functions(source)["main"])
    assert labels == [(str(number), lesson) for number, lesson in enumerate(LESSONS, 1)]


@each_script
def test_it_stands_alone_and_is_python_3_9(source):
    tree = ast.parse(source, feature_version=(3, 9))
    imports = [n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
    assert not re.search("hvdbook|urllib|requests", " ".join(map(ast.unparse, imports)))
