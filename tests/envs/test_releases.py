"""Our Horovod in environments with other releases of the frameworks, of Python and of Open MPI."""

import re
import shutil
import subprocess

import pytest

from hvdbook.envs.specs import FRAMEWORKS, TRIED
from tests.support.environments import install, packages, python_of, venv
from tests.support.equivalence import assert_same_training, train_exactly
from tests.support.jobs import ALL_SCRIPTS, ROOT, hvdbook

# A Python, and the packages that name each framework's release.
VENVS = {
    "oldest": ("3.9", {"pytorch": "torch==2.4.*", "tensorflow": "tensorflow-cpu==2.18.*"}),
    "middle": ("3.12", {"pytorch": "torch==2.11.*"}),
    "newest": ("3.13", {"pytorch": "torch==2.16.*", "tensorflow": "tensorflow-cpu==2.22.*"}),
}
CONDA = ["python=3.12", "pytorch-cpu=2.13", "openmpi=5.0.11", "numpy", "pytest"]
SCRIPT = {"pytorch": "pytorch_mnist", "tensorflow": "keras_mnist"}
CASES = {
    "pytorch": ["pytorch_wrap", "pytorch_gradients", "pytorch_collectives"],
    "tensorflow": ["keras_optimizers", "keras_state", "tensorflow_collectives"],
}


def test_all_that_are_called_tried_are_tried_here():
    wanted = [text for _, releases in VENVS.values() for text in releases.values()] + CONDA
    page = (ROOT / "docs/how-to/your-environment.md").read_text()
    for name in SCRIPT:
        tested = re.findall(rf"{FRAMEWORKS[name].module}(?:-cpu)?=+(\d+\.\d+)", " ".join(wanted))
        assert set(tested) == set(TRIED[name])
        assert all(f" {release}" in page for release in tested)


@pytest.fixture
def folder(tmp_path):
    yield tmp_path / "env"
    shutil.rmtree(tmp_path / "env", ignore_errors=True)  # gigabytes


def set_up_into(folder, names):
    before = packages(folder)
    output = hvdbook("setup", *names, "--into", folder, timeout=1800).ok().output
    assert "Notice" not in output and before < packages(folder)


def assert_it_equals_one_process(folder, name, *flags):
    path = ALL_SCRIPTS[SCRIPT[name]].path
    one, two = (
        train_exactly(path, folder.parent / f"{name}{n}", "--use-env", folder, *flags, ranks=n).ok()
        for n in (1, 2)
    )
    assert_same_training(one.metrics, two.metrics)

    cases = [ROOT / "tests/engine/ranks" / f"{file}.py" for file in CASES[name]]
    pytest_words = ["-m", "pytest", "-xq", "--noconftest", "-p", "no:cacheprovider", *cases]
    launch = [folder / "bin/horovodrun", "-np", 2, "--gloo", folder / "bin/python"]
    env = {"HOROVOD_DYNAMIC_PROCESS_SETS": 1, "OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""}
    hvdbook(*pytest_words, command=launch, env=env, timeout=900).ok()


@pytest.mark.full
@pytest.mark.parametrize("age", VENVS)
def test_a_venv(age, folder):
    python, releases = VENVS[age]
    venv(folder, python_of(python))
    install(folder, *releases.values(), "numpy", "pytest")
    set_up_into(folder, releases)
    for name in releases:
        assert_it_equals_one_process(folder, name)


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_a_conda_environment_with_its_own_open_mpi_5(folder):
    create = ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", *CONDA]
    subprocess.run(create, check=True, timeout=1800)
    set_up_into(folder, ["pytorch"])
    assert_it_equals_one_process(folder, "pytorch", "--mpi")
    doctor = hvdbook("doctor", "pytorch", "--mpi", "--use-env", folder).ok()
    assert "MPI to coordinate, shared memory for allreduce" in doctor.output
