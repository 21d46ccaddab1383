"""No script starts where it would lose earlier work."""

import math
import os
import re
import sys

import pytest

from hvdbook.content import catalog
from tests.examples.imported.conftest import CHECKPOINT, FRAMEWORK, load
from tests.support.jobs import MINIMAL, RECIPES, write

HERE = {
    name: script
    for name, script in catalog.examples().items()
    if script.framework == FRAMEWORK and name not in MINIMAL
}
SHORT_RECIPES = [name for name in HERE if name in RECIPES and not HERE[name].takes("--seed")]
RESUMABLE = [name for name in HERE if HERE[name].takes("--resume")]


@pytest.fixture
def refusal(monkeypatch, capsys, tmp_path):
    """What a script says to these words."""

    def of(script, *words):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [script.__file__, *map(str, words)])
        with pytest.raises(SystemExit):
            script.parse_args()
        return capsys.readouterr().err.splitlines()[-1]

    return of


def loaded(name):
    for package in HERE[name].source.packages & {"ray", "pyspark", "timm", "transformers"}:
        pytest.importorskip(package)
    return load(name)


@pytest.mark.parametrize("name", RESUMABLE)
def test_resume_alone_is_refused_with_the_newest_runs_folder(name, refusal, tmp_path):
    script = loaded(name)
    assert "--resume needs --output-dir" in refusal(script, "--resume")
    for folder, time in ((f"{name}-1", 20), (f"{name}-2", 10), ("another-3", 30)):
        os.utime(write(tmp_path / "runs" / folder / CHECKPOINT, ""), (time, time))
    (tmp_path / f"runs/{name}-4").mkdir()
    assert refusal(script, "--resume").endswith(f"--output-dir runs/{name}-1")


@pytest.mark.parametrize("name", [name for name in SHORT_RECIPES if "elastic" not in name])
def test_each_file_that_a_recipe_writes_is_refused_if_it_exists(name, refusal, tmp_path):
    script, source = loaded(name), HERE[name].path.read_text()
    patterns = re.findall(r'\b(?:folder|output_dir) / f?"([^"]+)"', source)
    files = {re.sub("{.*?}", "0", pattern) for pattern in patterns}
    files -= {"tensorboard", "part-0.npz"}  # the first only grows, and the second is in files/
    files |= {"metrics.jsonl", getattr(script, "MODEL", "metrics.jsonl")}
    for number, file in enumerate(files):
        folder = write(tmp_path / str(number) / file, "mine").parent
        for flags in [[], ["--resume"]] if name in RESUMABLE else [[]]:
            assert f"({file})" in refusal(script, "--output-dir", folder, *flags)


@pytest.mark.skipif(FRAMEWORK == "pytorch", reason="its ReLU passes NaN on to the loss")
@pytest.mark.parametrize("name", SHORT_RECIPES)
def test_a_recipe_does_not_replace_its_model_by_nan(name, tmp_path):
    script = loaded(name)
    model = script.build_model()
    if FRAMEWORK == "mxnet":
        model.initialize(script.mx.init.Constant(math.nan))
    else:
        model.set_weights([array * math.nan for array in model.get_weights()])
    path = write(tmp_path / "model", "sound")
    save = script.save_model if FRAMEWORK == "mxnet" else script.save_weights
    with pytest.raises(SystemExit, match="so they were not saved"):
        save(model, path)
    assert path.read_text() == "sound"
