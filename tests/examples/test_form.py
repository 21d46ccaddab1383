"""The form that every example keeps to, and the one source of what they share."""

import ast
import functools
import re
import shutil

import pytest

from hvdbook.content import catalog
from scripts import write_examples
from tests.support.jobs import ALL_IMAGENET, ALL_SCRIPTS, MINIMAL, PAIRED, ROOT
from tests.support.sources import definitions

EXAMPLES = {name: script.path.read_text() for name, script in catalog.examples().items()}
WITH_SUPPORT = {path.rpartition("/")[2]: path for path in write_examples.SCRIPTS}
LESSONS = ["init", "pin the device", "scale the learning rate", "average gradients", "broadcast"]
SECTIONS = ["Model", "Data", "Training", "Flags", "Support"]
APIS = ["gluon", "module", "pytorch", "keras"]
# It needs these before its import, and so before main.
MXNET_THREADS = ["cpu_quota", "share_of_cores", "thread_count", "ranks_on_this_host"]


@functools.cache
def tree_of(name):
    return ast.parse(EXAMPLES[name], feature_version=(3, 9))


@functools.cache
def readers_functions(name):
    top = EXAMPLES[name].partition(write_examples.SUPPORT)[0]
    return {key: text for key, text in definitions(top).items() if key not in MXNET_THREADS}


def test_there_are_three_scripts_for_each_api():
    for kind, scripts in (("minimal", MINIMAL), ("mnist", ALL_SCRIPTS), ("imagenet", ALL_IMAGENET)):
        assert list(scripts) == [f"{api}_{kind}" for api in APIS]
    assert WITH_SUPPORT.keys() == EXAMPLES.keys() - MINIMAL.keys()


@pytest.mark.parametrize("name", WITH_SUPPORT)
def test_it_is_as_its_sources_have_it(name):
    assert EXAMPLES[name] == write_examples.written(WITH_SUPPORT[name]), "run `make examples`"


@pytest.mark.parametrize("line", ["mean = training.images.mean()", "checksum = 0"])
def test_a_change_to_a_copy_is_noticed_and_one_to_the_source_arrives(line, tmp_path):
    """In the reader's part, and in the support."""
    for folder in ("examples", "scripts/support"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    name = "mxnet/gluon_mnist"
    original = EXAMPLES["gluon_mnist"]
    changed = original.replace(line, f"{line} + 1")
    assert changed != original

    (tmp_path / f"examples/{name}.py").write_text(changed)
    assert write_examples.written(name, tmp_path) == original

    for path in tmp_path.glob("scripts/support/*.py"):
        path.write_text(path.read_text().replace(line, f"{line} + 1"))
    assert write_examples.written(name, tmp_path) == changed


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_stands_alone_and_has_no_walrus(name):
    nodes = list(ast.walk(tree_of(name)))
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert not re.search("hvdbook|urllib|requests", " ".join(map(ast.unparse, imports)))
    assert not [node.lineno for node in nodes if isinstance(node, ast.NamedExpr)]


@pytest.mark.parametrize("name", WITH_SUPPORT)
def test_main_comes_first(name):
    assert next(iter(readers_functions(name))) == "main"
    head = EXAMPLES[name].partition("\ndef main(")[0]
    # MXNet's scripts miss the 80 lines by what they need to read a CPU quota before the import.
    allowance = 12 if "cpu_quota" in definitions(head) else 0
    assert head.count("\n") < 79 + allowance


@pytest.mark.parametrize("name", MINIMAL)
def test_a_minimal_script_is_short(name):
    assert len(EXAMPLES[name].splitlines()) <= 100


@pytest.mark.parametrize("name", PAIRED | MINIMAL)
def test_it_holds_the_five_lessons_each_with_a_reason(name):
    text = EXAMPLES[name] if name in MINIMAL else readers_functions(name)["main"]
    labels = re.findall(r"# Horovod (\d)/5: ([a-z ]+)\. \w+", text)
    assert labels == [(str(number), lesson) for number, lesson in enumerate(LESSONS, 1)]


@pytest.mark.parametrize("name", PAIRED)
def test_siblings_have_their_parts_in_the_same_order(name):
    assert re.findall(r"(?m)^# ---- (\w+)", EXAMPLES[name]) == SECTIONS
    ours = readers_functions(name)
    pytorchs = readers_functions(re.sub("^[a-z]+", "pytorch", name))
    common = [key for key in ours if key in pytorchs]
    assert common == [key for key in pytorchs if key in ours]
    assert {"build_model", "build_optimizer", "shard", "train", "evaluate"} <= set(common)
