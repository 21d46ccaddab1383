"""list, help, exec, new, and bad words."""

import contextlib
import shlex
import sys

import pytest

from hvdbook.cli import COMMANDS, build_parser
from hvdbook.cli.passthrough import split
from hvdbook.content import catalog
from hvdbook.errors import UserError
from tests.support.jobs import (
    ALL_IMAGENET,
    ALL_SCRIPTS,
    MINIMAL,
    RECIPES,
    SAMPLE,
    SCRIPTS,
    hvdbook,
    write,
)
from tests.support.notebooks import ALL_NOTEBOOKS


def test_list_gives_a_line_an_example():
    lines = hvdbook("list").ok().output.splitlines()
    notebooks = [line.split()[:2] for line in lines if "Notebook. " in line]
    assert notebooks == [[name, notebook.framework] for name, notebook in ALL_NOTEBOOKS.items()]
    recipes = [line.split()[:2] for line in lines if "Recipe. " in line]
    assert recipes == [[name, recipe.framework] for name, recipe in RECIPES.items()]
    scripts = [line.split()[:4] for line in lines[: -len(notebooks)] if "Recipe. " not in line]
    paired = [words for words in scripts if words[0] not in MINIMAL]
    assert sorted(paired) == sorted(
        [name, script.framework, data, "in"]
        for data, scripts in (("MNIST", ALL_SCRIPTS), ("ImageNet", ALL_IMAGENET))
        for name, script in scripts.items()
    )


@pytest.mark.parametrize("command", [command.name for command in COMMANDS])
def test_every_command_has_help(command, capsys):
    """argparse formats a help text only when it is asked for, and fails on a stray %."""
    with contextlib.suppress(SystemExit):
        args = build_parser().parse_args([command, "--help"])
        args.action(args)
    assert f"hvdbook {command}" in capsys.readouterr().out


def test_help_with_a_name_shows_the_scripts_flags_once(any_framework, tmp_path):
    name = next(iter(SCRIPTS))
    assert hvdbook("run", name, "--help").ok().output.count("send gradients in half") == 1
    unset = hvdbook("run", name, "--help", env={"HVDBOOK_HOME": tmp_path}).ok()
    assert f"setup {any_framework}" in unset.output and not list(tmp_path.iterdir())


def test_the_command_needs_only_the_standard_library():
    assert "mnist" in hvdbook("list", command=[sys.executable, "-S", "-m", "hvdbook"]).ok().output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run", "give a NAME"),
        ("run pytorch_minst", "Did you mean pytorch_mnist?"),
        ("run pytorch_mnist.py", "For the example, say pytorch_mnist"),
        ("run ./missing.py", "there is no file ./missing.py"),
        ("run pytorch_mnist -np 0", "positive whole number"),
        ("run pytorch_mnist -np", "expected one argument"),
        ("run pytorch_mnist -H 'a;id:2'", "HOST:SLOTS"),
        ("run pytorch_mnist -H=-oProxyCommand:2", "HOST:SLOTS"),
        ("run pytorch_mnist -H localhost", "HOST:SLOTS"),
        ("run pytorch_mnist -H localhost:1", "slots for only 1"),
        ("run pytorch_mnist --mpi", "--mpi needs mpirun"),
        ("run pytorch_elastic --min-np 3", "more than the 2 processes"),
        ("run pytorch_elastic --min-np 1 -H a:2", "two hosts or more"),
        ("run pytorch_elastic --hosts-from nothing", "No such file or directory: 'nothing'"),
        ("run pytorch_elastic --hosts-from /dev/zero", "not a list of hosts"),
        ("run pytorch_elastic --hosts-from nothing -H a:1,b:1", "not both"),
        ("run collectives --min-np 1", "cannot be elastic"),
        ("run pytorch_ddp_mnist -H a:1,b:1", "start torchrun on each"),
        ("run keras_mnist --launch-with torchrun", "torchrun starts PyTorch scripts"),
        ("run pytorch_mnist --launch-with srun", "invalid choice"),
        ("run pytorch_mnist --network-interface lo", "for a job with other hosts"),
        ("run pytorch_mnist -H a:2 --network-interface 'lo;id'", "takes names such as"),
        ("run pytorch_mnist -H a:2 --network-interface nope0", "an interface of this machine"),
        ("doctor", "give a FRAMEWORK"),
        ("doctor pytorch -H 'a;id:2'", "HOST:SLOTS"),
        ("doctor pytorch --timeout 0", "positive whole number"),
        ("doctor pytorch --timeout 86401", "at most 86400"),
        ("setup pytorch --gpu --cpu", "not allowed with"),
        ("new pytorch_gan here --slurm", "scripts that take --resume"),
        ("new collectives here --slurm gpu", "scripts that take --resume"),
        ("exec pytorch", "give a COMMAND"),
        ("setup jax", "invalid choice"),
        ("new nothing here", "`hvdbook list` shows them all"),
    ],
)
def test_bad_words_are_refused_before_any_set_up(words, message, tmp_path):
    env = {"HVDBOOK_HOME": tmp_path, "HOROVOD_WITHOUT_MPI": 1}
    hvdbook(*shlex.split(words), env=env, cwd=tmp_path).fails_with(message)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "ours", "passed_on"),
    [
        ("run x --lr 1 -np 3 --mpi -n 5", "run x -np 3 --mpi", "--lr 1 -n 5"),
        ("run -np=3 --no-cuda x y", "run x -np=3", "--no-cuda y"),
        ("run x -Hello --mp -- -np 9 -- --help", "run x", "-Hello --mp -np 9 -- --help"),
        ("check x --steps 5 --epochs 2 --json -h", "check x --steps 5 --json -h", "--epochs 2"),
        ("scale x --output-dir a --ranks=1,2 b", "scale x --output-dir a --ranks=1,2", "b"),
        ("plot a --unknown b", "plot a --unknown b", ""),
        ("exec mxnet -- git log -- a", "exec mxnet", "git log -- a"),
        ("lab mxnet --notebook-dir mxnet", "lab mxnet", "--notebook-dir mxnet"),
        ("exec mxnet python --help", "exec mxnet", "python --help"),
    ],
)
def test_whose_words_are_whose(words, ours, passed_on):
    assert split(words.split(), COMMANDS) == (ours.split(), passed_on.split())


