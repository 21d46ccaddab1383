"""What holds for every recipe."""

import ast
import collections
import re

import pytest

from tests.support.jobs import RECIPES, ROOT, train
from tests.support.sources import definitions

# The other two are whole twins of pytorch_mnist.
SHORT = [name for name in RECIPES if name not in ("pytorch_ddp_mnist", "pytorch_fast_mnist")]
OF_THE_FRAMEWORK = {"start", "build_model", "score"}
each = pytest.mark.parametrize("recipe", RECIPES, indirect=True)


def test_there_are_thirteen():
    assert len(RECIPES) == 13


def test_what_recipes_share_is_identical():
    versions = collections.defaultdict(list)
    for name in SHORT:
        source = RECIPES[name].path.read_text()
        shared = definitions(source.partition("# ---- The same in the other recipes ----")[2])
        assert shared.keys() >= {"load_digits", "log_epoch", "check_replicas"}
        for key, text in definitions(source).items():
            if key in shared or key in ("write_files", "read_batches", "agree_on_steps", "padded"):
                versions[key, key in OF_THE_FRAMEWORK and RECIPES[name].framework].append(text)
    assert len(versions["load_digits", False]) == 11
    assert [key for key, texts in versions.items() if len(set(texts)) > 1] == []


@pytest.mark.parametrize("name", RECIPES)
def test_it_stands_alone_is_python_3_9_and_has_a_page(name):
    script = RECIPES[name]
    tree = ast.parse(script.path.read_text(), feature_version=(3, 9))
    imports = [n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
    assert not re.search("hvdbook|urllib|requests", " ".join(map(ast.unparse, imports)))
    page = (ROOT / f"docs/recipes/{name}.md").read_text()
    assert re.findall(r"(?m)^## The (\w+)", page) == ["problem", "pattern", "trap"]
    assert f"{{literalinclude}} ../../{script.path.relative_to(ROOT)}" in page
    assert f"({name}.md)" in (ROOT / "docs/recipes/README.md").read_text()


def launch(recipe, folder, *flags, **options):
    mpi = ["--mpi"] * (recipe.path.stem == "pytorch_adasum")
    return train(recipe.path.stem, folder, *mpi, *flags, **options)


@pytest.mark.full
@each
def test_its_defaults_give_what_its_docstring_promises(recipe, tmp_path):
    last = launch(recipe, tmp_path, timeout=600).ok().metrics[-1]
    if recipe.path.stem == "pytorch_gan":  # neither has won: a coin gives 1.39 and 0.69
        assert 0.7 < last["d_loss"] < 1.5 and 0.6 < last["g_loss"] < 2.5
    else:
        promised = int(re.search(r"about (\d+)%", recipe.path.read_text())[1]) / 100
        assert last["val_accuracy"] == pytest.approx(promised, abs=0.015)
    before = (tmp_path / "metrics.jsonl").read_text()
    again = launch(recipe, tmp_path)
    assert again.status and re.search("holds a run already|--resume was not given", again.output)
    assert (tmp_path / "metrics.jsonl").read_text() == before


@pytest.mark.full
@each
@pytest.mark.parametrize("ranks", [1, 4])
def test_it_runs_at_other_sizes(recipe, tmp_path, ranks):
    lines = launch(recipe, tmp_path, "--epochs", 2, ranks=ranks).ok().metrics
    assert [(line["epoch"], line["world_size"]) for line in lines] == [(1, ranks), (2, ranks)]
    assert recipe.path.stem == "pytorch_gan" or lines[1]["train_loss"] < lines[0]["train_loss"]
