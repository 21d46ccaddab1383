"""What lets a reader own an example: it is short, shows its lessons, and runs where it is put."""

import ast
import re

import pytest

from hvdbook.content import catalog, scaffold
from hvdbook.content.source import Source
from tests.support.jobs import MINIMAL, PAIRED, RECIPES, ROOT
from tests.support.sources import definitions

EXAMPLES = {name: script.path.read_text() for name, script in catalog.examples().items()}
SUPPORT = sorted((ROOT / "examples/hvd_utils").rglob("*.py"))
PREDICTORS = sorted((ROOT / "examples/predict").glob("*.py"))
LESSONS = ["init", "pin the device", "scale the learning rate", "average gradients", "broadcast"]
MOST_LINES = {
    "_minimal$": 100,
    "^[a-z]+_mnist$|_ddp_mnist|_fast_mnist": 250,  # the two recipes are copies of pytorch_mnist
    "_imagenet$": 380,
    "_transformer|_sharded_": 400,
    "": 200,
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_is_short(name):
    limit = next(lines for pattern, lines in MOST_LINES.items() if re.search(pattern, name))
    assert EXAMPLES[name].count("\n") <= limit


def test_all_is_python_3_9_and_needs_nothing_else_of_the_project():
    for text in [*EXAMPLES.values(), *(path.read_text() for path in SUPPORT + PREDICTORS)]:
        ast.parse(text, feature_version=(3, 9))
        assert not Source(text).packages & {"hvdbook", "tests", *EXAMPLES}


def test_each_module_of_the_support_is_used():
    used = scaffold.support_modules(*PREDICTORS, *(s.path for s in catalog.examples().values()))
    assert sorted(used) == SUPPORT


def test_a_minimal_script_stands_alone_and_the_others_have_their_support_beside_them():
    assert not scaffold.support_modules(*(script.path for script in MINIMAL.values()))
    for path in [*PREDICTORS, *(script.path for script in (PAIRED | RECIPES).values())]:
        assert path.with_name("hvd_utils").resolve() == ROOT / "examples/hvd_utils"


@pytest.mark.parametrize("name", PAIRED | MINIMAL)
def test_it_holds_the_five_lessons_each_with_a_reason(name):
    labels = re.findall(r"# Horovod (\d)/5: ([a-z ]+)\. \w+", EXAMPLES[name])
    assert labels == [(str(number), lesson) for number, lesson in enumerate(LESSONS, 1)]


@pytest.mark.parametrize("name", PAIRED)
def test_siblings_have_their_parts_in_the_same_order(name):
    ours = definitions(EXAMPLES[name])
    pytorchs = definitions(EXAMPLES[re.sub("^[a-z]+", "pytorch", name)])
    common = [key for key in ours if key in pytorchs]
    assert common == [key for key in pytorchs if key in ours]
    assert {"build_model", "build_optimizer", "ShardSampler", "train", "evaluate"} <= set(common)
