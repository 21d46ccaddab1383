"""Every public name of Horovod's packages is used by a test case."""

import ast
import re

import pytest

from hvdbook.envs import install
from hvdbook.envs.specs import FRAMEWORKS
from tests.support.jobs import ROOT

SHARED = ["engine/ranks/basics.py", "engine/ranks/objects.py", "engine/test_patches.py"]
PYTORCH = [*SHARED, "engine/ranks/pytorch_*.py"]
TENSORFLOW = [*SHARED, "engine/ranks/tensorflow_*.py", "engine/ranks/keras_*.py"]
CLUSTERS = ["examples/recipes/test_ray_and_spark.py"]
# For each module, the files under tests/ that hold its cases.
CASES = {
    "": ["engine/test_patches.py"],
    "data": PYTORCH,
    "torch": PYTORCH,
    "torch/elastic": PYTORCH,
    "mxnet": [*SHARED, "engine/ranks/mxnet_*.py"],
    "tensorflow": TENSORFLOW,
    "tensorflow/elastic": TENSORFLOW,
    "tensorflow/keras": TENSORFLOW,
    "tensorflow/keras/callbacks": TENSORFLOW,
    "tensorflow/keras/elastic": TENSORFLOW,
    "keras": TENSORFLOW,
    "keras/callbacks": TENSORFLOW,
    "keras/elastic": TENSORFLOW,
    "ray": CLUSTERS,
    "spark": CLUSTERS,
}
INTERNAL_PACKAGES = {"common", "runner", "_keras"}
# Modules import these for their own use.
HELPERS = {"check_extension", "gpu_available", "is_version_greater_equal_than", "split_list"}
HELPERS |= {"mpi_ops", "run_fn", "BaseHorovodWorker", "HorovodInternalError"}
# The project has no case for these subpackages, and its docs promise nothing of them.
UNSUPPORTED = {
    "tensorflow/data",  # runs tf.data's service in a second job
    *(f"spark/{name}" for name in ("torch", "keras", "lightning", "tensorflow")),  # need Petastorm
}
INTERNAL_PACKAGES |= {f"spark/{name}" for name in ("common", "data_loaders", "driver", "task")}


def statements(body):
    """Also those under `if` and `try`."""
    for node in body:
        if isinstance(node, (ast.If, ast.Try)):
            yield from statements(node.body + node.orelse)
        else:
            yield node


def public_names(path):
    names = set()
    for node in statements(ast.parse(path.read_text()).body):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names.add(node.name)
        elif isinstance(node, ast.ImportFrom) and is_from_the_api(node):
            names.update(alias.asname or alias.name for alias in node.names)
    return {name for name in names if not name.startswith("_")}


def is_from_the_api(node):
    return bool(node.level) or (node.module.startswith("horovod") and "._" not in node.module)


@pytest.fixture
def package(any_framework):
    (folder,) = install.ensure(FRAMEWORKS[any_framework]).path.glob("lib/*/site-packages/horovod")
    return folder


def test_every_package_is_listed(package):
    found = {str(path.parent.relative_to(package)) for path in package.glob("*/**/__init__.py")}
    public = {name for name in found if not name.startswith(tuple(INTERNAL_PACKAGES))}
    assert public - UNSUPPORTED <= CASES.keys()


@pytest.mark.parametrize("module", CASES)
def test_every_public_name_has_a_case(module, package):
    path = package / module / "__init__.py"
    names = public_names(path if path.exists() else package / f"{module}.py")
    files = [file for pattern in CASES[module] for file in (ROOT / "tests").glob(pattern)]
    text = "".join(file.read_text() for file in files)
    used = set(re.findall(r"\.(\w+)", text) + re.findall(r"(\w+)\(", text))
    assert names
    assert sorted(names - used - HELPERS) == []