@pytest.mark.parametrize(
    ("text", "framework"),
    [
        ("\ufeffimport horovod.torch as hvd\r\nimport tensorflow", "pytorch"),
        ("def f():\n    from horovod import mxnet as hvd", "mxnet"),
        ("import horovod.tensorflow.keras as hvd\n# import horovod.torch", "tensorflow"),
        ("import horovod.keras", "tensorflow"),
        ("from torch import nn", "pytorch"),
        ('"""\nimport horovod.mxnet\n"""\nimport os, horovod.torch', "pytorch"),
        ("import horovod.torch\ntype Newer[T] = list[T]", "pytorch"),
    ],
)
def test_a_scripts_framework_is_told_by_its_imports(text, framework, tmp_path):
    assert catalog.find_script(str(write(tmp_path / "a.py", text))).framework == framework


@pytest.mark.parametrize("text", ["print()", "import torch\nimport mxnet"])
def test_an_unclear_framework_is_asked_for(text, tmp_path):
    with pytest.raises(UserError, match="--framework"):
        catalog.find_script(str(write(tmp_path / "a.py", text)))


def test_exec_runs_inside_the_environment_and_returns_the_status(any_framework):
    code = "import horovod, sys; print(horovod.__version__, sys.argv[1:]); sys.exit(7)"
    run = hvdbook("exec", any_framework, "--", "python", "-c", code, "a b", "$x", "--")
    assert (run.status, run.output) == (7, "0.28.1 ['a b', '$x', '--']\n")
    hvdbook("exec", any_framework, "--", "no-such-program").fails_with("no-such-program")


def test_new_makes_a_folder_that_trains_by_the_line_it_prints(any_framework, tmp_path):
    name, folder = next(iter(SCRIPTS)), tmp_path / "my project; $1"
    _, line, _, next_line = hvdbook("new", name, folder).ok().output.splitlines()
    assert next_line == line.replace(" run ", " check ")
    run = hvdbook(*shlex.split(line)[3:], "--epochs", 1, cwd=tmp_path).ok()
    assert f"{folder}/data/mnist-sample: 6001 training" in run.output
    assert (folder / "data/mnist-sample/README.md").exists(), "the data keeps its credit"


def test_new_gives_imagenet_no_digits_and_a_line_that_needs_no_photos(tmp_path):
    assert "--synthetic" in hvdbook("new", "keras_imagenet", tmp_path).ok().output
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["hvd_utils", "keras_imagenet.py", "keras_predict.py"]
    support = {path.name for path in (tmp_path / "hvd_utils").iterdir()}
    assert {"keras", "images"} <= support and not {"pytorch", "mxnet", "mnist.py"} & support


def test_new_puts_a_notebook_where_it_finds_the_sample(tmp_path):
    assert "--synthetic" not in hvdbook("new", "collectives", tmp_path).ok().output
    hvdbook("new", "keras_tutorial", tmp_path).ok()
    assert "../data/mnist-sample/" in (tmp_path / "notebooks/keras_tutorial.ipynb").read_text()
    assert (tmp_path / "notebooks/../data/mnist-sample/t10k-labels-idx1-ubyte.gz").exists()


@pytest.mark.parametrize(("flags", "kind"), [(["--slurm"], "cpu"), (["--slurm", "gpu"], "gpu")])
def test_new_puts_a_batch_script_beside_the_skeleton(tmp_path, flags, kind):
    output = hvdbook("new", "keras_imagenet", tmp_path, *flags).ok().output
    assert (tmp_path / f"{kind}.sbatch").is_file()
    assert (
        f"exec tensorflow -- sbatch {tmp_path}/{kind}.sbatch {tmp_path}/keras_imagenet.py" in output
    )


def test_new_overwrites_nothing(tmp_path):
    hvdbook("new", "pytorch_mnist", tmp_path).ok()
    hvdbook("new", "keras_mnist", tmp_path).ok()
    predictor = write(tmp_path / "pytorch_predict.py", "mine")
    hvdbook("new", "pytorch_imagenet", tmp_path).ok()
    mine = write(tmp_path / "pytorch_mnist.py", "mine")
    hvdbook("new", "pytorch_mnist", tmp_path).fails_with(f"{mine} exists")
    labels = write(tmp_path / "data" / SAMPLE.name / "t10k-labels-idx1-ubyte.gz", "mine")
    hvdbook("new", "gluon_mnist", tmp_path).fails_with(f"{labels} exists")
    assert mine.read_text() == predictor.read_text() == labels.read_text() == "mine"
    assert not (tmp_path / "gluon_mnist.py").exists()
