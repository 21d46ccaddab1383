"""Which scripts get an extra, and what setting one up does."""

import pytest

from hvdbook.content.source import Source
from hvdbook.envs import extras
from hvdbook.envs.environments import Environment
from hvdbook.envs.specs import FRAMEWORKS
from tests.support.jobs import hvdbook, write


@pytest.fixture
def environment(tmp_path, monkeypatch):
    monkeypatch.setenv("HVDBOOK_HOME", str(tmp_path / "home"))
    return Environment.locate(FRAMEWORKS["pytorch"])


def needed_by(text, folder, environment):
    missing = extras.missing(Source(text).sure_imports, folder / "mine.py", environment)
    return [extra.name for extra in missing]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("from transformers.utils import logging", ["transformers"]),
        ("from timm.data import Mixup", ["timm"]),
        ("from horovod import ray\nimport horovod.spark", ["ray", "spark"]),
        ("import raytracer\nfrom . import ray", []),
        ("try:\n    import ray\nexcept ImportError:\n    pass", []),
        ("def on_spark():\n    import pyspark", []),
    ],
)
def test_a_script_gets_what_it_cannot_start_without(text, names, environment, tmp_path):
    assert needed_by(text, tmp_path, environment) == names


def test_a_module_of_the_users_own_is_no_extra(environment, tmp_path):
    write(tmp_path / "transformers.py", "")
    assert needed_by("import transformers", tmp_path, environment) == []


def test_one_in_the_working_folder_is_not_found_by_a_script_elsewhere(
    environment, tmp_path, monkeypatch
):
    monkeypatch.chdir(write(tmp_path / "ray.py", "").parent)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert needed_by("import ray", tmp_path / "elsewhere", environment) == ["ray"]


def test_one_that_is_there_stays_unless_its_installing_was_cut_short(environment, tmp_path):
    write(environment.site_packages / "ray/__init__.py", "")
    assert needed_by("import ray", tmp_path, environment) == []
    extras.EXTRAS["ray"].unfinished_marker(environment).touch()
    assert needed_by("import ray", tmp_path, environment) == ["ray"]


@pytest.mark.parametrize("words", [["mxnet"], ["pytorch", "--into", "mine"]])
def test_it_is_refused_for_other_environments(words):
    hvdbook("setup", *words, "--extra", "ray").fails_with("install the package with pip")
