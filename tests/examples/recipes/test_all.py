"""What holds for every recipe."""

import re

import pytest

from benchmarks.edits import Copy
from tests.support.jobs import RECIPES, ROOT, train, write
from tests.support.recipes import edited, without_a_network

WITH_DATA = [name for name in RECIPES if not name.endswith("_imagenet")]
each = pytest.mark.parametrize("recipe", WITH_DATA, indirect=True)


def test_the_readme_counts_them():
    assert f"{len(RECIPES)} [recipes]" in (ROOT / "README.md").read_text()


@pytest.mark.parametrize("name", RECIPES)
def test_it_has_a_page(name):
    script = RECIPES[name]
    page = (ROOT / f"docs/recipes/{name}.md").read_text()
    assert re.findall(r"(?m)^## The (\w+)", page) == ["problem", "pattern", "trap"]
    assert re.search(rf"(?m)^Code: .*\(../../{script.path.relative_to(ROOT)}\)$", page)
    assert f"({name}.md)" in (ROOT / "docs/recipes/README.md").read_text()


def launch(recipe, folder, *flags, **options):
    mpi = ["--mpi"] * (recipe.path.stem == "pytorch_adasum")
    if recipe.starts_ranks:
        options |= without_a_network(recipe)
    return train(recipe.path, folder, *mpi, *flags, **options)


@pytest.mark.full
@each
def test_its_defaults_give_what_its_docstring_promises(recipe, tmp_path):
    last = launch(recipe, tmp_path, timeout=600).ok().metrics[-1]
    if recipe.path.stem == "pytorch_gan":  # neither has won: a coin gives 1.39 and 0.69
        assert 0.7 < last["d_loss"] < 1.5 and 0.6 < last["g_loss"] < 2.5
    elif recipe.path.stem == "pytorch_transformer":
        promised = float(re.search(r"loss of about ([\d.]+\d)", recipe.path.read_text())[1])
        assert last["val_loss"] == pytest.approx(promised, abs=0.05)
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


@pytest.mark.full
@each
def test_a_missing_file_in_the_users_code_shows_its_traceback(recipe, tmp_path):
    copy = Copy(recipe.path).after("main: parse_args()", "open('no-such-file')")
    run = launch(edited(recipe, tmp_path, copy), tmp_path / "run", ranks=1)
    assert run.status and ", in main" in run.output and "FileNotFoundError" in run.output
    assert "--output-dir." not in run.output


@pytest.mark.full
@each
def test_a_folder_that_cannot_be_made_is_named(recipe, tmp_path):
    folder = write(tmp_path / "file", "mine") / "run"
    launch(recipe, folder).fails_with(f"Cannot use {folder}", "Check --output-dir.")


@pytest.mark.parametrize(
    ("recipe", "name"),
    [
        ("pytorch_elastic", "model.pt"),
        pytest.param("keras_elastic", "model.weights.h5", marks=pytest.mark.full),
    ],
    indirect=["recipe"],
)
def test_an_elastic_job_does_not_overwrite_a_model(recipe, name, tmp_path):
    """The other recipes refuse while they read their flags: see ../imported/test_folders.py."""
    (tmp_path / name).write_text("mine")
    launch(recipe, tmp_path, "--epochs", 1).fails_with(f"holds a run already ({name})")
    assert (tmp_path / name).read_text() == "mine"
