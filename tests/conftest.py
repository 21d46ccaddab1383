import functools
import os

import pytest

from hvdbook.envs import install
from hvdbook.envs.specs import FRAMEWORKS
from tests.support import tiers
from tests.support.equivalence import train_exactly
from tests.support.jobs import CHOSEN, SCRIPTS, hvdbook, write
from tests.support.notebooks import NOTEBOOKS

# These run inside each framework's environment, where the Makefile names their folder.
collect_ignore = ["examples/imported", "gpu"]


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        tier = tiers.tier_of(item)
        item.add_marker(tier)
        if tiers.may_run_in_parallel(item):
            item.add_marker("parallel")
        if tier != "quick" or "site" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(tiers.process_group(item)))


@pytest.fixture(autouse=True)
def no_environment_for_a_quick_test(request, monkeypatch):
    """Or one that needs a framework would pass unnoticed wherever that is set up."""
    if request.node.get_closest_marker("quick"):
        monkeypatch.setenv("HVDBOOK_HOME", f"{os.devnull}/a-quick-test-has-no-environment")


def set_up(name):
    """Before the first launch, so that a build does not count against a job's timeout."""
    if name not in CHOSEN:
        pytest.skip(f"FRAMEWORKS leaves out {name}")
    install.ensure(FRAMEWORKS[name])
    return name


@pytest.fixture(scope="session", params=CHOSEN)
def framework(request):
    return set_up(request.param)


@pytest.fixture(scope="session")
def any_framework():
    """For tests of the launcher, which is the same in all."""
    return set_up(CHOSEN[0])


@pytest.fixture(scope="session")
def pytorch():
    return set_up("pytorch")


@pytest.fixture(scope="session")
def mxnet():
    return set_up("mxnet")


@pytest.fixture(scope="session", params=SCRIPTS)
def script(request):
    set_up(SCRIPTS[request.param].framework)
    return SCRIPTS[request.param]


@pytest.fixture(params=NOTEBOOKS)
def notebook(request):
    set_up(NOTEBOOKS[request.param].framework)
    return NOTEBOOKS[request.param]


@pytest.fixture(params=["gloo", pytest.param("mpi", marks=pytest.mark.cluster)])
def controller(request):
    return request.param


@pytest.fixture(scope="session")
def probe(tmp_path_factory):
    """The doctor's probe as a single file, outside the project."""
    source = hvdbook("doctor", "--probe").ok().output
    return write(tmp_path_factory.mktemp("probe") / "doctor.py", source)


@pytest.fixture(scope="session")
def exact_run(tmp_path_factory):
    """Each run is made once, and serves many tests."""

    @functools.cache
    def run(script, ranks, epochs):
        folder = tmp_path_factory.mktemp(f"{script.path.stem}-{ranks}-{epochs}-")
        return train_exactly(script.path, folder, ranks=ranks, epochs=epochs).ok()

    return run
